"""The budget's solver beside an integer program's proven bound, on the cases that are hardest for it."""

import time

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from benchmarks.bench import Bench, Figures
from hclbr_dist.ops.knapsack import within_budget

CASES = 24
SOLVER_SECONDS = 0.5


def budget(bench: Bench) -> Figures:
    """Profit is 0.3 of the price plus 5, so that many sets nearly tie, or it rises faster than the price."""
    rng = np.random.default_rng(0)
    within_budget(np.ones(3), np.ones(3), 2, 3)
    for k, money in ((5, 150), (20, 100), (20, 500), (20, 1000), (30, 200), (60, 500), (100, 2500), (1000, 20_000)):
        times, shares = [], []
        for case in range(CASES):
            prices = np.round(40 * rng.lognormal(0, 0.5, max(5 * k, 100)), 2)
            profits = 0.3 * prices + 5
            if case >= CASES // 2:
                # A few dear bundles, with most of the profit, can take the whole budget.
                prices = np.round(rng.lognormal(3, 1, len(prices)), 2)
                profits = prices**1.5 + 50 * (case % 3)
            # Scaled as `--beta 1` does, and as they are.
            values = (profits - profits.min() * (case % 2)) / profits.max()
            started = time.perf_counter()
            chosen = within_budget(values, prices, money, k)
            times.append(time.perf_counter() - started)
            limits = LinearConstraint([prices, np.ones(len(prices))], ub=[money, k])
            options = {"time_limit": SOLVER_SECONDS, "mip_rel_gap": 1e-4, "presolve": False}
            solved = milp(-values, constraints=limits, integrality=1, bounds=Bounds(0, 1), options=options)
            shares.append(values[chosen].sum() / -solved.mip_dual_bound)
        yield {"k": k, "budget": money, "slowest_ms": 1e3 * max(times), "least_share_of_bound": min(shares)}


BENCHMARKS = (budget,)
