"""Who owns a node.

Users, bundles and items share one range of *nodes*, in that order. A worker owns one run of each kind, and
keeps them one after another as its *rows*. Numbers are in hash order, so the runs are fair samples.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from data_prep.dataset import KINDS, share
from hclbr_common.compiling import kernel
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.ops.csr import first_at_least


class Ownership:
    def __init__(self, counts: dict[str, int], group: ProcessGroup) -> None:
        self.counts, self.group = counts, group
        firsts = np.cumsum([0, *(counts[kind] for kind in KINDS)]).tolist()
        self.first_node, self.node_count = dict(zip(KINDS, firsts, strict=False)), firsts[-1]
        self.row_count = sum(len(self.numbers(kind)) for kind in KINDS)

    def numbers(self, kind: str, rank: int | None = None) -> range:
        """The numbers of a kind that a worker owns; by default this one."""
        return share(self.counts[kind], self.group.rank if rank is None else rank, self.group.size)

    def nodes(self, kind: str, rank: int | None = None) -> slice:
        numbers = self.numbers(kind, rank)
        return slice(self.first_node[kind] + numbers.start, self.first_node[kind] + numbers.stop)

    def row_offset(self, kind: str) -> int:
        """What to add to one of this worker's numbers to get its row."""
        return sum(len(self.numbers(earlier)) for earlier in KINDS[: KINDS.index(kind)]) - self.numbers(kind).start

    def rows(self, kind: str, numbers: range | None = None) -> slice:
        """The rows that hold some of this worker's numbers; by default all of the kind."""
        numbers = self.numbers(kind) if numbers is None else numbers
        return slice(self.row_offset(kind) + numbers.start, self.row_offset(kind) + numbers.stop)

    @cached_property
    def run_ends(self) -> np.ndarray:
        return np.array([self.nodes(kind, rank).stop for kind in KINDS for rank in range(self.group.size)], np.int32)

    def rows_of(self, nodes: np.ndarray) -> np.ndarray:
        """The rows of nodes that this worker owns."""
        if self.group.size == 1:
            return nodes
        shifts = np.array([self.nodes(kind).start - self.rows(kind).start for kind in KINDS], np.int32)
        kinds = (nodes >= self.first_node["bundle"]).view(np.int8) + (nodes >= self.first_node["item"])
        return nodes - shifts[kinds]


class Route:
    """The one exchange that sharding needs: send nodes to their owners, and bring the answers back.

    A worker's own nodes are the last that it sends and the first that it receives, so one buffer can hold
    both sides of an exchange and its own part never moves.
    """

    def __init__(self, ownership: Ownership, nodes: np.ndarray, group: ProcessGroup) -> None:
        self._group = group
        self._asked = [(group.rank + 1 + turn) % group.size for turn in range(group.size)]
        self._asking = [group.rank, *self._asked[:-1]]
        # `order` lists the given nodes as they travel, and `places` undoes it.
        self.order, self.places, self.sent = _by_owner(nodes, ownership.run_ends, group.size, self._asked[0])
        one_each = np.ones(group.size, np.int64)
        self.received = self._carry(self.sent, self._asked, one_each, self._asking, one_each)

    def _carry(
        self, values: np.ndarray, to: list[int], sent: np.ndarray, senders: list[int], received: np.ndarray
    ) -> np.ndarray:
        if self._group.size == 1:
            return values
        out = np.empty(received.sum(), values.dtype)
        outgoing, incoming = _runs(torch.from_numpy(values), to, sent), _runs(torch.from_numpy(out), senders, received)
        incoming[self._group.rank].copy_(outgoing[self._group.rank])
        self._group.swap(outgoing, incoming)
        return out

    def send(self, values: np.ndarray) -> np.ndarray:
        """Deliver one value for each node. Returns those that this worker was sent."""
        return self._carry(values[self.order], self._asked, self.sent, self._asking, self.received)

    def answer(self, values: np.ndarray, lengths: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """Return a list for each node received. `expected` has the lengths that come back, in `order`."""

        def per_worker(sizes: np.ndarray, counts: np.ndarray) -> np.ndarray:
            return np.array([part.sum() for part in np.split(sizes, counts.cumsum()[:-1])])

        return self._carry(
            values, self._asking, per_worker(lengths, self.received), self._asked, per_worker(expected, self.sent)
        )

    @property
    def buffer_rows(self) -> int:
        return int(self.sent.sum() + self.received[1:].sum())

    def sides(self, buffer: Tensor) -> tuple[Tensor, Tensor]:
        """A buffer's rows for the nodes sent and for those received. They overlap in the worker's own."""
        return buffer[: self.sent.sum()], buffer[self.sent[:-1].sum() :]

    def move_rows(self, buffer: Tensor, to_owners: bool) -> None:
        wanted, owned = self.sides(buffer)
        runs = _runs(wanted, self._asked, self.sent), _runs(owned, self._asking, self.received)
        self._group.swap(runs[not to_owners], runs[to_owners], of_rows=True)


def _runs(values: Tensor, ranks: list[int], sizes: np.ndarray) -> dict[int, Tensor]:
    return dict(zip(ranks, values.split(sizes.tolist()), strict=True))


@kernel
def _by_owner(
    nodes: np.ndarray, run_ends: np.ndarray, workers: int, first: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A counting sort by owner, starting from owner `first`. Nodes come mostly sorted, so runs are long."""
    places, counts = np.empty(len(nodes), np.int32), np.zeros(workers, np.int64)
    low = high = turn = 0
    for at, node in enumerate(nodes):
        if not low <= node < high:
            run = first_at_least(run_ends, 0, len(run_ends), node + 1)
            low, high, turn = run_ends[run - 1] if run else 0, run_ends[run], (run - first) % workers
        places[at] = turn
        counts[turn] += 1
    order, filled = np.empty(len(nodes), np.int32), counts.cumsum() - counts
    for at in range(len(nodes)):
        turn = places[at]
        order[filled[turn]], places[at] = at, filled[turn]
        filled[turn] += 1
    return order, places, counts
