"""CECF's strategy step: which candidates to offer, from best service to maximal profit."""

from dataclasses import dataclass

import numpy as np

from hclbr_dist.ops.topk import NOTHING

# Prices are compared as whole numbers of this fraction, so that no rounding can break a budget.
PRICE_UNITS = 10_000


def scaled(values: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Each row's present values, from 0 to 1."""
    low = values.min(1, where=present, initial=np.inf, keepdims=True)
    high = values.max(1, where=present, initial=-np.inf, keepdims=True)
    return np.divide(values - low, high - low, out=np.ones(values.shape), where=present & (high > low))


def within_budget(values: np.ndarray, prices: np.ndarray, budget: float, k: int) -> np.ndarray:
    """The positions of at most k candidates with the greatest total value that the budget can pay for."""
    costs, money = np.ceil(np.round(prices * PRICE_UNITS, 4)), np.floor(round(budget * PRICE_UNITS, 4))
    order = np.lexsort((costs, -values))
    order = order[costs[order] <= money]
    if costs[order[:k]].sum() <= money:
        return order[:k]
    # A candidate is never needed if enough better ones cost no more.
    most = min(k, int(np.searchsorted(np.sort(costs[order]).cumsum(), money, "right")))
    order = order[np.tril(costs[order] <= costs[order, None], -1).sum(1) < most]
    chosen = _knapsack(values[order], costs[order], money, most)
    return order[chosen]


def _knapsack(values: np.ndarray, costs: np.ndarray, money: float, most: int) -> np.ndarray:
    from scipy.optimize import Bounds, LinearConstraint, milp

    limits = [LinearConstraint([costs, np.ones(len(costs))], ub=[money, most])]
    while True:
        result = milp(-values * 1e4, constraints=limits, integrality=1, bounds=Bounds(0, 1), options={"mip_rel_gap": 0})
        chosen = result.x > 0.5
        if costs[chosen].sum() <= money:
            return chosen
        # The solver's tolerance let this set through, so rule it out.
        limits.append(LinearConstraint(chosen.astype(float), ub=chosen.sum() - 1))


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
