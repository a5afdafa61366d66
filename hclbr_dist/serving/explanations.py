"""Why a bundle was recommended: what each signal added, and the user's own history behind it."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from hclbr_dist.ops.csr import CSR
from hclbr_dist.ranking.audience import Audience
from hclbr_dist.ranking.features import candidates_for, signal_of
from hclbr_dist.ranking.scorer import Scorer
from hclbr_dist.ranking.state import CandidatePool

REASONS_GIVEN = 3


def contributions(
    scorer: Scorer,
    pool: CandidatePool,
    audience: Audience,
    depth: int,
    users: np.ndarray,
    bundles: np.ndarray,
    scores: np.ndarray,
) -> dict[str, np.ndarray]:
    """For each recommendation, signals that sum to its method's score."""
    methods = scorer.methods_for(pool.state, audience)
    added = {method: scores * (methods == method)[users] for method in set(methods.tolist()) - {"reranker"}}
    reranked = np.flatnonzero(methods == "reranker")
    if len(reranked):
        candidates, rows = (
            candidates_for(pool, audience.take(reranked), depth),
            np.flatnonzero(methods[users] == "reranker"),
        )
        keys = candidates.bundles.keys()
        order = np.argsort(keys)
        found = order[np.searchsorted(keys[order], np.searchsorted(reranked, users[rows]) << 32 | bundles[rows])]
        for signal, values in zip(
            map(signal_of, candidates.feature_names),
            candidates.contributions(scorer.weights_for(candidates))[found].T,
            strict=True,
        ):
            added.setdefault(signal, np.zeros(len(users), np.float32))[rows] += values
    return added


def reasons(pool: CandidatePool, audience: Audience, users: np.ndarray, bundles: np.ndarray) -> tuple[CSR, CSR]:
    """For each recommendation, the user's rarest items that are in it, and their bundles most like it."""
    state, items, similar = pool.state, [], []
    contents, vectors = state.links.bundle_item, state.bundle_vectors
    for user, bundle in zip(users.tolist(), bundles.tolist(), strict=True):
        shared = np.intersect1d(audience.items.row(user), contents.row(bundle), assume_unique=True)
        items.append(shared[np.argsort(state.popularity["item"][shared], kind="stable")[:REASONS_GIVEN]])
        own = audience.bundles.row(user)
        if vectors is None:
            owner, item = contents.take(own).pairs()
            likeness = np.bincount(owner, np.isin(item, contents.row(bundle)), len(own))
        else:
            rows = vectors.numpy()[own]
            likeness = rows @ vectors.numpy()[bundle] / (np.linalg.norm(rows, axis=1) + 1e-12)
        best = np.argsort(-likeness, kind="stable")[:REASONS_GIVEN]
        similar.append(own[best[likeness[best] > 0]])
    return CSR.of(items), CSR.of(similar)


def named(lists: CSR, names_of: Callable[[np.ndarray], pa.Array]) -> pa.Array:
    return pa.ListArray.from_arrays(np.insert(lists.ends, 0, 0), names_of(lists.values))
