"""The reranker's candidates, and what it knows of each."""

from dataclasses import dataclass

import numpy as np

from hclbr_dist.ops.lists import Lists
from hclbr_dist.ops.rows import Rows
from hclbr_dist.ops.similarity import pair_dots
from hclbr_dist.ops.topk import NOTHING, listed
from hclbr_dist.ranking import simple
from hclbr_dist.ranking.audience import Audience
from hclbr_dist.ranking.state import Shelf, State
from hclbr_dist.ranking.walks import SIGNALS, walk

FROM_POPULARITY = 15


@dataclass
class Candidates:
    bundles: Lists
    # A row for each candidate, and the signal that each column comes from.
    features: np.ndarray
    signals: list[str]
    # Every feature has one weight for each gate: always, short histories, bundles that nobody has, and, where
    # there are demographics, users without any.
    gates: np.ndarray

    def contributions(self, weights: np.ndarray) -> np.ndarray:
        return (self.gates @ weights) * self.features

    def scores(self, weights: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", self.features @ weights.T, self.gates)


def _seeds(shelf: Shelf, audience: Audience, k: int) -> np.ndarray:
    state = shelf.state
    popular = simple.recent_popularity if "recent" in state.popularity else simple.popularity
    if audience.vectors is None:
        return popular(shelf, audience, max(k, simple.POOL))[0]
    near = simple.embeddings(shelf, audience, max(k, simple.POOL))[0]
    return np.hstack([near, popular(shelf, audience, FROM_POPULARITY)[0]])


def _view_scores(state: State, audience: Audience, users: np.ndarray, bundles: np.ndarray) -> list[np.ndarray]:
    if audience.vectors is None or state.bundle_vectors is None:
        return []
    width = state.config.embedding_size
    views = audience.vectors.shape[1] // width
    left, right = (Rows.of(vectors.view(-1, width)) for vectors in (audience.vectors, state.bundle_vectors))
    return [pair_dots(left, right, (users * views + view, bundles * views + view)).numpy() for view in range(views)]


def candidates_for(shelf: Shelf, audience: Audience, k: int) -> Candidates:
    """A candidate's features do not depend on which others there are, so filters leave scores alone."""
    state = shelf.state
    found, walked, peaks = walk(audience, state.links, state.popularity, shelf.allowed, _seeds(shelf, audience, k))
    lists = listed(found)
    users, bundles = lists.pairs()
    users = users.astype(np.int32)
    fame = np.log1p(state.popularity["bundle"][bundles])
    columns = [("embeddings", scores) for scores in _view_scores(state, audience, users, bundles)]
    columns += [("embeddings", scores * fame) for _, scores in columns]
    columns += [("popularity", fame), ("popularity", fame * fame), ("popularity", fame == 0)]
    if "recent" in state.popularity:
        columns.append(("recent_popularity", np.log1p(state.popularity["recent"][bundles])))
    size = np.log1p(state.links.bundle_item.take(bundles).lengths, dtype=np.float32)
    columns += [("bundle_size", size), ("bundle_size", size * size)]
    for signal, values, peak in zip(SIGNALS, walked[found != NOTHING].T.copy(), peaks.T, strict=True):
        relative = np.minimum(values / np.maximum(peak, 1e-20)[users], 1)
        columns += [(signal, relative), (signal, np.sqrt(relative)), (signal, np.sqrt(values))]
    gates = [np.ones(len(users), np.float32), ((1 + audience.bundles.lengths) ** -0.5)[users], fame == 0]
    if state.catalogue.has_demographics:
        model, described = state.cecf(), state.in_clique(audience)[users]
        inside = model.inside(audience.numbers, audience.bundles, audience.cliques)
        habit = model.spread(model.habit, audience.cliques[users], bundles)
        for chance in (model.probability(inside, audience.cliques, users, bundles), habit):
            columns.append(("cecf", np.log1p(chance * len(shelf.allowed)) * described))
        gates.append(~described)
    features = np.array([values for _, values in columns], np.float32).T
    return Candidates(lists, features, [signal for signal, _ in columns], np.array(gates, np.float32).T)
