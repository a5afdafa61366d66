"""The most valuable set of at most k candidates that a budget can pay for, in bounded time."""

import numpy as np

from hclbr_common.compiling import kernel

# Prices are compared as whole numbers of this fraction, so that no rounding can break a budget.
PRICE_UNITS = 10_000
# Values are rounded down to one of this many steps of an upper bound, which is at most twice the best total.
# So a set of 20 loses under 1%.
VALUE_STEPS = 4096
# Of more candidates than this, those that are plainly in or out are settled by the linear relaxation.
MOST_UNDECIDED = 100
BISECTIONS, GAP = 32, 0.005


def within_budget(values: np.ndarray, prices: np.ndarray, budget: float, k: int) -> np.ndarray:
    """The chosen candidates' positions, most valuable first. No value is negative."""
    costs, money = np.ceil(np.round(prices * PRICE_UNITS, 4)).clip(0), np.floor(round(budget * PRICE_UNITS, 4))
    order = np.lexsort((costs, -values))
    order = order[costs[order] <= money]
    values, costs = values[order], costs[order]
    if costs[:k].sum() <= money:
        return order[:k]
    if len(values) <= MOST_UNDECIDED:
        return order[_completed(np.zeros(len(values), bool), np.arange(len(values)), values, costs, money, k)]
    chosen, margins, bound = _relaxed(values, costs, money, k)
    _fill(chosen, costs, money, k)
    if values[chosen].sum() >= (1 - GAP) * bound:
        return order[chosen]
    closest = np.argsort(np.abs(margins), kind="stable")
    inside = closest[chosen[closest]][: MOST_UNDECIDED // 2]
    undecided = np.append(inside, closest[~chosen[closest]][: MOST_UNDECIDED - len(inside)])
    best = _completed(chosen, undecided, values, costs, money, k)
    if values[best].sum() < (1 - GAP) * bound:
        # The relaxation misleads where a few candidates take most of the budget. Those are found without a count,
        # and the places that they leave are shared out again.
        found = np.flatnonzero(_best_set(_steps(values, bound), costs, money, 0))
        chosen = np.isin(np.arange(len(values)), found[: min(k, MOST_UNDECIDED) // 2])
        left, room = money - costs[chosen].sum(), k - int(chosen.sum())
        rest = np.flatnonzero(~chosen & (costs <= left))
        if len(rest):
            chosen[rest] = _relaxed(values[rest], costs[rest], left, room)[0]
        _fill(chosen, costs, money, k)
        uncounted = np.isin(np.arange(len(values)), found[:k])
        _fill(uncounted, costs, money, k)
        best = max(best, chosen, uncounted, key=lambda some: values[some].sum())
    return order[best]


def _steps(values: np.ndarray, bound: float) -> np.ndarray:
    return np.minimum(values / bound * VALUE_STEPS, VALUE_STEPS).astype(np.int64)


def _completed(
    chosen: np.ndarray, undecided: np.ndarray, values: np.ndarray, costs: np.ndarray, money: float, most: int
) -> np.ndarray:
    """The chosen set, with the best choice among the `undecided`."""
    chosen[undecided] = False
    left, room = money - costs[chosen].sum(), most - int(chosen.sum())
    undecided = np.sort(undecided[costs[undecided] <= left])
    room = min(room, int(np.searchsorted(np.sort(costs[undecided]).cumsum(), left, "right")))
    if room and (bound := _relaxed(values[undecided], costs[undecided], left, room)[2]) > 0:
        chosen[undecided] = _best_set(_steps(values[undecided], bound), costs[undecided], left, room)
    _fill(chosen, costs, money, most)
    return chosen


def _relaxed(values: np.ndarray, costs: np.ndarray, money: float, most: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Charge for money at the lowest rate at which the best candidates are affordable.

    Returns those candidates, how far each is from being in or out, and a bound on any set's value.
    """
    low, rate = 0.0, 1.001 * (values[costs > 0] / costs[costs > 0]).max(initial=0) + 1e-30
    affordable, too_dear, margins, bound = np.arange(0), np.arange(0), values - rate * costs, np.inf
    for _ in range(BISECTIONS):
        gains = values - (middle := (low + rate) / 2) * costs
        best = np.argpartition(-gains, min(most, len(gains)) - 1)[:most]
        best = best[gains[best] > 0]
        bound = min(bound, middle * money + gains[best].sum())
        if costs[best].sum() <= money:
            rate, affordable, margins = middle, best, gains - (gains[best].min() if len(best) == most else 0)
        else:
            low, too_dear = middle, best
    # Where profit follows price, many candidates tie at that rate. So swap from one set towards the other.
    leaving, joining = np.setdiff1d(affordable, too_dear), np.setdiff1d(too_dear, affordable)
    changes = costs[joining] - np.pad(costs[leaving], (0, len(joining)))[: len(joining)]
    swaps = int(np.logical_and.accumulate(costs[affordable].sum() + changes.cumsum() <= money).sum())
    chosen = np.zeros(len(values), bool)
    chosen[affordable], chosen[leaving[:swaps]], chosen[joining[:swaps]] = True, False, True
    return chosen, margins, bound


@kernel
def _best_set(steps: np.ndarray, costs: np.ndarray, money: float, most: int) -> np.ndarray:
    """Dynamic programming over the least cost of each count of candidates and each total of steps.

    With `most` 0, candidates are not counted.
    """
    cheapest = np.full((most + 1, VALUE_STEPS + 1), np.inf)
    cheapest[0, 0] = 0
    # A bit for each candidate, set where it lowered the cost.
    improved = np.zeros((len(steps) // 8 + 1, most + 1, VALUE_STEPS + 1), np.uint8)
    # The values come in falling order, so no set of some count has more steps than the first that many.
    reach = np.minimum(np.cumsum(steps), VALUE_STEPS)
    for at in range(len(steps)):
        bit, price = np.uint8(1 << at % 8), costs[at]
        for count in range(min(at + 1, most), 0 if most else -1, -1):
            totals = slice(steps[at], reach[count - 1] + 1)
            fewer = cheapest[count - 1] if most else cheapest[0].copy()
            own, marks = cheapest[count, totals], improved[at // 8, count, totals]
            for total in range(len(own)):
                cost = fewer[total] + price
                marks[total] |= bit if cost < own[total] else np.uint8(0)
                own[total] = min(cost, own[total])
    total = VALUE_STEPS
    while cheapest[:, total].min() > money:
        total -= 1
    count, chosen = int(cheapest[:, total].argmin()), np.zeros(len(steps), np.bool_)
    for at in range(len(steps) - 1, -1, -1):
        if improved[at // 8, count, total] >> at % 8 & 1:
            chosen[at], count, total = True, max(count - 1, 0), total - steps[at]
    return chosen


@kernel
def _fill(chosen: np.ndarray, costs: np.ndarray, money: float, most: int) -> None:
    """Add whatever still fits."""
    left, room = money - costs[chosen].sum(), most - chosen.sum()
    for at in range(len(costs)):
        if room and not chosen[at] and costs[at] <= left:
            chosen[at], left, room = True, left - costs[at], room - 1
