"""Sparse matrix products, fused with message dropout, normalisation and a sum."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hclbr_dist.ops import aggregate_kernels as kernels
from hclbr_dist.ops import gpu
from hclbr_dist.ops.blocks import Block, Finish
from hclbr_dist.ops.edges import DeviceBlock
from hclbr_dist.ops.gradients import Gradient, accumulating
from hclbr_dist.ops.lanes import records
from hclbr_dist.ops.memory import scratch, to_device, upload, uses_numba, zeros

# A device holds these rows' edges and sums beside the output.
DEVICE_ROWS_AT_ONCE = 1 << 18
AnyBlock = Block | DeviceBlock
PLAIN = Finish()


def form_for(block: Block, device: torch.device) -> AnyBlock:
    """The block in the form that a device runs, still on the host."""
    return block if uses_numba(device) else DeviceBlock.of(block)


def picking(rows: np.ndarray, device: torch.device) -> AnyBlock:
    """The same for a block that only picks rows."""
    return Block.picking(rows) if uses_numba(device) else DeviceBlock(picks=torch.from_numpy(rows))


def aggregate(block: AnyBlock, source: Tensor, finish: Finish = PLAIN) -> Tensor:
    """finish(block @ source)."""
    if isinstance(block, Block):
        block = to_device(form_for(block, source.device), source.device)
    plus = None if finish.plus is None else accumulating(finish.plus)
    function = _Aggregate if isinstance(block, Block) else _DeviceAggregate
    return function.apply(accumulating(source), plus, block, finish)


def gather(matrix: Tensor, rows: Tensor | None = None, finish: Finish = PLAIN) -> Tensor:
    """finish(matrix[rows])."""
    if not uses_numba(matrix.device):
        return aggregate(DeviceBlock(picks=rows), matrix, finish)
    return aggregate(Block.picking(np.arange(len(matrix)) if rows is None else rows.numpy()), matrix, finish)


def unit_rows(matrix: Tensor) -> Tensor:
    return gather(matrix, finish=Finish(normalize=True))


def aggregate_into(out: Tensor, block: AnyBlock, source: Tensor, finish: Finish = PLAIN, first_column: int = 0) -> None:
    """`aggregate` with no gradient. `source` starts at `first_column`, and a row of `out` may be its own source."""
    if isinstance(block, DeviceBlock):
        gpu.aggregate.forward(block, source, finish, out)
    elif uses_numba(source.device):
        _forward(out, block, source, finish, first_column)
    else:
        for first in range(0, len(out), DEVICE_ROWS_AT_ONCE):
            rows = np.arange(first, stop := min(first + DEVICE_ROWS_AT_ONCE, len(out)))
            plus_rows = upload(rows, out.device) if finish.plus_rows is None else finish.plus_rows[first:stop]
            some = to_device(DeviceBlock.of(block.take(rows), first_column), out.device)
            gpu.aggregate.forward(some, source, finish._replace(plus_rows=plus_rows), out[first:stop])


def _plus_rows(finish: Finish, count: int) -> np.ndarray:
    if finish.plus is None or finish.plus_rows is None:
        return np.arange(0 if finish.plus is None else count, dtype=np.int32)
    return finish.plus_rows.numpy()


def _forward(out: Tensor, block: Block, source: Tensor, finish: Finish, first_column: int = 0) -> np.ndarray:
    """Returns the inverse norms."""
    inverse_norms = np.empty(len(out) if finish.normalize else 0, np.float32)
    product = *block.csr, block.row_scale, block.column_scale, first_column, records(source), *block.mask
    plus = records(out if finish.plus is None else finish.plus), _plus_rows(finish, len(out))
    kernels.forward(*product, inverse_norms, np.float32(finish.weight), *plus, records(out))
    return inverse_norms


class _Aggregate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, plus: Tensor | None, block: Block, finish: Finish) -> Tensor:
        out = (scratch if any(ctx.needs_input_grad) else zeros)(len(block.csr.starts), source.shape[1], source.device)
        ctx.gradient, inverse_norms = Gradient(out), _forward(out, block, source, finish)
        ctx.kept = block, inverse_norms, np.float32(finish.weight), _plus_rows(finish, len(out))
        ctx.save_for_backward(source, plus, out)
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, from_autograd: Tensor | None) -> tuple[None, ...]:
        (source, plus, out), (block, inverse_norms, weight, plus_rows) = ctx.saved_tensors, ctx.kept
        gradient = records(ctx.gradient.finish(from_autograd))
        added = (out, out) if plus is None else (plus, Gradient.of(plus).buffer())
        finishing = inverse_norms, weight, records(out), plus_rows, *map(records, added)
        kernels.through_rows(gradient, block.row_scale, *block.mask, *finishing)
        kernels.scatter(*block.csr, block.column_scale, gradient, records(Gradient.of(source).buffer()))
        return (None,) * 4


class _DeviceAggregate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, plus: Tensor | None, block: DeviceBlock, finish: Finish) -> Tensor:
        out, inverse_norms = gpu.aggregate.forward(block, source, finish)
        ctx.gradient, ctx.kept = Gradient(out), (block, finish, out.detach(), inverse_norms)
        ctx.gradients = [own if own is None else Gradient.of(own) for own in (source, plus)]
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, from_autograd: Tensor | None) -> tuple[None, ...]:
        gradients = ctx.gradient.finish(from_autograd), *(own and own.buffer() for own in ctx.gradients)
        gpu.aggregate.backward(*ctx.kept, *gradients)
        return (None,) * 4
