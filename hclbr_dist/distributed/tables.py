"""The embedding tables with their optimiser, on every worker or split by row."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data_prep.dataset import KINDS
from hclbr_dist.distributed.ownership import Ownership, Route
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.ops.aggregate import Block
from hclbr_dist.ops.csr import CSR, distinct, key_of
from hclbr_dist.ops.device_blocks import Bags
from hclbr_dist.ops.rows import Indices, Rows, Workspace, as_tensor, has_kernels, take, upload, zeros
from hclbr_dist.ops.updates import adam, update_rows, update_rows_with_torch

ROWS_PER_SEED = 4096
# Takes the rows that a step reads, and returns its loss.
LossOf = Callable[[Rows], Tensor]


class Tables(ABC):
    """The user, bundle and item tables as one matrix, whose rows `ownership` describes."""

    def __init__(self, ownership: Ownership, width: int, state_widths: dict[str, int]) -> None:
        self.ownership, self.device = ownership, ownership.group.device
        self.values = self._zeros(width)
        self.state = {name: self._zeros(columns) for name, columns in state_widths.items()}
        self.workspace = Workspace()

    def _zeros(self, width: int) -> Tensor:
        return zeros(self.ownership.row_count, width, self.device)

    def initialise(self, seed: int) -> None:
        """Xavier normal. A row's values do not depend on who owns it."""
        width = self.values.shape[1]
        for kind in KINDS:
            own, spread = self.ownership.numbers(kind), math.sqrt(2 / (self.ownership.counts[kind] + width))
            for first in range(own.start - own.start % ROWS_PER_SEED, own.stop, ROWS_PER_SEED):
                rng = np.random.default_rng(key_of(seed, KINDS.index(kind), first))
                run = range(max(first, own.start), min(first + ROWS_PER_SEED, own.stop))
                drawn = rng.standard_normal((run.stop - first, width), np.float32)[run.start - first :]
                self.values[self.ownership.rows(kind, run)] = torch.from_numpy(drawn * np.float32(spread))

    def reset_optimiser(self) -> None:
        for state in self.state.values():
            state.zero_()

    @abstractmethod
    def locate(self, nodes: list[np.ndarray], group: ProcessGroup) -> tuple[list[np.ndarray], np.ndarray | None, Any]:
        """Plan a step that reads `nodes`, without touching a row, so that it can be done ahead.

        Returns where each node will be among the step's rows, those rows' nodes (None if they are simply
        all nodes), and a ticket for `differentiate` and `update`.
        """

    @abstractmethod
    def differentiate(self, ticket: Any, loss_of: LossOf) -> None:
        """Compute the gradient of the workers' mean loss."""

    @abstractmethod
    def dense_gradient(self, ticket: Any) -> Tensor:
        """That gradient, for all of this worker's rows."""

    @abstractmethod
    def update(self, ticket: Any, step: int, rate: float, decay: float) -> None:
        """Apply that gradient. `step` counts from 1."""


class _Table(nn.Module):
    def __init__(self, values: Tensor, gradient: Tensor | None, workspace: Workspace) -> None:
        super().__init__()
        self.values, self.gradient, self.workspace = nn.Parameter(values), gradient, workspace

    def forward(self, loss_of: LossOf) -> Tensor:
        return loss_of(Rows.of(self.values, self.workspace, self.gradient))


class ReplicatedTables(Tables):
    """Whole on every worker, under DistributedDataParallel, with Adam."""

    def __init__(self, counts: dict[str, int], width: int, group: ProcessGroup) -> None:
        super().__init__(Ownership(counts, group.alone()), width, {"first_moment": width, "second_moment": width})
        self._table = _Table(self.values, self._zeros(width) if has_kernels(self.device) else None, self.workspace)
        self._model: nn.Module = self._table
        if group.size > 1:
            # Every worker draws or loads the same values.
            self._model = nn.parallel.DistributedDataParallel(self._table, init_sync=False)

    def locate(self, nodes: list[np.ndarray], group: ProcessGroup) -> tuple[list[np.ndarray], None, None]:
        return nodes, None, None

    def differentiate(self, ticket: None, loss_of: LossOf) -> None:
        self.workspace.reset()
        self._model(loss_of).backward()

    def dense_gradient(self, ticket: None) -> Tensor:
        assert self._table.values.grad is not None
        return self._table.values.grad

    def update(self, ticket: None, step: int, rate: float, decay: float) -> None:
        moments = self.state["first_moment"], self.state["second_moment"]
        gradient = self.dense_gradient(ticket)
        adam(self.values, gradient, moments, step, rate, decay)
        if (buffer := self._table.gradient) is not None and gradient.data_ptr() != buffer.data_ptr():
            buffer.zero_()
        self._table.values.grad = None


@dataclass
class Ticket:
    route: Route
    # The rows that were asked of this worker, and the update of the distinct ones among them.
    asked: Indices
    update: Callable[[Tensor, float, float], None]


class ShardedTables(Tables):
    """Split by row. Only the rows that a step touches travel, and only they are updated."""

    def __init__(self, counts: dict[str, int], width: int, group: ProcessGroup, in_transit: torch.dtype) -> None:
        super().__init__(Ownership(counts, group), width, {"row_moment": 2})
        self._in_transit = in_transit
        self.gradients = torch.empty(0)

    def locate(self, nodes: list[np.ndarray], group: ProcessGroup) -> tuple[list[np.ndarray], np.ndarray, Ticket]:
        wanted, positions = distinct(np.concatenate(nodes), self.ownership.node_count)
        route = Route(self.ownership, wanted, group)
        asked = self.ownership.rows_of(route.send(wanted))
        touched, requests = asked, Block.picking(np.arange(len(asked), dtype=np.int32)).lists
        if group.size > 1:
            positions, wanted = route.places[positions], wanted[route.order]
            # Each worker's rows come sorted, and a stable sort merges sorted runs.
            order = np.argsort(asked, kind="stable").astype(np.int32)
            starts = np.flatnonzero(np.diff(asked[order], prepend=-1, append=-1)).astype(np.int32)
            touched, requests = asked[order[starts[:-1]]], CSR.from_offsets(starts, order)
        located = np.split(positions, np.cumsum([len(part) for part in nodes[:-1]]))
        return located, wanted, self._ticket(route, asked, touched, requests)

    def _ticket(self, route: Route, asked: np.ndarray, touched: np.ndarray, requests: CSR) -> Ticket:
        device, matrices = self.device, (self.values, self.state["row_moment"])
        if has_kernels(device):
            return Ticket(route, asked, partial(update_rows, *matrices, touched, requests))
        rows, counts = upload(touched, device), upload(requests.lengths.astype(np.float32), device)
        update = partial(update_rows_with_torch, *matrices, rows, Bags.on(device, requests), counts)
        return Ticket(route, upload(asked, device), update)

    def _buffer(self, rows: int) -> Tensor:
        if has_kernels(self.device):
            return self.workspace.empty(rows, self.values.shape[1], self._in_transit)
        return torch.empty(rows, self.values.shape[1], dtype=self._in_transit, device=self.device)

    def differentiate(self, ticket: Ticket, loss_of: LossOf) -> None:
        self.workspace.reset()
        route, workers = ticket.route, self.ownership.group.size
        values, gradients = self._buffer(route.buffer_rows), self._buffer(route.buffer_rows)
        (rows, answers), (gradient, self.gradients) = route.sides(values), route.sides(gradients)
        if has_kernels(self.device):
            Block.picking(ticket.asked).write(self.values, answers)
        else:
            answers.copy_(take(self.values, ticket.asked))
        route.move_rows(values, to_owners=False)
        rows = rows.detach().requires_grad_()
        if has_kernels(self.device):
            (loss_of(Rows.of(rows, self.workspace, gradient.zero_())) / workers).backward()
        else:
            gradient.copy_(torch.autograd.grad(loss_of(Rows(rows.float())) / workers, rows)[0])
        route.move_rows(gradients, to_owners=True)

    def dense_gradient(self, ticket: Ticket) -> Tensor:
        return torch.zeros_like(self.values).index_add_(0, as_tensor(ticket.asked, self.device), self.gradients.float())

    def update(self, ticket: Ticket, step: int, rate: float, decay: float) -> None:
        ticket.update(self.gradients, rate, decay / self.ownership.group.size)
