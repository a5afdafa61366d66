"""What a practitioner would try first: implicit's ALS and EASE, tuned on validation pairs and given our tables.

Nothing here comes from the product, the scoring included.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

K = 20
# EASE inverts a dense matrix of this many columns, so it keeps only the most popular items.
EASE_COLUMNS, EASE_BUNDLES = 6000, 10_000
Lists = dict[Any, list[Any]]
# From a matrix whose first columns are the bundles, and some of its rows, to those users' scores for the bundles.
Method = Callable[[sparse.csr_matrix, int, np.ndarray], np.ndarray]


class Task(NamedTuple):
    bought: pd.DataFrame
    items: pd.DataFrame
    # Each user's held-out bundles, and the bundles on offer, in the order that a user with no history gets.
    truth: dict[Any, set[Any]]
    offered: list[Any]

    def score(self, lists: Lists) -> tuple[float, float]:
        """Recall@20 and NDCG@20."""
        gains, found = 1 / np.log2(np.arange(K) + 2), []
        for user, wanted in self.truth.items():
            hits = [bundle in wanted for bundle in lists.get(user, [])[:K]]
            found.append((sum(hits) / len(wanted), float(gains[: len(hits)] @ hits / gains[: len(wanted)].sum())))
        recall, ndcg = np.mean(found, 0).tolist()
        return recall, ndcg

    def ranked_by(self, method: Method, item_weight: float = 0.0) -> Lists:
        pairs = [own.iloc[:, :2].drop_duplicates().to_numpy().T for own in (self.bought, self.items)]
        users = pd.Index(np.concatenate([list(self.truth), pairs[0][0], pairs[1][0]]).astype(object)).unique()
        bundles = pd.Index([*self.offered, *pairs[0][1]]).unique()
        columns = bundles, self.items["item_id"].value_counts().index
        bought, owned = (
            sparse.csr_matrix(
                (np.ones(len(rows), np.float32), (users.get_indexer(rows), own.get_indexer(products))),
                (len(users), len(own)),
            )
            for (rows, products), own in zip(pairs, columns, strict=True)
        )
        matrix = sparse.hstack([bought, owned * item_weight], "csr") if item_weight else bought
        scores = method(matrix, len(bundles), np.arange(len(self.truth)))[:, : len(self.offered)]
        scores[bought[: len(self.truth), : len(self.offered)].nonzero()] = -np.inf
        best = np.argsort(-scores, 1, kind="stable")[:, :K]
        return {user: bundles[row].tolist() for user, row in zip(self.truth, best, strict=True)}


def in_order(_: sparse.csr_matrix, bundles: int, users: np.ndarray) -> np.ndarray:
    return np.zeros((len(users), bundles))


def als(factors: int, regularization: float, alpha: float) -> Method:
    def scores(matrix: sparse.csr_matrix, bundles: int, users: np.ndarray) -> np.ndarray:
        from implicit.cpu.als import AlternatingLeastSquares
        from threadpoolctl import threadpool_limits

        with threadpool_limits(1, "blas"):
            model = AlternatingLeastSquares(factors, regularization, alpha, random_state=0)
            model.fit(matrix, show_progress=False)
        return model.user_factors[users] @ model.item_factors[:bundles].T * (matrix[users].getnnz(1) > 0)[:, None]

    return scores


def ease(regularization: float) -> Method:
    def scores(matrix: sparse.csr_matrix, bundles: int, users: np.ndarray) -> np.ndarray:
        matrix = matrix[:, : max(bundles, EASE_COLUMNS)]
        inverse = np.linalg.inv((matrix.T @ matrix).toarray() + regularization * np.eye(matrix.shape[1], dtype="f4"))
        weights = -inverse[:, :bundles] / inverse.diagonal()[:bundles]
        np.fill_diagonal(weights, 0)
        return matrix[users] @ weights

    return scores


def tuned(validation: Task, test: Task) -> Iterator[dict[str, Any]]:
    """Each peer's test figures, with the settings that validated best."""
    weights = (0.0, 0.3, 1.0) if len(test.items) else (0.0,)
    grids: dict[Callable[..., Method], list[tuple[float, ...]]] = {
        als: list(product(weights, (32, 128), (1, 30, 100), (2, 15))),
        ease: list(product(weights, (30, 150, 700))) if len(test.offered) <= EASE_BUNDLES else [],
    }
    for peer, grid in grids.items():
        if grid:
            weight, *best = max(grid, key=lambda own: validation.score(validation.ranked_by(peer(*own[1:]), own[0]))[1])
            found = test.score(test.ranked_by(peer(*best), weight))
            yield {"method": peer.__name__, "settings": [weight, *best], "test": found}
