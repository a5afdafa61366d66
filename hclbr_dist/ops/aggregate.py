"""Sparse matrix products, fused with message dropout, normalisation and a sum."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hclbr_dist.ops import aggregate_kernels as kernels
from hclbr_dist.ops.blocks import Block, TorchBlock
from hclbr_dist.ops.gradients import Gradient, accumulating
from hclbr_dist.ops.lanes import records
from hclbr_dist.ops.memory import has_kernels, scratch, take, upload, zeros

# The torch form holds several copies of its output.
TORCH_ROWS_AT_ONCE = 1 << 18
AnyBlock = Block | TorchBlock


class Finish(NamedTuple):
    """What follows a product: plus[plus_rows] + weight * normalize(product). A row of zeros is not normalised."""

    normalize: bool = False
    weight: float = 1.0
    plus: Tensor | None = None
    # Distinct; all of them by default.
    plus_rows: Tensor | None = None


PLAIN = Finish()


def placed(block: Block, device: torch.device) -> AnyBlock:
    """The block in the form that runs on a device. Any copying starts now, ahead of its use."""
    return block if has_kernels(device) else TorchBlock.of(block, device)


def aggregate(block: AnyBlock, source: Tensor, finish: Finish = PLAIN) -> Tensor:
    """finish(block @ source)."""
    if isinstance(block, Block) and has_kernels(source.device):
        plus = None if finish.plus is None else accumulating(finish.plus)
        return _Aggregate.apply(accumulating(source), plus, block, finish)
    out = (TorchBlock.of(block, source.device) if isinstance(block, Block) else block).times(source)
    if finish.normalize:
        norms = torch.linalg.vector_norm(out, dim=1, keepdim=True)
        out = out * ((norms > kernels.SMALLEST_NORM) / norms.clamp(min=kernels.SMALLEST_NORM))
    if finish.plus is None:
        return out if finish.weight == 1 else out * finish.weight
    return take(finish.plus, finish.plus_rows).add(out, alpha=finish.weight)


def gather(matrix: Tensor, rows: Tensor | None = None, finish: Finish = PLAIN) -> Tensor:
    """finish(matrix[rows])."""
    if not has_kernels(matrix.device):
        return aggregate(TorchBlock(picks=rows), matrix, finish)
    return aggregate(Block.picking(np.arange(len(matrix)) if rows is None else rows.numpy()), matrix, finish)


def unit_rows(matrix: Tensor) -> Tensor:
    return gather(matrix, finish=Finish(normalize=True))


def aggregate_into(out: Tensor, block: AnyBlock, source: Tensor, finish: Finish = PLAIN, first_column: int = 0) -> None:
    """`aggregate` with no gradient. `source` starts at `first_column`, and a row of `out` may be its own source."""
    if isinstance(block, TorchBlock):
        out.copy_(aggregate(block, source, finish))
    elif has_kernels(source.device):
        _forward(out, block, source, finish, first_column)
    else:
        for first in range(0, len(out), TORCH_ROWS_AT_ONCE):
            rows = np.arange(first, min(first + TORCH_ROWS_AT_ONCE, len(out)))
            at = upload(rows, out.device)
            some = finish._replace(plus_rows=at if finish.plus_rows is None else finish.plus_rows[at])
            out[at] = aggregate(TorchBlock.of(block.take(rows), out.device, first_column), source, some)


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
