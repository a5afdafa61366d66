"""A model in one state, ready to rank, and the part of its catalogue that is on offer.

Threads share both. So nothing in them changes once it is made, apart from caches of what anyone would compute.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from data_prep.dataset import KINDS, ends
from data_prep.idmap import UNKNOWN
from hclbr_common.storage import Location
from hclbr_common.tasks import thread_lock
from hclbr_dist.config import Config
from hclbr_dist.graph.fold_in import FoldIn
from hclbr_dist.models.base import build_model, stored_model
from hclbr_dist.models.vocabulary import MOST_TOKENS
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.topk import Ranked, top_k, top_k_of_order
from hclbr_dist.ranking.audience import Audience, as_csr, as_sparse
from hclbr_dist.ranking.catalogue import Catalogue
from hclbr_dist.ranking.cecf import Cecf, purchases_by_group
from hclbr_dist.ranking.history import after_purchases
from hclbr_dist.ranking.search import Index
from hclbr_dist.ranking.words import Words, bundle_words
from hclbr_dist.store.arrays import Arrays
from hclbr_dist.store.snapshot import Links, Snapshot

SHALLOWEST_ORDER = 512
USERS_TUNING_INDEX = 300


class State:
    def __init__(
        self, model: Location, name: str, config: Config, copied_to: Location | None = None, has_vectors: bool = True
    ) -> None:
        """`name` is evaluation or serving. That folder of the model's may have been `copied_to` this machine."""
        self.config, self.catalogue = config, Catalogue(model)
        self.model, serves = None, name == "serving"
        if config.has_embeddings and has_vectors:
            self.model = stored_model(model, config) if serves else build_model(config)
        self.embedding_names = self.model.embedding_names() if self.model else []
        width = len(self.embedding_names) * config.embedding_size
        self._snapshot = snapshot = Snapshot(copied_to or model / name, self.catalogue.counts, width)
        self.links, self.popularity, self.bundle_vectors = snapshot.links, snapshot.popularity, snapshot.bundle_vectors
        self.trends, self.words = snapshot.trends, None
        # By kind of product, whether its events are dated, and have repeats or views.
        self.events: dict[str, list[str]] = snapshot.arrays.facts.get("events", {})
        if "word_weights" in (arrays := snapshot.arrays):
            lists = (arrays.csr(f"{kind}_words", self.count(kind), MOST_TOKENS) for kind in KINDS[1:])
            self.words = Words(next(lists), next(lists), arrays.whole("word_weights", (MOST_TOKENS,)))
        arrays.map_all()
        if self.model and serves:
            (tables := Arrays(model / "tables")).map_all()
            self._fold_in = FoldIn(self.model, tables, snapshot.arrays, self.catalogue.counts, {})
        self._made: dict[object, Any] = {}
        self._lock = thread_lock()

    @property
    def walked_links(self) -> Links:
        return self.links._replace(user_item=self._snapshot.item_counts)

    def count(self, kind: str) -> int:
        return len(self.popularity[kind])

    def once(self, key: object, make: Callable[[], Any]) -> Any:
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

        return self.once(("cecf", kind), make)

    def vectors_on(self, device: torch.device | str) -> Tensor:
        vectors = self.bundle_vectors
        assert vectors is not None
        return self.once(("vectors", str(device)), lambda: vectors.to(device))

    def index(self) -> Index:
        def make() -> Index:
            sample = self.sample_audience(0)
            assert self.bundle_vectors is not None and sample.vectors is not None
            return Index(self.bundle_vectors, sample.vectors, sample.hidden)

        return self.once("index", make)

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
        audience.viewed = self._snapshot.viewed and _rows_of_known(self._snapshot.viewed, numbers)
        audience.marks = {name: _rows_of_known(marks, numbers) for name, marks in self._snapshot.marks.items()}
        return replace(audience, hidden=self.hidden(audience))

    def with_events(self, audience: Audience, bundles: CSR, items: CSR, own: Tensor | None = None) -> Audience:
        """The users after some more purchases. A vector moves as its first layers do, and by a new user's `own` row."""
        longer = replace(audience, bundles=audience.bundles.union(bundles), items=audience.items.union(items))
        lists = {"bundle": (audience.bundles, bundles, longer.bundles), "item": (audience.items, items, longer.items)}
        longer.marks = audience.marks | {
            kind: after_purchases(audience.marks[kind], *own) for kind, own in lists.items() if kind in audience.marks
        }
        if audience.vectors is not None:
            no_rows = torch.zeros(len(audience), self.config.embedding_size)
            before, after = (
                self._fold_in.vectors("user", rows, {"user_bundle": a.bundles, "user_item": a.items}, self._degrees)
                for a, rows in ((audience, no_rows), (longer, no_rows if own is None else own))
            )
            is_known = torch.from_numpy(audience.numbers != UNKNOWN)[:, None]
            longer.vectors = audience.vectors + (after - before * is_known)
        return replace(longer, hidden=audience.hidden.union(bundles))

    def _degrees(self, relation: str, neighbours: np.ndarray) -> np.ndarray:
        source, target = ends(relation)
        return (
            self.popularity[target][neighbours] if source == "user" else self.links.item_bundle.take(neighbours).lengths
        )

    def encoded(self, kind: str, attributes: pa.RecordBatch) -> Tensor:
        """The rows of nodes that have nothing but attributes."""
        if self.model and self.model.encoder:
            return self.model.encoder.of_rows(kind, attributes)
        return torch.zeros(len(attributes), self.config.embedding_size)

    def with_products(self, contents: CSR, attributes: dict[str, pa.RecordBatch], catalogue: Catalogue) -> "State":
        """A state that also has bundles and items which training never saw. They have `attributes`, and no users."""
        wider, links, added = copy.copy(self), self.links, {kind: len(rows) for kind, rows in attributes.items()}
        bundle_item = CSR.joined([links.bundle_item, contents])
        wider.links = links._replace(
            bundle_item=bundle_item,
            item_bundle=as_csr(as_sparse(bundle_item, self.count("item") + added["item"]).T.tocsr()),
            bundle_user=CSR.joined([links.bundle_user, CSR.empty(added["bundle"])]),
            item_user=CSR.joined([links.item_user, CSR.empty(added["item"])]) if added["item"] else links.item_user,
        )
        wider.popularity = {n: np.pad(own, (0, added.get(n, added["bundle"]))) for n, own in self.popularity.items()}
        wider.trends = {kind: np.pad(own, ((0, added[kind]), (0, 0))) for kind, own in self.trends.items()}
        wider.catalogue, wider._made = catalogue, {}
        if self.words and self.model and self.model.encoder:
            tokens = {kind: self.model.encoder.vocabulary.tokens_of(kind, rows) for kind, rows in attributes.items()}
            items = CSR.joined([self.words.item, tokens["item"]])
            described = bundle_words(tokens["bundle"], contents, items, self.words.weights)
            wider.words = self.words._replace(bundle=CSR.joined([self.words.bundle, described]), item=items)
        if self.bundle_vectors is not None:
            own = {kind: self.encoded(kind, rows) for kind, rows in attributes.items()}
            so_far = {kind: torch.cat([self._fold_in.added.get(kind, rows[:0]), rows]) for kind, rows in own.items()}
            wider._fold_in = replace(self._fold_in, added=so_far)
            vectors = wider._fold_in.vectors("bundle", own["bundle"], {"bundle_item": contents}, wider._degrees)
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
