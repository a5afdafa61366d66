"""A model in one state, ready to rank, and the part of its catalogue that is on offer.

Threads share both. So nothing in them changes once it is made, apart from caches of what anyone would compute.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_prep.idmap import UNKNOWN
from hclbr_common.storage import Location
from hclbr_common.tasks import thread_lock
from hclbr_dist.config import Config
from hclbr_dist.ops.aggregate import Block
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.rows import Rows
from hclbr_dist.ops.topk import Ranked, top_k, top_k_of_order
from hclbr_dist.ranking.audience import Audience, as_lists, as_sparse
from hclbr_dist.ranking.catalogue import Catalogue
from hclbr_dist.ranking.cecf import Cecf, purchases_by_group
from hclbr_dist.ranking.search import Index
from hclbr_dist.store.arrays import Arrays
from hclbr_dist.store.snapshot import Snapshot

SHALLOWEST_ORDER = 512
USERS_TUNING_INDEX = 300


class State:
    def __init__(self, model: Location, name: str, config: Config) -> None:
        """`name` is evaluation or serving."""
        self.config, self.catalogue = config, Catalogue(model)
        width = config.has_embeddings * config.embedding_size * (1 + config.item_view)
        self._snapshot = snapshot = Snapshot(model / name, self.catalogue.counts, width)
        self.links, self.popularity, self.bundle_vectors = snapshot.links, snapshot.popularity, snapshot.bundle_vectors
        self._tables = Arrays(model / "tables") if name == "serving" and config.has_embeddings else None
        for arrays in filter(None, (snapshot.arrays, self._tables)):
            arrays.map_all()
        self._made: dict[object, Any] = {}
        self._lock = thread_lock()

    def count(self, kind: str) -> int:
        return len(self.popularity[kind])

    def _once(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            with self._lock:
                if key not in self._made:
                    self._made[key] = make()
        return self._made[key]

    def cecf(self, kind: str = "bundle") -> Cecf:
        def make() -> Cecf:
            baskets, catalogue = getattr(self.links, f"user_{kind}"), self.catalogue
            cliques, groups = catalogue.groups["user"], catalogue.groups[kind]
            shape = len(catalogue.groupings["user"]), len(catalogue.groupings[kind])
            purchases = purchases_by_group(baskets, cliques, groups, shape)
            return Cecf(baskets, cliques, groups, self.popularity[kind], purchases, self.config)

        return self._once(("cecf", kind), make)

    def vectors_on(self, device: torch.device | str) -> Tensor:
        vectors = self.bundle_vectors
        assert vectors is not None
        return self._once(("vectors", str(device)), lambda: vectors.to(device))

    def index(self) -> Index:
        def make() -> Index:
            sample = self.sample_audience(0)
            assert self.bundle_vectors is not None and sample.vectors is not None
            return Index(self.bundle_vectors, sample.vectors, sample.hidden)

        return self._once("index", make)

    def sample_audience(self, which: int) -> Audience:
        """One of several fair, separate samples of the users who have bundles."""
        with_bundles = np.flatnonzero(self.links.user_bundle.take(slice(100 * USERS_TUNING_INDEX)).lengths)
        return self.known_users(with_bundles[which % len(with_bundles) :: 2][:USERS_TUNING_INDEX])

    @property
    def no_clique(self) -> int:
        return len(self.catalogue.groupings["user"]) - 1

    def in_clique(self, audience: Audience) -> np.ndarray:
        return audience.cliques != self.no_clique

    def hidden(self, audience: Audience, kind: str = "bundle", allow_repeats: bool = False) -> CSR:
        """What each user is never offered: what they dislike, and what they have."""
        owned = audience.bundles if kind == "bundle" else audience.items
        owned = CSR.empty(len(audience)) if allow_repeats else owned
        dislikes = self._snapshot.dislikes.get(kind)
        return owned if dislikes is None else owned.union(_rows_of_known(dislikes, audience.numbers))

    def known_users(self, numbers: np.ndarray) -> Audience:
        """A user whose number is UNKNOWN has no history and no clique."""
        bundles, items = (_rows_of_known(lists, numbers) for lists in (self.links.user_bundle, self.links.user_item))
        vectors = None if self.bundle_vectors is None else self._snapshot.user_vectors(np.maximum(numbers, 0))
        if vectors is not None and (numbers == UNKNOWN).any():
            vectors.numpy()[numbers == UNKNOWN] = 0
        cliques = np.where(numbers == UNKNOWN, self.no_clique, self.catalogue.groups["user"][numbers]).astype(np.int16)
        audience = Audience(numbers.astype(np.int32), bundles, items, cliques, vectors, bundles)
        return replace(audience, hidden=self.hidden(audience))

    def with_events(self, audience: Audience, bundles: CSR, items: CSR) -> Audience:
        """The users after some more purchases. A vector moves as its first layer does."""
        longer = replace(audience, bundles=audience.bundles.union(bundles), items=audience.items.union(items))
        if audience.vectors is not None:
            longer.vectors = audience.vectors + (self._first_layers(longer) - self._first_layers(audience))
        return replace(longer, hidden=audience.hidden.union(bundles))

    def _first_layers(self, audience: Audience) -> Tensor:
        histories = {"bundle": audience.bundles} | ({"item": audience.items} if self.config.item_view else {})
        return torch.cat([self._first_layer(kind, lists) for kind, lists in histories.items()], 1)

    def _first_layer(self, kind: str, history: CSR) -> Tensor:
        assert self._tables
        history = history.between(0, self.catalogue.counts[kind]).packed()
        rows = self._tables.take(f"{kind}.values", history.values, self.config.embedding_size)
        scales = (
            np.maximum(degrees, 1).astype(np.float32) ** -0.5
            for degrees in (history.lengths, self.popularity[kind][history.values])
        )
        block = Block(history._replace(values=np.arange(len(rows), dtype=np.int32)), *scales)
        return block.aggregate(Rows.of(torch.from_numpy(rows)), self.config.normalize_layers).values

    def with_bundles(self, contents: CSR, catalogue: Catalogue) -> "State":
        """A state that also has bundles which training never saw. Each has its items' mean vector, and no users."""
        wider, added, links = copy.copy(self), len(contents.starts), self.links
        bundle_item = CSR.joined([links.bundle_item, contents])
        item_bundle = as_lists(as_sparse(bundle_item, self.count("item")).T.tocsr())
        bundle_user = CSR.joined([links.bundle_user, CSR.empty(added)])
        wider.links = links._replace(bundle_item=bundle_item, item_bundle=item_bundle, bundle_user=bundle_user)
        wider.popularity = {name: np.pad(own, (0, added * (name != "item"))) for name, own in self.popularity.items()}
        wider.catalogue, wider._made = catalogue, {}
        if self.bundle_vectors is not None:
            vectors, width = (
                self.bundle_vectors.new_zeros(added, self.bundle_vectors.shape[1]),
                self.config.embedding_size,
            )
            if self.config.item_view:
                contents = contents.packed()
                items = torch.from_numpy(self._snapshot.arrays.take("item_vectors", contents.values, width))
                mean = Block(
                    contents._replace(values=np.arange(len(items), dtype=np.int32)),
                    1 / np.maximum(contents.lengths, 1).astype(np.float32),
                )
                vectors[:, width:] = mean.aggregate(Rows.of(items)).values
            wider.bundle_vectors = torch.cat([self.bundle_vectors, vectors])
        return wider


def _rows_of_known(lists: CSR, numbers: np.ndarray) -> CSR:
    return lists.take(numbers).only(numbers != UNKNOWN)


class CandidatePool:
    """The products that may be recommended: a mask over the state's own vectors and index."""

    def __init__(
        self,
        state: State,
        allowed: np.ndarray | None = None,
        kind: str = "bundle",
        device: torch.device | str = "cpu",
        is_indexed: bool = False,
    ) -> None:
        """An exact search of the bundle vectors runs on `device`."""
        self.state, self.kind, self.device, self.is_indexed = state, kind, device, is_indexed
        self.allowed = np.ones(state.count(kind), bool) if allowed is None else allowed
        self.numbers = np.flatnonzero(self.allowed).astype(np.int32)
        self._orders: dict[object, Ranked] = {}

    def nearest(self, users: Tensor, k: int, hidden: CSR) -> Ranked:
        allowed = None if len(self.numbers) == len(self.allowed) else self.allowed
        if self.is_indexed:
            return self.state.index().top(users, k, hidden, allowed)
        return top_k(users, self.state.vectors_on(self.device), k, hidden, allowed)

    def top_by(self, key: object, scores_of: Callable[[np.ndarray], np.ndarray], k: int, hidden: CSR) -> Ranked:
        """Top-k by scores that all these users share. Their order is kept under `key`."""
        depth, order = min(k + int(hidden.lengths.max(initial=0)), len(self.numbers)), self._orders.get(key)
        if order is None or len(order[0]) < depth:
            scores = scores_of(self.numbers).astype(np.float32)
            depth = min(max(2 * depth, SHALLOWEST_ORDER), len(scores))
            leading = np.flatnonzero(scores >= np.partition(scores, -depth)[-depth]) if depth else np.arange(0)
            leading = leading[np.argsort(-scores[leading], kind="stable")[:depth]]
            order = self._orders[key] = self.numbers[leading], scores[leading]
        return top_k_of_order(order[0], order[1], k, hidden)
