"""Blocks in plain torch, for devices that the CPU kernels do not serve. Nothing here waits for the device."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hclbr_dist.ops.aggregate_kernels import SMALLEST_NORM
from hclbr_dist.ops.csr import CSR, offsets_of
from hclbr_dist.ops.lanes import LANE_MIXER, LANE_STEP
from hclbr_dist.ops.rows import Picked, Rows, take, upload

# A GPU gives each list one thread for each column, so a hub's list is summed in segments of this length.
SEGMENT = 128


class Sums(Protocol):
    def of(self, source: Tensor) -> Tensor: ...


@dataclass
class Bags:
    """For each list, the weighted sum of the source rows that it names."""

    columns: Tensor
    starts: Tensor
    weights: Tensor | None
    # Sums the segments of each list, if any list has several.
    segments: "Bags | None"

    @classmethod
    def on(cls, device: torch.device, lists: CSR, weights: np.ndarray | None = None) -> "Bags":
        """`lists` must be packed."""
        starts, segments = lists.starts, None
        if lists.lengths.max(initial=0) > SEGMENT:
            counts = -(-lists.lengths // SEGMENT)
            own = CSR.from_offsets(offsets := offsets_of(counts), np.arange(offsets[-1], dtype=np.int32))
            starts = np.repeat(lists.starts, counts) + SEGMENT * (own.values - np.repeat(own.starts, counts))
            segments = cls.on(device, own)
        columns, firsts = (upload(array.astype(np.int32, copy=False), device) for array in (lists.values, starts))
        return cls(columns, firsts, None if weights is None else upload(weights, device), segments)

    def of(self, source: Tensor) -> Tensor:
        sums = F.embedding_bag(self.columns, source, self.starts, mode="sum", per_sample_weights=self.weights)
        return self.segments.of(sums) if self.segments else sums


@dataclass
class TwoWayBags:
    """Bags whose backward pass is the transposed bags. That needs no sort and no atomic addition."""

    forward: Bags
    transposed: Bags

    def of(self, source: Tensor) -> Tensor:
        return _TwoWay.apply(source, self)


class _TwoWay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, bags: TwoWayBags) -> Tensor:
        ctx.transposed = bags.transposed
        return bags.forward.of(source.detach())

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, None]:
        return ctx.transposed.of(slopes.contiguous()), None


@dataclass
class DeviceBlock:
    """What `Block` is for the CPU kernels. Without `sums`, it only picks rows."""

    sums: Sums | None = None
    # The rows of the sums that it gives; all of them by default.
    picks: Tensor | None = None
    row_scale: Tensor | None = None
    mask_keys: Tensor | None = None
    mask_threshold: int = 0

    def aggregate(self, source: Rows, normalize: bool = False, plus: Picked | None = None) -> Rows:
        out = take(self.sums.of(source.values) if self.sums else source.values, self.picks)
        if self.row_scale is not None:
            out = out * self.row_scale[:, None]
        if self.mask_keys is not None:
            lanes = torch.arange(out.shape[1], device=out.device) * LANE_STEP % 2**31
            bits = (self.mask_keys[:, None] + lanes) % 2**32
            for shift, factor in LANE_MIXER:
                bits = (bits ^ bits >> shift) * factor % 2**32
            out = out * (bits >= self.mask_threshold)
        if normalize:
            norms = torch.linalg.vector_norm(out, dim=1, keepdim=True)
            out = out * ((norms > SMALLEST_NORM) / norms.clamp(min=SMALLEST_NORM))
        return Rows(out + take(plus.matrix.values, plus.rows) if plus else out)
