"""A warm start against a cold one, on validation pairs that neither has trained on."""

import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.accuracy import copy_as_source
from benchmarks.bench import Bench, Figures
from data_prep.dataset import KINDS, RELATIONS, Dataset, Split, ends
from data_prep.options import PrepareOptions
from data_prep.prepare import prepare
from hclbr_common.hashing import salt_for, uniform

NEW_SHARE, SEEDS = 0.05, 3
SCORE = "validation/ndcg@20"


def _training_edges(dataset: Dataset, relation: str) -> Iterator[dict[str, np.ndarray]]:
    return dataset.edge_chunks(relation, range(dataset.counts[ends(relation)[0]]), [Split.TRAIN])


def _new_ids(today: Dataset, any_size: bool) -> dict[str, np.ndarray]:
    """5% of each kind: of any size, or from the half with fewer interactions, as a day's arrivals are."""
    degrees = {kind: np.zeros(count) for kind, count in today.counts.items()}
    for relation in ("user_bundle", "user_item"):
        for chunk in _training_edges(today, relation):
            for kind, end in zip(ends(relation), ("source", "target"), strict=True):
                np.add.at(degrees[kind], chunk[end], 1)
    chosen = {}
    for kind in KINDS:
        eligible = degrees[kind] <= (np.inf if any_size else np.median(degrees[kind]))
        chosen[kind] = eligible & (uniform(np.arange(len(eligible)), len(kind)) * eligible.mean() < NEW_SHARE)
    return chosen


def _yesterday(bench: Bench, today: Dataset, name: str, any_size: bool) -> float:
    """Prepare today's training pairs, less the new ones. Returns the share of user-bundle pairs that are new."""
    new_ids = _new_ids(today, any_size)

    def has_new_id(relation: str, edges: dict[str, np.ndarray]) -> np.ndarray:
        source, target = ends(relation)
        return new_ids[source][edges["source"]] | new_ids[target][edges["target"]]

    def share_of(relation: str, is_new: Any) -> float:
        return float(np.concatenate([is_new(relation, chunk) for chunk in _training_edges(today, relation)]).mean())

    # Small new IDs bring part of the 5%. New IDs of any size bring more than that, and 5% of the rest is added.
    brought = {relation: 0 if any_size else share_of(relation, has_new_id) for relation in RELATIONS}
    rates = {r: (r != "bundle_item") * max(NEW_SHARE - brought[r], 0) / (1 - brought[r]) for r in RELATIONS}

    def is_new(relation: str, edges: dict[str, np.ndarray]) -> np.ndarray:
        chance = uniform(edges["source"].astype(np.int64) << 32 | edges["target"], salt_for("new pairs"))
        return has_new_id(relation, edges) | (chance < rates[relation])

    def part_of(relation: str, edges: dict[str, np.ndarray]) -> np.ndarray:
        return np.where(is_new(relation, edges) | (edges["split"] != Split.TRAIN), "", relation)

    source = copy_as_source(today, bench.fresh("yesterday"), part_of)
    prepare(source, bench.work / "datasets" / name, PrepareOptions(test_share=0))
    return share_of("user_bundle", is_new)


def _race(cold: dict[str, Any], warm: dict[str, Any]) -> dict[str, Any]:
    assert cold["test_set"] == warm["test_set"]
    wanted, steps = max(row[SCORE] for row in cold["history"]), cold["best_step"]
    early = max(row[SCORE] for row in warm["history"] if row["step"] <= max(steps / 3, warm["history"][0]["step"]))
    return {
        "cold_best": wanted,
        "cold_steps": steps,
        "warm_steps": next((row["step"] for row in warm["history"] if row[SCORE] >= wanted), None),
        "warm_in_a_third": early / wanted,
        "cold_in_a_third": max(row[SCORE] for row in cold["history"] if row["step"] <= steps / 3) / wanted,
        "warm_best": max(row[SCORE] for row in warm["history"]) / wanted,
    }


def warm_start(bench: Bench) -> Figures:
    """Steps to a cold start's best validation NDCG@20, after 5% new interactions and IDs."""
    seeds = [f"seed={seed}" for seed in range(SEEDS)]
    for name in ("Youshu", "NetEase-subset"):
        cold = bench.train_all((name, seed, "rerank=false", "refit=false") for seed in seeds)
        for any_size in (False, True):
            new_pairs = _yesterday(bench, bench.dataset(name), old := f"{name}-yesterday", any_size)
            live = bench.train_all((old, seed, "rerank=false") for seed in seeds)
            warm = bench.train_all(
                (name, seed, "rerank=false", "refit=false", f"init_from={run}")
                for seed, (run, *_) in zip(seeds, live, strict=True)
            )
            races = [_race(one[1], other[1]) for one, other in zip(cold, warm, strict=True)]
            means = {key: statistics.mean(race[key] for race in races) for key in races[0] if "steps" not in key}
            yield {"data": name, "new_pairs": new_pairs, "by_seed": races} | means


BENCHMARKS = (warm_start,)
