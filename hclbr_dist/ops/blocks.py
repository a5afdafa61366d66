"""Blocks: weighted sparse matrices from the rows of one matrix to those of another.

The host plans a `Block`, which the CPU kernels run as it is. `edges` has the form that a GPU runs.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from hclbr_common.hashing import scramble
from hclbr_dist.ops.csr import CSR, threshold_of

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


class Finish(NamedTuple):
    """What follows a product: plus[plus_rows] + weight * normalize(product). A row of zeros is not normalised."""

    normalize: bool = False
    weight: float = 1.0
    plus: Tensor | None = None
    # Distinct; all of them by default.
    plus_rows: Tensor | None = None
