"""Finding a user's best bundles by their vectors: exactly, or with a FAISS index."""

import math

import numpy as np
import torch
from torch import Tensor

from hclbr_dist.ops.lists import Lists
from hclbr_dist.ops.topk import NOTHING, Ranked, top_k, top_k_of_lists

# An index pays for itself from this many bundles, and this many scores.
INDEX_FROM_BUNDLES, INDEX_FROM_SCORES = 100_000, 1e10
WANTED_RECALL, RECALL_DEPTH = 0.97, 20
SPARE_RESULTS, RESCORED_PER_RESULT = 20, 3
# Too few to train an index on.
ALWAYS_EXACT_BELOW = 256


class ExactSearch:
    def __init__(self, vectors: Tensor, numbers: np.ndarray, device: torch.device | str = "cpu") -> None:
        self._vectors, self._numbers = (
            (vectors if len(numbers) == len(vectors) else vectors[numbers]).to(device),
            numbers,
        )

    def top(self, users: Tensor, k: int, hidden: Lists) -> Ranked:
        return top_k(users, self._vectors, k, hidden, self._numbers)


class IndexSearch(ExactSearch):
    """An inverted-file index of 4-bit codes, whose finds are rescored exactly.

    It is probed just widely enough for a sample of the users.
    """

    def __init__(self, vectors: Tensor, numbers: np.ndarray, users: Tensor, hidden: Lists) -> None:
        import faiss

        super().__init__(vectors, numbers)
        faiss.omp_set_num_threads(torch.get_num_threads())
        rows, cells = self._vectors.numpy(), max(1, int(math.sqrt(len(numbers))))
        width = rows.shape[1]
        self._index = faiss.index_factory(width, f"IVF{cells},PQ{width}x4fs,RFlat", faiss.METRIC_INNER_PRODUCT)
        self._index.k_factor, lists = RESCORED_PER_RESULT, faiss.downcast_index(self._index.base_index)
        lists.cp.min_points_per_centroid = lists.pq.cp.min_points_per_centroid = 1
        self._index.train(np.ascontiguousarray(rows[:: max(1, len(rows) // (40 * cells))]))
        self._index.add(rows)
        exact = super().top(users, RECALL_DEPTH, hidden)[0]
        while lists.nprobe < cells and _recall(self.top(users, RECALL_DEPTH, hidden)[0], exact) < WANTED_RECALL:
            lists.nprobe = math.ceil(1.4 * lists.nprobe)

    def top(self, users: Tensor, k: int, hidden: Lists) -> Ranked:
        scores, rows = self._index.search(users.numpy(), k + SPARE_RESULTS)
        scores[rows < 0] = -np.inf
        found = Lists.from_lengths(np.full(len(rows), rows.shape[1]), self._numbers[rows].ravel())
        best, scores = top_k_of_lists(found, scores.ravel(), k, hidden)
        if len(short := np.flatnonzero(best[:, -1] == NOTHING)):
            best[short], scores[short] = super().top(users[short], k, hidden.take(short))
        return best, scores

    def recall(self, users: Tensor, hidden: Lists) -> float:
        """The share of these users' exact top 20 that the index finds."""
        return _recall(self.top(users, RECALL_DEPTH, hidden)[0], super().top(users, RECALL_DEPTH, hidden)[0])


def _recall(found: np.ndarray, exact: np.ndarray) -> float:
    return float((exact[:, :, None] == found[:, None]).any(2).mean())


def uses_index(search: str, users: int, bundles: int, device: str) -> bool:
    pays = device == "cpu" and bundles >= INDEX_FROM_BUNDLES and users * bundles >= INDEX_FROM_SCORES
    return (search == "index" and bundles >= ALWAYS_EXACT_BELOW) or (search == "auto" and pays)
