"""Vectors for users and bundles that training never saw, from their neighbours' stored rows.

Only the first layer of each hop is taken: a further one would need every node's layers to be stored.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from data_prep.dataset import ends
from hclbr_dist.models.base import Model
from hclbr_dist.models.views import View, through_hops
from hclbr_dist.ops.aggregate import aggregate
from hclbr_dist.ops.blocks import Block
from hclbr_dist.ops.csr import CSR
from hclbr_dist.store.arrays import Arrays
from hclbr_dist.store.migrations import stored_name

# Gives the degrees of some neighbours in a directed relation.
Degrees = Callable[[str, np.ndarray], np.ndarray]


def stored_inputs(model: Model) -> Iterator[tuple[str, View, str]]:
    """The products' rows that later hops gather from: each array's name, the hops before it, and its kind."""
    for name, view in model.views.items():
        for position, hop in enumerate(view[1:], 1):
            for kind in sorted({ends(relation)[1] for relation in hop.relations} - {"user"}):
                yield f"{name}.{position}.{kind}", view[:position], kind


@dataclass(frozen=True)
class FoldIn:
    model: Model
    tables: Arrays
    serving: Arrays
    # How many nodes of each kind are stored, and the rows of the products that were added after them.
    counts: dict[str, int]
    added: dict[str, Tensor]

    def vectors(self, kind: str, own: Tensor, neighbours: dict[str, CSR], degrees: Degrees) -> Tensor:
        """For nodes with these rows of their `own`, and these neighbours in each directed relation."""

        def layer(name: str, position: int, number: int) -> Tensor:
            hop = self.model.views[name][position]
            relation = str(hop.relation_from(kind))
            if number > 1 or relation not in neighbours:
                return torch.zeros_like(own)
            csr, target = neighbours[relation].packed(), ends(relation)[1]
            scales = hop.row_scale(csr.lengths), hop.column_scale(degrees(relation, csr.values))
            block = Block(csr._replace(values=np.arange(len(csr.values), dtype=np.int32)), *scales)
            return aggregate(block, self._inputs(name, position, target, csr.values))

        views = {name: through_hops(own, kind, view, partial(layer, name)) for name, view in self.model.views.items()}
        return self.model.vectors(views)

    def _inputs(self, view: str, position: int, kind: str, numbers: np.ndarray) -> Tensor:
        arrays, name = (self.serving, f"{view}.{position}.{kind}") if position else (self.tables, f"{kind}.values")
        count, width = self.counts[kind], self.model.config.embedding_size
        rows = arrays.take(stored_name(arrays, name), np.minimum(numbers, count - 1), width)
        if (is_added := numbers >= count).any():
            rows[is_added] = self.added[kind].numpy()[numbers[is_added] - count]
        return torch.from_numpy(rows)
