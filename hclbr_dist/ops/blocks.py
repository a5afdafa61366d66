"""Blocks: weighted sparse matrices from the rows of one matrix to those of another.

The host plans a `Block`, which the CPU kernels run as it is. A `TorchBlock` is the same matrix in plain torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hclbr_common.hashing import scramble
from hclbr_dist.ops.csr import CSR, offsets_of, threshold_of
from hclbr_dist.ops.lanes import LANE_MIXER, LANE_STEP
from hclbr_dist.ops.memory import take, upload

# A GPU gives each row one thread for each column, so a hub's row is summed in segments of this length.
SEGMENT = 128
UNSCALED = np.empty(0, np.float32)


class Mask(NamedTuple):
    """Message dropout. A value's fate depends on the key, its node and its column alone."""

    keys: np.ndarray = np.empty(0, np.uint32)
    threshold: int = 0

    @classmethod
    def of(cls, nodes: np.ndarray, key: int, rate: float) -> "Mask":
        return cls(scramble(nodes, key).astype(np.uint32), threshold_of(rate))


class Block(NamedTuple):
    """An edge's weight is its row's scale times its column's."""

    csr: CSR
    row_scale: np.ndarray = UNSCALED
    column_scale: np.ndarray = UNSCALED
    mask: Mask = Mask()

    @classmethod
    def picking(cls, rows: np.ndarray) -> "Block":
        return cls(CSR.from_offsets(np.arange(len(rows) + 1, dtype=np.int32), rows.astype(np.int32, copy=False)))

    def take(self, rows: np.ndarray) -> "Block":
        row_scale, keys = (values[rows] if len(values) else values for values in (self.row_scale, self.mask.keys))
        return Block(self.csr.take(rows), row_scale, self.column_scale, Mask(keys, self.mask.threshold))


@dataclass
class Bags:
    """For each row of a packed CSR, the weighted sum of the source rows that it names."""

    columns: Tensor
    starts: Tensor
    weights: Tensor | None
    # Sums the segments of each row, if any row has several.
    segments: "Bags | None"

    @classmethod
    def on(cls, device: torch.device, csr: CSR, weights: np.ndarray | None = None) -> "Bags":
        starts, segments = csr.starts, None
        if csr.lengths.max(initial=0) > SEGMENT:
            counts = -(-csr.lengths // SEGMENT)
            own = CSR.from_offsets(offsets := offsets_of(counts), np.arange(offsets[-1], dtype=np.int32))
            starts = np.repeat(csr.starts, counts) + SEGMENT * (own.values - np.repeat(own.starts, counts))
            segments = cls.on(device, own)
        columns, firsts = (upload(array.astype(np.int32, copy=False), device) for array in (csr.values, starts))
        return cls(columns, firsts, None if weights is None else upload(weights, device), segments)

    def __call__(self, source: Tensor) -> Tensor:
        sums = F.embedding_bag(self.columns, source, self.starts, mode="sum", per_sample_weights=self.weights)
        return self.segments(sums) if self.segments else sums


@dataclass
class TorchBlock:
    """Nothing here waits for the device."""

    sums: Callable[[Tensor], Tensor] | None = None
    # The rows of the sums, or of the source, that it gives; all of them by default.
    picks: Tensor | None = None
    row_scale: Tensor | None = None
    mask_keys: Tensor | None = None
    mask_threshold: int = 0

    @classmethod
    def of(cls, block: Block, device: torch.device, first_column: int = 0, sums: Any = None) -> "TorchBlock":
        if sums is None:
            columns = (csr := block.csr.packed()).values - first_column
            weights = block.column_scale[columns] if len(block.column_scale) else None
            sums = Bags.on(device, csr._replace(values=columns), weights)
        scale, keys = (upload(a, device) if len(a) else None for a in (block.row_scale, block.mask.keys.astype(int)))
        return cls(sums, None, scale, keys, block.mask.threshold)

    def times(self, source: Tensor) -> Tensor:
        out = take(self.sums(source) if self.sums else source, self.picks)
        if self.row_scale is not None:
            out = out * self.row_scale[:, None]
        if self.mask_keys is not None:
            lanes = torch.arange(out.shape[1], device=out.device) * LANE_STEP % 2**31
            bits = (self.mask_keys[:, None] + lanes) % 2**32
            for shift, factor in LANE_MIXER:
                bits = (bits ^ bits >> shift) * factor % 2**32
            out = out * (bits >= self.mask_threshold)
        return out


class ResidentBlock:
    """A square block that stays on a device, where its dropout changes but no shape or address does.

    Its backward pass is the transposed block, which needs no sort and no atomic addition.
    """

    def __init__(self, block: Block, device: torch.device) -> None:
        rows, columns = (csr := block.csr.packed()).pairs()
        weights = block.column_scale[columns] if len(block.column_scale) else np.ones(len(rows), np.float32)
        order = np.argsort(columns, kind="stable").astype(np.int32)
        transposed = CSR.from_lengths(np.bincount(columns, minlength=len(csr.starts)), rows[order])
        self._weights, self._order = upload(weights.copy(), device), upload(order, device)
        self._bags = Bags.on(device, csr, weights), Bags.on(device, transposed, weights[order])
        self.block = TorchBlock.of(block, device, sums=lambda source: _TwoWay.apply(source, *self._bags))

    def keep_edges(self, kept: np.ndarray) -> None:
        weights = torch.mul(self._weights, upload(kept, self._weights.device), out=self._bags[0].weights)
        torch.index_select(weights, 0, self._order, out=self._bags[1].weights)

    def set_mask(self, mask: Mask) -> None:
        assert self.block.mask_keys is not None
        self.block.mask_keys.copy_(upload(mask.keys, self._weights.device))


class _TwoWay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, bags: Bags, transposed: Bags) -> Tensor:
        ctx.transposed = transposed
        return bags(source.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(gradient.contiguous()), None, None
