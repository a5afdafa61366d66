"""Where a step's neighbours come from: whole graphs, or DGL samples of the owners' shards."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from hclbr_dist.distributed.ownership import Route
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.augmentation import EdgeDropout
from hclbr_dist.graph.dgl_import import import_dgl
from hclbr_dist.graph.shards import Shard
from hclbr_dist.ops.csr import CSR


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
        self._dgl = import_dgl()
        sizes = {"node": shard.ownership.node_count, "row": shard.ownership.row_count}
        no_edge_ids = torch.empty(0, dtype=torch.int32)
        self._graphs = {}
        for name, graph in shard.graphs.items():
            csc = *map(torch.from_numpy, (graph.offsets, graph.neighbours)), no_edge_ids
            self._graphs[name] = self._dgl.heterograph({("node", "to", "row"): ("csc", csc)}, sizes, idtype=torch.int32)

    def find(self, requests: Sequence[Request], dropout: EdgeDropout | None, seed: int) -> list[Answer]:
        ownership, kinds = self._shard.ownership, len(self._fanouts)
        nodes = np.concatenate([request.nodes for request in requests])
        # A node's job says which graph to sample, and with which fan-out.
        jobs = np.concatenate(
            [at * kinds + np.minimum(r.depths, kinds - 1, dtype=np.int64) for at, r in enumerate(requests)]
        )
        degrees = np.concatenate([self._shard.graphs[r.graph].degrees[r.nodes] for r in requests])
        lengths = np.minimum(degrees, self._fanouts[jobs % kinds])

        route = Route(ownership, nodes, self._group)
        asked = route.send(jobs << 32 | nodes)
        sampled = self._sample(
            [r.graph for r in requests], ownership.rows_of(asked.astype(np.int32)), asked >> 32, seed
        )
        expected = lengths[route.order]
        found = CSR.from_lengths(expected, route.answer(sampled.values, sampled.lengths, expected)).take(route.places)

        answers: list[Answer] = []
        scale = np.divide(degrees, np.maximum(lengths, 1), dtype=np.float32)
        for request, end in zip(requests, np.cumsum([len(r.nodes) for r in requests]), strict=True):
            rows = slice(end - len(request.nodes), end)
            lists = found.take(rows)
            answers.append((lists.drop_edges(request.nodes, *dropout) if dropout else lists.packed(), scale[rows]))
        return answers

    def _sample(self, graphs: list[str], rows: np.ndarray, jobs: np.ndarray, seed: int) -> CSR:
        self._dgl.seed(seed % 2**31)
        starts, ends = np.empty(len(rows), np.int32), np.empty(len(rows), np.int32)
        samples, filled = [np.empty(0, np.int32)], 0
        for job in np.flatnonzero(np.bincount(jobs)):
            graph, depth = divmod(job, len(self._fanouts))
            at, fanout = np.flatnonzero(jobs == job), int(self._fanouts[depth])
            lengths = np.minimum(self._shard.graphs[graphs[graph]].csr.take(rows[at]).lengths, fanout)
            ends[at] = filled + lengths.cumsum()
            starts[at] = ends[at] - lengths
            if lengths.any():
                seeds = {"row": torch.from_numpy(rows[at])}
                sample = self._dgl.sampling.sample_neighbors(
                    self._graphs[graphs[graph]], seeds, int(lengths.max()), copy_ndata=False, copy_edata=False
                )
                # The edges come grouped by seed, in the seeds' order.
                samples.append(sample.edges()[0].numpy())
                filled += len(samples[-1])
        return CSR(starts, ends, np.concatenate(samples)).packed()
