"""What ranking reads: one state of the graphs and vectors, for evaluation or for serving."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_prep.storage import Location
from hclbr_dist.ops.lists import Lists
from hclbr_dist.store.arrays import Arrays

# A bundle's or item's users are cut to this many: a fair sample, since numbers are in hash order.
MOST_USERS_LISTED = 512


class Links(NamedTuple):
    """The sorted neighbours of every number, in each direction of each graph."""

    user_bundle: Lists
    bundle_user: Lists
    user_item: Lists
    item_user: Lists
    bundle_item: Lists
    item_bundle: Lists


class Snapshot:
    def __init__(self, folder: Location) -> None:
        # Every ranking reads all the bundle vectors, so checking them costs little more.
        self.arrays = Arrays(folder, checked=("bundle_vectors",))

    @cached_property
    def links(self) -> Links:
        return Links(*map(self.arrays.lists, Links._fields))

    @cached_property
    def popularity(self) -> dict[str, np.ndarray]:
        """Users per bundle and per item, and recent users per bundle where there are timestamps."""
        names = ("bundle", "item", "recent")
        return {name: self.arrays.whole(f"{name}_popularity") for name in names if f"{name}_popularity" in self.arrays}

    @cached_property
    def bundle_vectors(self) -> Tensor | None:
        return torch.from_numpy(self.arrays.whole("bundle_vectors")) if "bundle_vectors" in self.arrays else None

    @cached_property
    def _users_with_vectors(self) -> np.ndarray | None:
        """An evaluation state keeps vectors only for the users that it ranks."""
        return self.arrays.whole("users_with_vectors") if "users_with_vectors" in self.arrays else None

    def user_vectors(self, numbers: np.ndarray) -> Tensor:
        rows = numbers if self._users_with_vectors is None else np.searchsorted(self._users_with_vectors, numbers)
        return torch.from_numpy(self.arrays.take("user_vectors", rows))
