"""A training step on its device: planned for its batch alone, or over whole graphs that stay there."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.distributed.tables import Lookup
from hclbr_dist.graph import augmentation
from hclbr_dist.graph.augmentation import EdgeDropout
from hclbr_dist.graph.batches import Drawn
from hclbr_dist.graph.planner import Planner
from hclbr_dist.graph.shards import Shard
from hclbr_dist.models.content import Content
from hclbr_dist.models.losses import Batch, Members
from hclbr_dist.models.replica import Replica
from hclbr_dist.models.views import Layer
from hclbr_dist.ops.aggregate import placed
from hclbr_dist.ops.blocks import ResidentBlock, TorchBlock
from hclbr_dist.ops.memory import upload

# Here launches and copies cost more than the rows that a batch does not need.
WHOLE_GRAPH_DEVICES: tuple[str, ...] = ("cuda", "meta")


class Step(NamedTuple):
    drawn: Drawn
    batch: Batch
    # The layers of each view.
    views: list[list[Layer]]
    lookup: Lookup
    content: Content | None


class Steps:
    def __init__(self, shard: Shard, replica: Replica, config: Config, group: ProcessGroup) -> None:
        self._attributes, self._config, self._device = replica.attributes, config, group.device
        self._planner = Planner(shard, replica, config, group)
        self._nodes = np.arange(shard.ownership.node_count * (config.tables == "replicated"), dtype=np.int32)
        self._all_content = replica.content(self._nodes) if len(self._nodes) else None

    def of(self, drawn: Drawn, step: int, epoch: int) -> Step:
        device = self._device
        planned, lookup = self._planner.plan(drawn.nodes, step, augmentation.edge_dropout(self._config, epoch))
        views = [[Layer(placed(b, device), upload(at, device), hop, n) for b, at, hop, n in own] for own in planned]
        content = self._all_content
        if self._attributes and lookup.own_rows is not None:
            content = self._attributes.take(lookup.own_rows, device)
        *pairs, users, positives = (upload(array, device) for array in drawn[1:])
        return Step(drawn, Batch._make([*pairs, Members(users), Members(positives)]), views, lookup, content)


class WholeGraphSteps(Steps):
    """One step, planned for every node and refilled in place. No shape or address changes, as a CUDA graph needs."""

    def __init__(self, shard: Shard, replica: Replica, config: Config, group: ProcessGroup) -> None:
        super().__init__(shard, replica, config, group)
        planned, self._lookup = self._planner.plan(self._nodes, 0, None)
        self._views = [[(layer, ResidentBlock(layer.block, self._device)) for layer in own] for own in planned]
        self._dropout: EdgeDropout | None = None
        self._buffers: list[Tensor] = []

    def of(self, drawn: Drawn, step: int, epoch: int) -> Step:
        """It holds only until the next is asked for."""
        config, dropout = self._config, augmentation.edge_dropout(self._config, epoch)
        for layer, resident in (both for view in self._views for both in view):
            if dropout and dropout != self._dropout:
                resident.keep_edges(layer.block.csr.kept_edges(self._nodes, *dropout))
            if augmentation.drops_messages(config, layer.hop):
                resident.set_mask(augmentation.message_mask(config, layer.hop, layer.number, self._nodes, step))
        self._dropout = dropout

        arrays = [upload(array, self._device) for array in drawn.padded()]
        self._buffers = self._buffers or [torch.empty_like(array) for array in arrays]
        nodes, *pairs, users, positives, user_weights, positive_weights = map(Tensor.copy_, self._buffers, arrays)
        batch = Batch._make([*pairs, Members(users, user_weights), Members(positives, positive_weights)])
        last = Layer(TorchBlock(picks=nodes))
        views = [[*(at._replace(block=own.block, wanted=None) for at, own in view), last] for view in self._views]
        return Step(drawn, batch, views, self._lookup, self._all_content)


def steps_for(shard: Shard, replica: Replica, config: Config, group: ProcessGroup) -> Steps:
    if config.plan == "sampled":
        return Steps(shard, replica, config, group.with_own_group())
    return (WholeGraphSteps if group.device.type in WHOLE_GRAPH_DEVICES else Steps)(shard, replica, config, group)
