"""The rankings that need no fitting: baselines, and the sources of the reranker's candidates."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.topk import Ranked, listed, top_k_of_lists, unranked
from hclbr_dist.ranking.audience import Audience, as_csr, through
from hclbr_dist.ranking.state import CandidatePool
from hclbr_dist.ranking.walks import nearest_bundles

Method = Callable[[CandidatePool, Audience, int], Ranked]
# How deep rankings go for the reranker's candidates, for calibration and for strategies.
SHORTLIST = 100
# These rank only the bundles that a history leads to.
PARTIAL = ("item_overlap", "item_knn")
OVERLAP_ENTRIES_AT_ONCE = 1 << 23


def embeddings(pool: CandidatePool, audience: Audience, k: int) -> Ranked:
    if audience.nearest:
        return audience.nearest[0][:, :k], audience.nearest[1][:, :k]
    assert audience.vectors is not None
    return pool.nearest(audience.vectors, k, audience.hidden)


def searched_once(pool: CandidatePool, audience: Audience, k: int = SHORTLIST) -> Audience:
    """The audience, with the search that the embeddings and the reranker share already done."""
    return audience if audience.vectors is None else replace(audience, nearest=embeddings(pool, audience, k))


def popularity(pool: CandidatePool, audience: Audience, k: int) -> Ranked:
    return pool.top_by("popularity", pool.state.popularity[pool.kind].take, k, audience.hidden)


def recent_popularity(pool: CandidatePool, audience: Audience, k: int) -> Ranked:
    recent, ever = (pool.state.popularity[name] for name in ("recent", "bundle"))
    return pool.top_by("recent", lambda at: recent[at] + ever[at] / (1 + ever.max()), k, audience.hidden)


def item_overlap(pool: CandidatePool, audience: Audience, k: int) -> Ranked:
    """The share of a bundle's items that the user has. Bundles with none are not ranked."""
    links, (best, scores) = pool.state.links, unranked(len(audience), k)
    users, items = audience.items.pairs()
    work = np.bincount(users, links.item_bundle.take(items).lengths, len(audience)).cumsum() // OVERLAP_ENTRIES_AT_ONCE
    for rows in np.split(np.arange(len(audience)), np.flatnonzero(np.diff(work)) + 1):
        shared = through(audience.items.take(rows), links.item_bundle, len(pool.allowed))
        shares = np.where(
            pool.allowed[shared.indices], shared.data / links.bundle_item.take(shared.indices).lengths, -np.inf
        )
        best[rows], scores[rows] = top_k_of_lists(as_csr(shared), shares, k, audience.hidden.take(rows))
    return best, scores


def item_knn(pool: CandidatePool, audience: Audience, k: int) -> Ranked:
    """The sum of a bundle's cosines with the user's own, by their buyers. It counts those whom a walk finds."""
    return nearest_bundles(audience, pool.state.links, pool.state.popularity["bundle"], pool.allowed, k)


def _by_clique(table: str, pool: CandidatePool, audience: Audience, k: int) -> Ranked:
    model, (best, scores) = pool.state.cecf(pool.kind), unranked(len(audience), k)
    for clique in np.unique(audience.cliques):
        rows = np.flatnonzero(audience.cliques == clique)
        scores_of = partial(model.spread, getattr(model, table), clique)
        best[rows], scores[rows] = pool.top_by((table, clique), scores_of, k, audience.hidden.take(rows))
    return best, scores


def cecf(pool: CandidatePool, audience: Audience, k: int) -> Ranked:
    """Exact: a product outside both P_in's support and P_out's top k cannot be in the top k."""
    model = pool.state.cecf(pool.kind)
    inside = model.inside(
        audience.numbers, audience.bundles if pool.kind == "bundle" else audience.items, audience.cliques
    )
    outside = _by_clique("outside", pool, audience, k)[0]
    in_pool = as_csr(inside).keys()[pool.allowed[inside.indices]]
    candidates = CSR.from_keys(in_pool, len(audience)).union(listed(outside))
    users, products = candidates.pairs()
    return top_k_of_lists(candidates, model.probability(inside, audience.cliques, users, products), k, audience.hidden)


METHODS: dict[str, Method] = {
    "embeddings": embeddings,
    "popularity": popularity,
    "recent_popularity": recent_popularity,
    "item_overlap": item_overlap,
    "item_knn": item_knn,
    "cecf": cecf,
    # For users with demographics alone: CECF with θ = 0, and what their own clique buys.
    "cecf_cliques": partial(_by_clique, "outside"),
    "clique_popularity": partial(_by_clique, "habit"),
}
