"""Dot products between rows: of given pairs, and summed over all pairs as InfoNCE needs."""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from hclbr_dist.ops.compiling import kernel
from hclbr_dist.ops.lanes import load, power_of_two, records, store, thread_count, total, zeros
from hclbr_dist.ops.rows import Indices, Picked, Rows, as_tensor, empty, take

# Products are padded to a multiple of this: oneDNN compiles a kernel for every new shape.
TILE = 64
Pairs = tuple[Indices, Indices]


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu._is_avx512_bf16_supported, torch.cpu._is_amx_tile_supported
    return any(supported() for supported in capabilities)


def pair_dots(left: Rows, right: Rows, pairs: Pairs) -> Tensor:
    """left[i] · right[j] for each pair (i, j)."""
    if left.gradient is None:
        return (take(left.values, pairs[0]) * take(right.values, pairs[1])).sum(1)
    return _PairDots.apply(left.values, right.values, left, right, pairs)


def exp_sums(
    left: Picked,
    right: Picked,
    temperature: float,
    dtype: torch.dtype,
    excluded: Pairs | Tensor | None = None,
    counted: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The row and column sums of exp(left @ right.T / temperature), without the `excluded` entries.

    Rows have at most unit length, so nothing overflows. The products are taken in `dtype`. The torch form also
    takes `excluded` as a mask, and for a square matrix, the weights with which rows and columns are `counted`.
    """
    if left.matrix.gradient is None:
        first, second = (take(side.matrix.values, side.rows) for side in (left, right))
        logits = ((first / temperature).to(dtype) @ second.to(dtype).T).to(first.dtype)
        if isinstance(excluded, Tensor):
            logits = logits.masked_fill(excluded, -math.inf)
        elif excluded:
            rows, columns = (as_tensor(at, logits.device) for at in excluded)
            logits = logits.flatten().index_fill(0, rows * logits.shape[1] + columns, -math.inf).view_as(logits)
        terms = logits.exp()
        return (terms.sum(1), terms.sum(0)) if counted is None else (terms @ counted, counted @ terms)
    return _ExpSums.apply(left.matrix.values, right.matrix.values, left, right, temperature, dtype, excluded)


class _PairDots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, left: Rows, right: Rows, pairs: Pairs) -> Tensor:
        ctx.kept = left, right, pairs
        return torch.from_numpy(_dots(records(first), records(second), *pairs))

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[None, ...]:
        left, right, (first, second) = ctx.kept
        weights = slopes.contiguous().numpy()
        _add_rows(records(right.values), second, weights, records(left.gradient.buffer()), first)
        _add_rows(records(left.values), first, weights, records(right.gradient.buffer()), second)
        return (None,) * 5


class _ExpSums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        first: Tensor,
        _: Tensor,
        left: Picked,
        right: Picked,
        temperature: float,
        dtype: torch.dtype,
        excluded: Pairs | None,
    ) -> tuple[Tensor, Tensor]:
        assert left.matrix.gradient
        workspace, threads = left.matrix.gradient.workspace, thread_count()
        operands = []
        for side in (left, right):
            operands.append(empty(workspace, -(-len(side.rows) // TILE) * TILE, first.shape[1], dtype))
            _pad(records(side.matrix.values), side.rows, records(operands[-1]))
        terms = empty(workspace, len(operands[0]), len(operands[1]), dtype)
        torch.mm(operands[0], operands[1].T, out=terms)

        row_sums, column_sums = torch.empty(len(left.rows)), torch.zeros(threads, terms.shape[1])
        counted = (torch.arange(terms.shape[1]) < len(right.rows)).float()
        scale = np.float32(math.log2(math.e) / temperature)
        tiles = records(terms, TILE), records(counted, TILE), scale
        _exponentiate((*tiles, row_sums.numpy(), records(column_sums, TILE)), threads)
        column_sums = column_sums.sum(0)[: len(right.rows)]
        if excluded and len(excluded[0]):
            # Summing again, where subtracting could cancel to below zero.
            terms[torch.from_numpy(excluded[0]), torch.from_numpy(excluded[1])] = 0
            kept = terms[: len(left.rows), : len(right.rows)]
            row_sums, column_sums = kept.sum(1).float(), kept.sum(0).float()
        ctx.kept = left, right, operands, terms, temperature
        return row_sums, column_sums

    @staticmethod
    def backward(ctx: Any, row_slopes: Tensor, column_slopes: Tensor) -> tuple[None, ...]:
        left, right, operands, terms, temperature = ctx.kept
        padded = torch.zeros(terms.shape[1])
        padded[: len(right.rows)] = column_slopes
        _weigh((records(terms, TILE), row_slopes.contiguous().numpy(), records(padded, TILE)), thread_count())
        for side, slopes in ((left, terms @ operands[1]), (right, terms.T @ operands[0])):
            rows = np.arange(len(side.rows), dtype=np.int32)
            weights = np.full(len(rows), 1 / temperature, np.float32)
            _add_rows(records(slopes), rows, weights, records(side.matrix.gradient.buffer()), side.rows)
        return (None,) * 7


@kernel
def _dots(left: np.ndarray, right: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    dots = np.empty(len(first), np.float32)
    for pair in range(len(first)):
        dots[pair] = total(load(left, first[pair]) * load(right, second[pair]))
    return dots


@kernel
def _add_rows(source: np.ndarray, rows: np.ndarray, weights: np.ndarray, out: np.ndarray, to: np.ndarray) -> None:
    for at in range(len(rows)):
        store(out, to[at], load(out, to[at]) + load(source, rows[at]) * weights[at])


@kernel
def _pad(source: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for at in range(len(out)):
        store(out, at, load(source, rows[at]) if at < len(rows) else zeros(out))


@kernel
def _exponentiate_rows(
    terms: np.ndarray,
    counted: np.ndarray,
    scale: np.float32,
    row_sums: np.ndarray,
    column_sums: np.ndarray,
    thread: int,
    threads: int,
) -> None:
    tiles = len(counted)
    for row in range(len(row_sums) * thread // threads, len(row_sums) * (thread + 1) // threads):
        running = zeros(terms)
        for tile in range(tiles):
            values = power_of_two(load(terms, row * tiles + tile) * scale) * load(counted, tile)
            store(terms, row * tiles + tile, values)
            store(column_sums, thread * tiles + tile, load(column_sums, thread * tiles + tile) + values)
            running += values
        row_sums[row] = total(running)


@kernel(parallel=True)
def _exponentiate(arguments: tuple, threads: int) -> None:
    for thread in prange(threads):
        _exponentiate_rows(*arguments, np.int64(thread), threads)


@kernel
def _weigh_rows(
    terms: np.ndarray, row_slopes: np.ndarray, column_slopes: np.ndarray, thread: int, threads: int
) -> None:
    tiles = len(column_slopes)
    for row in range(len(row_slopes) * thread // threads, len(row_slopes) * (thread + 1) // threads):
        for tile in range(tiles):
            at = row * tiles + tile
            store(terms, at, load(terms, at) * (load(column_slopes, tile) + row_slopes[row]))


@kernel(parallel=True)
def _weigh(arguments: tuple, threads: int) -> None:
    for thread in prange(threads):
        _weigh_rows(*arguments, np.int64(thread), threads)
