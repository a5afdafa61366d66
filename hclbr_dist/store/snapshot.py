"""What ranking reads: one state of the graphs and vectors, for evaluation or for serving."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_prep.dataset import DISLIKES, KINDS, ends
from hclbr_common.storage import Location
from hclbr_dist.ops.csr import CSR
from hclbr_dist.store.arrays import Arrays

# A bundle's or item's users are cut to this many: a fair sample, since numbers are in hash order.
MOST_USERS_LISTED = 512
TRENDS, VIEWED = 4, "viewed_user_bundle"
# In a backtest: the pairs that were trained on, and returned before the test.
RETURNED = "returned_user_bundle"


class Links(NamedTuple):
    """The sorted neighbours of every number, in each direction of each graph."""

    user_bundle: CSR
    bundle_user: CSR
    user_item: CSR
    item_user: CSR
    bundle_item: CSR
    item_bundle: CSR


def stored_graph(arrays: Arrays, relation: str, counts: dict[str, int]) -> CSR:
    return arrays.csr(relation, *(counts[kind] for kind in ends(relation)))


class Snapshot:
    """Kernels check no index, so whatever they walk is checked here against the catalogue's sizes."""

    def __init__(self, folder: Location, counts: dict[str, int], vector_width: int) -> None:
        arrays = self.arrays = Arrays(folder)
        self._width = vector_width
        self.links = Links(*(stored_graph(arrays, relation, counts) for relation in Links._fields))
        # An evaluation state lists only the items of the users that it ranks. Of others, a walk needs just how many.
        self.item_counts = self.links.user_item
        if "user_item_degrees" in arrays:
            degrees = arrays.numbers("user_item_degrees", counts["user"], counts["item"] + 1)
            self.item_counts = self.item_counts._replace(starts=np.zeros_like(degrees), ends=degrees)
        self.dislikes = {
            ends(name)[1]: stored_graph(arrays, name, counts) for name in DISLIKES if f"{name}.values" in arrays
        }
        # Users per bundle and per item, and recent users per bundle where there are timestamps.
        kinds = {"bundle": "bundle", "item": "item"} | ({"recent": "bundle"} if "recent_popularity" in arrays else {})
        self.popularity = {name: arrays.whole(f"{name}_popularity", (counts[kind],)) for name, kind in kinds.items()}
        # Decayed counts of each product's purchases, and last of its views.
        self.trends = {
            kind: arrays.whole(f"{kind}_trends", (counts[kind], TRENDS)) for kind in KINDS if f"{kind}_trends" in arrays
        }
        # Bundles that a user has viewed and not bought.
        self.viewed = stored_graph(arrays, VIEWED, counts) if f"{VIEWED}.values" in arrays else None
        # Beside each entry of a user's lists, its mark from `ranking.history`.
        marked = {"bundle": "user_bundle", "item": "user_item", "viewed": VIEWED}
        self.marks = {
            key: self._marks(name, counts) for key, name in marked.items() if f"{name}_marks.values" in arrays
        }
        self.bundle_vectors: Tensor | None = None
        if vector_width:
            self.bundle_vectors = torch.from_numpy(arrays.whole("bundle_vectors", (counts["bundle"], vector_width)))
        # An evaluation state keeps vectors only for the users that it ranks.
        self._users_with_vectors = arrays.whole("users_with_vectors") if "users_with_vectors" in arrays else None

    def _marks(self, relation: str, counts: dict[str, int]) -> CSR:
        offsets = self.arrays.numbers(f"{relation}.offsets", counts["user"] + 1, 2**62)
        return CSR.from_offsets(offsets, self.arrays.numbers(f"{relation}_marks.values", int(offsets[-1]), 2**15))

    def user_vectors(self, numbers: np.ndarray) -> Tensor:
        rows = numbers if self._users_with_vectors is None else np.searchsorted(self._users_with_vectors, numbers)
        return torch.from_numpy(self.arrays.take("user_vectors", rows, self._width))
