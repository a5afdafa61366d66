"""The `full` plan on a device: whole graphs that stay there, and one step whose tensors are refilled in place.

No shape or address changes from step to step and the host never waits, so a CUDA graph can replay it.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph import augmentation
from hclbr_dist.graph.augmentation import EdgeDropout
from hclbr_dist.graph.batches import Batches
from hclbr_dist.graph.device_batches import DeviceBatches
from hclbr_dist.graph.planner import Step
from hclbr_dist.graph.shards import Shard
from hclbr_dist.models.views import Blocks, ViewBlocks
from hclbr_dist.ops.csr import CSR, threshold_of
from hclbr_dist.ops.device_blocks import Bags, DeviceBlock, TwoWayBags
from hclbr_dist.ops.device_hashing import high_bits, mixed, scrambled
from hclbr_dist.ops.rows import upload


class _Edges:
    """Weighted edges, of which dropout zeroes some."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, size: int, device: torch.device):
        order = np.argsort(rows, kind="stable")
        rows, columns, weights = rows[order], columns[order], weights[order]
        self.bags = Bags.on(device, CSR.from_lengths(np.bincount(rows, minlength=size), columns), weights)
        self._whole_weights = upload(weights.copy(), device)
        self._keys = upload(np.minimum(rows, columns).astype(np.int64) << 32 | np.maximum(rows, columns), device)
        self._is_loop = upload(rows == columns, device)

    def thin(self, dropout: EdgeDropout) -> None:
        kept = high_bits(mixed(self._keys ^ dropout.key), 32) >= threshold_of(dropout.rate)
        torch.mul(self._whole_weights, kept | self._is_loop, out=self.bags.weights)


class ResidentSteps:
    def __init__(self, shard: Shard, batches: Batches, config: Config, group: ProcessGroup) -> None:
        self._shard, self._config, self._group = shard, config, group
        self._batches = DeviceBatches(batches, config, group)
        self._edges: list[_Edges] = []
        self._masked: list[tuple[str, int, Tensor, Tensor]] = []
        self._dropout: EdgeDropout | None = None
        self._every_node = torch.arange(shard.ownership.node_count, device=group.device)
        batch = self._batches.batch
        assert isinstance(batch.nodes, Tensor)
        blocks = Blocks(self._view("bundle_view", batch.nodes))
        if config.item_view:
            blocks.item_view = self._view("item_view", None)
            blocks.pooling = DeviceBlock(self._sums("pooling"), batch.nodes)
        self._step = Step(batch, blocks, None)

    def _sums(self, name: str) -> TwoWayBags:
        graph, ownership = self._shard.graphs[name], self._shard.ownership
        rows, columns = graph.lists.pairs()
        weights = graph.row_scale(rows) / np.float32(augmentation.kept_share(self._config, name))
        if graph.is_mean:
            # Pooling passes each user through.
            users = np.arange(ownership.counts["user"])
            rows, columns = np.concatenate([users, rows]), np.concatenate([users, columns])
            weights = np.concatenate([np.ones(len(users), np.float32), weights])
        else:
            weights *= graph.column_scale(columns)
        # The views' graphs are their own transposes.
        directions = [(rows, columns), (columns, rows)][: 1 + graph.is_mean]
        edges = [_Edges(*ends, weights, ownership.node_count, self._group.device) for ends in directions]
        self._edges += edges
        return TwoWayBags(edges[0].bags, edges[-1].bags)

    def _view(self, graph: str, wanted: Tensor | None) -> ViewBlocks:
        """Sums are taken for every node. The rest of the last layer is done for the `wanted` ones, or for all."""
        config, layers = self._config, []
        sums = self._sums(graph) if config.layers else None
        for layer in range(1, config.layers + 1):
            layers.append(block := DeviceBlock(sums, wanted if layer == config.layers else None))
            if augmentation.masks(config, graph):
                nodes = self._every_node if block.picks is None else block.picks
                block.mask_keys, block.mask_threshold = torch.zeros_like(nodes), threshold_of(config.dropout)
                self._masked.append((graph, layer, nodes, block.mask_keys))
        return ViewBlocks([*layers], [wanted] * max(config.layers, 1))

    def steps(self, steps: range, pairs_seen: int, epochs: list[int]) -> Iterator[Step]:
        """Each step holds only until the next is asked for."""
        for step, epoch in zip(self._batches.fill(steps, pairs_seen), epochs, strict=True):
            if (dropout := augmentation.edge_dropout(self._config, epoch)) and dropout != self._dropout:
                self._dropout = dropout
                for edges in self._edges:
                    edges.thin(dropout)
            for graph, layer, nodes, keys in self._masked:
                keys.copy_(scrambled(nodes, augmentation.mask_key(self._config, graph, step, layer)) % 2**32)
            yield self._step
