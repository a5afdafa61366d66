"""What the reranker knows of a bundle whoever the user is: its sales, its size, and how its items fare."""

from functools import partial

import numpy as np

from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.topk import NOTHING
from hclbr_dist.ranking.audience import as_sparse
from hclbr_dist.ranking.history import TREND_HALF_LIVES
from hclbr_dist.ranking.state import CandidatePool, State

BUNDLES_FITTED = 20_000


def _trends(state: State, kind: str) -> dict[str, np.ndarray]:
    if kind not in state.trends:
        return {}
    names = [f"{days}_days" for days in TREND_HALF_LIVES] + ["views"] * ("views" in state.events[kind])
    return {f"{kind}_trend.{name}": trend for name, trend in zip(names, state.trends[kind].T, strict=False)}


def _from_sales(state: State) -> dict[str, np.ndarray]:
    sales = np.log1p(state.popularity["bundle"])
    columns = {"popularity.log": sales, "popularity.log_squared": sales * sales, "popularity.none": sales == 0}
    if "recent" in state.popularity:
        columns["recent_popularity.log"] = np.log1p(state.popularity["recent"])
    return columns | {name: np.log(0.1 + trend) for name, trend in _trends(state, "bundle").items()}


def _from_items(state: State) -> dict[str, np.ndarray]:
    """These say something of a bundle that nobody has yet."""
    contents, users = as_sparse(state.links.bundle_item, state.count("item")), state.popularity["item"]
    sizes, sales = state.links.bundle_item.lengths.astype(np.float32), np.log1p(state.popularity["bundle"])
    of_items = {"item_popularity.users": users, "item_popularity.bundles": state.links.item_bundle.lengths}
    of_items = {name: np.log1p(own, dtype=np.float32) for name, own in (of_items | _trends(state, "item")).items()}
    of_items["item_popularity.none"] = users == 0
    # The mean sales of the other bundles that hold an item, with one usual bundle among them.
    has_sold = (sales > 0).astype(np.float32)
    totals, counts = contents.T @ sales + sales.sum() / max(has_sold.sum(), 1), contents.T @ has_sold + 1
    others = np.maximum(counts - 1, 1)
    *means, with_own, without_own, own_share = (
        contents @ np.column_stack([*of_items.values(), totals / counts, totals / others, 1 / others])
    ).T / np.maximum(sizes, 1)
    columns = dict(zip(of_items, means, strict=True))
    return columns | {
        "item_popularity.users_squared": columns["item_popularity.users"] ** 2,
        "item_popularity.sum": np.log1p(contents @ users),
        "item_popularity.other_bundles": np.where(sales > 0, without_own - sales * own_share, with_own),
        "bundle_size.log": np.log1p(sizes),
        "bundle_size.log_squared": np.log1p(sizes) ** 2,
    }


def _computed(state: State) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The features, and the sales that each bundle's items foretell."""
    own, from_items = _from_sales(state), _from_items(state)
    fitted = np.flatnonzero(state.popularity["bundle"])[:BUNDLES_FITTED]
    inputs = np.column_stack([*(column[fitted] for column in from_items.values()), np.ones(len(fitted))])
    weights = np.linalg.solve(inputs.T @ inputs + np.eye(inputs.shape[1]), inputs.T @ own["popularity.log"][fitted])
    promise = np.add.reduce([column * np.float32(w) for column, w in zip(from_items.values(), weights, strict=False)])
    return {name: np.ascontiguousarray(column, np.float32) for name, column in (own | from_items).items()}, promise


def bundle_features(state: State) -> dict[str, np.ndarray]:
    return state.once("bundle features", partial(_computed, state))[0]


def promising_launches(pool: CandidatePool, hidden: CSR, k: int) -> np.ndarray:
    """Of the bundles that nobody has, those whose items foretell the most sales."""
    promise, buyers = (
        pool.state.once("bundle features", partial(_computed, pool.state))[1],
        pool.state.popularity["bundle"],
    )
    best, scores = pool.top_by("launches", lambda at: np.where(buyers[at] > 0, -np.inf, promise[at]), k, hidden)
    return np.where(scores > -np.inf, best, NOTHING)
