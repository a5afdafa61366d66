"""Exact final vectors, layer by layer over the shards, with no augmentation."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from data_prep.dataset import ends
from hclbr_common.watchdog import tick
from hclbr_dist.distributed.ownership import Route
from hclbr_dist.graph.shards import Shard
from hclbr_dist.models.replica import Replica
from hclbr_dist.models.views import Hop, View, through_hops
from hclbr_dist.ops.aggregate import Finish, aggregate_into
from hclbr_dist.ops.blocks import Block
from hclbr_dist.ops.csr import CSR, distinct
from hclbr_dist.ops.memory import take, upload, zeros

SLAB_BYTES = 64 << 20
Numbers = range | np.ndarray
# Gives the rows of some of this worker's numbers.
Source = Callable[[Numbers], Tensor]


class Inference:
    """Every worker of the shard's group must make the same calls, each for its own nodes."""

    def __init__(self, shard: Shard, replica: Replica) -> None:
        self._shard, self._ownership, self._replica, self.model = shard, shard.ownership, replica, replica.model
        self._width, self._device = replica.tables.values.shape[1], replica.tables.device
        self.counts = shard.ownership.counts
        # Layers of products, which every pass over some users would otherwise compute again.
        self._kept: dict[object, Tensor] = {}

    def sums(self, hop: Hop, relation: str, numbers: Numbers, source: Source) -> Tensor:
        """One layer for some nodes. No more of the workers' `source` rows move than those nodes have edges."""
        ownership, group, graph = self._ownership, self._ownership.group, self._shard.graph(relation)
        kind, target = ends(relation)
        numbers = np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
        csr = graph.csr.take(numbers + ownership.row_offset(kind))
        out, edges = zeros(len(numbers), self._width, self._device), max(group.all_gather(int(csr.lengths.sum())))
        is_at_hand = group.size == 1 and not self._replica.attributes
        slab_rows = ownership.node_count if is_at_hand else SLAB_BYTES // (4 * self._width)
        if is_at_hand or edges >= ownership.counts[target]:
            self._add_broadcast(out, hop, relation, csr, source, slab_rows)
        else:
            cuts = np.searchsorted(csr.lengths.cumsum(), np.arange(slab_rows, edges, slab_rows)).tolist()
            for rows in map(slice, [0, *cuts], [*cuts, len(out)]) if edges else ():
                self._fill_fetched(out[rows], hop, relation, csr.take(rows).packed(), source)
        scale = hop.row_scale(graph.degrees[numbers + ownership.first_node[kind]])
        aggregate_into(out, Block.picking(np.arange(len(out)))._replace(row_scale=scale), out)
        return out

    def _add_broadcast(self, out: Tensor, hop: Hop, relation: str, csr: CSR, source: Source, slab_rows: int) -> None:
        """Each worker in turn sends all of its rows, a slab at a time."""
        ownership, group, target = self._ownership, self._ownership.group, ends(relation)[1]
        for owner in range(group.size):
            held = ownership.numbers(target, owner)
            for some in (held[at : at + slab_rows] for at in range(0, len(held), slab_rows)):
                slab = source(some) if owner == group.rank else out.new_empty(len(some), self._width)
                group.broadcast(slab, owner)
                tick()
                first, stop = (ownership.first_node[target] + end for end in (some.start, some.stop))
                scale = hop.column_scale(self._shard.graph(relation).degrees[first:stop])
                aggregate_into(out, Block(csr.between(first, stop), column_scale=scale), slab, Finish(plus=out), first)

    def _fill_fetched(self, out: Tensor, hop: Hop, relation: str, csr: CSR, source: Source) -> None:
        """Each worker asks for just the rows that it needs."""
        ownership = self._ownership
        wanted, positions = distinct(csr.values, ownership.node_count)
        route = Route(ownership, wanted, ownership.group)
        rows, answers = route.sides(buffer := zeros(route.buffer_rows, self._width, self._device))
        answers.copy_(source(route.send(wanted) - ownership.first_node[ends(relation)[1]]))
        route.move_rows(buffer, to_owners=False)
        scale = hop.column_scale(self._shard.graph(relation).degrees[wanted[route.order]])
        aggregate_into(out, Block(csr._replace(values=route.places[positions]), column_scale=scale), rows)

    def _once(self, key: object, kind: str, make: Callable[[], Tensor]) -> Tensor:
        if (rows := self._kept.get(key)) is None:
            rows = make()
            self._kept |= {} if kind == "user" else {key: rows}
        return rows

    def kept_rows(self, view: View, kind: str) -> Tensor:
        """All of this worker's nodes of a kind, after some hops. They must not be changed."""
        view = tuple(hop for hop in view if hop.weights)
        return self._once((view, kind), kind, partial(self.rows, view, kind))

    def _layer(self, view: View, kind: str, numbers: Numbers, position: int, number: int) -> Tensor:
        hop, before = view[position], tuple(hop for hop in view[:position] if hop.weights)
        relation = hop.relation_from(kind)
        assert relation
        target = ends(relation)[1]
        if number == 1 and not any(earlier.relation_from(target) for earlier in before):
            return self.sums(hop, relation, numbers, partial(self._replica.inputs, target))
        own = self._ownership.numbers(target)
        earlier_layer = partial(self._layer, view, target, own, position, number - 1)
        rows = (
            self.kept_rows(before, target)
            if number == 1
            else self._once((before, hop, number, target), target, earlier_layer)
        )

        def source(some: Numbers) -> Tensor:
            if isinstance(some, range):
                return rows[some.start - own.start :][: len(some)]
            return take(rows, upload(some - own.start, self._device))

        return self.sums(hop, relation, numbers, source)

    def rows(self, view: View, kind: str, numbers: Numbers | None = None) -> Tensor:
        """Some of this worker's nodes after some hops; by default, all of a kind."""
        numbers = self._ownership.numbers(kind) if numbers is None else numbers
        return through_hops(self._replica.inputs(kind, numbers), kind, view, partial(self._layer, view, kind, numbers))

    def vectors(self, kind: str, numbers: Numbers | None = None) -> Tensor:
        return self.model.vectors({name: self.rows(view, kind, numbers) for name, view in self.model.views.items()})

    def all_bundles(self) -> Tensor:
        """Every bundle's vector, on every worker."""
        ownership, views = self._ownership, {name: self.rows(view, "bundle") for name, view in self.model.views.items()}
        self._kept.clear()
        own = self.model.vectors(views)
        del views
        if ownership.group.size == 1:
            return own
        vectors = zeros(ownership.counts["bundle"], own.shape[1], self._device)
        for owner in range(ownership.group.size):
            numbers = ownership.numbers("bundle", owner)
            part = vectors[numbers.start : numbers.stop]
            ownership.group.broadcast(part.copy_(own) if owner == ownership.group.rank else part, owner)
        return vectors
