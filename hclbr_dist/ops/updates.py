"""Optimiser steps, each in one pass over the rows."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam as torch_adam

from hclbr_dist.ops.blocks import Bags
from hclbr_dist.ops.compiling import threaded
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.lanes import load, prefetch, records, root, store, total, zeros
from hclbr_dist.ops.memory import has_kernels, take, upload

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
# A row's own second moment forgets faster, since it is updated only when the row is touched.
ROW_BETA = 0.99
# Unused rows would decay into subnormal floats, which some processors handle many times slower.
ABOVE_SUBNORMAL = 1e-30
AHEAD, LANES = 8, 32


def adam(values: Tensor, gradient: Tensor, moments: list[Tensor], step: int, rate: float, decay: float) -> None:
    """Adam with weight decay, as in torch.optim, at its `step`-th update."""
    tensors = values, gradient.contiguous(), *moments
    if has_kernels(values.device) and values.numel() % LANES == 0:
        correction = math.sqrt(1 - BETA2**step)
        size, floor = rate * correction / (1 - BETA1**step), EPSILON * correction
        _adam(*(records(tensor, LANES) for tensor in tensors), size, floor, decay)
        return
    lists: Any = *([tensor] for tensor in tensors), [], [values.new_full((), step - 1)]
    settings: Any = {"beta1": BETA1, "beta2": BETA2, "lr": rate, "weight_decay": decay, "eps": EPSILON}
    torch_adam(*lists, **settings | {"fused": True, "amsgrad": False, "maximize": False})


class RowUpdate(NamedTuple):
    """Adam for some rows alone, with no first moment and one second moment a row. It can be planned ahead."""

    rows: Any
    # Each row's gradients: a CSR for the kernel, or else their sums and counts on the device.
    entries: Any

    @classmethod
    def on(cls, device: torch.device, rows: np.ndarray, entries: CSR) -> "RowUpdate":
        if has_kernels(device):
            return cls(rows, entries)
        counts = upload(entries.lengths.astype(np.float32), device)
        return cls(upload(rows.astype(int), device), (Bags.on(device, entries), counts))

    def apply(self, table: Tensor, state: Tensor, gradients: Tensor, rate: float, decay: float, share: float) -> None:
        """Every gradient brings its own weight decay, and their sum is scaled by `share`.

        `state` holds a row's second moment, and the weight of the updates behind it, which corrects its bias.
        """
        if isinstance(self.entries, CSR):
            arguments = records(table), records(state), state.numpy(), self.rows, *self.entries, records(gradients)
            _update_rows(*arguments, *map(np.float32, (rate, decay, share)))
            return
        at, (sums, counts) = self
        values = take(table, at)
        summed = sums(gradients.float()).addcmul_(counts[:, None], values, value=decay).mul_(share)
        squares = summed.square().mean(1)
        moments = take(state, at).lerp_(torch.stack([squares, torch.ones_like(squares)], 1), 1 - ROW_BETA)
        state.index_copy_(0, at, moments)
        values.addcdiv_(summed, (moments[:, :1] / moments[:, 1:]).sqrt() + EPSILON, value=-rate)
        table.index_copy_(0, at, values)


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
