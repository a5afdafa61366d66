"""Dot products of given pairs, and InfoNCE's sums over all pairs, whose matrix is never stored."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hclbr_dist.ops.gpu.tiles import Value, add, looked_up, over_rows, own_rows, read, row_sums
from hclbr_dist.ops.gradients import Gradient

# A program's share of the pairs is a square of this side, and it takes so many columns of their rows at a time.
SIDE, DEPTH = 64, 64
LOG2_E = tl.constexpr(math.log2(math.e))


class PairDots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, first: Tensor, second: Tensor) -> Tensor:
        ctx.kept = (left.contiguous().detach(), right.contiguous().detach(), first, second)
        ctx.gradients = Gradient.of(left), Gradient.of(right)
        over_rows(_dots, len(first), left.shape[1], *ctx.kept, dots := left.new_empty(len(first)))
        return dots

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        arguments = *ctx.kept, *(own.buffer() for own in ctx.gradients), gradient, gradient.stride(0)
        over_rows(_through_dots, len(gradient), ctx.kept[0].shape[1], *arguments)
        return (None,) * 4


class ExpSums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, left: Tensor, right: Tensor, rows: Any, temperature: float, dtype: Any, *counted: Tensor | None
    ) -> tuple[Tensor, ...]:
        """`counted` is the `excluded` and the `weights` of `exp_sums`."""
        sizes, matrices = [len(own) for own in rows], (left.contiguous().detach(), right.contiguous().detach())
        shape = dtype == torch.bfloat16, left.shape[1], DEPTH, SIDE
        ctx.kept, ctx.grid = (*matrices, *rows, *sizes, *counted, 1 / temperature, *shape), _grid(sizes)
        ctx.gradients = Gradient.of(left), Gradient.of(right)
        ctx.set_materialize_grads(False)
        _exp_sums[ctx.grid](*(sums := left.new_zeros(sum(sizes)).split(sizes)), None, None, *ctx.kept)
        return sums

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        given = (None if own is None else own.contiguous() for own in gradients)
        _exp_sums[ctx.grid](*given, *(own.buffer() for own in ctx.gradients), *ctx.kept)
        return (None,) * 7


def _grid(sizes: list[int]) -> tuple[int, ...]:
    return tuple(triton.cdiv(size, SIDE) for size in sizes)


@triton.jit(do_not_specialize=["count"])
def _dots(
    left: Value,
    right: Value,
    first: Value,
    second: Value,
    dots: Value,
    count: Value,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    pairs, real = own_rows(count, ROWS)
    own = read(left, looked_up(first, pairs, real), real, WIDTH, COLUMNS)
    tl.store(dots + pairs, row_sums(own * read(right, looked_up(second, pairs, real), real, WIDTH, COLUMNS)), real)


@triton.jit(do_not_specialize=["stride", "count"])
def _through_dots(
    left: Value,
    right: Value,
    first: Value,
    second: Value,
    left_gradient: Value,
    right_gradient: Value,
    gradient: Value,
    stride: Value,
    count: Value,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    pairs, real = own_rows(count, ROWS)
    weights = tl.load(gradient + pairs * stride, real, 0.0)
    one, other, real = looked_up(first, pairs, real), looked_up(second, pairs, real), real & (weights != 0)
    to_left, to_right = read(right, other, real, WIDTH, COLUMNS), read(left, one, real, WIDTH, COLUMNS)
    add(left_gradient, one, real, weights * to_left, WIDTH)
    add(right_gradient, other, real, weights * to_right, WIDTH)


@triton.jit
def product(left: Value, right: Value, BFLOAT16: tl.constexpr) -> Value:
    """Three TF32 products make up one that is as exact as float32's."""
    if BFLOAT16:
        result = tl.dot(left.to(tl.bfloat16), right.to(tl.bfloat16))
    else:
        result = tl.dot(left, right, input_precision="tf32x3")
    return result


@triton.jit
def part(matrix: Value, rows: Value, real: Value, start: Value, WIDTH: tl.constexpr, DEPTH: tl.constexpr) -> Value:
    columns = start + tl.arange(0, DEPTH)[None, :]
    return matrix + rows.to(tl.int64)[:, None] * WIDTH + columns, real[:, None] & (columns < WIDTH)


@triton.jit
def read_part(matrix: Value, rows: Value, real: Value, start: Value, WIDTH: tl.constexpr, DEPTH: tl.constexpr) -> Value:
    places, inside = part(matrix, rows, real, start, WIDTH, DEPTH)
    return tl.load(places, inside, 0.0)


@triton.jit(do_not_specialize=["row_count", "column_count"])
def _exp_sums(
    of_rows: Value,
    of_columns: Value,
    left_gradient: Value,
    right_gradient: Value,
    left: Value,
    right: Value,
    first: Value,
    second: Value,
    row_count: Value,
    column_count: Value,
    excluded: Value,
    weights: Value,
    scale: Value,
    BFLOAT16: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """Add to the sums `of_rows` and `of_columns`. With gradients to add to, those two hold the sums' gradients."""
    i, j = tl.program_id(0) * SIDE + tl.arange(0, SIDE), tl.program_id(1) * SIDE + tl.arange(0, SIDE)
    real_i, real_j = i < row_count, j < column_count
    one, other = tl.load(first + i, real_i, 0), tl.load(second + j, real_j, 0)
    counts_i, counts_j = real_i, real_j
    if weights is not None:
        counts_i, counts_j = tl.load(weights + i, real_i, 0.0) > 0, tl.load(weights + j, real_j, 0.0) > 0
    terms = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        theirs = read_part(right, other, real_j, start, WIDTH, DEPTH)
        terms += product(read_part(left, one, real_i, start, WIDTH, DEPTH), tl.trans(theirs), BFLOAT16)
    terms = tl.exp2(terms * (scale * LOG2_E))
    if excluded is not None:
        flags = excluded + i[:, None].to(tl.int64) * column_count + j[None, :]
        terms = tl.where(tl.load(flags, real_i[:, None] & real_j[None, :], 0) != 0, 0.0, terms)

    if left_gradient is None:
        # Padding counts in its own sum, whose logarithm then stays finite.
        own = (i[:, None] == j[None, :]) & real_i[:, None] & real_j[None, :]
        tl.atomic_add(of_rows + i, tl.sum(tl.where(counts_j[None, :] | own, terms, 0.0), 1), real_i, sem="relaxed")
        tl.atomic_add(of_columns + j, tl.sum(tl.where(counts_i[:, None] | own, terms, 0.0), 0), real_j, sem="relaxed")
    else:
        pulls = tl.zeros((SIDE, SIDE), tl.float32)
        if of_rows is not None:
            pulls += tl.where(counts_j[None, :], tl.load(of_rows + i, real_i, 0.0)[:, None], 0.0)
        if of_columns is not None:
            pulls += tl.where(counts_i[:, None], tl.load(of_columns + j, real_j, 0.0)[None, :], 0.0)
        terms *= pulls * scale
        for start in range(0, WIDTH, DEPTH):
            places, inside = part(left_gradient, one, real_i, start, WIDTH, DEPTH)
            pulled = product(terms, read_part(right, other, real_j, start, WIDTH, DEPTH), BFLOAT16)
            tl.atomic_add(places, pulled, inside, sem="relaxed")
            places, inside = part(right_gradient, other, real_j, start, WIDTH, DEPTH)
            pulled = product(tl.trans(terms), read_part(left, one, real_i, start, WIDTH, DEPTH), BFLOAT16)
            tl.atomic_add(places, pulled, inside, sem="relaxed")
