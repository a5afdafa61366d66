"""Finding a user's best bundles by their vectors with a FAISS index, and when that pays."""

import math

import numpy as np
import torch
from torch import Tensor

from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.topk import NOTHING, Ranked, top_k, top_k_of_lists

# An index pays for itself from this many bundles, and this many scores.
INDEX_FROM_BUNDLES, INDEX_FROM_SCORES = 100_000, 1e10
WANTED_RECALL, RECALL_DEPTH = 0.97, 20
SPARE_RESULTS, RESCORED_PER_RESULT = 20, 3
# Too few to train an index on.
ALWAYS_EXACT_BELOW = 256


class Index:
    """An inverted-file index of every bundle's 4-bit codes, whose finds are rescored exactly.

    It is probed just widely enough for a sample of the users. A search changes nothing in it.
    """

    def __init__(self, vectors: Tensor, users: Tensor, hidden: CSR) -> None:
        import faiss

        faiss.omp_set_num_threads(torch.get_num_threads())
        self._vectors, self._cells, self._probes = vectors, max(1, int(math.sqrt(len(vectors)))), 1
        rows, width = vectors.numpy(), vectors.shape[1]
        self._index = faiss.index_factory(width, f"IVF{self._cells},PQ{width}x4fs,RFlat", faiss.METRIC_INNER_PRODUCT)
        lists = faiss.downcast_index(self._index.base_index)
        lists.cp.min_points_per_centroid = lists.pq.cp.min_points_per_centroid = 1
        self._index.train(np.ascontiguousarray(rows[:: max(1, len(rows) // (40 * self._cells))]))
        self._index.add(rows)
        exact = top_k(users, vectors, RECALL_DEPTH, hidden)[0]
        while self._probes < self._cells and _recall(self.top(users, RECALL_DEPTH, hidden)[0], exact) < WANTED_RECALL:
            self._probes = math.ceil(1.4 * self._probes)

    def top(self, users: Tensor, k: int, hidden: CSR, allowed: np.ndarray | None = None) -> Ranked:
        import faiss

        faiss.omp_set_num_threads(torch.get_num_threads())
        probing = faiss.SearchParametersIVF(nprobe=self._probes)
        if allowed is not None and not allowed.all():
            # Enough cells to meet as many allowed bundles as an unfiltered search meets bundles.
            probing.nprobe = min(self._cells, math.ceil(self._probes / allowed.mean()))
            bits = np.packbits(allowed, bitorder="little")
            probing.sel = selector = faiss.IDSelectorBitmap(len(bits), faiss.swig_ptr(bits))  # noqa: F841
        parameters = faiss.IndexRefineSearchParameters(k_factor=RESCORED_PER_RESULT, base_index_params=probing)
        scores, rows = self._index.search(users.numpy(), k + SPARE_RESULTS, params=parameters)
        scores[rows < 0] = -np.inf
        found = CSR.from_lengths(np.full(len(rows), rows.shape[1]), rows.astype(np.int32).ravel())
        best, scores = top_k_of_lists(found, scores.ravel(), k, hidden)
        if len(short := np.flatnonzero(best[:, -1] == NOTHING)):
            best[short], scores[short] = top_k(users[short], self._vectors, k, hidden.take(short), allowed)
        return best, scores

    def recall(self, users: Tensor, hidden: CSR, allowed: np.ndarray) -> float:
        """The share of these users' exact top 20 that the index finds."""
        exact = top_k(users, self._vectors, RECALL_DEPTH, hidden, allowed)[0]
        return _recall(self.top(users, RECALL_DEPTH, hidden, allowed)[0], exact)


def _recall(found: np.ndarray, exact: np.ndarray) -> float:
    return float((exact[:, :, None] == found[:, None]).any(2).mean())


def uses_index(search: str, users: int, bundles: int, device: str) -> bool:
    pays = device == "cpu" and bundles >= INDEX_FROM_BUNDLES and users * bundles >= INDEX_FROM_SCORES
    return (search == "index" and bundles >= ALWAYS_EXACT_BELOW) or (search == "auto" and pays)
