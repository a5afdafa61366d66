"""MultiCBR, and what the content encoder gains and costs."""

import itertools
import os
import statistics
from typing import Any

import numpy as np
import pandas as pd

import hclbr_dist as api
from benchmarks.bench import Bench, Figures, Trainer

SEEDS, CUT = range(3), "2011-10-01"
DESCRIBED = ("Retail-kits", "Journey-coupons", "MovieLens-100k")


def multicbr(bench: Bench) -> Figures:
    """MultiCBR's test metrics on Youshu without the reranker, for three seeds."""
    jobs = (("Youshu", "model=multicbr", "rerank=false", "refit=false", f"seed={seed}") for seed in SEEDS)
    found = [metrics["test"] for _, metrics, _ in bench.train_all(jobs)]
    for name in ("recall@20", "ndcg@20"):
        yield {name: statistics.mean(values := [test[name] for test in found]), "by_seed": values}


def features(bench: Bench) -> Figures:
    """Validation NDCG@20 with and without the content encoder, for six seeds."""
    for name in DESCRIBED:
        for setting in ("features=off", "features=auto"):
            runs = [run[1] for run in bench.train_all((name, setting, "refit=false", f"seed={s}") for s in range(6))]
            scores = {
                "served": [run["validation"]["ndcg@20"] for run in runs],
                "embeddings": [max(row["validation/ndcg@20"] for row in run["history"]) for run in runs],
            }
            yield {"data": name, "setting": setting} | {
                what: {"mean": statistics.mean(own), "standard_error": statistics.stdev(own) / len(own) ** 0.5}
                for what, own in scores.items()
            }


def launch_ndcg(bench: Bench, draw: int, cut: str | None, all_new: bool = False, **settings: Any) -> dict[str, float]:
    """Train without a tenth of the items or any kit that holds one. Then add those kits, and rank only them.

    With a `cut`, training sees only what came before that date, and only later purchases are scored.
    With `all_new`, the kits' known items are given new IDs too, so that nothing but attributes describes a kit.
    """
    tables = {file.stem: pd.read_parquet(file) for file in bench.source("Retail-kits").glob("*.parquet")}
    items = tables["items"].sample(frac=0.1, random_state=draw)
    kits = tables["bundle_item"].merge(items)["bundle_id"].unique()
    is_withheld = {
        name: table.isin({"item_id": list(items["item_id"]), "bundle_id": list(kits)}).any(axis=1)
        for name, table in tables.items()
    }
    is_later = {
        name: pd.to_datetime(table["timestamp"], utc=True) >= cut
        for name, table in tables.items()
        if cut and "timestamp" in table
    }
    folder = bench.fresh(f"launch-{os.getpid()}")
    (folder / "source").mkdir(parents=True)
    for name, table in tables.items():
        table[~(is_withheld[name] | is_later.get(name, False))].to_parquet(
            folder / "source" / f"{name}.parquet", index=False
        )
    api.train(
        api.prepare(folder / "source", folder / "data").location, folder / "run", wandb_mode="disabled", **settings
    )

    model = api.Recommender.load(folder / "run")
    contents, bundles = (tables[name][is_withheld[name]] for name in ("bundle_item", "bundles"))
    if all_new:
        contents, items = (table.assign(item_id="new " + table["item_id"]) for table in (contents, tables["items"]))
    model.add_bundles(contents, bundles, items)
    scored = is_withheld["user_bundle"] & is_later.get("user_bundle", True)
    bought = tables["user_bundle"].loc[scored, ["user_id", "bundle_id"]].drop_duplicates()
    ranked = model.recommend(bought["user_id"].unique(), 10, allow=kits).to_pandas().merge(bought)
    discounts, sizes = 1 / np.log2(np.arange(10) + 2), bought.groupby("user_id").size()
    ideal = pd.Series(discounts.cumsum()[np.minimum(sizes, 10) - 1], sizes.index)
    gains = pd.Series(discounts[ranked["rank"] - 1]).groupby(ranked["user_id"]).sum()
    return {
        "kits": len(kits),
        "ndcg@10": float((gains / ideal).fillna(0).mean()),
        "random": float((sizes / len(kits) * discounts.sum() / ideal).mean()),
    }


def launches(bench: Bench) -> Figures:
    """NDCG@10 among new kits that hold new items, with and without the content encoder, for three draws of items."""
    for (cut, all_new), draw in itertools.product(((None, False), (CUT, False), (CUT, True)), SEEDS):
        found = {setting: launch_ndcg(bench, draw, cut, all_new, features=setting) for setting in ("off", "auto")}
        yield {"cut": cut, "all_new": all_new, "draw": draw} | found


def encoder_cost(bench: Bench) -> Figures:
    """Milliseconds a step with and without the content encoder, taking turns."""
    for name in (*DESCRIBED, "reference"):
        trainers = {setting: Trainer.of(bench.dataset(name), features=setting) for setting in ("off", "auto")}
        turns = [{setting: 1e3 * own.step_seconds(40) for setting, own in trainers.items()} for _ in range(5)]
        yield {"data": name} | {setting: statistics.median(turn[setting] for turn in turns) for setting in trainers}


BENCHMARKS = (multicbr, features, launches, encoder_cost)
