"""`Recommender`: recommendations in the user's own IDs."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from data_prep.errors import InputError
from data_prep.idmap import UNKNOWN
from data_prep.reading.columns import tidy
from data_prep.reading.values import DAY, MICROSECONDS, parse_moment
from data_prep.storage import PathLike
from hclbr_dist.config import RecommendOptions
from hclbr_dist.ops.lists import Lists
from hclbr_dist.ops.topk import NOTHING
from hclbr_dist.ranking import explanations
from hclbr_dist.ranking.audience import Audience
from hclbr_dist.ranking.catalogue import Id, as_text
from hclbr_dist.ranking.scorer import Scorer
from hclbr_dist.ranking.search import IndexSearch, uses_index
from hclbr_dist.ranking.simple import POOL
from hclbr_dist.ranking.state import Shelf, State
from hclbr_dist.ranking.strategy import choose_offer
from hclbr_dist.store.run import SCORER, Run

# Fewer IDs than this may all be new.
SMALLEST_CHECKED_AUDIENCE = 5
USERS_TUNING_INDEX = 300
USERS_PER_TABLE = 8192


class Recommender:
    """A finished run's serving state. It needs no dataset, and reads users' rows as they are asked for."""

    def __init__(self, run: Run, state_name: str = "serving") -> None:
        self.run, self.state = run, State(run.model_folder, state_name, run.config)
        self.catalogue = self.state.catalogue
        self.scorer = Scorer(**(run.model_folder / SCORER).read_json())
        self._shelves: dict[str, Shelf] = {}

    @classmethod
    def load(cls, run: PathLike) -> "Recommender":
        return cls(Run.open(run))

    def recommend(self, users: Id | Iterable[Id] | pa.Table, k: int = 20, **options: Any) -> pa.Table:
        """Up to k rows for each user. `options` are those of `hclbr recommend`.

        `users` may be a table with a user_id column, whose other columns describe users that are new.
        """
        settings, table = RecommendOptions(k, **options), as_user_table(users)
        self.check_mostly_known(table["user_id"], settings)
        return self.for_table(table, self.shelf(settings, len(table)), settings)

    def recommend_new(
        self,
        *,
        bundles: Iterable[Id] = (),
        items: Iterable[Id] = (),
        demographics: Mapping[str, Any] | None = None,
        user_id: Id | None = None,
        k: int = 20,
        **options: Any,
    ) -> pa.Table:
        """For a user whom training never saw: from any of their bundles, items and attributes, or nothing."""
        settings = RecommendOptions(k, **options)
        bought, owned = (
            Lists.of([self.catalogue.known(kind, ids)]) for kind, ids in (("bundle", bundles), ("item", items))
        )
        described = pa.record_batch(
            {"user_id": [user_id]} | {tidy(key): [value] for key, value in (demographics or {}).items()}
        )
        audience = self.state.new_users(bought, owned, self.catalogue.groupings["user"].assign(described))
        return self._table(audience, described["user_id"], self.shelf(settings, 1), settings)

    def add_bundles(
        self, contents: Mapping[Id, Iterable[Id]], attributes: Mapping[Id, Mapping[str, Any]] | None = None
    ) -> None:
        """Offer bundles that training never saw, from their items. `attributes` may give titles, prices and profits."""
        lists = Lists.of([self.catalogue.known("item", items) for items in contents.values()])
        self.catalogue.add_bundles(as_text(contents), [(attributes or {}).get(bundle, {}) for bundle in contents])
        self.state.add_bundles(lists)
        self._shelves.clear()

    def check_mostly_known(self, ids: pa.ChunkedArray, options: RecommendOptions) -> None:
        if len(ids) >= SMALLEST_CHECKED_AUDIENCE and not options.allow_unknown:
            sample = as_text(ids.take(np.arange(0, len(ids), -(-len(ids) // 10_000))).to_pylist())
            unknown = self.catalogue.numbers("user", sample) == UNKNOWN
            if unknown.mean() > 0.5:
                raise InputError(
                    f"{unknown.mean():.0%} of these users are unknown to {self.run.location}, such as "
                    f"{sample[unknown.argmax()]!r}; it knows {self.catalogue.examples('user')}. "
                    "Check the format of the IDs, or pass --allow-unknown."
                )

    def shelf(self, options: RecommendOptions, user_count: int) -> Shelf:
        """The products that these options leave on offer. The last one is kept, with its index."""
        kind, allowed = options.products, np.ones(self.state.count(options.products), bool)
        if options.allow is not None:
            allowed &= np.isin(np.arange(len(allowed)), self.catalogue.known(kind, options.allow), kind="table")
        if options.exclude is not None:
            allowed[self.catalogue.known(kind, options.exclude)] = False
        if not options.ignore_availability:
            moment = parse_moment(str(options.at), "--at") if options.at else time.time() * MICROSECONDS
            start, end = (self.catalogue.values(kind, f"available_{edge}") for edge in ("from", "to"))
            if start is not None:
                allowed &= ~(moment < start)
            if end is not None:
                # A date with no time of day includes that day.
                allowed &= ~(moment > end + (end % DAY == 0) * (DAY - 1))
        if options.beta:
            self.needed("profit", "--beta")
        if options.budget is not None:
            allowed &= self.needed("price", "--budget") <= options.budget
        if not allowed.any():
            raise InputError(f"No {kind} is left to recommend. Check --allow, --exclude, --budget and --at.")

        if options.device == "cuda" and not torch.cuda.is_available():
            raise InputError("--device is cuda, but torch sees no GPU here. Leave it out.")

        key = f"{kind} {options.search} {options.device} {allowed.all()}"
        if key not in self._shelves or not np.array_equal(self._shelves[key].allowed, allowed):
            self._shelves[key] = Shelf(self.state, allowed, kind, options.device)
        shelf, vectors = self._shelves[key], self.state.bundle_vectors
        wanted = uses_index(options.search, user_count, len(shelf.numbers), options.device)
        if wanted and kind == "bundle" and vectors is not None and not shelf.is_indexed:
            sample = self.sample_audience(0)
            assert sample.vectors is not None
            shelf.search = IndexSearch(vectors, shelf.numbers, sample.vectors, sample.hidden)
        return shelf

    def sample_audience(self, which: int) -> Audience:
        """One of several fair, separate samples of the users who have bundles."""
        with_bundles = np.flatnonzero(self.state.links.user_bundle.take(slice(100 * USERS_TUNING_INDEX)).lengths)
        return self.state.known_users(with_bundles[which % len(with_bundles) :: 2][:USERS_TUNING_INDEX])

    def needed(self, attribute: str, by: str) -> np.ndarray:
        if (values := self.catalogue.values("bundle", attribute)) is None:
            raise InputError(f"{by} needs a {attribute} column in the bundles table, and {self.run.location} had none.")
        return values

    def for_numbers(self, users: range, shelf: Shelf, options: RecommendOptions) -> pa.Table:
        pieces = (np.array(users[first : first + USERS_PER_TABLE]) for first in range(0, len(users), USERS_PER_TABLE))
        return pa.concat_tables(
            self._table(self.state.known_users(numbers), self.catalogue.ids_of("user", numbers), shelf, options)
            for numbers in pieces
        )

    def for_table(self, users: pa.Table, shelf: Shelf, options: RecommendOptions) -> pa.Table:
        tables = []
        for rows in users.combine_chunks().to_batches(USERS_PER_TABLE) or [
            pa.RecordBatch.from_pylist([], users.schema)
        ]:
            numbers = self.catalogue.numbers("user", as_text(rows["user_id"].to_pylist()))
            audience = self.state.known_users(np.maximum(numbers, 0))
            if (new := numbers == UNKNOWN).any():
                audience = audience.forgetting(new, self.catalogue.groupings["user"].assign(rows))
            tables.append(self._table(audience, rows["user_id"], shelf, options))
        return pa.concat_tables(tables)

    def _table(self, audience: Audience, user_ids: pa.Array, shelf: Shelf, options: RecommendOptions) -> pa.Table:
        kind, depth = options.products, max(5 * options.k, POOL) if options.has_strategy else options.k
        scorer = self.scorer if kind == "bundle" else self.scorer.only("cecf")
        hidden = audience.hidden if kind == "bundle" else audience.items
        audience = replace(audience, hidden=hidden._replace(ends=hidden.starts) if options.allow_repeats else hidden)
        ranking, more = scorer.rank(shelf, audience, depth), {}
        users, places = np.nonzero(ranking.products != NOTHING)
        ranks, scores = places, ranking.scores[users, places]
        if options.has_strategy:
            filtered = options.allow_repeats or not shelf.allowed.all()
            chances = scorer.probabilities(ranking, self._everything(shelf), audience, filtered)
            profits = self.needed("profit", "--beta") if options.beta else None
            prices = self.catalogue.values(kind, "price")
            offer = choose_offer(
                ranking.products,
                chances,
                profits,
                prices,
                options.k,
                options.beta,
                options.budget,
                options.min_probability,
            )
            users, ranks = np.nonzero(offer.places != NOTHING)
            places, scores = offer.places[users, ranks], offer.values[users, ranks]
            more["probability"] = chances[users, places]
        products = ranking.products[users, places]
        if options.explain:
            added = explanations.contributions(
                scorer, shelf, audience, depth, users, products, ranking.scores[users, places]
            )
            more |= self._explained(added, explanations.reasons(shelf, audience, users, products), products)
        columns = {
            "user_id": user_ids.take(users),
            f"{kind}_id": self.catalogue.ids_of(kind, products),
            "rank": (ranks + 1).astype(np.int32),
            "score": scores.astype(np.float32),
            "source": pa.array(self._sources(audience, ranking.methods), pa.string()).take(users),
        }
        return pa.table(columns | more)

    def _everything(self, like: Shelf) -> Shelf:
        """A shelf with no filter, searched as `like` is."""
        if like.allowed.all():
            return like
        search = "index" if like.is_indexed else "exact"
        return self.shelf(RecommendOptions(ignore_availability=True, search=search, device=str(like.device)), 0)

    def _sources(self, audience: Audience, methods: np.ndarray) -> list[str]:
        """The model's name where it ranked from a history, and otherwise the path that was taken."""
        own = dict.fromkeys(("reranker", "embeddings"), self.run.config.model)
        paths = zip(audience.numbers.tolist(), methods.tolist(), strict=True)
        return [("new_user:" if number == UNKNOWN else "") + own.get(method, method) for number, method in paths]

    def _explained(
        self, added: dict[str, np.ndarray], reasons: tuple[Lists, Lists], bundles: np.ndarray
    ) -> dict[str, Any]:
        def names(kind: str, numbers: np.ndarray) -> pa.Array:
            ids, titles = (
                self.catalogue.ids_of(kind, numbers).cast(pa.string()),
                self.catalogue.column(kind, "title"),
            )
            return ids if titles is None else pc.coalesce(titles.take(numbers).cast(pa.string()), ids)

        titles = self.catalogue.column("bundle", "title")
        columns = {} if titles is None else {"title": titles.take(bundles)}
        columns |= {
            f"from_{signal}": added.get(signal, np.zeros(len(bundles))).astype(np.float32)
            for signal in self.scorer.signal_names
        }
        for kind, lists in zip(("item", "bundle"), reasons, strict=True):
            columns[f"because_{kind}s"] = explanations.named(lists, partial(names, kind))
        return columns


def as_user_table(users: Id | Iterable[Id] | pa.Table) -> pa.Table:
    if isinstance(users, pa.Table):
        return users.rename_columns([tidy(name) for name in users.column_names])
    ids = [users] if isinstance(users, str | int | np.integer) else list(users)
    are_integers = bool(ids) and all(isinstance(one, int | np.integer) and abs(int(one)) < 2**63 for one in ids)
    return pa.table({"user_id": pa.array(ids, pa.int64()) if are_integers else pa.array(as_text(ids), pa.string())})
