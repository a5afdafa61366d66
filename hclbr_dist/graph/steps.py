"""A training step as the host prepares it: planned for its batch, or for a device that holds the whole graphs."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.distributed.tables import Lookup
from hclbr_dist.graph import augmentation
from hclbr_dist.graph.batches import Drawn
from hclbr_dist.graph.planner import Planner
from hclbr_dist.graph.shards import Shard
from hclbr_dist.models.content import Content
from hclbr_dist.models.losses import Batch, Members
from hclbr_dist.models.replica import Replica
from hclbr_dist.models.views import Layer
from hclbr_dist.ops.aggregate import form_for
from hclbr_dist.ops.csr import threshold_of
from hclbr_dist.ops.edges import DeviceBlock, ResidentBlock, keys_of

# These get batches of one size, and plan the full plan's steps themselves, since the host could not keep up.
ACCELERATORS: tuple[str, ...] = ("cuda",)


class Step(NamedTuple):
    """Its tensors are on the host, until it is taken."""

    drawn: Drawn
    batch: Batch
    # What `Steps.layers` makes each view's layers from.
    views: Any
    lookup: Lookup
    # Of the lookup's own rows, unless those are all the rows.
    content: Content | None = None


class Steps:
    def __init__(self, shard: Shard, replica: Replica, config: Config, group: ProcessGroup) -> None:
        self._attributes, self._config, self._device = replica.attributes, config, group.device
        self._planner = Planner(shard, replica, config, group)
        self._nodes = np.arange(shard.ownership.node_count * (config.tables == "replicated"), dtype=np.int32)
        self.all_content = replica.content(self._nodes) if len(self._nodes) else None

    def of(self, drawn: Drawn, step: int, epoch: int) -> Step:
        device, content = self._device, None
        planned, lookup = self._planner.plan(drawn.nodes, step, augmentation.edge_dropout(self._config, epoch))
        views = [[Layer(form_for(b, device), torch.from_numpy(at), hop, n) for b, at, hop, n in own] for own in planned]
        if self._attributes and lookup.own_rows is not None:
            content = self._attributes.take(lookup.own_rows, device)
        return Step(drawn, self._batch(drawn), views, lookup, content)

    def layers(self, views: Any) -> list[list[Layer]]:
        """From a step's `views`, once those are on the device."""
        return views

    def _batch(self, drawn: Drawn) -> Batch:
        user, positive, negative, shared, chosen, *rows = map(torch.from_numpy, drawn[1:8])
        if self._device.type in ACCELERATORS:
            users, positives = map(Members, rows, map(torch.from_numpy, drawn.weights))
        else:
            users, positives = (Members(own[:count]) for own, count in zip(rows, drawn.counts, strict=True))
            chosen = chosen[: len(users.rows)]
        return Batch(user, positive, negative, shared, chosen, users, positives)


class _Wanted(NamedTuple):
    nodes: Tensor
    # Edge dropout's key and threshold.
    dropout: Tensor | None
    # For each layer of each view.
    mask_keys: list[list[Tensor | None]]


class WholeGraphSteps(Steps):
    """Every layer is planned once, for all nodes. The device then picks out the edges that a batch needs."""

    def __init__(self, shard: Shard, replica: Replica, config: Config, group: ProcessGroup) -> None:
        super().__init__(shard, replica, config, group)
        planned, lookup = self._planner.plan(self._nodes, 0, None)
        self._lookup = lookup._replace(positions=[])
        self._views = [[Layer(ResidentBlock(b, self._device), None, hop, n) for b, _, hop, n in own] for own in planned]

    def of(self, drawn: Drawn, step: int, epoch: int) -> Step:
        config, dropout = self._config, augmentation.edge_dropout(self._config, epoch)
        keys = [
            [keys_of(augmentation.message_mask(config, layer.hop, layer.number, self._nodes, step)) for layer in view]
            for view in self._views
        ]
        dropping = torch.from_numpy(np.array([dropout.key, threshold_of(dropout.rate)])) if dropout else None
        return Step(drawn, self._batch(drawn), _Wanted(torch.from_numpy(drawn.nodes), dropping, keys), self._lookup)

    def layers(self, views: _Wanted) -> list[list[Layer]]:
        in_batch = views.nodes.new_zeros(len(self._nodes), dtype=torch.int8).index_fill_(0, views.nodes.long(), 1)
        found = []
        for view, mask_keys in zip(self._views, views.mask_keys, strict=True):
            layers, live = [Layer(DeviceBlock(picks=views.nodes))], in_batch
            for at, layer in reversed(list(enumerate(view))):
                # A layer's rows are needed of the one below as well, for the sum over the layers.
                read = live.clone() if at else None
                layers.insert(0, layer._replace(block=layer.block.part(live, read, views.dropout, mask_keys[at])))
                live = live if read is None else read
            found.append(layers)
        return found


def steps_for(shard: Shard, replica: Replica, config: Config, group: ProcessGroup) -> Steps:
    if config.plan == "sampled":
        return Steps(shard, replica, config, group.with_own_group())
    return (WholeGraphSteps if group.device.type in ACCELERATORS else Steps)(shard, replica, config, group)
