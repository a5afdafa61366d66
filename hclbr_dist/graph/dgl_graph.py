"""A shard as one DGL graph, with an edge type for each of its graphs. DGL reads the shard's arrays where they lie."""

import numpy as np
import torch

from hclbr_dist.graph.dgl_import import import_dgl


class DglGraph:
    def __init__(self, graphs: dict[str, tuple[np.ndarray, np.ndarray]], node_count: int) -> None:
        """Each graph is the offsets of its rows, and their neighbours."""
        dgl = self._dgl = import_dgl()
        no_ids, row_count = torch.empty(0, dtype=torch.int32), len(next(iter(graphs.values()))[0]) - 1
        edges = {("node", name, "row"): ("csc", (*map(torch.from_numpy, csc), no_ids)) for name, csc in graphs.items()}
        self._graph = dgl.heterograph(edges, {"node": node_count, "row": row_count}, idtype=torch.int32)
        # Each call into DGL is slow through ctypes, and it makes one for every member of a list that it is given.
        listed = dgl._ffi.object_generic.convert_to_object
        self._no_nodes, self._none_excluded = listed(self._as_dgl(no_ids)), listed([])
        self._uniform = listed([self._as_dgl(torch.empty(0))] * len(graphs))
        self._fanouts: dict[tuple[str, int], object] = {}

    def _as_dgl(self, tensor: torch.Tensor) -> object:
        return self._dgl.backend.to_dgl_nd(tensor)

    def seed(self, seed: int) -> None:
        self._dgl.seed(seed % 2**31)

    def sample(self, name: str, rows: np.ndarray, fanout: int) -> np.ndarray:
        """For each row, the positions of `fanout` distinct neighbours among the graph's. Each must have so many.

        This is the call inside `dgl.sampling.sample_neighbors`, whose wrapping takes as long as it does.
        """
        dgl, graph = self._dgl, self._graph
        seeds = [self._as_dgl(torch.from_numpy(rows)) if kind == "row" else self._no_nodes for kind in graph.ntypes]
        if (name, fanout) not in self._fanouts:
            self._fanouts[name, fanout] = self._as_dgl(torch.tensor([fanout * (own == name) for own in graph.etypes]))
        sample = dgl.sampling.neighbor._CAPI_DGLSampleNeighbors(
            graph._graph, seeds, self._fanouts[name, fanout], "in", self._uniform, self._none_excluded, False
        )
        by_type = dgl.heterograph_index._CAPI_DGLHeteroSubgraphGetInducedEdges(sample)
        edges = dgl._api_internal._ListGetItem(by_type, graph.etypes.index(name)).data
        return dgl.backend.from_dgl_nd(edges).numpy().reshape(-1, fanout)
