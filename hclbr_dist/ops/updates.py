"""Optimiser steps, each in one pass over the rows."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam as torch_adam

from hclbr_dist.ops import gpu
from hclbr_dist.ops.blocks import Block
from hclbr_dist.ops.compiling import threaded
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.lanes import load, prefetch, records, root, store, total, zeros
from hclbr_dist.ops.memory import uses_numba

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
# A row's own second moment forgets faster, since it is updated only when the row is touched.
ROW_BETA = 0.99
# Unused rows would decay into subnormal floats, which some processors handle many times slower.
ABOVE_SUBNORMAL = 1e-30
AHEAD, LANES = 8, 32


def pace_of(step: int, rate: float) -> Tensor:
    """What changes from one update to the next: the step, counted from 1, the rate, and Adam's step size and floor."""
    correction = math.sqrt(1 - BETA2**step)
    return torch.from_numpy(np.array([step, rate, rate * correction / (1 - BETA1**step), EPSILON * correction]))


def adam(values: Tensor, gradient: Tensor, moments: list[Tensor], pace: Tensor, decay: float) -> None:
    """Adam with weight decay, as in torch.optim."""
    tensors = values, gradient.contiguous(), *moments
    if not uses_numba(values.device):
        return gpu.updates.adam(tensors, pace, decay)
    step, rate, size, floor = pace.tolist()
    if values.numel() % LANES == 0:
        return _adam(*(records(tensor, LANES) for tensor in tensors), size, floor, decay)
    lists: Any = *([tensor] for tensor in tensors), [], [values.new_full((), step - 1)]
    settings: Any = {"beta1": BETA1, "beta2": BETA2, "lr": rate, "weight_decay": decay, "eps": EPSILON}
    torch_adam(*lists, **settings | {"fused": True, "amsgrad": False, "maximize": False})


class RowUpdate(NamedTuple):
    """Adam for some rows alone, with no first moment and one second moment a row. It can be planned ahead."""

    rows: Any
    # Each row's gradients: a CSR for a CPU, and for a GPU their count, their start, and which they are.
    entries: Any

    @classmethod
    def on(cls, device: torch.device, rows: np.ndarray, entries: CSR | None) -> "RowUpdate":
        """Without `entries`, each row has one gradient, in order."""
        if uses_numba(device):
            return cls(rows, entries or Block.picking(np.arange(len(rows), dtype=np.int32)).csr)
        if not entries:
            return cls(torch.from_numpy(rows), [torch.from_numpy(np.ones(len(rows), np.int8)), None, None])
        return cls(torch.from_numpy(rows), [*map(torch.from_numpy, (entries.lengths, entries.starts, entries.values))])

    def apply(self, table: Tensor, state: Tensor, gradients: Tensor, pace: Tensor, decay: float, share: float) -> None:
        """Every gradient brings its own weight decay, and their sum is scaled by `share`.

        `state` holds a row's second moment, and the weight of the updates behind it, which corrects its bias.
        """
        if isinstance(self.entries, CSR):
            arguments = records(table), records(state), state.numpy(), self.rows, *self.entries, records(gradients)
            _update_rows(*arguments, *map(np.float32, (pace[1].item(), decay, share)))
        else:
            gpu.updates.update_rows(self.rows, table, state, gradients, *self.entries, pace, float(decay), share)


@threaded
def _adam(
    table: np.ndarray,
    gradient: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    size: float,
    floor: float,
    decay: float,
    thread: int,
    threads: int,
) -> None:
    for row in range(len(table) * thread // threads, len(table) * (thread + 1) // threads):
        values = load(table, row)
        summed = load(gradient, row) + values * decay
        mean = load(first, row) * BETA1 + summed * (1 - BETA1) + ABOVE_SUBNORMAL
        square = load(second, row) * BETA2 + summed * summed * (1 - BETA2) + ABOVE_SUBNORMAL
        store(table, row, values - mean * size / (root(square) + floor))
        store(first, row, mean)
        store(second, row, square)


@threaded
def _update_rows(
    table: np.ndarray,
    state_rows: np.ndarray,
    state: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    entries: np.ndarray,
    gradients: np.ndarray,
    rate: np.float32,
    decay: np.float32,
    share: np.float32,
    thread: int,
    threads: int,
) -> None:
    width, keep = total(zeros(table) + 1), np.float32(ROW_BETA)
    for at in range(len(rows) * thread // threads, len(rows) * (thread + 1) // threads):
        ahead, row = rows[min(at + AHEAD, len(rows) - 1)], rows[at]
        prefetch(table, ahead)
        prefetch(state_rows, ahead)
        values = load(table, row)
        summed = values * (decay * (ends[at] - starts[at]))
        for entry in range(starts[at], ends[at]):
            summed += load(gradients, entries[entry])
        summed *= share
        square = keep * state[row, 0] + (np.float32(1) - keep) * total(summed * summed) / width
        weight = keep * state[row, 1] + (np.float32(1) - keep)
        state[row, 0], state[row, 1] = square, weight
        store(table, row, values - summed * (rate / (np.sqrt(square / weight) + np.float32(EPSILON))))
