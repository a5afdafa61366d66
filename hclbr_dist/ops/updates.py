"""Optimiser steps, each in one pass over the rows."""

import math

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.optim.adam import adam as torch_adam

from hclbr_dist.ops.compiling import kernel
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.device_blocks import Bags
from hclbr_dist.ops.lanes import load, prefetch, records, root, store, thread_count, total, zeros
from hclbr_dist.ops.rows import has_kernels, take

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
# A row's own second moment forgets faster, since it is updated only when the row is touched.
ROW_BETA = 0.99
# Unused rows would decay into subnormal floats, which some processors handle many times slower.
ABOVE_SUBNORMAL = 1e-30
AHEAD = 8


def adam(table: Tensor, gradient: Tensor, moments: tuple[Tensor, Tensor], step: int, rate: float, decay: float) -> None:
    """Adam with weight decay, as in torch.optim, at its `step`-th update. The CPU kernel also zeroes `gradient`."""
    first, second = moments
    if has_kernels(table.device):
        correction = math.sqrt(1 - BETA2**step)
        size, floor = rate * correction / (1 - BETA1**step), EPSILON * correction
        _adam((*map(records, (table, gradient, first, second)), size, floor, decay), thread_count())
        return
    torch_adam(
        [table],
        [gradient],
        [first],
        [second],
        [],
        [table.new_full((), step - 1)],
        fused=True,
        amsgrad=False,
        beta1=BETA1,
        beta2=BETA2,
        lr=rate,
        weight_decay=decay,
        eps=EPSILON,
        maximize=False,
    )


def update_rows(
    table: Tensor,
    state: Tensor,
    rows: np.ndarray,
    entries: CSR,
    gradients: Tensor,
    rate: float,
    decay: float,
) -> None:
    """Adam for the touched rows alone, with no first moment and one second moment a row.

    `entries` lists each row's gradients. Every one brings its own weight decay. `state` holds a row's
    second moment, and the weight of the updates behind it, which corrects its bias.
    """
    arguments = records(table), records(state), state.numpy(), rows, *entries, records(gradients)
    _update_rows((*arguments, np.float32(rate), np.float32(decay)), thread_count())


def update_rows_with_torch(
    table: Tensor,
    state: Tensor,
    rows: Tensor,
    entries: Bags,
    counts: Tensor,
    gradients: Tensor,
    rate: float,
    decay: float,
) -> None:
    """The same on a device. `counts` has the lengths of the `entries`."""
    values, rows = take(table, rows), rows.long()
    slopes = entries.of(gradients.float()).addcmul_(counts[:, None], values, value=decay)
    squares = slopes.square().mean(1)
    moments = take(state, rows).lerp_(torch.stack([squares, torch.ones_like(squares)], 1), 1 - ROW_BETA)
    state.index_copy_(0, rows, moments)
    table.index_copy_(0, rows, values.addcdiv_(slopes, (moments[:, :1] / moments[:, 1:]).sqrt() + EPSILON, value=-rate))


@kernel
def _adam_rows(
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
        slope = load(gradient, row) + values * decay
        mean = load(first, row) * BETA1 + slope * (1 - BETA1) + ABOVE_SUBNORMAL
        square = load(second, row) * BETA2 + slope * slope * (1 - BETA2) + ABOVE_SUBNORMAL
        store(table, row, values - mean * size / (root(square) + floor))
        store(first, row, mean)
        store(second, row, square)
        store(gradient, row, zeros(gradient))


@kernel(parallel=True)
def _adam(arguments: tuple, threads: int) -> None:
    for thread in prange(threads):
        _adam_rows(*arguments, np.int64(thread), threads)


@kernel
def _update_some_rows(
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
    thread: int,
    threads: int,
) -> None:
    width, keep = total(zeros(table) + 1), np.float32(ROW_BETA)
    for at in range(len(rows) * thread // threads, len(rows) * (thread + 1) // threads):
        ahead, row = rows[min(at + AHEAD, len(rows) - 1)], rows[at]
        prefetch(table, ahead)
        prefetch(state_rows, ahead)
        values = load(table, row)
        slope = values * (decay * (ends[at] - starts[at]))
        for entry in range(starts[at], ends[at]):
            slope += load(gradients, entries[entry])
        square = keep * state[row, 0] + (np.float32(1) - keep) * total(slope * slope) / width
        weight = keep * state[row, 1] + (np.float32(1) - keep)
        state[row, 0], state[row, 1] = square, weight
        store(table, row, values - slope * (rate / (np.sqrt(square / weight) + np.float32(EPSILON))))


@kernel(parallel=True)
def _update_rows(arguments: tuple, threads: int) -> None:
    for thread in prange(threads):
        _update_some_rows(*arguments, np.int64(thread), threads)
