"""Training batches. A pair is drawn at its user's owner, where negatives and masks are local."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_prep.dataset import share
from hclbr_common.compiling import kernel
from hclbr_common.errors import InputError
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.shards import Shard
from hclbr_dist.ops.compiling import threaded
from hclbr_dist.ops.csr import CSR, Array, contains, distinct, first_at_least, key_of, mix

# A longer history is searched for the shared negatives, not scanned.
LONGEST_SCAN = 512


class Drawn(NamedTuple):
    """A batch on the host: its sorted nodes, and then the fields of `Batch` as positions among them."""

    nodes: np.ndarray
    user: np.ndarray
    positive: np.ndarray
    negative: np.ndarray
    shared_negatives: np.ndarray
    # These three are padded with zeros to a row for each pair.
    chosen_negatives: np.ndarray
    users: np.ndarray
    positives: np.ndarray
    # How many `users` and `positives` there are, and then the weight of each in a mean.
    counts: np.ndarray
    weights: np.ndarray

    def picked_nodes(self) -> list[np.ndarray]:
        """The nodes of the pairs' users, positives and negatives, and of the shared negatives."""
        return [self.nodes[positions] for positions in self[1:5]]


class Batches:
    """Goes through this worker's pairs in a new order on each pass. Nothing is kept between batches."""

    def __init__(self, shard: Shard, config: Config, group: ProcessGroup, shared_negatives: int) -> None:
        self._config, self._group, ownership = config, group, shard.ownership
        self.users = share(ownership.counts["user"], group.rank, group.size)
        self.history = shard.history(self.users)
        self.first_bundle, self.bundle_count = ownership.first_node["bundle"], ownership.counts["bundle"]
        self.node_count, self._order_key = ownership.node_count, np.uint64(key_of(config.seed, group.rank))
        self.shared_count = min(shared_negatives, self.bundle_count)
        if not all(group.all_gather(bool(self.history.lengths.any()))):
            raise InputError(f"There are too few users to give {group.size} workers a pair each. Use fewer workers.")

    def draw(self, requests: Sequence[tuple[int, int]]) -> list[Drawn]:
        """The batches of some steps, each given with the pairs seen before it. They are drawn side by side."""
        config, group, size = self._config, self._group, self._config.batch_size
        draws = np.empty((len(requests), size))
        picked = np.empty((len(requests), 3 * size + self.shared_count), np.int32)
        for (step, _), own, uniform in zip(requests, picked, draws, strict=True):
            (rng := np.random.default_rng([config.seed, step, group.rank])).random(out=uniform)
            shared = rng.choice(self.bundle_count, self.shared_count, replace=False)
            own[3 * size :] = np.sort(shared) + self.first_bundle
        done = np.array([pairs_seen // group.size for _, pairs_seen in requests])
        numbering = self._order_key, self.users.start, self.first_bundle, self.bundle_count
        _pick(*self.history, done, draws, *numbering, picked, most_threads=len(requests))
        return self.assemble(picked)

    def assemble(self, picked: np.ndarray) -> list[Drawn]:
        """A batch for each row of `picked_nodes`, joined, with each node listed once."""
        steps, size = len(picked), self._config.batch_size
        nodes, places = zip(*(distinct(own, self.node_count) for own in picked), strict=True)
        positions, chosen = np.stack(places), np.empty((steps, size, self.shared_count), np.bool_)
        members, counts = np.zeros((steps, 2, size), np.int32), np.empty((steps, 2), np.int64)
        weights = np.zeros((steps, 2, size), np.float32)
        found = chosen, members, counts, weights
        _members(*self.history, self.users.start, picked, positions, *found, most_threads=steps)
        pairs, shared = positions[:, : 3 * size].reshape(steps, 3, size), positions[:, 3 * size :]
        return [
            Drawn._make([nodes[at], *pairs[at], shared[at], chosen[at], *members[at], counts[at], weights[at]])
            for at in range(steps)
        ]


@threaded
def _pick(
    starts: Array,
    ends: Array,
    values: Array,
    done: Array,
    draws: Array,
    order_key: np.uint64,
    first_user: int,
    first_bundle: int,
    bundles: int,
    picked: Array,
    thread: int,
    threads: int,
) -> None:
    history, size = CSR(starts, ends, values), draws.shape[1]
    for step in range(thread, len(picked), threads):
        rows, positive = _pairs(history, done[step], size, order_key)
        negative = _negatives(history, rows, positive, draws[step], first_bundle, bundles)
        for at in range(size):
            picked[step, at], picked[step, size + at] = rows[at] + first_user, positive[at]
            picked[step, 2 * size + at] = negative[at]


@threaded
def _members(
    starts: Array,
    ends: Array,
    values: Array,
    first_user: int,
    picked: Array,
    positions: Array,
    chosen: Array,
    members: Array,
    counts: Array,
    weights: Array,
    thread: int,
    threads: int,
) -> None:
    size = members.shape[2]
    for step in range(thread, len(picked), threads):
        # Users come first among the nodes, so their positions count from 0.
        users, kinds = np.empty(size, np.int32), np.zeros((2, picked.shape[1]), np.bool_)
        for at in range(size):
            users[positions[step, at]] = picked[step, at] - first_user
            kinds[0, positions[step, at]] = kinds[1, positions[step, size + at]] = True
        for kind in range(2):
            own = np.flatnonzero(kinds[kind])
            counts[step, kind] = len(own)
            for nth, position in enumerate(own):
                members[step, kind, nth], weights[step, kind, nth] = position, 1 / len(own)
        _chosen(CSR(starts, ends, values), users[: counts[step, 0]], picked[step, 3 * size :], chosen[step])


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
def _chosen(history: CSR, users: np.ndarray, shared: np.ndarray, chosen: np.ndarray) -> None:
    might_be_shared, chosen[:] = np.zeros(1 << 15, np.bool_), False
    for bundle in shared:
        might_be_shared[bundle & 0x7FFF] = True
    for user, row in enumerate(users):
        start, end = history.starts[row], history.ends[row]
        if end - start > LONGEST_SCAN:
            for place in range(len(shared)):
                chosen[user, place] = contains(history.values, start, end, shared[place])
            continue
        for at in range(start, end):
            bundle = history.values[at]
            if might_be_shared[bundle & 0x7FFF] and contains(shared, 0, len(shared), bundle):
                chosen[user, first_at_least(shared, 0, len(shared), bundle)] = True
