"""The optimisers of `ops.updates`, which read the step's pace from the device so that a CUDA graph can hold them."""

import triton
import triton.language as tl
from torch import Tensor

from hclbr_dist.ops import updates
from hclbr_dist.ops.gpu import tiles
from hclbr_dist.ops.gpu.tiles import Value, looked_up, over_rows, own_rows, read, row_sums, write

BETA1, BETA2, EPSILON, ROW_BETA = map(tl.constexpr, (updates.BETA1, updates.BETA2, updates.EPSILON, updates.ROW_BETA))


def adam(tensors: tuple[Tensor, ...], pace: Tensor, decay: float) -> None:
    count = tensors[0].numel()
    _adam[(triton.cdiv(count, tiles.TILE),)](*tensors, pace, float(decay), count, tiles.TILE)


def update_rows(rows: Tensor, table: Tensor, *arguments: object) -> None:
    over_rows(_update_rows, len(rows), table.shape[1], rows, table, *arguments)


@triton.jit
def _adam(
    table: Value,
    gradient: Value,
    first: Value,
    second: Value,
    pace: Value,
    decay: Value,
    count: Value,
    TILE: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    real, size, floor = at < count, tl.load(pace + 2).to(tl.float32), tl.load(pace + 3).to(tl.float32)
    values = tl.load(table + at, real, 0.0)
    summed = tl.load(gradient + at, real, 0.0) + values * decay
    mean = tl.load(first + at, real, 0.0) * BETA1 + summed * (1 - BETA1)
    square = tl.load(second + at, real, 0.0) * BETA2 + summed * summed * (1 - BETA2)
    tl.store(table + at, values - mean * size / (tl.sqrt(square) + floor), real)
    tl.store(first + at, mean, real)
    tl.store(second + at, square, real)


@triton.jit(do_not_specialize=["count"])
def _update_rows(
    rows: Value,
    table: Value,
    state: Value,
    gradients: Value,
    lengths: Value,
    starts: Value,
    entries: Value,
    pace: Value,
    decay: Value,
    share: Value,
    count: Value,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    at, real = own_rows(count, ROWS)
    length = tl.load(lengths + at, real, 0).to(tl.int32)
    real = length > 0
    row, start = looked_up(rows, at, real).to(tl.int64), looked_up(starts, at, real)
    values = read(table, row, real, WIDTH, COLUMNS)
    summed, nth, most = values * (decay * length), 0, tl.max(length)
    while nth < most:
        summed += read(gradients, looked_up(entries, start + nth, nth < length), nth < length, WIDTH, COLUMNS)
        nth += 1
    summed *= share
    square = ROW_BETA * tl.load(state + 2 * row, real, 0.0) + (1 - ROW_BETA) * row_sums(summed * summed) / WIDTH
    weight = ROW_BETA * tl.load(state + 2 * row + 1, real, 0.0) + (1 - ROW_BETA)
    # Several threads read a row's state, and one writes it.
    tl.debug_barrier()
    tl.store(state + 2 * row, square, real)
    tl.store(state + 2 * row + 1, weight, real)
    rate = tl.load(pace + 1).to(tl.float32)
    write(table, row, real, values - summed * (rate / (tl.sqrt(square / weight) + EPSILON)), WIDTH)
