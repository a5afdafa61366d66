"""Exact final vectors, layer by layer over the shards, with no augmentation."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from data_prep.dataset import ends
from hclbr_dist.graph.shards import Shard
from hclbr_dist.models.replica import Replica
from hclbr_dist.models.views import Hop, View, through_hops
from hclbr_dist.ops.aggregate import Finish, aggregate_into
from hclbr_dist.ops.blocks import Block
from hclbr_dist.ops.memory import zeros

SLAB_BYTES = 64 << 20
Numbers = range | np.ndarray


class Inference:
    """Every worker of the shard's group must make the same calls, each for its own nodes."""

    def __init__(self, shard: Shard, replica: Replica) -> None:
        self._shard, self._ownership, self._replica, self.model = shard, shard.ownership, replica, replica.model
        self._width, self._device = replica.tables.values.shape[1], replica.tables.device
        # Layers of products, which every pass over some users would otherwise compute again.
        self._kept: dict[object, Tensor] = {}

    def sums(self, hop: Hop, relation: str, numbers: Numbers, source: Callable[[range], Tensor]) -> Tensor:
        """One layer for some nodes. Each worker in turn broadcasts its `source` rows, a slab at a time."""
        ownership, group, graph = self._ownership, self._ownership.group, self._shard.graph(relation)
        kind, target = ends(relation)
        numbers = np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
        csr = graph.csr.take(numbers + ownership.row_offset(kind))
        out = zeros(len(numbers), self._width, self._device)
        is_whole = group.size == 1 and not self.model.encoder
        slab_rows = ownership.node_count if is_whole else SLAB_BYTES // (4 * self._width)
        for owner in range(group.size):
            held = ownership.numbers(target, owner)
            for some in (held[at : at + slab_rows] for at in range(0, len(held), slab_rows)):
                slab = source(some) if owner == group.rank else out.new_empty(len(some), self._width)
                group.broadcast(slab, owner)
                first, stop = (ownership.first_node[target] + end for end in (some.start, some.stop))
                block = Block(csr.between(first, stop), column_scale=hop.column_scale(graph.degrees[first:stop]))
                aggregate_into(out, block, slab, Finish(plus=out), first)
        scale = hop.row_scale(graph.degrees[numbers + ownership.first_node[kind]])
        aggregate_into(out, Block.picking(np.arange(len(out)))._replace(row_scale=scale), out)
        return out

    def _layer(self, view: View, kind: str, numbers: Numbers, position: int, number: int) -> Tensor:
        hop, before = view[position], tuple(hop for hop in view[:position] if hop.weights)
        relation = hop.relation_from(kind)
        assert relation
        target = ends(relation)[1]
        if number == 1 and not any(earlier.relation_from(target) for earlier in before):
            return self.sums(hop, relation, numbers, partial(self._replica.inputs, target))
        own, key = self._ownership.numbers(target), (before, target, number > 1 and (hop, number))
        if (rows := self._kept.get(key)) is None:
            rows = self.rows(before, target) if number == 1 else self._layer(view, target, own, position, number - 1)
            self._kept |= {} if target == "user" else {key: rows}
        return self.sums(hop, relation, numbers, lambda some: rows[some.start - own.start :][: len(some)])

    def rows(self, view: View, kind: str, numbers: Numbers | None = None) -> Tensor:
        """Some of this worker's nodes after some hops; by default, all of a kind."""
        numbers = self._ownership.numbers(kind) if numbers is None else numbers
        return through_hops(self._replica.inputs(kind, numbers), kind, view, partial(self._layer, view, kind, numbers))

    def vectors(self, kind: str, numbers: Numbers | None = None) -> Tensor:
        return self.model.vectors({name: self.rows(view, kind, numbers) for name, view in self.model.views.items()})

    def all_bundles(self) -> Tensor:
        """Every bundle's vector, on every worker."""
        ownership, own = self._ownership, self.vectors("bundle")
        self._kept.clear()
        if ownership.group.size == 1:
            return own
        vectors = zeros(ownership.counts["bundle"], own.shape[1], self._device)
        for owner in range(ownership.group.size):
            numbers = ownership.numbers("bundle", owner)
            part = vectors[numbers.start : numbers.stop]
            ownership.group.broadcast(part.copy_(own) if owner == ownership.group.rank else part, owner)
        return vectors
