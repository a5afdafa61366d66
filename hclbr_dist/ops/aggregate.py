"""Blocks: weighted sparse matrices from the rows of one matrix to those of another."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hclbr_common.hashing import scramble
from hclbr_dist.ops import aggregate_kernels as kernels
from hclbr_dist.ops.csr import CSR, threshold_of
from hclbr_dist.ops.device_blocks import Bags, DeviceBlock
from hclbr_dist.ops.lanes import records, thread_count
from hclbr_dist.ops.rows import Gradient, Picked, Rows, empty, has_kernels, take, upload

# The torch form holds several copies of its output.
DEVICE_ROWS_AT_ONCE = 1 << 18
_NO_SCALE, _NO_ROWS, _NO_KEYS = np.empty(0, np.float32), np.empty(0, np.int32), np.empty(0, np.uint32)


class Mask(NamedTuple):
    """Message dropout. A value's fate depends on the key, its node and its column alone."""

    keys: np.ndarray
    rate: float

    @classmethod
    def of(cls, nodes: np.ndarray, key: int, rate: float) -> "Mask":
        return cls(scramble(nodes, key).astype(np.uint32), rate)

    @property
    def threshold(self) -> int:
        return threshold_of(self.rate)


@dataclass
class Block:
    """An edge's weight is its row's scale times its column's. An empty scale stands for ones."""

    lists: CSR
    row_scale: np.ndarray = field(default_factory=lambda: _NO_SCALE)
    column_scale: np.ndarray = field(default_factory=lambda: _NO_SCALE)
    mask: Mask = field(default_factory=lambda: Mask(_NO_KEYS, 0.0))

    @classmethod
    def picking(cls, rows: np.ndarray) -> "Block":
        return cls(CSR.from_offsets(np.arange(len(rows) + 1, dtype=np.int32), rows.astype(np.int32, copy=False)))

    def aggregate(self, source: Rows, normalize: bool = False, plus: Picked | None = None) -> Rows:
        """plus + normalize(mask(block @ source)). A row that sums to nothing stays zero."""
        if source.gradient is None:
            return self.on(source.values.device).aggregate(source, normalize, plus)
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
        if not has_kernels(source.device):
            if plus and plus.rows is None:
                plus = Picked(plus.matrix, np.arange(len(out)))
            for first in range(0, len(out), DEVICE_ROWS_AT_ONCE):
                some = slice(first, first + DEVICE_ROWS_AT_ONCE)
                mask = self.mask._replace(keys=self.mask.keys[some])
                block = Block(self.lists.take(some), self.row_scale[some], self.column_scale, mask)
                added_here = plus and Picked(plus.matrix, plus.rows[some])
                out[some] = block.on(source.device, first_column).aggregate(Rows(source), normalize, added_here).values
            return _NO_SCALE
        inverse_norms = np.empty(len(out) if normalize else 0, np.float32)
        added, added_rows = (plus.matrix.values, plus.rows) if plus else (out, _NO_ROWS)
        scales = self.row_scale, self.column_scale, first_column
        masking = self.mask.keys, self.mask.threshold
        arguments = *self.lists, *scales, records(source), *masking, inverse_norms, records(added), added_rows
        kernels.forward((*arguments, records(out)), thread_count())
        return inverse_norms

    def on(self, device: torch.device, first_column: int = 0) -> DeviceBlock:
        lists = self.lists.packed()
        lists = lists._replace(values=lists.values - first_column)
        block = DeviceBlock(Bags.on(device, lists, self.column_scale[lists.values] if len(self.column_scale) else None))
        if len(self.row_scale):
            block.row_scale = upload(self.row_scale, device)
        if len(self.mask.keys):
            block.mask_keys, block.mask_threshold = upload(self.mask.keys.astype(np.int64), device), self.mask.threshold
        return block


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


def pick(picked: Picked, normalize: bool = False, plus: Picked | None = None) -> Rows:
    """plus + normalize(those rows)."""
    matrix, rows = picked
    if matrix.gradient:
        return Block.picking(rows).aggregate(matrix, normalize, plus)
    return DeviceBlock().aggregate(Rows(take(matrix.values, rows)), normalize, plus)


def unit_rows(matrix: Rows) -> Rows:
    return pick(Picked.whole(matrix), normalize=True)
