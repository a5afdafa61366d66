"""Optimiser steps, each in one pass over the rows."""

import math

import numpy as np
import torch
from numba import prange
from torch import Tensor

from hclbr_dist.ops.aggregate import Block
from hclbr_dist.ops.lanes import kernel, load, prefetch, records, root, store, thread_count, total, zeros
from hclbr_dist.ops.lists import Lists
from hclbr_dist.ops.rows import Rows, on_device

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
# A row's own second moment forgets faster, since it is updated only when the row is touched.
ROW_BETA = 0.99
# Unused rows would decay into subnormal floats, which some processors handle many times slower.
ABOVE_SUBNORMAL = 1e-30
AHEAD = 8


def adam(table: Tensor, gradient: Tensor, moments: tuple[Tensor, Tensor], step: int, rate: float, decay: float) -> None:
    """Adam with weight decay, as in torch.optim, at its `step`-th update. Leaves `gradient` zeroed."""
    first, second = moments
    correction = math.sqrt(1 - BETA2**step)
    size, floor = rate * correction / (1 - BETA1**step), EPSILON * correction
    if table.device.type == "cpu":
        _adam((*map(records, (table, gradient, first, second)), size, floor, decay), thread_count())
        return
    adam_with_torch(table, gradient, moments, size, floor, decay)


def adam_with_torch(
    table: Tensor, gradient: Tensor, moments: tuple[Tensor, Tensor], size: float, floor: float, decay: float
) -> None:
    gradient.add_(table, alpha=decay)
    moments[0].lerp_(gradient, 1 - BETA1)
    moments[1].mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)
    table.addcdiv_(moments[0], moments[1].sqrt().add_(floor), value=-size)
    gradient.zero_()


def update_rows(
    table: Tensor,
    state: Tensor,
    rows: np.ndarray,
    entries: Lists,
    gradients: Tensor,
    rate: float,
    decay: float,
) -> None:
    """Adam for the touched rows alone, with no first moment and one second moment a row.

    `entries` lists each row's gradients. Every one brings its own weight decay. `state` holds a row's
    second moment, and the weight of the updates behind it, which corrects its bias.
    """
    if table.device.type == "cpu":
        arguments = records(table), records(state), state.numpy(), rows, *entries, records(gradients)
        _update_rows((*arguments, np.float32(rate), np.float32(decay)), thread_count())
        return
    update_rows_with_torch(table, state, rows, entries, gradients, rate, decay)


def update_rows_with_torch(
    table: Tensor,
    state: Tensor,
    rows: np.ndarray,
    entries: Lists,
    gradients: Tensor,
    rate: float,
    decay: float,
) -> None:
    at = on_device(rows, table)
    slopes = Block(entries).aggregate(Rows(gradients.float())).values
    slopes += decay * on_device(entries.lengths, table)[:, None] * table[at]
    squares = slopes.square().mean(1)
    moments = state[at].lerp(torch.stack([squares, torch.ones_like(squares)], 1), 1 - ROW_BETA)
    state[at] = moments
    table[at] -= rate * slopes / ((moments[:, :1] / moments[:, 1:]).sqrt() + EPSILON)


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
