"""The blocks of one training step: just the rows that its batch needs, in either plan."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.distributed.tables import Tables
from hclbr_dist.graph import augmentation
from hclbr_dist.graph.neighbours import (
    AllNeighbours,
    Answer,
    Neighbours,
    Request,
    SampledNeighbours,
)
from hclbr_dist.graph.shards import Shard
from hclbr_dist.graph.staging import staged
from hclbr_dist.models.losses import Batch
from hclbr_dist.models.views import Blocks, ViewBlocks
from hclbr_dist.ops.aggregate import Block, Mask
from hclbr_dist.ops.csr import CSR, distinct, key_of, offsets_of
from hclbr_dist.ops.rows import has_kernels


@dataclass
class Step:
    batch: Batch
    blocks: Blocks
    ticket: Any


@dataclass
class _Walk:
    """One view's blocks, found from its last layer down."""

    frontier: Request
    wanted_nodes: np.ndarray
    layers: list[Block] = field(default_factory=list)
    wanted: list[np.ndarray] = field(default_factory=list)


class Planner:
    def __init__(self, shard: Shard, tables: Tables, config: Config, group: ProcessGroup) -> None:
        """`group` must have a group of its own if steps are planned on another thread."""
        self._shard, self._tables, self._config, self._group = shard, tables, config, group
        self._neighbours: Neighbours = (
            AllNeighbours(shard) if config.plan == "full" else SampledNeighbours(shard, config.fanouts, group)
        )

    def plan(self, batch: Batch, step: int, epoch: int) -> Step:
        config, graphs = self._config, self._shard.graphs
        dropout = augmentation.edge_dropout(config, epoch)

        def find(requests: list[Request], hop: int) -> list[Answer]:
            return self._neighbours.find(requests, dropout, key_of(config.seed, step, self._group.rank, hop))

        depths = np.zeros(len(batch.nodes), np.int8)
        walks, pooling = [_Walk(Request("bundle_view", batch.nodes, depths), batch.nodes)], None
        if config.item_view:
            bundles = Request("pooling", batch.nodes[batch.user_count :], depths[batch.user_count :])
            pooling, frontier = self._pooling(batch, self._block(bundles, find([bundles], 0)[0]))
            walks.append(_Walk(frontier, frontier.nodes))

        for layer in range(config.layers, 0, -1):
            for walk, answer in zip(walks, find([walk.frontier for walk in walks], layer), strict=True):
                block, (graph, frontier_nodes, _) = self._block(walk.frontier, answer), walk.frontier
                if augmentation.masks(config, graph):
                    block.mask = Mask.of(
                        frontier_nodes, augmentation.mask_key(config, graph, step, layer), config.dropout
                    )
                walk.layers.insert(0, block)
                if layer > 1:
                    self._descend(walk, block)

        reads = [walk.wanted_nodes for walk in walks] + [b.lists.values for walk in walks for b in walk.layers[:1]]
        located, nodes, ticket = self._tables.locate(reads, self._group)
        for walk, columns in zip(walks, located[len(walks) :], strict=False):
            walk.layers[0].lists = walk.layers[0].lists._replace(values=columns)
            walk.layers[0].column_scale = graphs[walk.frontier.graph].column_scale(nodes)
        found = [ViewBlocks([*walk.layers], [rows, *walk.wanted]) for walk, rows in zip(walks, located, strict=False)]
        blocks = Blocks(found[0], found[1] if pooling else None, pooling)
        if not has_kernels(self._group.device):
            batch, blocks = staged((batch, blocks), self._group.device)
        return Step(batch, blocks, ticket)

    def _block(self, request: Request, answer: Answer) -> Block:
        """A block whose columns are still nodes."""
        lists, scale = answer
        row_scale = self._shard.graphs[request.graph].row_scale(request.nodes) * scale
        return Block(lists, row_scale / np.float32(augmentation.kept_share(self._config, request.graph)))

    def _pooling(self, batch: Batch, contents: Block) -> tuple[Block, Request]:
        """The pooling block, and the nodes that it needs from the item view."""
        users = batch.nodes[: batch.user_count]
        lists = contents.lists.packed()
        nodes, columns = distinct(np.concatenate([users, lists.values]), self._shard.ownership.node_count)
        offsets = offsets_of(np.concatenate([np.ones(len(users), np.int32), lists.lengths]))
        scale = np.concatenate([np.ones(len(users), np.float32), contents.row_scale])
        depths = (np.arange(len(nodes)) >= len(users)).view(np.int8)
        return Block(CSR.from_offsets(offsets, columns), scale), Request("item_view", nodes, depths)

    def _descend(self, walk: _Walk, block: Block) -> None:
        """Make the block's sources, with the wanted nodes, the next frontier."""
        lists, wanted, frontier = block.lists.packed(), walk.wanted_nodes, walk.frontier
        nodes, positions = distinct(np.concatenate([wanted, lists.values]), self._shard.ownership.node_count)
        depths = np.full(len(nodes), len(walk.layers) + (frontier.graph == "item_view"), np.int8)
        depths[positions[: len(wanted)]] = frontier.depths[walk.wanted[0]] if walk.wanted else frontier.depths
        block.lists = lists._replace(values=positions[len(wanted) :])
        block.column_scale = self._shard.graphs[frontier.graph].column_scale(nodes)
        walk.wanted.insert(0, positions[: len(wanted)])
        walk.frontier = Request(frontier.graph, nodes, depths)
