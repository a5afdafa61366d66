"""Who is ranked for, and what comes out."""

from dataclasses import dataclass, field

import numpy as np
from scipy import sparse
from torch import Tensor

from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.topk import Ranked


@dataclass
class Audience:
    """Some users, known to the model or not."""

    # UNKNOWN for a new user.
    numbers: np.ndarray
    bundles: CSR
    items: CSR
    cliques: np.ndarray
    vectors: Tensor | None
    # Sorted products that must not be recommended.
    hidden: CSR
    # Their best bundles by the embeddings, where several methods will rank them on one pool.
    nearest: Ranked | None = None
    # Where the data has them: the bundles that were only viewed, and the marks of each of the three lists.
    viewed: CSR | None = None
    marks: dict[str, CSR] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: np.ndarray) -> "Audience":
        vectors = None if self.vectors is None else self.vectors[rows]
        bundles, items, hidden = (lists.take(rows) for lists in (self.bundles, self.items, self.hidden))
        nearest = self.nearest and (self.nearest[0][rows], self.nearest[1][rows])
        history = self.viewed and self.viewed.take(rows), {name: own.take(rows) for name, own in self.marks.items()}
        return Audience(self.numbers[rows], bundles, items, self.cliques[rows], vectors, hidden, nearest, *history)


def as_sparse(lists: CSR, columns: int, weights: np.ndarray | None = None) -> sparse.csr_array:
    packed = lists.packed()
    data = np.ones(len(packed.values), np.float32) if weights is None else weights
    offsets = np.insert(packed.ends, 0, 0)
    return sparse.csr_array((data, packed.values, offsets), shape=(len(packed.starts), columns))


def as_csr(matrix: sparse.csr_array) -> CSR:
    return CSR.from_offsets(matrix.indptr, matrix.indices)


def through(first: CSR, second: CSR, columns: int, weights: np.ndarray | None = None) -> sparse.csr_array:
    """The product of two graphs, touching only the rows of the second that the first names."""
    first = first.packed()
    middle, places = np.unique(first.values, return_inverse=True)
    near = as_sparse(first._replace(values=places.astype(np.int32)), len(middle), weights)
    return near @ as_sparse(second.take(middle), columns)
