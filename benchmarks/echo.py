"""Whether reported metrics are what serving achieves, when a shop logs some of a sale's items with it."""

from typing import Any

import numpy as np
import pyarrow as pa

import hclbr_dist as api
from benchmarks.bench import Bench, Figures

USERS, BUNDLES, ITEMS, TASTES = 6000, 600, 3000, 12
ITEMS_PER_BUNDLE, PURCHASES, OWN_ITEMS, STRAY_SHARE = 10, 12, 25, 0.15
START, YEAR = 1_704_067_200, 365 * 86_400


def shop(
    logged_share: float, dated: bool, tastes: int = TASTES, users: int = USERS, own_items: int = OWN_ITEMS
) -> tuple[dict[str, pa.Table], list[set[int]]]:
    """Tables without drift, and each user's next purchases. With one taste, every purchase is pure chance."""
    rng = np.random.default_rng(0)

    def draw(taste: int, count: int, products: int) -> np.ndarray:
        """Distinct products in the order of their choosing, mostly to one taste."""
        weights = np.where(np.arange(products) % tastes == taste, (1 - STRAY_SHARE) * tastes, 0) + STRAY_SHARE
        weights = weights * (1 + np.arange(products) // tastes) ** (-0.5 * (tastes > 1))
        return np.argsort(rng.exponential(size=products) / weights)[:count]

    contents = np.array([draw(bundle % tastes, ITEMS_PER_BUNDLE, ITEMS) for bundle in range(BUNDLES)])
    bought, owned, later = [], [], []
    for user in range(users):
        chosen = rng.permutation(draw(user % tastes, PURCHASES + 2, BUNDLES))
        later.append(set(chosen[PURCHASES:].tolist()))
        for bundle, when in zip(chosen[:PURCHASES], START + rng.integers(YEAR, size=PURCHASES), strict=True):
            bought.append((user, bundle, when))
            owned += [(user, item, when) for item in contents[bundle][rng.random(ITEMS_PER_BUNDLE) < logged_share]]
        owned += [(user, item, START + rng.integers(YEAR)) for item in draw(user % tastes, own_items, ITEMS)]

    def table(rows: list[tuple[Any, ...]], *names: str) -> pa.Table:
        return pa.table(dict(zip([*names, *["timestamp"] * dated], np.array(rows).T, strict=False)))

    pairs = [(bundle, item) for bundle, items in enumerate(contents) for item in items]
    return {
        "user_bundle": table(bought, "user_id", "bundle_id"),
        "user_item": table(owned, "user_id", "item_id"),
        "bundle_item": table(pairs, "bundle_id", "item_id"),
    }, later


def _reported_and_served(bench: Bench, tables: dict[str, pa.Table], later: list[set[int]]) -> dict[str, Any]:
    dataset, run = api.prepare(tables, bench.fresh("echo-dataset")), bench.fresh("echo")
    report = api.train(dataset.location, run, wandb_mode="disabled")
    lists = api.Recommender.load(run).recommend(range(len(later)))["bundle_id"].to_numpy().reshape(-1, 20)
    served = np.mean([len(own & set(top)) / len(own) for own, top in zip(later, lists.tolist(), strict=True)])
    reported = report["test"]["recall@20"]
    measured = dataset.manifest["summary"]["echo"].get("logged_share")
    return {"measured_share": measured, "reported": reported, "served": served, "ratio": reported / served}


def echo(bench: Bench) -> Figures:
    """Reported Recall@20 beside that of the served lists on purchases that `prepare` never saw."""
    for dated in (False, True):
        for share in (0, 0.3, 0.5, 0.8, 1):
            yield {"dated": dated, "logged_share": share} | _reported_and_served(bench, *shop(share, dated))


def echo_by_chance(bench: Bench) -> Figures:
    """The same when purchases are random, and users have a tenth of all items, so that a hole would show."""
    for dated in (False, True):
        for share in (0, 0.3, 0.5, 0.8, 1):
            figures = _reported_and_served(bench, *shop(share, dated, tastes=1, own_items=ITEMS // 10))
            yield {"dated": dated, "logged_share": share, "chance": 20 / (BUNDLES - 0.7 * PURCHASES)} | figures


BENCHMARKS = (echo, echo_by_chance)
