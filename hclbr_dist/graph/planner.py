"""The layers of one training step, found from the model's views: just the rows that its batch needs."""

from collections.abc import Generator
from functools import partial

import numpy as np

from data_prep.dataset import ends, undirected
from hclbr_common.compiling import kernel
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.distributed.tables import Lookup
from hclbr_dist.graph import augmentation
from hclbr_dist.graph.augmentation import EdgeDropout
from hclbr_dist.graph.neighbours import AllNeighbours, Answer, Request, SampledNeighbours
from hclbr_dist.graph.shards import Shard
from hclbr_dist.models.replica import Replica
from hclbr_dist.models.views import Hop, Layer, View
from hclbr_dist.ops.blocks import Block
from hclbr_dist.ops.csr import CSR, distinct, key_of

_Walk = Generator[Request | None, Answer, None]


class Planner:
    def __init__(self, shard: Shard, replica: Replica, config: Config, group: ProcessGroup) -> None:
        """`group` must be one of its own if steps are planned on another thread."""
        self._shard, self._views, self._config, self._group = shard, replica.model.views, config, group
        self._locate = partial(replica.tables.locate, replica.tables.ownership)
        is_full = config.plan == "full"
        self._neighbours = AllNeighbours(shard) if is_full else SampledNeighbours(shard, config.fanouts, group)
        self._whole_scales: dict[Hop, np.ndarray] = {}

    def plan(self, nodes: np.ndarray, step: int, dropout: EdgeDropout | None) -> tuple[list[list[Layer]], Lookup]:
        """Each view's layers that give these sorted nodes, and the rows of the tables that they read."""
        views: list[list[Layer]] = [[] for _ in self._views]
        walks = [self._walk(*both, nodes, step) for both in zip(self._views.values(), views, strict=True)]
        # The views walk in step with each other, so that one exchange answers a request of each.
        asking, turn = {walk: request for walk in walks if (request := next(walk))}, 0
        while asking:
            seed, turn = key_of(self._config.seed, step, self._group.rank, turn), turn + 1
            answers = zip(asking, self._neighbours.find(list(asking.values()), dropout, seed), strict=True)
            asking = {walk: request for walk, answer in answers if (request := walk.send(answer))}

        reads = [own for layers in views for own in (layers[0].wanted, layers[0].block.csr.values)]
        lookup = self._locate(reads, self._group)
        for layers, wanted, columns in zip(views, lookup.positions[::2], lookup.positions[1::2], strict=True):
            layers[0] = self._reading(layers[0], lookup.nodes, wanted, columns)
        return views, lookup

    def _walk(self, view: View, layers: list[Layer], nodes: np.ndarray, step: int) -> _Walk:
        """Fill in `layers` from the last one down. The first one's columns and wanted rows are left as nodes."""
        depths, node_count = np.zeros(len(nodes), np.int8), self._shard.ownership.node_count
        todo = [(hop, number) for hop in view for number in range(1, len(hop.weights) + 1)]
        for depth, (hop, number) in enumerate(reversed(todo), 1):
            gathering = self._gathering(hop, nodes)
            if number == len(hop.weights):
                # A mean's nodes need no row of their own, but a plan for all nodes keeps every block square.
                unneeded = gathering if hop.is_mean and len(nodes) < node_count else slice(0)
                wanted, wanted_depths = np.delete(nodes, unneeded), np.delete(depths, unneeded)
            csr, scale = yield Request(undirected(hop.relations[0]), nodes[gathering], depths[gathering])
            scale = scale * hop.row_scale(self._degrees(hop)[nodes[gathering]])
            block = Block(csr, scale / np.float32(augmentation.kept_share(self._config, hop)))
            block = block._replace(mask=augmentation.message_mask(self._config, hop, number, nodes, step))
            block = _passing_the_rest(block, nodes, gathering) if hop.is_mean else block
            layers.insert(0, Layer(block, wanted, hop, number))
            if depth < len(todo):
                layers[0] = layers[0]._replace(block=block._replace(csr=(csr := block.csr.packed())))
                nodes, positions = distinct(np.concatenate([wanted, csr.values]), node_count)
                layers[0] = self._reading(layers[0], nodes, *np.split(positions, [len(wanted)]))
                depths = np.full(len(nodes), depth, np.int8)
                depths[layers[0].wanted] = wanted_depths
        if not layers:
            layers.append(Layer(Block.picking(nodes), nodes[:0]))
        yield None

    def _degrees(self, hop: Hop) -> np.ndarray:
        return self._shard.graph(hop.relations[0]).degrees

    def _gathering(self, hop: Hop, nodes: np.ndarray) -> slice:
        """The nodes whose neighbours a hop needs."""
        if not hop.is_mean:
            return slice(None)
        ownership, kind = self._shard.ownership, ends(hop.relations[0])[0]
        first = ownership.first_node[kind]
        return slice(*np.searchsorted(nodes, np.array([first, first + ownership.counts[kind]], nodes.dtype)))

    def _reading(self, layer: Layer, nodes: np.ndarray | None, wanted: np.ndarray, columns: np.ndarray) -> Layer:
        """The layer, with its nodes as positions among its input rows, which are `nodes` or else all nodes."""
        block, hop = layer.block._replace(csr=layer.block.csr._replace(values=columns)), layer.hop
        if not hop.is_mean:
            if nodes is None and hop not in self._whole_scales:
                self._whole_scales[hop] = hop.column_scale(self._degrees(hop))
            if nodes is None:
                scale = self._whole_scales[hop]
            else:
                scale = hop.column_scale(_degrees_of_used(self._degrees(hop), nodes, columns))
            block = block._replace(column_scale=scale)
        return layer._replace(block=block, wanted=wanted)


@kernel
def _degrees_of_used(degrees: np.ndarray, nodes: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Each look-up misses the cache, so the nodes that only another view reads are left at 0."""
    found, used = np.zeros(len(nodes), np.int32), np.empty(len(nodes) + 1, np.int32)
    for column in columns:
        found[np.uint64(column)] = 1
    count = 0
    for at in range(len(nodes)):
        used[np.uint64(count)] = at
        count += found[at]
    for at in used[:count]:
        found[np.uint64(at)] = degrees[np.uint64(nodes[np.uint64(at)])]
    return found


def _passing_the_rest(block: Block, nodes: np.ndarray, gathering: slice) -> Block:
    """A block for some of the nodes, widened to all of them. Each of the others is its own one neighbour."""
    before, after = (Block.picking(rest).csr for rest in (nodes[: gathering.start], nodes[gathering.stop :]))
    scale = np.ones(len(nodes), np.float32)
    scale[gathering] = block.row_scale
    return Block(CSR.joined([before, block.csr, after]), scale)
