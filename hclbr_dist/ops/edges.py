"""A block in the form that a GPU runs. Its tensors start on the host, and may be padded with zeros on their way."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hclbr_common.compiling import kernel
from hclbr_dist.ops import gpu
from hclbr_dist.ops.blocks import Block, Mask
from hclbr_dist.ops.csr import CSR, Array
from hclbr_dist.ops.memory import to_device


class Edges(NamedTuple):
    rows: Tensor
    columns: Tensor
    weights: Tensor
    # How many of them count. Only the device may know.
    length: Tensor

    def transposed(self) -> "Edges":
        return self._replace(rows=self.columns, columns=self.rows)


class DeviceBlock(NamedTuple):
    """It either sums over `edges`, or `picks` rows: by default, all."""

    edges: Edges | None = None
    picks: Tensor | None = None
    # With edges, a mark for each row. Those that have none come out as zeros.
    live: Tensor | None = None
    mask_keys: Tensor | None = None
    mask_threshold: int = 0

    @classmethod
    def of(cls, block: Block, first_column: int = 0) -> "DeviceBlock":
        listed = _listed(block.csr, block.row_scale, block.column_scale, first_column)
        edges = Edges(*map(torch.from_numpy, (*listed, np.array([len(listed[0])], np.int32))))
        live = torch.from_numpy(np.ones(len(block.csr.starts), np.int8))
        return cls(edges, None, live, keys_of(block.mask), block.mask.threshold)

    def row_count(self, source: Tensor) -> int:
        return next(len(rows) for rows in (self.live, self.picks, source) if rows is not None)


def keys_of(mask: Mask) -> Tensor | None:
    return torch.from_numpy(mask.keys.view(np.int32)) if mask.threshold else None


class ResidentBlock:
    """A square block that stays on a device, which picks out each step's part of it."""

    def __init__(self, block: Block, device: torch.device) -> None:
        self._block = to_device(DeviceBlock.of(block), device)

    def part(self, live: Tensor, read: Tensor | None, dropout: Tensor | None, mask_keys: Tensor | None) -> DeviceBlock:
        """For the `live` rows, less the edges that a key and a threshold drop. Its columns are marked in `read`."""
        assert self._block.edges
        edges = gpu.selection.needed_edges(self._block.edges, live, read, dropout)
        return self._block._replace(edges=edges, live=live, mask_keys=mask_keys)


@kernel
def _listed(csr: CSR, row_scale: Array, column_scale: Array, first_column: int) -> tuple[Array, Array, Array]:
    count, filled = (csr.ends - csr.starts).sum(), 0
    rows, columns, weights = np.empty(count, np.int32), np.empty(count, np.int32), np.empty(count, np.float32)
    for row in range(len(csr.starts)):
        scale = row_scale[row] if len(row_scale) else np.float32(1)
        for edge in range(csr.starts[row], csr.ends[row]):
            at, column = np.uint64(filled), csr.values[np.uint64(edge)] - first_column
            rows[at], columns[at] = row, column
            weights[at] = scale * column_scale[np.uint64(column)] if len(column_scale) else scale
            filled += 1
    return rows, columns, weights
