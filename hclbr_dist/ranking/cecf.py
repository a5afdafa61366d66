"""CECF (Wang and Wu, 2010): purchase probabilities from a user's clique and from the other cliques."""

from functools import lru_cache

import numpy as np
from scipy import sparse

from hclbr_dist.config import Config
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ranking.audience import as_sparse

# Neighbours come from the first members of a clique, and priorities from the first users: fair samples.
MEMBERS_COMPARED = 3000
USERS_COUNTED = 1_000_000


def _normalised(matrix: np.ndarray, order: int = 1) -> np.ndarray:
    return matrix / np.maximum(np.linalg.norm(matrix, order, axis=1, keepdims=True), 1e-30)


def _members(baskets: CSR, cliques: np.ndarray, clique: int, most: int) -> np.ndarray:
    found, step = np.empty(0, np.int64), 1 << 20
    for first in range(0, len(cliques), step):
        users = first + np.flatnonzero(cliques[first : first + step] == clique)
        found = np.concatenate([found, users[baskets.take(users).lengths > 0]])
        if len(found) >= most:
            break
    return found[:most]


def purchases_by_group(baskets: CSR, cliques: np.ndarray, groups: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """How often each clique buys from each product group."""
    users, products = baskets.take(slice(USERS_COUNTED)).pairs()
    cells = cliques[users].astype(np.int64) * shape[1] + groups[products]
    return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape).astype(np.float64)


class Cecf:
    """For one kind of product: bundles, or items."""

    def __init__(
        self,
        baskets: CSR,
        cliques: np.ndarray,
        groups: np.ndarray,
        popularity: np.ndarray,
        purchases: np.ndarray,
        config: Config,
    ) -> None:
        self._baskets, self._cliques, self.groups, self._config = baskets, cliques, groups, config
        in_group = np.bincount(groups, popularity, purchases.shape[1])
        self.share_of_group = (popularity / np.maximum(in_group, 1e-30)[groups]).astype(np.float32)

        everyone = _normalised(purchases.sum(0, keepdims=True))
        priorities = _normalised(purchases)
        similarity = _normalised(priorities, 2) @ _normalised(priorities, 2).T
        np.fill_diagonal(similarity, 0)
        outside = _normalised(similarity @ priorities)
        # Each clique's probability of each group: P_out, and the clique's own habit with a little of all's.
        self.outside = np.where(outside.any(1, keepdims=True), outside, everyone).astype(np.float32)
        self.habit = _normalised(purchases + purchases.shape[1] * everyone).astype(np.float32)
        self._clique = lru_cache(None)(self._load_clique)

    def spread(self, by_group: np.ndarray, cliques: np.ndarray, products: np.ndarray) -> np.ndarray:
        """Share a group's probability among its products by popularity."""
        return by_group[cliques, self.groups[products]] * self.share_of_group[products]

    def _load_clique(self, clique: int) -> tuple[np.ndarray, np.ndarray, sparse.csr_array, sparse.csr_array]:
        members = _members(self._baskets, self._cliques, clique, MEMBERS_COMPARED)
        baskets = self._baskets.take(members).packed()
        products, places = np.unique(baskets.values, return_inverse=True)
        bought = as_sparse(baskets._replace(values=places.astype(np.int32)), len(products))
        return members, products, bought, bought.T.tocsr()

    def inside(self, numbers: np.ndarray, baskets: CSR, cliques: np.ndarray) -> sparse.csr_array:
        """P_in, a row for each user. It is empty for one with no neighbours."""
        rows, columns, values = [np.empty(0, np.int64)], [np.empty(0, np.int32)], [np.empty(0, np.float32)]
        for clique in np.unique(cliques):
            users = np.flatnonzero((cliques == clique) & (baskets.lengths > 0))
            members, products, bought, buyers = self._clique(int(clique))
            if not len(users) or not len(members):
                continue
            user, product = baskets.take(users).pairs()
            place = np.searchsorted(products, product).clip(max=len(products) - 1)
            shared = products[place] == product
            own = sparse.csr_array(
                (shared[shared].astype(np.float32), (user[shared], place[shared])), (len(users), len(products))
            )
            similarity = self._similarity((own @ buyers).toarray(), baskets.lengths[users], np.diff(bought.indptr))
            similarity[numbers[users][:, None] == members] = 0
            votes = (_strongest(similarity, self._config.cecf_neighbours) @ bought).tocoo()
            rows.append(users[votes.row])
            columns.append(products[votes.col])
            values.append(votes.data / np.bincount(votes.row, votes.data)[votes.row])
        entries = np.concatenate(values).astype(np.float32), (np.concatenate(rows), np.concatenate(columns))
        return sparse.csr_array(entries, (len(numbers), len(self.groups)))

    def _similarity(self, common: np.ndarray, own_sizes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        either = (own_sizes[:, None] + sizes).astype(np.float32) - common
        if self._config.cecf_similarity == "common":
            return common / either
        return 1 - (either - common) / np.float32(len(self.groups))

    def probability(
        self, inside: sparse.csr_array, cliques: np.ndarray, users: np.ndarray, products: np.ndarray
    ) -> np.ndarray:
        """Equation 1, for pairs of a row of `inside` and a product."""
        theta = np.float32(self._config.cecf_theta) * (np.diff(inside.indptr) > 0)[users]
        within = inside[users, products] if len(users) else np.empty(0, np.float32)
        return theta * within + (1 - theta) * self.spread(self.outside, cliques[users], products)


def _strongest(similarity: np.ndarray, count: int) -> sparse.csr_array:
    """Each row's largest positive entries."""
    count = min(count, similarity.shape[1])
    columns = np.argpartition(-similarity, count - 1, axis=1)[:, :count]
    weights = np.take_along_axis(similarity, columns, 1)
    kept = sparse.csr_array((weights.ravel(), columns.ravel(), np.arange(len(columns) + 1) * count), similarity.shape)
    kept.eliminate_zeros()
    return kept
