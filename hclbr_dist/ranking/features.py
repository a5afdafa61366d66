"""The reranker's candidates, and what it knows of each."""

from dataclasses import dataclass

import numpy as np
import torch

from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.similarity import pair_dots
from hclbr_dist.ops.topk import NOTHING, listed
from hclbr_dist.ranking import simple
from hclbr_dist.ranking.audience import Audience
from hclbr_dist.ranking.state import CandidatePool, State
from hclbr_dist.ranking.walks import SIGNALS, walk

FROM_POPULARITY = 15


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
        return np.einsum("ij,ij->i", self.features @ weights.T, self.gates)


def signal_of(feature: str) -> str:
    return feature.partition(".")[0]


def _seeds(pool: CandidatePool, audience: Audience, k: int) -> np.ndarray:
    state = pool.state
    popular = simple.recent_popularity if "recent" in state.popularity else simple.popularity
    if audience.vectors is None:
        return popular(pool, audience, max(k, simple.SHORTLIST))[0]
    near = simple.embeddings(pool, audience, max(k, simple.SHORTLIST))[0]
    return np.hstack([near, popular(pool, audience, FROM_POPULARITY)[0]])


def _embedding_scores(
    state: State, audience: Audience, users: np.ndarray, bundles: np.ndarray
) -> dict[str, np.ndarray]:
    if audience.vectors is None or state.bundle_vectors is None:
        return {}
    names, width = state.embedding_names, state.config.embedding_size
    left, right = audience.vectors.view(-1, width), state.bundle_vectors.view(-1, width)
    first, second = torch.from_numpy(users * len(names)), torch.from_numpy(bundles * len(names))
    return {name: pair_dots(left, first + at, right, second + at).numpy() for at, name in enumerate(names)}


def candidates_for(pool: CandidatePool, audience: Audience, k: int) -> Candidates:
    """A candidate's features do not depend on which others there are, so filters leave scores alone."""
    state = pool.state
    found, walked, peaks = walk(audience, state.walked_links, state.popularity, pool.allowed, _seeds(pool, audience, k))
    lists = listed(found)
    users, bundles = lists.pairs()
    users = users.astype(np.int32)
    log_popularity = np.log1p(state.popularity["bundle"][bundles])
    views = _embedding_scores(state, audience, users, bundles)
    columns = {f"embeddings.{view}": scores for view, scores in views.items()}
    columns |= {f"embeddings.{view}_by_popularity": scores * log_popularity for view, scores in views.items()}
    columns |= {
        "popularity.log": log_popularity,
        "popularity.log_squared": log_popularity * log_popularity,
        "popularity.none": log_popularity == 0,
    }
    if "recent" in state.popularity:
        columns["recent_popularity.log"] = np.log1p(state.popularity["recent"][bundles])
    size = np.log1p(state.links.bundle_item.take(bundles).lengths, dtype=np.float32)
    columns |= {"bundle_size.log": size, "bundle_size.log_squared": size * size}
    for signal, values, peak in zip(SIGNALS, walked[found != NOTHING].T.copy(), peaks.T, strict=True):
        relative = np.minimum(values / np.maximum(peak, 1e-20)[users], 1)
        forms = {"relative": relative, "relative_root": np.sqrt(relative), "root": np.sqrt(values)}
        columns |= {f"{signal}.{form}": column for form, column in forms.items()}
    gates = {
        "always": np.ones(len(users), np.float32),
        "short_history": ((1 + audience.bundles.lengths) ** -0.5)[users],
        "no_buyers": log_popularity == 0,
    }
    if state.catalogue.has_demographics:
        model, described = state.cecf(), state.in_clique(audience)[users]
        inside = model.inside(audience.numbers, audience.bundles, audience.cliques)
        chances = {
            "probability": model.probability(inside, audience.cliques, users, bundles),
            "habit": model.spread(model.habit, audience.cliques[users], bundles),
        }
        columns |= {
            f"cecf.{name}": np.log1p(chance * len(pool.allowed)) * described for name, chance in chances.items()
        }
        gates["no_demographics"] = ~described
    features, openings = (np.array(list(named.values()), np.float32).T for named in (columns, gates))
    return Candidates(lists, features, list(columns), openings, list(gates))
