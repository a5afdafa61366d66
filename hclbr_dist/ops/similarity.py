"""Dot products between rows: of given pairs, and summed over all pairs as InfoNCE needs."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hclbr_common.compiling import kernel
from hclbr_dist.ops.compiling import thread_count, threaded
from hclbr_dist.ops.gradients import Gradient, accumulating
from hclbr_dist.ops.lanes import load, power_of_two, records, store, total, zeros
from hclbr_dist.ops.memory import has_kernels, scratch, take

# Products are padded to a multiple of this: oneDNN compiles a kernel for every new shape.
TILE = 64


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def pair_dots(left: Tensor, first: Tensor, right: Tensor, second: Tensor) -> Tensor:
    """left[i] · right[j] for each i in `first` and the j beside it in `second`."""
    if not has_kernels(left.device):
        return (take(left, first) * take(right, second)).sum(1)
    return _PairDots.apply(accumulating(left), accumulating(right), first.numpy(), second.numpy())


def exp_sums(
    left: Tensor,
    first: Tensor,
    right: Tensor,
    second: Tensor,
    temperature: float,
    dtype: torch.dtype,
    excluded: Tensor | None = None,
    weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The row and column sums of exp(left[first] @ right[second].T / temperature), less the `excluded` entries.

    Rows have at most unit length, so nothing overflows. The products are taken in `dtype`. In a square matrix,
    rows and columns may count with `weights`.
    """
    if has_kernels(left.device) and weights is None:
        rows = first.numpy(), second.numpy()
        return _ExpSums.apply(accumulating(left), accumulating(right), rows, temperature, dtype, excluded)
    logits = ((take(left, first) / temperature).to(dtype) @ take(right, second).to(dtype).T).to(left.dtype)
    terms = (logits if excluded is None else logits.masked_fill(excluded, -math.inf)).exp()
    return (terms.sum(1), terms.sum(0)) if weights is None else (terms @ weights, weights @ terms)


class _PairDots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, first: np.ndarray, second: np.ndarray) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.rows = first, second
        return torch.from_numpy(_dots(records(left), records(right), first, second))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        (left, right), (first, second), weights = ctx.saved_tensors, ctx.rows, gradient.contiguous().numpy()
        _add_rows(records(right), second, weights, records(Gradient.of(left).buffer()), first)
        _add_rows(records(left), first, weights, records(Gradient.of(right).buffer()), second)
        return (None,) * 4


class _ExpSums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, left: Tensor, right: Tensor, rows: Any, temperature: float, dtype: Any, excluded: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        threads, operands = thread_count(), []
        for matrix, own in zip((left, right), rows, strict=True):
            operands.append(scratch(-(-len(own) // TILE) * TILE, left.shape[1], left.device, dtype))
            _pad(records(matrix), own, records(operands[-1]))
        terms = scratch(len(operands[0]), len(operands[1]), left.device, dtype)
        torch.mm(operands[0], operands[1].T, out=terms)

        row_sums, column_sums = torch.empty(len(rows[0])), torch.zeros(threads, terms.shape[1])
        # 1 in bfloat16 for each entry that counts, in one row for all or in a row for each.
        counted = np.zeros((1 if excluded is None else len(excluded), terms.shape[1]), np.uint16)
        np.multiply(excluded is None or ~excluded.numpy(), np.uint16(0x3F80), out=counted[:, : len(rows[1])])
        scale = np.float32(math.log2(math.e) / temperature)
        tiles = records(terms, TILE), records(torch.from_numpy(counted), TILE), scale
        _exponentiate(*tiles, row_sums.numpy(), records(column_sums, TILE))
        ctx.kept = (Gradient.of(left), Gradient.of(right)), rows, operands, terms, temperature
        return row_sums, column_sums.sum(0)[: len(rows[1])]

    @staticmethod
    def backward(ctx: Any, row_gradient: Tensor, column_gradient: Tensor) -> tuple[None, ...]:
        (gradients, rows, operands, terms, temperature), ctx.kept = ctx.kept, None
        padded = torch.zeros(terms.shape[1])
        padded[: len(column_gradient)] = column_gradient
        _weigh(records(terms, TILE), row_gradient.contiguous().numpy(), records(padded, TILE))
        for gradient, own, added in zip(gradients, rows, (terms @ operands[1], terms.T @ operands[0]), strict=True):
            weights = np.full(len(own), 1 / temperature, np.float32)
            _add_rows(records(added), np.arange(len(own), dtype=np.int32), weights, records(gradient.buffer()), own)
        return (None,) * 6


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


@threaded
def _exponentiate(
    terms: np.ndarray,
    counted: np.ndarray,
    scale: np.float32,
    row_sums: np.ndarray,
    column_sums: np.ndarray,
    thread: int,
    threads: int,
) -> None:
    tiles = len(column_sums) // threads
    stride = tiles if len(counted) > tiles else 0
    for row in range(len(row_sums) * thread // threads, len(row_sums) * (thread + 1) // threads):
        running = zeros(terms)
        for tile in range(tiles):
            values = power_of_two(load(terms, row * tiles + tile) * scale) * load(counted, row * stride + tile)
            store(terms, row * tiles + tile, values)
            store(column_sums, thread * tiles + tile, load(column_sums, thread * tiles + tile) + values)
            running += values
        row_sums[row] = total(running)


@threaded
def _weigh(terms: np.ndarray, row_gradient: np.ndarray, column_gradient: np.ndarray, thread: int, threads: int) -> None:
    tiles = len(column_gradient)
    for row in range(len(row_gradient) * thread // threads, len(row_gradient) * (thread + 1) // threads):
        for tile in range(tiles):
            at = row * tiles + tile
            store(terms, at, load(terms, at) * (load(column_gradient, tile) + row_gradient[row]))
