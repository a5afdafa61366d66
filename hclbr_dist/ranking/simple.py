"""The rankings that need no fitting: baselines, and the sources of the reranker's candidates."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from hclbr_dist.ops.lists import Lists
from hclbr_dist.ops.topk import Ranked, listed, top_k_of_lists, unranked
from hclbr_dist.ranking.audience import Audience, as_lists, through
from hclbr_dist.ranking.state import Shelf

Method = Callable[[Shelf, Audience, int], Ranked]
# How deep rankings go for the reranker's candidates, for calibration and for strategies.
POOL = 100
OVERLAP_ENTRIES_AT_ONCE = 1 << 23


def embeddings(shelf: Shelf, audience: Audience, k: int) -> Ranked:
    if audience.nearest:
        return audience.nearest[0][:, :k], audience.nearest[1][:, :k]
    assert audience.vectors is not None
    return shelf.nearest(audience.vectors, k, audience.hidden)


def searched_once(shelf: Shelf, audience: Audience) -> Audience:
    """The audience, with the search that the embeddings and the reranker share already done."""
    return audience if audience.vectors is None else replace(audience, nearest=embeddings(shelf, audience, POOL))


def popularity(shelf: Shelf, audience: Audience, k: int) -> Ranked:
    return shelf.top_by("popularity", shelf.state.popularity[shelf.kind].take, k, audience.hidden)


def recent_popularity(shelf: Shelf, audience: Audience, k: int) -> Ranked:
    recent, ever = (shelf.state.popularity[name] for name in ("recent", "bundle"))
    return shelf.top_by("recent", lambda at: recent[at] + ever[at] / (1 + ever.max()), k, audience.hidden)


def item_overlap(shelf: Shelf, audience: Audience, k: int) -> Ranked:
    """The share of a bundle's items that the user has. Bundles with none are not ranked."""
    links, (best, scores) = shelf.state.links, unranked(len(audience), k)
    users, items = audience.items.pairs()
    work = np.bincount(users, links.item_bundle.take(items).lengths, len(audience)).cumsum() // OVERLAP_ENTRIES_AT_ONCE
    for rows in np.split(np.arange(len(audience)), np.flatnonzero(np.diff(work)) + 1):
        shared = through(audience.items.take(rows), links.item_bundle, len(shelf.allowed))
        shares = np.where(
            shelf.allowed[shared.indices],
            shared.data / links.bundle_item.take(shared.indices).lengths,
            -np.inf,
        )
        best[rows], scores[rows] = top_k_of_lists(as_lists(shared), shares, k, audience.hidden.take(rows))
    return best, scores


def _by_clique(table: str, shelf: Shelf, audience: Audience, k: int) -> Ranked:
    model, (best, scores) = shelf.state.cecf(shelf.kind), unranked(len(audience), k)
    for clique in np.unique(audience.cliques):
        rows = np.flatnonzero(audience.cliques == clique)
        scores_of = partial(model.spread, getattr(model, table), clique)
        best[rows], scores[rows] = shelf.top_by((table, clique), scores_of, k, audience.hidden.take(rows))
    return best, scores


def cecf(shelf: Shelf, audience: Audience, k: int) -> Ranked:
    """Exact: a product outside both P_in's support and P_out's top k cannot be in the top k."""
    model = shelf.state.cecf(shelf.kind)
    inside = model.inside(
        audience.numbers, audience.bundles if shelf.kind == "bundle" else audience.items, audience.cliques
    )
    outside = _by_clique("outside", shelf, audience, k)[0]
    on_shelf = as_lists(inside).keys()[shelf.allowed[inside.indices]]
    candidates = Lists.from_keys(on_shelf, len(audience)).union(listed(outside))
    users, products = candidates.pairs()
    return top_k_of_lists(candidates, model.probability(inside, audience.cliques, users, products), k, audience.hidden)


METHODS: dict[str, Method] = {
    "embeddings": embeddings,
    "popularity": popularity,
    "recent_popularity": recent_popularity,
    "item_overlap": item_overlap,
    "cecf": cecf,
    # For users with demographics alone: CECF with θ = 0, and what their own clique buys.
    "cecf_cliques": partial(_by_clique, "outside"),
    "clique_popularity": partial(_by_clique, "habit"),
}
