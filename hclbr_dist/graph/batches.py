"""Training batches. A pair is drawn at its user's owner, where negatives and masks are local."""

from typing import NamedTuple

import numpy as np

from data_prep.dataset import share
from hclbr_common.compiling import kernel
from hclbr_common.errors import InputError
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.shards import Shard
from hclbr_dist.ops.csr import CSR, contains, distinct, first_at_least, key_of, mix

# A longer history is searched for the shared negatives, not scanned.
LONGEST_SCAN = 512


class Drawn(NamedTuple):
    """A batch on the host: its sorted nodes, and then the fields of `Batch` as positions among them."""

    nodes: np.ndarray
    user: np.ndarray
    positive: np.ndarray
    negative: np.ndarray
    shared_negatives: np.ndarray
    chosen_negatives: np.ndarray
    users: np.ndarray
    positives: np.ndarray

    def picked_nodes(self) -> list[np.ndarray]:
        """The nodes of the pairs' users, positives and negatives, and of the shared negatives."""
        return [self.nodes[positions] for positions in self[1:5]]

    def padded(self) -> list[np.ndarray]:
        """The fields at the greatest length that they can have, and then the weights of `users` and `positives`."""
        size = len(self.user)
        fields = [np.resize(own, (size, *own.shape[1:])) for own in self[5:]]
        weights = [(np.arange(size) < len(members)).astype(np.float32) for members in self[6:]]
        return [np.resize(self.nodes, 3 * size + len(self.shared_negatives)), *self[1:5], *fields, *weights]


class Batches:
    """Goes through this worker's pairs in a new order on each pass. Nothing is kept between batches."""

    def __init__(self, shard: Shard, config: Config, group: ProcessGroup, shared_negatives: int) -> None:
        self._config, self._group, ownership = config, group, shard.ownership
        self.users = share(ownership.counts["user"], group.rank, group.size)
        self.history = shard.history(self.users)
        self.first_bundle, self.bundle_count = ownership.first_node["bundle"], ownership.counts["bundle"]
        self.node_count = ownership.node_count
        self.shared_count = min(shared_negatives, self.bundle_count)
        if not all(group.all_gather(bool(self.history.lengths.any()))):
            raise InputError(f"There are too few users to give {group.size} workers a pair each. Use fewer workers.")

    def draw(self, step: int, pairs_seen: int) -> Drawn:
        config, group, first_bundle = self._config, self._group, self.first_bundle
        rng = np.random.default_rng([config.seed, step, group.rank])
        order_key = np.uint64(key_of(config.seed, group.rank))
        rows, positive = _pairs(self.history, pairs_seen // group.size, config.batch_size, order_key)
        negative = _negatives(self.history, rows, positive, rng.random(len(rows)), first_bundle, self.bundle_count)
        shared = rng.choice(self.bundle_count, self.shared_count, replace=False) + first_bundle
        return self.assemble(rows + self.users.start, positive, negative, shared)

    def assemble(self, user: np.ndarray, positive: np.ndarray, negative: np.ndarray, shared: np.ndarray) -> Drawn:
        """The batch of these nodes, with each listed once."""
        shared = np.sort(shared).astype(np.int32)
        nodes, positions = distinct(np.concatenate([user, positive, negative, shared], dtype=np.int32), self.node_count)
        user_count = int(np.searchsorted(nodes, self.first_bundle))
        chosen = _chosen(self.history.take(nodes[:user_count] - self.users.start), shared)
        user, positive, negative, shared = np.split(positions, len(user) * np.arange(1, 4))
        users, positives = np.arange(user_count, dtype=np.int32), np.flatnonzero(np.bincount(positive)).astype(np.int32)
        return Drawn(nodes, user, positive, negative, shared, chosen, users, positives)


@kernel
def _shuffled(position: int, count: int, key: np.uint64) -> int:
    """A keyed permutation of 0..count-1: a Feistel network, run again until it lands inside."""
    half = 1
    while 1 << 2 * half < count:
        half += 1
    while True:
        left, right = position >> half, position & ((1 << half) - 1)
        for turn in range(4):
            left, right = right, left ^ int(np.int64(mix(np.uint64(right * 4 + turn) + key) >> np.uint64(64 - half)))
        position = left << half | right
        if position < count:
            return position


@kernel
def _pairs(history: CSR, done: int, size: int, key: np.uint64) -> tuple[np.ndarray, np.ndarray]:
    first, count = history.starts[0], np.int64(history.ends[-1] - history.starts[0])
    rows, edges = np.zeros(size, np.int32), np.empty(size, np.int64)
    for at in range(size):
        passes, position = divmod(done + at, count)
        edges[at] = first + _shuffled(position, count, mix(key + np.uint64(passes)))
    # Binary searches for the edges' rows, in step with each other, so that their cache misses overlap.
    left = len(history.starts)
    while left > 1:
        half = left // 2
        for at in range(size):
            rows[at] += half * (history.starts[np.uint64(rows[at] + half)] <= edges[at])
        left -= half
    return rows, history.values[edges]


@kernel
def _negatives(
    history: CSR, rows: np.ndarray, positive: np.ndarray, draws: np.ndarray, first_bundle: int, bundles: int
) -> np.ndarray:
    """Uniform over the bundles that a user lacks: draw an index among them, and count past the known ones."""
    negative = np.empty_like(positive)
    for at in range(len(rows)):
        start, known = history.starts[rows[at]], history.ends[rows[at]] - history.starts[rows[at]]
        wanted = first_bundle + int(draws[at] * (bundles - known))
        low, high = np.int64(0), np.int64(known)
        while low < high:
            middle = (low + high) // 2
            if history.values[start + middle] - middle <= wanted:
                low = middle + 1
            else:
                high = middle
        # A user who has everything gets the positive again, which leaves no gradient.
        negative[at] = wanted + low if known < bundles else positive[at]
    return negative


@kernel
def _chosen(history: CSR, shared: np.ndarray) -> np.ndarray:
    might_be_shared, chosen = np.zeros(1 << 15, np.bool_), np.zeros((len(history.starts), len(shared)), np.bool_)
    for bundle in shared:
        might_be_shared[bundle & 0x7FFF] = True
    for user in range(len(history.starts)):
        start, end = history.starts[user], history.ends[user]
        if end - start > LONGEST_SCAN:
            for place in range(len(shared)):
                chosen[user, place] = contains(history.values, start, end, shared[place])
            continue
        for at in range(start, end):
            bundle = history.values[at]
            if might_be_shared[bundle & 0x7FFF] and contains(shared, 0, len(shared), bundle):
                chosen[user, first_at_least(shared, 0, len(shared), bundle)] = True
    return chosen
