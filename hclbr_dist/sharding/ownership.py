"""Who owns a node.

Users, bundles and items share one range of *nodes*, in that order. A worker owns one run of each kind, and
keeps them one after another as its *rows*. Numbers are in hash order, so the runs are fair samples.
"""

from functools import cached_property

import numpy as np

from data_prep.dataset import KINDS, share
from hclbr_dist.sharding.team import Team


class Ownership:
    def __init__(self, counts: dict[str, int], team: Team) -> None:
        self.counts, self.team = counts, team
        firsts = np.cumsum([0, *(counts[kind] for kind in KINDS)]).tolist()
        self.first_node, self.node_count = dict(zip(KINDS, firsts, strict=False)), firsts[-1]
        self.row_count = sum(len(self.numbers(kind)) for kind in KINDS)

    def numbers(self, kind: str, rank: int | None = None) -> range:
        """The numbers of a kind that a worker owns; by default this one."""
        return share(self.counts[kind], self.team.rank if rank is None else rank, self.team.size)

    def nodes(self, kind: str, rank: int | None = None) -> slice:
        numbers = self.numbers(kind, rank)
        return slice(self.first_node[kind] + numbers.start, self.first_node[kind] + numbers.stop)

    def rows(self, kind: str, numbers: range | None = None) -> slice:
        """The rows that hold some of this worker's numbers; by default all of the kind."""
        own = self.numbers(kind)
        numbers = own if numbers is None else numbers
        first = sum(len(self.numbers(earlier)) for earlier in KINDS[: KINDS.index(kind)]) + numbers.start - own.start
        return slice(first, first + len(numbers))

    @cached_property
    def _run_ends(self) -> np.ndarray:
        return np.array([self.nodes(kind, rank).stop for kind in KINDS for rank in range(self.team.size)], np.int32)

    def owners(self, nodes: np.ndarray) -> np.ndarray:
        return (np.searchsorted(self._run_ends, nodes, "right") % self.team.size).astype(np.int16)

    def rows_of(self, nodes: np.ndarray) -> np.ndarray:
        """The rows of nodes that this worker owns."""
        if self.team.size == 1:
            return nodes
        shifts = np.array([self.nodes(kind).start - self.rows(kind).start for kind in KINDS], np.int32)
        kinds = (nodes >= self.first_node["bundle"]).view(np.int8) + (nodes >= self.first_node["item"])
        return nodes - shifts[kinds]

    def nodes_of(self, rows: np.ndarray) -> np.ndarray:
        shifts = np.array([self.nodes(kind).start - self.rows(kind).start for kind in KINDS], np.int32)
        kinds = (rows >= self.rows("bundle").start).view(np.int8) + (rows >= self.rows("item").start)
        return rows + shifts[kinds]


class Route:
    """The one exchange that sharding needs: send nodes to their owners, and bring the answers back."""

    def __init__(self, ownership: Ownership, nodes: np.ndarray, team: Team) -> None:
        self.team = team
        # `order` lists the given nodes as they travel, and `places` undoes it.
        self.order = self.places = np.arange(len(nodes), dtype=np.int32)
        self.sent = np.array([len(nodes)])
        if team.size > 1:
            owners = ownership.owners(nodes)
            self.order = np.argsort(owners, kind="stable").astype(np.int32)
            self.places = np.empty_like(self.places)
            self.places[self.order] = np.arange(len(nodes), dtype=np.int32)
            self.sent = np.bincount(owners, minlength=team.size)
        one_each = np.ones(team.size, np.int64)
        self.received = team.swap(self.sent, one_each, one_each)

    def send(self, values: np.ndarray) -> np.ndarray:
        """Deliver one value for each node. Returns those that this worker was sent."""
        return self.team.swap(values[self.order], self.sent, self.received)

    def answer(self, values: np.ndarray, lengths: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """Return a list for each node received. `expected` has the lengths that come back, in `order`."""

        def per_worker(sizes: np.ndarray, counts: np.ndarray) -> np.ndarray:
            return np.diff(np.concatenate([[0], sizes.cumsum()])[counts.cumsum()], prepend=0)

        return self.team.swap(values, per_worker(lengths, self.received), per_worker(expected, self.sent))
