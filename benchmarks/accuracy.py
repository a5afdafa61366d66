"""Test metrics with default settings."""

import csv
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import hclbr_dist as api
from benchmarks.bench import Bench, Figures
from data_prep.dataset import RELATIONS, Dataset, Split, ends
from data_prep.options import PrepareOptions
from hclbr_common.hashing import uniform
from hclbr_dist.evaluation import metrics
from hclbr_dist.store.arrays import Arrays
from hclbr_dist.store.run import RESULTS, Run

SHOWN = ("recall@20", "ndcg@20")
SEEDS = {
    "NetEase-subset": 3,
    "Spotify-no-items": 3,
    "Youshu": 3,
    "Youshu-all": 3,
    "Youshu-cold": 3,
    "MealRec-H": 3,
    "Steam-no-items": 1,
    "Amazon-electronic": 1,
    "MovieLens-100k": 1,
}
# On a given or random split, these change nothing that is measured here.
LEAN = ("refit=false",)


def _mean(reports: Sequence[dict[str, float]]) -> list[float]:
    return [statistics.mean(report.get(name, 0.0) for report in reports) for name in SHOWN]


def _against_best_baseline(run: Path, report: dict[str, Any]) -> dict[str, Any]:
    best = max(report["baselines"], key=lambda name: report["baselines"][name][metrics.DECIDING])
    results = Arrays(Run.open(run).model_folder / RESULTS)
    gaps = (results.whole("served") - results.whole(best))[:, metrics.NAMES.index(metrics.DECIDING)]
    return {
        "best_baseline": best,
        "its": _mean([report["baselines"][best]]),
        "ndcg_gap_95": metrics.paired_interval(gaps),
    }


def accuracy(bench: Bench) -> Figures:
    """Recall@20 and NDCG@20 on every public dataset, served and by each baseline."""
    jobs = [
        (name, f"seed={seed}", *LEAN * (not bench.dataset(name).cuts))
        for name, seeds in SEEDS.items()
        for seed in range(seeds)
    ]
    trained = dict(zip(jobs, bench.train_all(jobs), strict=True))
    for name in SEEDS:
        runs, reports, _ = zip(*(result for job, result in trained.items() if job[0] == name), strict=True)
        yield {
            "data": name,
            "served": _mean([report["test"] for report in reports]),
            "by_seed": [_mean([report["test"]]) for report in reports],
            "embeddings_by_seed": [_mean([report["baselines"]["embeddings"]]) for report in reports],
            "baselines": {
                method: _mean([r["baselines"][method] for r in reports]) for method in reports[0]["baselines"]
            },
            "among_cold_bundles": _mean([report["cold_bundles"] for report in reports]),
            "served_by": reports[0]["served_by"],
        } | _against_best_baseline(runs[0], reports[0])


def layouts(bench: Bench) -> Figures:
    """The embeddings' accuracy in each plan, with each kind of table, on one or more workers."""
    lean = ("rerank=false", *LEAN)
    alone: list[tuple[str, ...]] = [(name, "plan=sampled", *lean) for name in ("NetEase-subset", "Youshu")]
    together = [
        ("Youshu", "workers=2", "plan=full", *lean),
        ("Youshu", "workers=2", "plan=sampled", "tables=replicated", *lean),
        ("Youshu", "workers=2", "plan=sampled", *lean),
        ("NetEase-subset", "workers=4", "plan=sampled", *lean),
    ]
    for job, (_, report, _) in zip(alone, bench.train_all(alone), strict=True):
        yield {"job": job, "test": _mean([report["test"]]), "steps": report["steps"]}
    for job in together:
        report = bench.train(*job)[1]
        yield {"job": job, "test": _mean([report["test"]]), "steps": report["steps"]}


def copy_as_source(dataset: Dataset, folder: Path, part_of: Callable[[str, dict[str, np.ndarray]], np.ndarray]) -> Path:
    """Write a dataset's edges out again. `part_of` names each edge's file, or gives "" to leave it out."""
    folder.mkdir(parents=True)
    for relation in RELATIONS:
        maps = [dataset.id_map(kind) for kind in ends(relation)]
        files: dict[str, list[list[str]]] = {}
        for chunk in dataset.edge_chunks(relation, range(len(maps[0])), tuple(Split), ("source", "target", "split")):
            ids = (ids.ids(chunk[end]).to_pylist() for ids, end in zip(maps, ("source", "target"), strict=True))
            for name, *pair in zip(part_of(relation, chunk), *ids, strict=True):
                files.setdefault(name, [[f"{kind}_id" for kind in ends(relation)]]).append(pair)
        for name, rows in files.items():
            if name:
                with open(folder / f"{name}.csv", "w", newline="") as file:
                    csv.writer(file).writerows(rows)
    return folder


def new_users(bench: Bench) -> Figures:
    """Users withheld entirely, ranked from their demographics alone."""
    api.synth(synthetic := bench.fresh("synthetic"))
    for name, source in (("MovieLens-100k", bench.source("MovieLens-100k")), ("synthetic", synthetic)):
        whole = api.prepare(source, bench.fresh("whole"))

        def part_of(relation: str, edges: dict[str, np.ndarray]) -> np.ndarray:
            chance = uniform(edges["source"], 5) if relation != "bundle_item" else np.ones(len(edges["source"]))
            if relation != "user_bundle":
                return np.where(chance < 0.35, "", relation)
            return np.select(
                [chance < 0.2, chance < 0.35], ["user_bundle_test", "user_bundle_valid"], "user_bundle_train"
            )

        attributes = {table: str(next(source.glob(f"{table}*"))) for table in ("users", "bundles")}
        dataset = api.prepare(
            copy_as_source(whole, bench.fresh("withheld"), part_of),
            bench.fresh("dataset"),
            PrepareOptions(table=attributes),
        )
        report = api.train(dataset.location, bench.fresh("run"), max_steps=50, refit=False, wandb_mode="disabled")
        yield {
            "data": name,
            "validation_ndcg@20": report["choices"]["demographics"],
            "served_by": report["served_by"]["demographics"],
            "served": _mean([report["test"]]),
        } | {method: _mean([report["baselines"][method]]) for method in ("popularity", "cecf")}


BENCHMARKS = (accuracy, layouts, new_users)
