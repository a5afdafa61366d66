"""Where a step's neighbours come from: whole graphs, or DGL samples of the owners' shards."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hclbr_common.compiling import kernel
from hclbr_dist.distributed.ownership import Route
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.augmentation import EdgeDropout
from hclbr_dist.graph.dgl_graph import DglGraph
from hclbr_dist.graph.dgl_import import import_dgl
from hclbr_dist.graph.shards import Shard
from hclbr_dist.ops.csr import CSR, Array
from hclbr_dist.ops.lanes import prefetch

# In rows, and then in neighbours.
AHEAD, LINE, MOST_PREFETCHED = 8, 16, 128


class Request(NamedTuple):
    graph: str
    nodes: np.ndarray
    # How many hops each node is from the batch.
    depths: np.ndarray


# Each node's neighbours, and the factor by which their sum estimates the sum over all of them.
Answer = tuple[CSR, np.ndarray | float]


class AllNeighbours:
    """The `full` plan. Answers point into the whole graphs, less the edges that the current dropout takes."""

    def __init__(self, shard: Shard) -> None:
        self._graphs = shard.graphs
        self._dropout: EdgeDropout | None = None
        self._kept = {name: graph.csr for name, graph in shard.graphs.items()}
        self._nodes = np.arange(shard.ownership.node_count, dtype=np.int32)

    def find(self, requests: Sequence[Request], dropout: EdgeDropout | None, seed: int) -> list[Answer]:
        if dropout and dropout != self._dropout:
            self._dropout = dropout
            self._kept = {name: graph.csr.drop_edges(self._nodes, *dropout) for name, graph in self._graphs.items()}
        return [(self._kept[request.graph].take(request.nodes), 1.0) for request in requests]


class SampledNeighbours:
    """The `sampled` plan. One exchange answers all of a hop's requests."""

    def __init__(self, shard: Shard, fanouts: Sequence[int], group: ProcessGroup) -> None:
        self._shard, self._fanouts, self._group = shard, np.array(fanouts, np.int32), group
        import_dgl()

    @cached_property
    def _graph(self) -> DglGraph:
        """Each process that samples makes its own, over the same arrays."""
        arrays = {name: (graph.offsets, graph.neighbours) for name, graph in self._shard.graphs.items()}
        return DglGraph(arrays, self._shard.ownership.node_count)

    def find(self, requests: Sequence[Request], dropout: EdgeDropout | None, seed: int) -> list[Answer]:
        degrees = [self._shard.graphs[request.graph].degrees.take(request.nodes) for request in requests]
        fanouts = [self._fanouts.take(request.depths, mode="clip") for request in requests]
        self._graph.seed(seed)
        if self._group.size == 1:
            found = [self._sample(r.graph, r.nodes, most) for r, most in zip(requests, fanouts, strict=True)]
        else:
            found = self._from_owners(requests, np.concatenate(fanouts), np.concatenate(degrees))
        return [
            (
                lists.drop_edges(request.nodes, *dropout) if dropout else lists.packed(),
                np.divide(degree, np.maximum(lists.lengths, 1), dtype=np.float32),
            )
            for request, lists, degree in zip(requests, found, degrees, strict=True)
        ]

    def _from_owners(self, requests: Sequence[Request], fanouts: np.ndarray, degrees: np.ndarray) -> list[CSR]:
        ownership, sizes = self._shard.ownership, [len(request.nodes) for request in requests]
        nodes = np.concatenate([request.nodes for request in requests])
        route = Route(ownership, nodes, self._group)
        # A node travels with the request that it belongs to, and with its depth.
        jobs = np.concatenate([r.depths.astype(np.int64) | at << 8 for at, r in enumerate(requests)])
        asked = route.send(jobs << 32 | nodes)
        rows, most = ownership.rows_of(asked.astype(np.int32)), self._fanouts.take(asked >> 32 & 0xFF, mode="clip")
        places = [np.flatnonzero(asked >> 40 == at) for at in range(len(requests))]
        parts = [self._sample(r.graph, rows[at], most[at]) for r, at in zip(requests, places, strict=True)]
        order = np.empty(len(asked), np.int32)
        order[np.concatenate(places)] = np.arange(len(asked))
        sampled, expected = CSR.joined(parts).take(order).packed(), np.minimum(degrees, fanouts)[route.order]
        found = CSR.from_lengths(expected, route.answer(sampled.values, sampled.lengths, expected))
        return [found.take(own) for own in np.split(route.places, np.cumsum(sizes[:-1]))]

    def _sample(self, name: str, rows: np.ndarray, fanouts: np.ndarray) -> CSR:
        graph = self._shard.graphs[name]
        offsets, values, is_long = _short_lists(graph.offsets, graph.neighbours, rows, fanouts)
        for fanout in set(self._fanouts.tolist()):
            if len(at := np.flatnonzero(is_long & (fanouts == fanout))):
                _fill(values, offsets[at], self._graph.sample(name, rows[at], fanout), graph.neighbours)
        return CSR.from_offsets(offsets, values)


@kernel
def _short_lists(offsets: Array, neighbours: Array, rows: Array, fanouts: Array) -> tuple[Array, Array, Array]:
    """Room for each row's sample. A list that is no longer than its fan-out is its own, and is copied in."""
    starts, lengths = np.empty(len(rows), np.int32), np.empty(len(rows), np.int32)
    for at, row in enumerate(rows):
        starts[at], lengths[at] = offsets[np.uint64(row)], offsets[np.uint64(row + 1)] - offsets[np.uint64(row)]
    places = np.zeros(len(rows) + 1, np.int32)
    for at in range(len(rows)):
        places[at + 1] = places[at] + min(lengths[at], fanouts[at])
    values = np.empty(places[-1], np.int32)
    for at in range(len(rows)):
        # DGL waits for each row's memory in turn, so a long list's is asked for here.
        ahead = min(at + AHEAD, len(rows) - 1)
        for line in range(0, min(lengths[ahead], MOST_PREFETCHED) + LINE - 1, LINE):
            prefetch(neighbours, starts[ahead] + line)
        for nth in range(lengths[at] if lengths[at] <= fanouts[at] else 0):
            values[np.uint64(places[at] + nth)] = neighbours[np.uint64(starts[at] + nth)]
    return places, values, lengths > fanouts


@kernel
def _fill(values: Array, starts: Array, edges: Array, neighbours: Array) -> None:
    for at, start in enumerate(starts):
        for nth in range(edges.shape[1]):
            values[np.uint64(start + nth)] = neighbours[np.uint64(edges[at, nth])]
