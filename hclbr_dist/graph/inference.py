"""Exact final vectors, layer by layer over the shards, with no augmentation."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from data_prep.dataset import KINDS
from hclbr_dist.config import Config
from hclbr_dist.distributed.ownership import Ownership
from hclbr_dist.distributed.tables import Tables
from hclbr_dist.graph.shards import Graph, Shard
from hclbr_dist.models.views import ViewBlocks, propagate
from hclbr_dist.ops.aggregate import Block
from hclbr_dist.ops.rows import Picked, Rows, zeros

SLAB_BYTES = 64 << 20


@dataclass
class _SpreadBlock:
    """A block whose sources lie on every worker. Each in turn broadcasts its rows, a slab at a time."""

    graph: Graph
    ownership: Ownership
    rows: np.ndarray
    # For each kind that these rows have as neighbours, where this worker's begin in the source.
    sources: dict[str, int]

    def aggregate(self, source: Rows, normalize: bool = False, plus: Picked | None = None) -> Rows:
        group, values = self.ownership.group, source.values
        out = zeros(len(self.rows), values.shape[1], values.device)
        so_far = Picked.whole(Rows.of(out))
        lists = self.graph.lists.take(self.rows)
        slab_rows = SLAB_BYTES // values[:0].element_size() // values.shape[1] if group.size > 1 else len(values) + 1
        incoming = values.new_empty(slab_rows if group.size > 1 else 0, values.shape[1])
        for kind, first_row in self.sources.items():
            for owner in range(group.size):
                nodes = self.ownership.nodes(kind, owner)
                for first in range(nodes.start, nodes.stop, slab_rows):
                    stop = min(first + slab_rows, nodes.stop)
                    slab = (values[first_row + first - nodes.start :] if owner == group.rank else incoming)[
                        : stop - first
                    ]
                    group.broadcast(slab, owner)
                    block = Block(lists.between(first, stop), column_scale=self.graph.column_scale(slice(first, stop)))
                    block.write(slab, out, first_column=first, plus=so_far)
        finish = Block.picking(np.arange(len(out), dtype=np.int32))
        finish.row_scale = self.graph.row_scale(self.ownership.nodes_of(self.rows))
        finish.write(out, out, normalize=normalize, plus=plus)
        return Rows.of(out)


class Inference:
    """Every worker of the shard's group must make the same calls, each for its own nodes."""

    def __init__(self, shard: Shard, tables: Tables, config: Config) -> None:
        self._shard, self._ownership, self._config = shard, shard.ownership, config
        self.has_items = config.item_view
        values = tables.values
        if tables.ownership.row_count != self._ownership.row_count:
            values = torch.cat([values[self._ownership.nodes(kind)] for kind in KINDS])
        self._table = Rows.of(values)

    def _rows(self, kind: str) -> np.ndarray:
        rows = self._ownership.rows(kind)
        return np.arange(rows.start, rows.stop, dtype=np.int32)

    def _block(self, graph: str, rows: np.ndarray, *kinds: str) -> _SpreadBlock:
        sources = {kind: self._ownership.rows(kind).start for kind in kinds}
        return _SpreadBlock(self._shard.graphs[graph], self._ownership, rows, sources)

    def neighbourhood(self, graph: str, rows: np.ndarray, neighbour_kind: str) -> Tensor:
        """The direction of the first layer."""
        return self._block(graph, rows.astype(np.int32), neighbour_kind).aggregate(self._table, normalize=True).values

    def _final(self, graph: str, rows: np.ndarray, neighbour_kind: str) -> Rows:
        ownership, layers = self._ownership, self._config.layers
        blocks = [self._block(graph, rows, neighbour_kind)][:layers]
        if layers > 1:
            every_row = np.arange(ownership.row_count, dtype=np.int32)
            blocks = [self._block(graph, every_row, "user", graph.removesuffix("_view"))] * (layers - 1) + blocks
        return propagate(self._table, ViewBlocks([*blocks], [rows] * max(layers, 1)), self._config.normalize_layers)

    def users(self, numbers: np.ndarray) -> Tensor:
        """Both views side by side, so that a dot product with a bundle's vector is the score."""
        rows = (numbers - self._ownership.numbers("user").start).astype(np.int32)
        kinds = ("bundle", "item") if self._config.item_view else ("bundle",)
        return torch.cat([self._final(f"{kind}_view", rows, kind).values for kind in kinds], 1)

    def items(self) -> Tensor:
        """This worker's items, in the item view."""
        return self._final("item_view", self._rows("item"), "user").values

    def bundles(self) -> Tensor:
        """Every bundle's vector, on every worker."""
        ownership, width, rows = self._ownership, self._config.embedding_size, self._rows("bundle")
        vectors = zeros(ownership.counts["bundle"], width * (1 + self._config.item_view), self._table.values.device)
        own = vectors[ownership.numbers("bundle").start :][: len(rows)]
        if self._config.item_view:
            pooling = _SpreadBlock(self._shard.graphs["pooling"], ownership, rows, {"item": 0})
            own[:, width:] = pooling.aggregate(Rows.of(self.items())).values
        own[:, :width] = self._final("bundle_view", rows, "user").values
        for owner in range(ownership.group.size):
            numbers = ownership.numbers("bundle", owner)
            ownership.group.broadcast(vectors[numbers.start : numbers.stop], owner)
        return vectors
