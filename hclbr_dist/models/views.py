"""Views: a model's topology, declared once. A view is a list of hops, applied in turn to every node's row."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from data_prep.dataset import ends, reverse
from hclbr_dist.ops.aggregate import Finish, aggregate, aggregate_into, gather
from hclbr_dist.ops.blocks import UNSCALED, Block


class Hop(NamedTuple):
    # Directed relations. In user_item, users gather from items, and in item_user, items from users.
    relations: tuple[str, ...] = ()
    # One for each layer.
    weights: tuple[float, ...] = (1.0,)
    normalize: bool = False
    is_mean: bool = True

    def relation_from(self, kind: str) -> str | None:
        return next((relation for relation in self.relations if ends(relation)[0] == kind), None)

    def row_scale(self, degrees: np.ndarray) -> np.ndarray:
        scale = np.maximum(degrees, 1, dtype=np.float32, casting="unsafe")
        return np.reciprocal(scale if self.is_mean else np.sqrt(scale, out=scale), out=scale)

    def column_scale(self, degrees: np.ndarray) -> np.ndarray:
        return UNSCALED if self.is_mean else self.row_scale(degrees)

    def finish(self, layer: int, so_far: Tensor, rows: Tensor | None = None) -> Finish:
        """How a layer, counted from 1, joins the sum so far. A mean takes the place of what it is given."""
        return Finish(self.normalize, self.weights[layer - 1], None if self.is_mean else so_far, rows)


View = Sequence[Hop]


def light_gcn(relation: str, weights: Sequence[float], normalize: bool) -> Hop:
    """A node's row plus the weighted layers of LightGCN, whose edges weigh 1/sqrt(degree · degree)."""
    return Hop((relation, reverse(relation)), tuple(weights), normalize, is_mean=False)


def mean(relation: str) -> Hop:
    """Each node of the relation's first kind becomes the mean of its neighbours. Other nodes stay as they are."""
    return Hop((relation,))


class Layer(NamedTuple):
    """One layer of a hop, planned for the nodes that a step needs. Without a hop, its block only picks rows."""

    block: Any
    # Where the nodes that the hop must give are among this layer's input rows: an array, until it is on the device.
    wanted: Any = None
    hop: Hop = Hop()
    number: int = 1


def through_layers(rows: Tensor, layers: Sequence[Layer]) -> Tensor:
    """A view in training, from the step's rows of the tables."""
    for block, wanted, hop, number in layers:
        if number == 1:
            total, total_rows = rows, wanted
        else:
            total, total_rows = gather(rows, wanted, hop.finish(number - 1, total, total_rows)), None
        rows = aggregate(block, rows, hop.finish(number, total, total_rows) if number == len(hop.weights) else Finish())
    return rows


def through_hops(rows: Tensor, kind: str, view: View, layer_of: Callable[[int, int], Tensor]) -> Tensor:
    """A view outside training, for nodes of one kind. `layer_of` makes their given layer of the hop at a position."""
    for position, hop in enumerate(view):
        for number in range(1, len(hop.weights) + 1) if hop.relation_from(kind) else ():
            layer = layer_of(position, number)
            aggregate_into(layer, Block.picking(np.arange(len(layer))), layer, hop.finish(number, rows))
            rows = layer
    return rows
