"""The embedding tables with their optimiser, on every worker or split by row."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from data_prep.dataset import KINDS
from hclbr_dist.distributed.ownership import Ownership, Route
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.ops.aggregate import AnyBlock, Finish, aggregate_into, gather, placed
from hclbr_dist.ops.blocks import Block
from hclbr_dist.ops.csr import CSR, distinct, key_of
from hclbr_dist.ops.gradients import accumulating
from hclbr_dist.ops.memory import scratch, upload, zeros
from hclbr_dist.ops.updates import RowUpdate, adam

ROWS_PER_SEED = 4096


class Lookup(NamedTuple):
    """A step's reading of the tables, planned ahead."""

    # Where each node that was asked for will be among the step's rows, and those rows' nodes: by default, all.
    positions: list[np.ndarray]
    nodes: np.ndarray | None = None
    # The rows that the workers' steps read from this worker: by default, all.
    own_rows: np.ndarray | None = None
    exchange: Any = None


class Tables(nn.Module, ABC):
    """The user, bundle and item tables as one matrix, whose rows `ownership` describes."""

    def __init__(self, ownership: Ownership, width: int, state_widths: dict[str, int]) -> None:
        super().__init__()
        self.ownership, self.device = ownership, ownership.group.device
        self.values = zeros(ownership.row_count, width, self.device)
        self.state = {name: zeros(ownership.row_count, columns, self.device) for name, columns in state_widths.items()}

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

    @staticmethod
    @abstractmethod
    def locate(ownership: Ownership, nodes: list[np.ndarray], group: ProcessGroup) -> Lookup:
        """Plan a step that reads `nodes`, without the tables at hand, so that another process can do it."""

    @abstractmethod
    def forward(self, lookup: Lookup, added: Tensor | None) -> Tensor:
        """The step's rows, once `added` has been added to the lookup's own rows."""

    @abstractmethod
    def gradient(self, lookup: Lookup) -> Tensor:
        """After the backward pass, the gradient of the workers' mean loss, for all of this worker's rows."""

    @abstractmethod
    def update(self, lookup: Lookup, step: int, rate: float, decay: float) -> None:
        """Apply that gradient. `step` counts from 1."""


class ReplicatedTables(Tables):
    """Whole on every worker, as an ordinary parameter, with Adam."""

    def __init__(self, counts: dict[str, int], width: int, group: ProcessGroup) -> None:
        super().__init__(Ownership(counts, group.alone()), width, {"first_moment": width, "second_moment": width})
        self.weight = nn.Parameter(self.values)

    @staticmethod
    def locate(ownership: Ownership, nodes: list[np.ndarray], group: ProcessGroup) -> Lookup:
        return Lookup(nodes)

    def forward(self, lookup: Lookup, added: Tensor | None) -> Tensor:
        return accumulating(self.weight) if added is None else gather(added, finish=Finish(plus=self.weight))

    def gradient(self, lookup: Lookup) -> Tensor:
        assert self.weight.grad is not None
        return self.weight.grad

    def update(self, lookup: Lookup, step: int, rate: float, decay: float) -> None:
        adam(self.values, self.gradient(lookup), list(self.state.values()), step, rate, decay)


class _Exchange(NamedTuple):
    route: Route
    own_rows: AnyBlock
    update: RowUpdate


class ShardedTables(Tables):
    """Split by row. Only the rows that a step touches travel, and only they are updated."""

    def __init__(self, counts: dict[str, int], width: int, group: ProcessGroup, in_transit: torch.dtype) -> None:
        super().__init__(Ownership(counts, group), width, {"row_moment": 2})
        self._in_transit, self._gradients = in_transit, torch.empty(0)

    @staticmethod
    def locate(ownership: Ownership, nodes: list[np.ndarray], group: ProcessGroup) -> Lookup:
        wanted, positions = distinct(np.concatenate(nodes), ownership.node_count)
        route = Route(ownership, wanted, group)
        asked = ownership.rows_of(route.send(wanted))
        touched, requests = asked, Block.picking(np.arange(len(asked), dtype=np.int32)).csr
        if group.size > 1:
            positions, wanted = route.places[positions], wanted[route.order]
            # Each worker's rows come sorted, and a stable sort merges sorted runs.
            order = np.argsort(asked, kind="stable").astype(np.int32)
            starts = np.flatnonzero(np.diff(asked[order], prepend=-1, append=-1)).astype(np.int32)
            touched, requests = asked[order[starts[:-1]]], CSR.from_offsets(starts, order)
        update = RowUpdate.on(group.device, touched, requests)
        exchange = _Exchange(route, placed(Block.picking(asked), group.device), update)
        return Lookup(np.split(positions, np.cumsum([len(part) for part in nodes[:-1]])), wanted, asked, exchange)

    def forward(self, lookup: Lookup, added: Tensor | None) -> Tensor:
        route, own_rows, _ = lookup.exchange
        shape = route.buffer_rows, self.values.shape[1], self.device, self._in_transit
        values, gradients = scratch(*shape), scratch(*shape)
        (rows, answers), (gradient, self._gradients) = route.sides(values), route.sides(gradients)
        with torch.no_grad():
            aggregate_into(answers, own_rows, self.values, Finish(plus=added))
        route.move_rows(values, to_owners=False)

        def to_owners(total: Tensor) -> Tensor | None:
            gradient.copy_(total)
            route.move_rows(gradients, to_owners=True)
            return None if added is None else self._gradients

        # Autograd needs something to differentiate, even where nothing is added.
        upstream = torch.empty(0, requires_grad=True) if added is None else added
        return accumulating(_Fetched.apply(upstream, rows, to_owners), gradient.zero_())

    def gradient(self, lookup: Lookup) -> Tensor:
        assert lookup.own_rows is not None
        rows, share = upload(lookup.own_rows, self.device), 1 / self.ownership.group.size
        return torch.zeros_like(self.values).index_add_(0, rows, self._gradients.float() * share)

    def update(self, lookup: Lookup, step: int, rate: float, decay: float) -> None:
        share = 1 / self.ownership.group.size
        lookup.exchange.update.apply(self.values, self.state["row_moment"], self._gradients, rate, decay, share)


class _Fetched(torch.autograd.Function):
    """Rows from their owners. The backward pass takes their gradients home, and on to whatever was added there."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, rows: Tensor, to_owners: Callable[[Tensor], Tensor | None]) -> Tensor:
        ctx.to_owners = to_owners
        return rows.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        return ctx.to_owners(gradient), None, None
