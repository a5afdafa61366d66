"""`Recommender`: recommendations in the user's own IDs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from data_prep.idmap import UNKNOWN
from data_prep.reading.arrays import as_column, as_table
from data_prep.reading.columns import Columns, tidy
from data_prep.reading.id_lists import as_id_table, text_ids
from hclbr_common.errors import InputError
from hclbr_common.storage import PathLike
from hclbr_common.tasks import thread_lock
from hclbr_dist.config import RecommendOptions
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.memory import gpu_problem
from hclbr_dist.ops.topk import NOTHING
from hclbr_dist.ranking.audience import Audience
from hclbr_dist.ranking.catalogue import SEPARATORS, Catalogue, Described, Id
from hclbr_dist.ranking.scorer import Scorer
from hclbr_dist.ranking.search import uses_index
from hclbr_dist.ranking.simple import SHORTLIST
from hclbr_dist.ranking.state import CandidatePool, State
from hclbr_dist.ranking.strategy import choose_offer
from hclbr_dist.serving import explanations
from hclbr_dist.serving.filters import on_offer
from hclbr_dist.store.run import Run

# Fewer IDs than this may all be new.
SMALLEST_CHECKED_AUDIENCE = 5
USERS_CHECKED, USERS_PER_TABLE = 10_000, 8192
# One call's new bundles with their items, and by kind, the attributes of its new products.
_Addition = tuple[dict[str, list[str]], dict[str, Described]]


class Recommender:
    """A finished run's serving state. It needs no dataset, and reads users' rows as they are asked for.

    Threads may share one: a call works on the state that it began with. A pickle refers to the RUN.
    """

    def __init__(self, run: Run, state_name: str = "serving", added: Iterable[_Addition] = ()) -> None:
        if not run.model_folder.exists() and Run.open(run.location).model_folder != run.model_folder:
            raise InputError(f"{run.location} has been trained further since it was loaded. Load it again.")
        self.run, self.state = run, State(run.model_folder, state_name, run.config)
        self.scorer, self._state_name, self._adding = Scorer.of(run, state_name), state_name, thread_lock()
        self._added: list[_Addition] = []
        self._pools: dict[tuple[Any, ...], CandidatePool] = {}
        for addition in added:
            self._add(*addition)

    @classmethod
    def load(cls, run: PathLike) -> "Recommender":
        return cls(Run.open(run))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.run, self._state_name, self._added)

    @property
    def catalogue(self) -> Catalogue:
        return self.state.catalogue

    def recommend(self, users: Any, k: int = 20, **options: Any) -> pa.Table:
        """Up to k rows for each user. `options` are those of `hclbr recommend`.

        `users` is one ID, several, or a frame with a user_id column, whose other columns describe users that are new.
        """
        settings, table = RecommendOptions(k, **options), as_id_table(users, "user", "users")
        self.check_mostly_known(table, settings)
        return self.for_table(table, self.pool(settings, len(table)), settings)

    def recommend_new(
        self,
        *,
        bundles: Iterable[Id] = (),
        items: Iterable[Id] = (),
        demographics: Any = None,
        user_id: Id | None = None,
        k: int = 20,
        **options: Any,
    ) -> pa.Table:
        """From bundles, items and attributes that training never saw, and the history of `user_id` if it has one."""
        settings, user = RecommendOptions(k, **options), as_id_table([user_id], "user", "user_id")
        state = (pool := self.pool(settings, 1)).state
        bundle_events, item_events = (
            CSR.of([state.catalogue.look_up(kind, _ids(given, kind))[0]])
            for kind, given in (("bundle", bundles), ("item", items))
        )
        numbers = state.catalogue.numbers("user", text_ids(user, "user")) if len(user) else np.array([UNKNOWN])
        rows = pa.record_batch({name: as_column([v]) for name, v in (_one_row(demographics) | {"number": 0}).items()})
        own = state.encoded("user", rows) if numbers[0] == UNKNOWN and rows.num_columns > 1 else None
        audience = state.with_events(state.known_users(numbers), bundle_events, item_events, own)
        if rows.num_columns > 1:
            cliques = state.catalogue.groupings["user"].assign(rows)
            audience.cliques = np.where(cliques == state.no_clique, audience.cliques, cliques)
        return self._table(audience, user["user_id"] if len(user) else pa.nulls(1), pool, settings)

    def add_bundles(self, contents: Any, attributes: Any = None, items: Any = None) -> None:
        """Offer bundles that training never saw, from their items and `attributes`. `items` describes new items.

        Each is a mapping from IDs, or a frame like the bundle_item, bundles or items table.
        """
        added: dict[str, list[str]] = {}
        for bundle, row in _by_id(contents, "bundle", "contents"):
            is_row = hasattr(contents, "columns")
            if is_row and not (found := Columns.of("items", {}).find(row)):
                raise InputError(f"contents has no item_id column among {list(row)}. Rename the one that holds items.")
            added.setdefault(bundle, []).extend(_ids(list(row.values())[found["item_id"]] if is_row else row, "item"))
        bundles: Described = {bundle: {} for bundle in added}
        for bundle, row in _by_id(attributes, "bundle", "attributes"):
            if bundle not in added:
                raise InputError(f"attributes describes {bundle!r}, which is not among the new bundles. Leave it out.")
            bundles[bundle].update(_one_row(row))
        self._add(
            added, {"bundle": bundles, "item": {one: _one_row(row) for one, row in _by_id(items, "item", "items")}}
        )

    def _add(self, contents: dict[str, list[str]], described: dict[str, Described]) -> None:
        with self._adding:
            catalogue, attributes = self.catalogue, {}
            # A whole items table may be given. Those that the model knows stay as they are.
            new = compress(described["item"].items(), catalogue.numbers("item", list(described["item"])) == UNKNOWN)
            for kind, own in (described := described | {"item": dict(new)}).items():
                catalogue, attributes[kind] = catalogue.with_products(kind, own)
            items = CSR.of([catalogue.look_up("item", own)[0] for own in contents.values()])
            self.state, self._pools = self.state.with_products(items, attributes, catalogue), {}
            self._added = [*self._added, (contents, described)]

    def check_mostly_known(self, users: pa.Table, options: RecommendOptions) -> None:
        if len(users) > USERS_CHECKED:
            users = users.select(["user_id"]).take(np.arange(0, len(users), len(users) // USERS_CHECKED + 1))
        sample = text_ids(users, "user")
        if options.allow_unknown or (
            len(sample) < SMALLEST_CHECKED_AUDIENCE and not any(map(SEPARATORS.search, sample))
        ):
            return
        unknown = [sample[at] for at in np.flatnonzero(self.catalogue.numbers("user", sample) == UNKNOWN)]
        if 2 * len(several := self.catalogue.several_in_one("user", unknown)) > len(sample):
            raise InputError(f"{min(several)[:60]!r} is no user, but seems to be several. Give them one by one.")
        if len(users) >= SMALLEST_CHECKED_AUDIENCE and 2 * len(unknown) > len(sample):
            raise InputError(
                f"{len(unknown) / len(sample):.0%} of these users are unknown to {self.run.location}, such as "
                f"{unknown[0]!r}; it knows IDs like {self.catalogue.examples('user')}. "
                "Check the format of the IDs, or pass --allow-unknown."
            )

    def pool(self, options: RecommendOptions, user_count: int) -> CandidatePool:
        """The products that these options leave on offer."""
        if options.device == "cuda" and (problem := gpu_problem()):
            raise InputError(f"--device is cuda, but {problem}. Leave it out.")
        state = self.state
        allowed = on_offer(state.catalogue, options).allowed
        has_vectors = options.products == "bundle" and state.bundle_vectors is not None
        is_indexed = has_vectors and uses_index(options.search, user_count, int(allowed.sum()), options.device)
        return self._pool(state, allowed, options.products, options.device, is_indexed)

    def _pool(self, state: State, allowed: np.ndarray, kind: str, device: str, is_indexed: bool) -> CandidatePool:
        """The last pool of each sort is kept, for its orders of popularity."""
        key = kind, device, is_indexed, bool(allowed.all())
        pool = self._pools.get(key)
        if pool is None or pool.state is not state or not np.array_equal(pool.allowed, allowed):
            pool = self._pools[key] = CandidatePool(state, allowed, kind, device, is_indexed)
        return pool

    def for_numbers(self, users: range, pool: CandidatePool, options: RecommendOptions) -> pa.Table:
        pieces = (np.array(users[first : first + USERS_PER_TABLE]) for first in range(0, len(users), USERS_PER_TABLE))
        return pa.concat_tables(
            self._table(pool.state.known_users(numbers), self.catalogue.ids_of("user", numbers), pool, options)
            for numbers in pieces
        )

    def for_table(self, users: pa.Table, pool: CandidatePool, options: RecommendOptions) -> pa.Table:
        tables = []
        batches = users.combine_chunks().to_batches(USERS_PER_TABLE)
        for rows in batches or [pa.RecordBatch.from_pylist([], users.schema)]:
            numbers = self.catalogue.numbers("user", text_ids(rows, "user"))
            audience = pool.state.known_users(numbers)
            if (new := numbers == UNKNOWN).any():
                audience.cliques[new] = self.catalogue.groupings["user"].assign(rows)[new]
            tables.append(self._table(audience, rows["user_id"], pool, options))
        return pa.concat_tables(tables)

    def _table(
        self, audience: Audience, user_ids: pa.Array, pool: CandidatePool, options: RecommendOptions
    ) -> pa.Table:
        kind, depth = options.products, max(5 * options.k, SHORTLIST) if options.has_strategy else options.k
        scorer = self.scorer if kind == "bundle" else self.scorer.only("cecf")
        state, catalogue = pool.state, pool.state.catalogue
        audience = replace(audience, hidden=state.hidden(audience, kind, options.allow_repeats))
        ranking, more = scorer.rank(pool, audience, depth), {}
        users, places = np.nonzero(ranking.products != NOTHING)
        ranks, scores = places, ranking.scores[users, places]
        if options.has_strategy:
            filtered = options.allow_repeats or not pool.allowed.all()
            everything = self._pool(state, np.ones_like(pool.allowed), kind, options.device, pool.is_indexed)
            chances = scorer.probabilities(ranking, everything, audience, filtered)
            profits, prices = (catalogue.values(kind, name) for name in ("profit", "price"))
            strategy = options.k, options.beta, options.budget, options.min_probability
            offer = choose_offer(ranking.products, chances, profits, prices, *strategy)
            users, ranks = np.nonzero(offer.places != NOTHING)
            places, scores = offer.places[users, ranks], offer.values[users, ranks]
            more["probability"] = chances[users, places]
        products = ranking.products[users, places]
        if options.explain:
            added = explanations.contributions(
                scorer, pool, audience, depth, users, products, ranking.scores[users, places]
            )
            more |= self._explained(catalogue, added, explanations.reasons(pool, audience, users, products), products)
        columns = {
            "user_id": user_ids.take(users),
            f"{kind}_id": catalogue.ids_of(kind, products),
            "rank": (ranks + 1).astype(np.int32),
            "score": scores.astype(np.float32),
            "source": pa.array(self._sources(audience, ranking.methods), pa.string()).take(users),
        }
        return pa.table(columns | more)

    def _sources(self, audience: Audience, methods: np.ndarray) -> list[str]:
        """The model's name where it ranked from a history, and otherwise the path that was taken."""
        own = dict.fromkeys(("reranker", "embeddings"), self.state.config.model)
        paths = zip(audience.numbers.tolist(), methods.tolist(), strict=True)
        return [("new_user:" if number == UNKNOWN else "") + own.get(method, method) for number, method in paths]

    def _explained(
        self, catalogue: Catalogue, added: dict[str, np.ndarray], reasons: tuple[CSR, CSR], bundles: np.ndarray
    ) -> dict[str, Any]:
        titles = catalogue.column("bundle", "title")
        columns = {} if titles is None else {"title": titles.take(bundles)}
        columns |= {
            f"from_{signal}": added.get(signal, np.zeros(len(bundles))).astype(np.float32)
            for signal in self.scorer.signal_names
        }
        for kind, lists in zip(("item", "bundle"), reasons, strict=True):
            columns[f"because_{kind}s"] = explanations.named(lists, partial(catalogue.names, kind))
        return columns


def _ids(given: Any, kind: str) -> list[str]:
    return text_ids(as_id_table(given, kind, f"{kind}s"), kind)


def _one_row(given: Any) -> dict[str, Any]:
    """Attributes by their tidy names, from a mapping or a frame of one row."""
    rows = as_table(given).to_pylist() if hasattr(given, "columns") else [{} if given is None else dict(given)]
    if len(rows) != 1:
        raise InputError(f"Attributes were given in {len(rows)} rows. Give one.")
    return {tidy(str(name)): value for name, value in rows[0].items()}


def _by_id(given: Any, kind: str, name: str) -> Iterator[tuple[str, Any]]:
    """A mapping's values, or a frame's other columns row by row, each with its ID."""
    if hasattr(given, "columns"):
        table = as_id_table(given, kind, name)
        return zip(text_ids(table, kind), table.drop_columns(f"{kind}_id").to_pylist(), strict=True)
    values = {} if given is None else dict(given)
    if len(ids := _ids(list(values), kind)) < len(values):
        raise InputError(f"One of the {kind}s in {name} has no ID. Give it one.")
    return zip(ids, values.values(), strict=True)
