"""CECF's strategy step: which candidates to offer, from best service to maximal profit."""

from dataclasses import dataclass

import numpy as np

from hclbr_dist.ops.knapsack import within_budget
from hclbr_dist.ops.topk import NOTHING


def scaled(values: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Each row's present values, from 0 to 1."""
    low = values.min(1, where=present, initial=np.inf, keepdims=True)
    high = values.max(1, where=present, initial=-np.inf, keepdims=True)
    return np.divide(values - low, high - low, out=np.ones(values.shape), where=present & (high > low))


@dataclass(frozen=True)
class Offer:
    """For each user, positions among their candidates (NOTHING after the last), and the values there."""

    places: np.ndarray
    values: np.ndarray


def choose_offer(
    products: np.ndarray,
    chances: np.ndarray,
    profits: np.ndarray | None,
    prices: np.ndarray | None,
    k: int,
    beta: float,
    budget: float | None = None,
    floor: float = 0.0,
) -> Offer:
    """Maximise β·profit + (1-β)·probability. A product of unknown profit counts as the least profitable."""
    present = (products != NOTHING) & (chances >= floor)
    values = (1 - beta) * scaled(chances, present)
    if beta and profits is not None:
        known = present & np.isfinite(profits[products])
        values += beta * scaled(profits[products], known) * known
    values[~present] = -np.inf
    places = np.argsort(-values, axis=1, kind="stable")[:, :k]
    if budget is not None and prices is not None:
        places[:] = NOTHING
        for user, rows in enumerate(map(np.flatnonzero, present)):
            chosen = rows[within_budget(values[user, rows], prices[products[user, rows]], budget, k)]
            places[user, : len(chosen)] = chosen
    offered = np.take_along_axis(values, places, 1)
    return Offer(np.where(np.isfinite(offered), places, NOTHING), offered)
