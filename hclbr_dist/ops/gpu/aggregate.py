"""Sparse products over lists of edges, and the dropout, normalisation and sum that follow them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hclbr_dist.ops import aggregate_kernels, lanes
from hclbr_dist.ops.blocks import Finish
from hclbr_dist.ops.edges import DeviceBlock, Edges
from hclbr_dist.ops.gpu.tiles import Value, add, looked_up, over_rows, own_rows, read, row_sums, tile_for, write

# The work is divided by edges and not by rows, so a hub holds nothing up. Each row of a tile walks this many.
WALK = 8
MOST_PROGRAMS = 4096
SMALLEST_NORM, LANE_STEP = tl.constexpr(aggregate_kernels.SMALLEST_NORM), tl.constexpr(lanes.LANE_STEP)
(SHIFT_1, FACTOR_1), (SHIFT_2, FACTOR_2) = (map(tl.constexpr, pair) for pair in lanes.LANE_MIXER)


def add_product(out: Tensor, edges: Edges, source: Tensor) -> None:
    tile = tile_for(out.shape[1])
    if programs := min(triton.cdiv(len(edges.rows), tile["ROWS"] * WALK), MOST_PROGRAMS):
        _add_product[(programs,)](out, source, *edges, WALK, **tile)


def forward(block: DeviceBlock, source: Tensor, finish: Finish, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The result, in `out` if that is given, and the inverse norms."""
    count, width, source = block.row_count(source), source.shape[1], source.contiguous()
    if block.edges:
        add_product(sums := source.new_zeros(count, width, dtype=torch.float32), block.edges, source)
        source, out = sums, sums if out is None else out
    out = source.new_empty(count, width) if out is None else out
    inverse_norms = out.new_empty(count * finish.normalize, dtype=torch.float32)
    over_rows(_finish, count, width, out, source, *block[1:], *_finishing(finish, inverse_norms))
    return out, inverse_norms


def backward(
    block: DeviceBlock,
    finish: Finish,
    out: Tensor,
    inverse_norms: Tensor,
    gradient: Tensor,
    source_gradient: Tensor,
    plus_gradient: Tensor | None,
) -> None:
    gradients = gradient, None if block.edges else source_gradient, plus_gradient
    over_rows(_through_rows, *out.shape, out, *gradients, *block[1:], *_finishing(finish, inverse_norms))
    if block.edges:
        add_product(source_gradient, block.edges.transposed(), gradient)


def _finishing(finish: Finish, inverse_norms: Tensor) -> tuple[object, ...]:
    plus = None if finish.plus is None else finish.plus.contiguous()
    return inverse_norms if finish.normalize else None, float(finish.weight), plus, finish.plus_rows


@triton.jit
def _add_product(
    out: Value,
    source: Value,
    rows: Value,
    columns: Value,
    weights: Value,
    edge_count: Value,
    WALK: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    count, first = tl.load(edge_count), tl.program_id(0) * ROWS * WALK
    while first < count:
        edge = first + tl.arange(0, ROWS)[:, None] * WALK
        row, sums = tl.load(rows + edge, edge < count, 0), tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in tl.static_range(WALK):
            real = edge + step < count
            column, weight = tl.load(columns + edge + step, real, 0), tl.load(weights + edge + step, real, 0.0)
            following = tl.load(rows + edge + step + 1, (edge + step + 1 < count) & (step + 1 < WALK), -1)
            sums += weight * read(source, column, real, WIDTH, COLUMNS)
            add(out, row, real & (following != row), sums, WIDTH)
            sums, row = tl.where(following == row, sums, 0.0), following
        first += tl.num_programs(0) * ROWS * WALK


@triton.jit
def _live_rows(live: Value, count: Value, ROWS: tl.constexpr) -> Value:
    rows, real = own_rows(count, ROWS)
    if live is not None:
        real &= tl.load(live + rows, real, 0) != 0
    return rows, real


@triton.jit
def _masked(values: Value, keys: Value, threshold: tl.constexpr, rows: Value, real: Value) -> Value:
    """The same hash as `lanes.masked`."""
    if keys is not None:
        columns = tl.arange(0, values.shape[1])[None, :].to(tl.uint32) * LANE_STEP & 0x7FFFFFFF
        bits = tl.load(keys + rows, real, 0).to(tl.uint32, bitcast=True) + columns
        bits = (bits ^ bits >> SHIFT_1) * FACTOR_1
        bits = (bits ^ bits >> SHIFT_2) * FACTOR_2
        values = tl.where(bits.to(tl.int64) >= threshold, values, 0.0)
    return values


@triton.jit(do_not_specialize=["count"])
def _finish(
    out: Value,
    source: Value,
    picks: Value,
    live: Value,
    mask_keys: Value,
    mask_threshold: tl.constexpr,
    inverse_norms: Value,
    weight: Value,
    plus: Value,
    plus_rows: Value,
    count: Value,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, real = _live_rows(live, count, ROWS)
    values = read(source, looked_up(picks, rows, real), real, WIDTH, COLUMNS)
    values = _masked(values, mask_keys, mask_threshold, rows, real)
    if inverse_norms is not None:
        norms = tl.sqrt(row_sums(values * values))
        inverses = tl.where(norms > SMALLEST_NORM, 1 / tl.maximum(norms, SMALLEST_NORM), 0.0)
        tl.store(inverse_norms + rows, inverses, real)
        values *= inverses
    values *= weight
    if plus is not None:
        values += read(plus, looked_up(plus_rows, rows, real), real, WIDTH, COLUMNS)
    write(out, rows, real, values, WIDTH)


@triton.jit(do_not_specialize=["count"])
def _through_rows(
    out: Value,
    gradient: Value,
    picked_gradient: Value,
    plus_gradient: Value,
    picks: Value,
    live: Value,
    mask_keys: Value,
    mask_threshold: tl.constexpr,
    inverse_norms: Value,
    weight: Value,
    plus: Value,
    plus_rows: Value,
    count: Value,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Turn the output's gradient into that of each row's plain sum, or add it to that of the rows it picked."""
    rows, real = _live_rows(live, count, ROWS)
    values = read(gradient, rows, real, WIDTH, COLUMNS)
    # Padding has no gradient, and all of it would queue at one row.
    real &= row_sums(tl.abs(values)) != 0
    if plus is not None:
        add(plus_gradient, looked_up(plus_rows, rows, real), real, values, WIDTH)
    if inverse_norms is not None:
        unit = read(out, rows, real, WIDTH, COLUMNS)
        if plus is not None:
            unit -= read(plus, looked_up(plus_rows, rows, real), real, WIDTH, COLUMNS)
        values -= unit * (row_sums(unit * values) / (weight * weight))
        values *= tl.load(inverse_norms + rows, real, 0.0)
    values = _masked(values, mask_keys, mask_threshold, rows, real) * weight
    if picked_gradient is None:
        write(gradient, rows, real, values, WIDTH)
    else:
        add(picked_gradient, looked_up(picks, rows, real), real, values, WIDTH)
