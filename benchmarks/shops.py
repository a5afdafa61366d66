"""Served lists, scored from outside on purchases that `prepare` never saw."""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

import hclbr_dist as api
from benchmarks.bench import Bench, Figures, hclbr
from benchmarks.peers import Task, in_order, tuned
from hclbr_common.tasks import core_count

CUTS = {
    "Retail-kits": ("2011-10-28", "2011-11-11", "2011-11-25"),
    "Journey-coupons": ("2017-08-15", "2017-09-01", "2017-11-15"),
}
HORIZON, SEEDS = pd.Timedelta(days=14), range(3)
QUIET = ("threads=1", "wandb_mode=disabled")


def task_at(source: Path, cut: pd.Timestamp) -> Task:
    """The first purchases in the next two weeks, of the bundles that were on offer at the cut."""
    bought, items, bundles = (
        pd.read_parquet(source / f"{name}.parquet") for name in ("user_bundle", "user_item", "bundles")
    )
    if "available_from" in bundles:
        start, end = (pd.to_datetime(bundles[f"available_{edge}"]) for edge in ("from", "to"))
        bundles = bundles[(start <= cut) & (cut <= end)]
    when = pd.to_datetime(bought["timestamp"])
    sales = bought["bundle_id"][when.between(cut - HORIZON, cut, "left")].value_counts()
    ever = bought["bundle_id"][when < cut].value_counts()
    offered = sorted(bundles["bundle_id"], key=lambda bundle: (-sales.get(bundle, 0), -ever.get(bundle, 0)))
    is_first = when == when.groupby([bought["user_id"], bought["bundle_id"]]).transform("min")
    later = bought[is_first & when.between(cut, cut + HORIZON, "left") & bought["bundle_id"].isin(offered)]
    truth = later.groupby("user_id")["bundle_id"].agg(set).to_dict()
    return Task(bought[when < cut], items[pd.to_datetime(items["timestamp"]) < cut], truth, offered)


def source_before(bench: Bench, name: str, cut: str) -> Path:
    task = task_at(bench.source(name), pd.Timestamp(cut))
    shutil.copytree(bench.source(name), folder := bench.fresh(f"{name}-{cut}"), copy_function=shutil.copyfile)
    task.bought.to_parquet(folder / "user_bundle.parquet", index=False)
    task.items.to_parquet(folder / "user_item.parquet", index=False)
    return folder


def served(
    command: Callable[..., object], source: Path, work: Path, task: Task, seed: int, *options: str
) -> list[float]:
    """The three commands of a night's job, with their defaults."""
    work.mkdir()
    pd.DataFrame({"user_id": list(task.truth)}).to_csv(work / "users.csv", index=False)
    command("prepare", source, work / "dataset")
    command("train", work / "dataset", work / "run", f"seed={seed}", *QUIET)
    command("recommend", work / "run", work / "lists.csv", "--users", work / "users.csv", "--allow-unknown", *options)
    rows = pd.read_csv(work / "lists.csv", dtype=str).groupby("user_id")["bundle_id"].agg(list)
    as_text = {str(user): set(map(str, bundles)) for user, bundles in task.truth.items()}
    return list(task._replace(truth=as_text).score(rows.to_dict()))


def _nights(bench: Bench, name: str, command: Callable[..., object]) -> Figures:
    sources = {cut: source_before(bench, name, cut) for cut in CUTS[name]}

    def night(cut: str, seed: int) -> list[float]:
        task = task_at(bench.source(name), pd.Timestamp(cut))
        return served(command, sources[cut], bench.fresh(f"night-{cut}-{seed}"), task, seed, "--at", cut)

    with ThreadPoolExecutor(core_count()) as pool:
        found = np.reshape(list(pool.map(night, *zip(*product(sources, SEEDS), strict=True))), (len(sources), -1, 2))
    yield {"data": name, "mean": found.mean((0, 1)).tolist(), "by_cut": found.mean(1).tolist(), "all": found.tolist()}


def next_two_weeks(bench: Bench) -> Figures:
    """Recall@20 and NDCG@20 of the lists served at three cuts of each shop."""
    for name in CUTS:
        yield from _nights(bench, name, hclbr)


def next_two_weeks_released(bench: Bench) -> Figures:
    """The same of release 0.1.0, on Retail-kits."""
    bench.released("-c", "")
    yield from _nights(bench, "Retail-kits", partial(bench.released, "-m", "hclbr_dist"))


def next_two_weeks_peers(bench: Bench) -> Figures:
    """The same of fresh bestsellers, and of ALS and EASE tuned on the two weeks before each cut."""
    for name, cuts in CUTS.items():
        for cut in cuts:
            validation, test = (task_at(bench.source(name), pd.Timestamp(cut) - back * HORIZON) for back in (1, 0))
            facts = {"data": name, "cut": cut, "users": len(test.truth)}
            yield facts | {"method": "bestsellers", "test": test.score(test.ranked_by(in_order))}
            yield from (facts | figures for figures in tuned(validation, test))


def backtests(bench: Bench) -> Figures:
    """What `train` reports for Retail-kits' cuts, to set beside next_two_weeks."""
    cuts = CUTS[name := "Retail-kits"]
    for cut in cuts:
        options = api.PrepareOptions(test_from=cut, horizon=f"{HORIZON.days}d")
        api.prepare(bench.source(name), bench.work / "datasets" / f"{name}-from-{cut}", options)
    trained = bench.train_all((f"{name}-from-{cut}", f"seed={seed}") for cut in cuts for seed in SEEDS)
    found = np.reshape(
        [[report["test"][f"{m}@20"] for m in ("recall", "ndcg")] for _, report, _ in trained], (3, -1, 2)
    )
    yield {"data": name, "by_cut": found.mean(1).tolist(), "all": found.tolist()}


def gowalla(bench: Bench) -> Figures:
    """Gowalla's served lists on its test file, which `prepare` is not given."""
    (source := bench.fresh("Gowalla")).mkdir()
    for name in ("user_bundle_train.parquet", "bundle_item.parquet"):
        shutil.copyfile(bench.source("Gowalla") / name, source / name)
    test = pd.read_parquet(bench.source("Gowalla") / "user_bundle_test.parquet")
    task = Task(test[:0], test[:0], test.groupby("user_id")["bundle_id"].agg(set).to_dict(), [])
    with ThreadPoolExecutor(core_count()) as pool:
        found = list(pool.map(lambda seed: served(hclbr, source, bench.fresh(f"gowalla-{seed}"), task, seed), SEEDS))
    yield {"mean": np.mean(found, 0).tolist(), "by_seed": found}


BENCHMARKS = (next_two_weeks, next_two_weeks_released, next_two_weeks_peers, backtests, gowalla)
