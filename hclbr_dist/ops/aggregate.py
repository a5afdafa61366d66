"""Blocks: weighted sparse matrices from the rows of one matrix to those of another."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_prep.hashing import scramble
from hclbr_dist.ops import aggregate_kernels as kernels
from hclbr_dist.ops.lanes import LANE_MIXER, LANE_STEP, records, thread_count
from hclbr_dist.ops.lists import Lists
from hclbr_dist.ops.rows import Gradient, Rows, empty, on_device

_NO_SCALE, _NO_ROWS, _NO_KEYS = np.empty(0, np.float32), np.empty(0, np.int32), np.empty(0, np.uint32)


class Picked(NamedTuple):
    """Some distinct rows of a matrix."""

    matrix: Rows
    rows: np.ndarray

    @classmethod
    def whole(cls, matrix: Rows) -> "Picked":
        return cls(matrix, np.arange(len(matrix), dtype=np.int32))


class Mask(NamedTuple):
    """Message dropout. A value's fate depends on the key, its node and its column alone."""

    keys: np.ndarray
    rate: float

    @classmethod
    def of(cls, nodes: np.ndarray, key: int, rate: float) -> "Mask":
        return cls(scramble(nodes, key).astype(np.uint32), rate)

    @property
    def threshold(self) -> int:
        return int(self.rate * 2**32)


@dataclass
class Block:
    """An edge's weight is its row's scale times its column's. An empty scale stands for ones."""

    lists: Lists
    row_scale: np.ndarray = field(default_factory=lambda: _NO_SCALE)
    column_scale: np.ndarray = field(default_factory=lambda: _NO_SCALE)
    mask: Mask = field(default_factory=lambda: Mask(_NO_KEYS, 0.0))

    @classmethod
    def picking(cls, rows: np.ndarray) -> "Block":
        return cls(Lists.from_offsets(np.arange(len(rows) + 1, dtype=np.int32), rows.astype(np.int32, copy=False)))

    def aggregate(self, source: Rows, normalize: bool = False, plus: Picked | None = None) -> Rows:
        """plus + normalize(mask(block @ source)). A row that sums to nothing stays zero."""
        if source.gradient is None:
            return Rows(self._with_torch(source.values, normalize, plus))
        shape = torch.Size((len(self.lists.starts), source.values.shape[1]))
        gradient = Gradient(shape, source.gradient.workspace)
        inputs = source.values, plus.matrix.values if plus else None
        return Rows(_Aggregate.apply(*inputs, self, source, normalize, plus, gradient), gradient)

    def write(
        self,
        source: Tensor,
        out: Tensor,
        *,
        first_column: int = 0,
        normalize: bool = False,
        plus: Picked | None = None,
    ) -> np.ndarray:
        """`aggregate` into `out`, with no gradient. Returns the inverse norms that the CPU kernel used.

        `source` starts at `first_column`. A row of `out` may be the row that it is computed from.
        """
        if source.device.type != "cpu":
            out.copy_(self._with_torch(source.to(out.dtype), normalize, plus, first_column))
            return _NO_SCALE
        inverse_norms = np.empty(len(out) if normalize else 0, np.float32)
        added, added_rows = (plus.matrix.values, plus.rows) if plus else (out, _NO_ROWS)
        scales = self.row_scale, self.column_scale, first_column
        masking = self.mask.keys, self.mask.threshold
        arguments = *self.lists, *scales, records(source), *masking, inverse_norms, records(added), added_rows
        kernels.forward((*arguments, records(out)), thread_count())
        return inverse_norms

    def _with_torch(self, source: Tensor, normalize: bool, plus: Picked | None, first_column: int = 0) -> Tensor:
        lists = self.lists.packed()
        columns = on_device(lists.values - first_column, source)
        weights = on_device(self.column_scale, source)[columns].to(source.dtype) if len(self.column_scale) else None
        out = F.embedding_bag(columns, source, on_device(lists.starts, source), mode="sum", per_sample_weights=weights)
        if len(self.row_scale):
            out = out * on_device(self.row_scale, source)[:, None]
        if len(self.mask.keys):
            lanes = torch.arange(out.shape[1], device=out.device) * LANE_STEP % 2**31
            bits = (on_device(self.mask.keys.astype(np.int64), source)[:, None] + lanes) % 2**32
            for shift, factor in LANE_MIXER:
                bits = (bits ^ bits >> shift) * factor % 2**32
            out = out * (bits >= self.mask.threshold)
        if normalize:
            norms = torch.linalg.vector_norm(out, dim=1, keepdim=True)
            out = out * (norms > kernels.SMALLEST_NORM) / norms.clamp(min=kernels.SMALLEST_NORM)
        return out + plus.matrix.values[on_device(plus.rows, source)] if plus else out


class _Aggregate(torch.autograd.Function):
    """The tensors are inputs only to order the backward pass: their gradients go to their `Rows`."""

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        _: Tensor | None,
        block: Block,
        source: Rows,
        normalize: bool,
        plus: Picked | None,
        gradient: Gradient,
    ) -> Tensor:
        out = empty(gradient.workspace, len(block.lists.starts), values.shape[1])
        inverse_norms = block.write(values, out, normalize=normalize, plus=plus)
        ctx.kept = block, source.gradient, plus, gradient, inverse_norms, records(out)
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, from_autograd: Tensor | None) -> tuple[None, ...]:
        block, source_gradient, plus, gradient, inverse_norms, out = ctx.kept
        slopes = records(gradient.finish(from_autograd))
        added = (out, _NO_ROWS, out)
        if plus:
            added = records(plus.matrix.values), plus.rows, records(plus.matrix.gradient.buffer())
        masking, threads = (block.mask.keys, block.mask.threshold), thread_count()
        kernels.through_rows((slopes, block.row_scale, *masking, inverse_norms, out, *added), threads)
        kernels.scatter((*block.lists, block.column_scale, slopes, records(source_gradient.buffer())), threads)
        return (None,) * 7


def unit_rows(matrix: Rows) -> Rows:
    return Block.picking(np.arange(len(matrix), dtype=np.int32)).aggregate(matrix, normalize=True)
