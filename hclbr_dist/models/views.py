"""HCLBR's two views (equations 1 to 5), over blocks that may be whole graphs, samples or shards."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from hclbr_dist.ops.aggregate import pick
from hclbr_dist.ops.rows import Indices, Picked, Rows


class Aggregator(Protocol):
    def aggregate(self, source: Rows, normalize: bool = False, plus: Picked | None = None) -> Rows: ...


@dataclass
class ViewBlocks:
    """What one view needs in order to give the vectors of some *wanted* nodes."""

    # Block k makes layer k + 1 from layer k. The last one's rows are the wanted nodes.
    layers: list[Aggregator]
    # Where the wanted nodes are in the table, and then in each layer but the last.
    wanted: list[Indices]


@dataclass
class Blocks:
    """The bundle view's wanted nodes are users, then bundles; the item view's are those users, then items."""

    bundle_view: ViewBlocks
    item_view: ViewBlocks | None = None
    # From the item view's nodes to the bundle view's: a user is itself, a bundle the mean of its items.
    pooling: Aggregator | None = None


class Views(NamedTuple):
    """The same users and bundles, in each view."""

    bundle: Rows
    item: Rows | None


def propagate(table: Rows, blocks: ViewBlocks, normalize: bool) -> Rows:
    """LightGCN: the sum of layers 0 to K."""
    if not blocks.layers:
        return pick(Picked(table, blocks.wanted[0]))
    layer, so_far = table, Picked(table, blocks.wanted[0])
    for block, wanted in zip(blocks.layers[:-1], blocks.wanted[1:], strict=True):
        layer = block.aggregate(layer)
        so_far = Picked.whole(pick(Picked(layer, wanted), normalize, plus=so_far))
    return blocks.layers[-1].aggregate(layer, normalize, plus=so_far)


def views(table: Rows, blocks: Blocks, normalize: bool) -> Views:
    bundle_view = propagate(table, blocks.bundle_view, normalize)
    if blocks.item_view is None or blocks.pooling is None:
        return Views(bundle_view, None)
    return Views(bundle_view, blocks.pooling.aggregate(propagate(table, blocks.item_view, normalize)))
