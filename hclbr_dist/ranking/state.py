"""A model in one state, ready to rank, and the part of its catalogue that is on offer."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from data_prep.idmap import UNKNOWN
from data_prep.storage import Location
from hclbr_dist.config import Config
from hclbr_dist.ops.aggregate import Block
from hclbr_dist.ops.lists import Lists
from hclbr_dist.ops.rows import Rows
from hclbr_dist.ops.topk import Ranked, top_k_of_order
from hclbr_dist.ranking.audience import Audience, as_lists, as_sparse
from hclbr_dist.ranking.catalogue import Catalogue
from hclbr_dist.ranking.cecf import Cecf, purchases_by_group
from hclbr_dist.ranking.search import ExactSearch, IndexSearch
from hclbr_dist.store.arrays import Arrays
from hclbr_dist.store.snapshot import Snapshot

SHALLOWEST_ORDER = 512


class State:
    def __init__(self, model: Location, name: str, config: Config) -> None:
        """`name` is evaluation or serving."""
        self.config, self.catalogue, self._snapshot = config, Catalogue(model), Snapshot(model / name)
        self.links, self.popularity = self._snapshot.links, dict(self._snapshot.popularity)
        self.bundle_vectors = self._snapshot.bundle_vectors
        self._tables = Arrays(model / "tables") if name == "serving" and config.has_embeddings else None
        for arrays in filter(None, (self._snapshot.arrays, self._tables)):
            arrays.map_all()
        self._trained_bundles = self.count("bundle")
        self._cecf: dict[str, Cecf] = {}

    def count(self, kind: str) -> int:
        return len(self.popularity[kind])

    def cecf(self, kind: str = "bundle") -> Cecf:
        if kind not in self._cecf:
            baskets, catalogue = getattr(self.links, f"user_{kind}"), self.catalogue
            cliques, groups = catalogue.groups["user"], catalogue.groups[kind]
            purchases = purchases_by_group(
                baskets, cliques, groups, (len(catalogue.groupings["user"]), len(catalogue.groupings[kind]))
            )
            self._cecf[kind] = Cecf(baskets, cliques, groups, self.popularity[kind], purchases, self.config)
        return self._cecf[kind]

    @property
    def no_clique(self) -> int:
        return len(self.catalogue.groupings["user"]) - 1

    def in_clique(self, audience: Audience) -> np.ndarray:
        return audience.cliques != self.no_clique

    def known_users(self, numbers: np.ndarray) -> Audience:
        bundles, items = self.links.user_bundle.take(numbers), self.links.user_item.take(numbers)
        vectors = None if self.bundle_vectors is None else self._snapshot.user_vectors(numbers)
        return Audience(
            numbers.astype(np.int32), bundles, items, self.catalogue.groups["user"][numbers], vectors, bundles
        )

    def new_users(self, bundles: Lists, items: Lists, cliques: np.ndarray) -> Audience:
        """Users with no row in the table. Their vector is the first layer that the history would give."""
        vectors = None
        if self.bundle_vectors is not None:
            histories = {"bundle": bundles, "item": items} if self.config.item_view else {"bundle": bundles}
            vectors = torch.cat([self._first_layer(kind, lists) for kind, lists in histories.items()], 1)
        return Audience(np.full(len(cliques), UNKNOWN, np.int32), bundles, items, cliques, vectors, bundles)

    def _first_layer(self, kind: str, history: Lists) -> Tensor:
        assert self._tables
        history = (history.between(0, self._trained_bundles) if kind == "bundle" else history).packed()
        rows = self._tables.take(f"{kind}.values", history.values)
        scales = (
            np.maximum(degrees, 1).astype(np.float32) ** -0.5
            for degrees in (history.lengths, self.popularity[kind][history.values])
        )
        block = Block(history._replace(values=np.arange(len(rows), dtype=np.int32)), *scales)
        return block.aggregate(Rows.of(torch.from_numpy(rows)), self.config.normalize_layers).values

    def add_bundles(self, contents: Lists) -> None:
        """Take in bundles that training never saw. Each has its items' mean vector, and no users."""
        added, links, before = len(contents.starts), self.links, self.count("bundle")
        bundle_item = Lists.joined([links.bundle_item, contents])
        item_bundle = as_lists(as_sparse(bundle_item, self.count("item")).T.tocsr())
        bundle_user = Lists.joined([links.bundle_user, Lists.empty(added)])
        self.links = links._replace(bundle_item=bundle_item, item_bundle=item_bundle, bundle_user=bundle_user)
        for name in self.popularity.keys() - {"item"}:
            self.popularity[name] = np.pad(self.popularity[name], (0, added))
        groups = self.catalogue.groups
        groups["bundle"] = np.pad(
            groups["bundle"], (0, added), constant_values=len(self.catalogue.groupings["bundle"]) - 1
        )
        self._cecf.clear()
        if self.bundle_vectors is not None:
            self.bundle_vectors = torch.cat(
                [self.bundle_vectors, self.bundle_vectors.new_zeros(added, self.bundle_vectors.shape[1])]
            )
            if self.config.item_view:
                contents = contents.packed()
                items = torch.from_numpy(self._snapshot.arrays.take("item_vectors", contents.values))
                mean = Block(
                    contents._replace(values=np.arange(len(items), dtype=np.int32)),
                    1 / np.maximum(contents.lengths, 1).astype(np.float32),
                )
                self.bundle_vectors[before:, self.config.embedding_size :] = mean.aggregate(Rows.of(items)).values


class Shelf:
    """The products that may be recommended, with what speeds up ranking among them."""

    def __init__(
        self, state: State, allowed: np.ndarray | None = None, kind: str = "bundle", device: torch.device | str = "cpu"
    ) -> None:
        """The bundle vectors are searched on `device`."""
        self.state, self.kind, self.device = state, kind, device
        self.allowed = np.ones(state.count(kind), bool) if allowed is None else allowed
        self.numbers = np.flatnonzero(self.allowed).astype(np.int32)
        self._orders: dict[object, Ranked] = {}

    @cached_property
    def search(self) -> ExactSearch:
        assert self.state.bundle_vectors is not None
        return ExactSearch(self.state.bundle_vectors, self.numbers, self.device)

    @property
    def is_indexed(self) -> bool:
        return isinstance(vars(self).get("search"), IndexSearch)

    def top_by(self, key: object, scores_of: Callable[[np.ndarray], np.ndarray], k: int, hidden: Lists) -> Ranked:
        """Top-k by scores that all these users share. Their order is kept under `key`."""
        depth = min(k + int(hidden.lengths.max(initial=0)), len(self.numbers))
        if key not in self._orders or len(self._orders[key][0]) < depth:
            scores = scores_of(self.numbers).astype(np.float32)
            depth = min(max(2 * depth, SHALLOWEST_ORDER), len(scores))
            leading = np.flatnonzero(scores >= np.partition(scores, -depth)[-depth]) if depth else np.arange(0)
            leading = leading[np.argsort(-scores[leading], kind="stable")[:depth]]
            self._orders[key] = self.numbers[leading], scores[leading]
        return top_k_of_order(*self._orders[key], k, hidden)
