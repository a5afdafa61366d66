"""The reranker's candidates, and what it knows of each."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from hclbr_common.sets import among
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.similarity import pair_dots
from hclbr_dist.ops.topk import NOTHING, listed, top_k_of_lists
from hclbr_dist.ranking import history, simple, words
from hclbr_dist.ranking.audience import Audience
from hclbr_dist.ranking.bundle_features import bundle_features, promising_launches
from hclbr_dist.ranking.state import CandidatePool, State
from hclbr_dist.ranking.walks import SIGNALS, walk

FROM_POPULARITY, FROM_LAUNCHES, MOST_VIEWED = 15, 30, 30
Columns = dict[str, np.ndarray]
# Each takes a signal's values, and those values over the user's best.
_FORMS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "plain": lambda values, _: values,
    "root": lambda values, _: np.sqrt(values),
    "squared": lambda values, _: values * values,
    "relative": lambda _, relative: relative,
    "relative_root": lambda _, relative: np.sqrt(relative),
    "relative_log": lambda _, relative: np.log(1 + 100 * relative),
}
_SCORE, _SHARE = ("relative", "relative_root", "root", "relative_log"), ("plain", "root", "squared")
# For each signal of a walk: its forms, the history that it reads, and what that history's events must have.
_WALKED = {
    "bundle_neighbours": (_SCORE, "bundle", ""),
    "random_walk": (_SCORE, "bundle", ""),
    "item_knn": (_SCORE, "bundle", ""),
    "recent_neighbours": (("root", "relative_root"), "bundle", "dated"),
    "item_neighbours": (_SCORE, "item", ""),
    "item_overlap": (_SCORE, "item", ""),
    "item_share": (_SHARE, "item", ""),
    "items_in_weeks": (_SHARE[:2], "item", "dated"),
    "items_in_months": (_SHARE[:2], "item", "dated"),
    "repeated_items": (_SHARE[:2], "item", "repeats"),
    "viewed_items": (_SHARE[:2], "item", "views"),
    "similar_contents": (_SCORE, "bundle", ""),
    "contents_share": (_SHARE, "bundle", ""),
    "recent_contents": (_SHARE[:2], "bundle", "dated"),
    "popular_contents": (_SHARE[:1], "bundle", ""),
    "common_contents": (_SHARE[:1], "bundle", ""),
}


@dataclass
class Candidates:
    bundles: CSR
    # A row for each candidate. A column's name is its signal's, a dot, and its own.
    features: np.ndarray
    feature_names: list[str]
    # Every feature has one weight for each gate: always, short histories, bundles that nobody has, and, where
    # there are demographics, users without any.
    gates: np.ndarray
    gate_names: list[str]

    def contributions(self, weights: np.ndarray) -> np.ndarray:
        return (self.gates @ weights) * self.features

    def scores(self, weights: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->j", weights @ self.features.T, self.gates.T)

    def with_features(self, names: list[str]) -> "Candidates":
        """Those that these candidates lack are 0."""
        if names == self.feature_names:
            return self
        features = np.zeros((len(names), len(self.features)), np.float32)
        for name, column in zip(self.feature_names, self.features.T, strict=True):
            features[names.index(name)] = column
        return Candidates(self.bundles, features.T, names, self.gates, self.gate_names)


def signal_of(feature: str) -> str:
    return feature.partition(".")[0]


def _seeds(pool: CandidatePool, audience: Audience, k: int) -> np.ndarray:
    popular = simple.recent_popularity if "recent" in pool.state.popularity else simple.popularity
    first = popular if audience.vectors is None else simple.embeddings
    seeds = [first(pool, audience, max(k, simple.SHORTLIST))[0], popular(pool, audience, FROM_POPULARITY)[0]]
    # Weights from before run format 5, whose states say nothing of events, have never met these.
    if pool.state.events:
        seeds.append(promising_launches(pool, audience.hidden, FROM_LAUNCHES))
    if audience.viewed:
        newest = -audience.marks["viewed"].packed().values
        seeds.append(top_k_of_lists(audience.viewed.packed(), newest, MOST_VIEWED, audience.hidden)[0])
    return np.hstack(seeds)


def _from_embeddings(state: State, audience: Audience, users: np.ndarray, bundles: np.ndarray) -> Columns:
    if audience.vectors is None or state.bundle_vectors is None:
        return {}
    names, width = state.embedding_names, state.config.embedding_size
    left, right = audience.vectors.view(-1, width), state.bundle_vectors.view(-1, width)
    first, second = torch.from_numpy(users * len(names)), torch.from_numpy(bundles * len(names))
    return {name: pair_dots(left, first + at, right, second + at).numpy() for at, name in enumerate(names)}


def _from_walks(state: State, walked: np.ndarray, peaks: np.ndarray, sizes: np.ndarray) -> Columns:
    columns: Columns = {}
    for signal, values, peak in zip(SIGNALS, walked, peaks.T, strict=True):
        forms, kind, needed = _WALKED[signal]
        if not needed or needed in state.events.get(kind, ()):
            relative = np.minimum(values * np.repeat(1 / np.maximum(peak, 1e-20), sizes), 1)
            columns |= {f"{signal}.{form}": _FORMS[form](values, relative) for form in forms}
    return columns


def _from_history(state: State, audience: Audience, lists: CSR) -> Columns:
    columns: Columns = {}
    if own := state.words:
        for name, products, theirs in (("bundles", audience.bundles, own.bundle), ("items", audience.items, own.item)):
            cosines = words.matches(products, theirs, lists, own.bundle, own.weights)
            columns |= {f"words.{name}": cosines, f"words.{name}_root": np.sqrt(cosines)}
    if audience.viewed:
        is_viewed = among(keys := lists.keys(), viewed := audience.viewed.keys())
        marks = audience.marks["viewed"].packed().values[np.searchsorted(viewed, keys[is_viewed])]
        for name, meaning in (("ever", history.ONLY_VIEWED), ("in_weeks", history.WEEKS)):
            columns[f"viewed.{name}"] = np.zeros(len(keys), np.float32)
            columns[f"viewed.{name}"][is_viewed] = history.MEANINGS[marks, meaning]
    return columns


def _from_cliques(pool: CandidatePool, audience: Audience, lists: CSR) -> Columns:
    if not (state := pool.state).catalogue.has_demographics:
        return {}
    model, (users, bundles) = state.cecf(), lists.pairs()
    inside, described = model.inside(audience.numbers, audience.bundles, audience.cliques), state.in_clique(audience)
    chances = {
        "probability": model.probability(inside, audience.cliques, users, bundles),
        "habit": model.spread(model.habit, audience.cliques[users], bundles),
    }
    return {f"cecf.{name}": np.log1p(own * len(pool.allowed)) * described[users] for name, own in chances.items()}


def _candidates(lists: CSR, columns: Columns, gates: Columns) -> Candidates:
    features, openings = (np.array(list(named.values()), np.float32).T for named in (columns, gates))
    return Candidates(lists, features, list(columns), openings, list(gates))


def candidates_for(pool: CandidatePool, audience: Audience, k: int) -> Candidates:
    """A candidate's features do not depend on which others there are, so filters leave scores alone."""
    state = pool.state
    found, walked, peaks = walk(audience, state.walked_links, state.popularity, pool.allowed, _seeds(pool, audience, k))
    lists = listed(found)
    users, bundles = lists.pairs()
    users = users.astype(np.int32)
    shared = {name: own.take(bundles) for name, own in bundle_features(state).items()}
    views, log_popularity = _from_embeddings(state, audience, users, bundles), shared["popularity.log"]
    columns = {f"embeddings.{view}": scores for view, scores in views.items()}
    columns |= {f"embeddings.{view}_by_popularity": scores * log_popularity for view, scores in views.items()}
    columns |= shared | _from_walks(state, walked[found != NOTHING].T.copy(), peaks, lists.lengths)
    columns |= _from_history(state, audience, lists)
    gates = {
        "always": np.ones(len(users), np.float32),
        "short_history": ((1 + audience.bundles.lengths) ** -0.5)[users],
        "no_buyers": log_popularity == 0,
    }
    if state.catalogue.has_demographics:
        gates["no_demographics"] = ~state.in_clique(audience)[users]
    return _candidates(lists, columns | _from_cliques(pool, audience, lists), gates)


def _without_history(pool: CandidatePool, audience: Audience, k: int) -> Candidates:
    """For a user of whom nothing is known, or only demographics. These have a gate of their own."""
    nothing = CSR.empty(len(audience))
    stranger = Audience(audience.numbers, nothing, nothing, audience.cliques, None, audience.hidden)
    every = simple.popularity(pool, stranger, FROM_POPULARITY)[0]
    lists = listed(_seeds(pool, stranger, k)).union(listed(every))
    columns = {name: own.take(lists.values) for name, own in bundle_features(pool.state).items()}
    return _candidates(
        lists, columns | _from_cliques(pool, stranger, lists), {"no_history": np.ones(len(lists.values))}
    )


# The methods that have fitted weights.
RANKERS = {"reranker": candidates_for, "trend_ranker": _without_history}
