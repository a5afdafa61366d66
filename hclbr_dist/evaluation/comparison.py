"""`compare`: what differs between runs, and whether the difference is more than chance."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from data_prep.dataset import Dataset
from data_prep.generations import held_dataset
from hclbr_common.errors import InputError
from hclbr_common.storage import PathLike
from hclbr_dist.evaluation import metrics
from hclbr_dist.evaluation.rescoring import head_start, score_together, stored_results
from hclbr_dist.evaluation.scoring import SERVED
from hclbr_dist.store.run import Run
from hclbr_dist.text import SHOWN, table

COMPARED = ("recall@20", "ndcg@20")
# A run that has trained on more of the others' validation pairs than this has had more data than they.
FAIR_HEAD_START = 0.1


@dataclass
class Comparison:
    runs: list[Run]
    names: list[str]
    # Each setting that differs, with its value in each run.
    settings: dict[str, list[Any]]
    # What each run stored, with any figures from a new dataset in place of its own.
    reports: list[dict[str, Any]]
    # For each later run, its mean difference from the first and the 95% interval; None on another test set.
    differences: list[dict[str, tuple[float, float, float]] | None]
    # The share of the others' validation pairs that a run has trained on, where that is unfair to them.
    head_starts: dict[str, float]

    def worse(self) -> list[str]:
        """The runs whose NDCG@20 or Recall@20 is below the first's by more than chance."""
        if not self.differences or None in self.differences:
            raise InputError(
                "A gate needs two runs scored on the same test pairs. Pass --dataset to score them on one."
            )
        paired = zip(self.names[1:], self.differences, strict=True)
        return [name for name, found in paired if found and any(high < 0 for *_, high in found.values())]

    def tables(self) -> dict[str, list[list[Any]]]:
        differences = [["run", *COMPARED]]
        for name, found in zip(self.names[1:], self.differences, strict=True):
            if found:
                differences.append([name, *("{:+.4f} [{:+.4f}, {:+.4f}]".format(*found[m]) for m in COMPARED)])
        scored = [
            [
                name,
                *map(r["test"].get, SHOWN),
                r["users"]["test"]["users"],
                r["coverage@20"],
                r["served_by"]["a history"],
                r["steps"],
                f"{r['train_seconds']:.1f}",
            ]
            for name, r in zip(self.names, self.reports, strict=True)
        ]
        tables = {
            "Settings that differ": [
                ["setting", *self.names],
                *(
                    [key, *(f"{v:.6g}" if isinstance(v, float) else str(v) for v in values)]
                    for key, values in self.settings.items()
                ),
            ],
            "Test metrics": [["run", *SHOWN, "users", "coverage@20", "served by", "steps", "train_seconds"], *scored],
            "Baselines' test NDCG@20": [
                ["baseline", *self.names],
                *(
                    [name, *(r["baselines"].get(name, {}).get(metrics.DECIDING) for r in self.reports)]
                    for name in dict.fromkeys(name for r in self.reports for name in r["baselines"])
                ),
            ],
            f"Difference from {self.names[0]}, with a 95% paired bootstrap interval": differences,
        }
        return {title: rows for title, rows in tables.items() if len(rows) > 1}

    def warnings(self) -> list[str]:
        return [
            f"{name} was scored on a different test set from {self.names[0]}, so their metrics do not compare. "
            "Pass --dataset to score both on one."
            for name, found in zip(self.names[1:], self.differences, strict=True)
            if found is None
        ] + [
            f"{name} has trained on {share:.0%} of the pairs that this dataset's runs held out, which "
            "favours it. Train the new run with init_from, or set --validation-from to where that data ends."
            for name, share in self.head_starts.items()
        ]

    def __str__(self) -> str:
        return "\n\n".join([*(f"{title}\n{table(rows)}" for title, rows in self.tables().items()), *self.warnings()])


def compare(runs: Sequence[PathLike], dataset: PathLike | None = None) -> Comparison:
    """Compare runs with the first, on their stored test results or on one dataset's."""
    runs = [runs] if isinstance(runs, str | os.PathLike) else runs
    if not len(runs):
        raise InputError("There is no run to compare. Give at least one.")
    with nullcontext() if dataset is None else held_dataset(dataset) as data:
        return _compared([Run.open(run) for run in runs], data)


def _compared(opened: list[Run], data: Dataset | None) -> Comparison:
    results = score_together(opened, data) if data else list(map(stored_results, opened))
    names = [run.location.name for run in opened]
    if len(set(names)) < len(names):
        names = [str(run.location) for run in opened]
    values = [run.config.values() | {"dataset": run.fingerprint} for run in opened]
    settings = {
        key: [v.get(key) for v in values] for key in values[0] if any(v.get(key) != values[0][key] for v in values)
    }

    differences: list[dict[str, tuple[float, float, float]] | None] = []
    for result in results[1:]:
        if result.report["test_set"] != results[0].report["test_set"] or not result.report["test"]:
            differences.append(None)
            continue
        gaps = dict(zip(metrics.NAMES, (result.per_user[SERVED] - results[0].per_user[SERVED]).T, strict=True))
        differences.append(
            {name: (float(gaps[name].mean()), *metrics.paired_interval(gaps[name])) for name in COMPARED}
        )
    reports = [run.metrics() | result.report for run, result in zip(opened, results, strict=True)]
    head_starts = {}
    if data and (rival := next((run for run in opened if run.fingerprint == data.fingerprint), None)):
        for name, run in zip(names, opened, strict=True):
            if run.fingerprint != data.fingerprint and (share := head_start(run, rival, data)) > FAIR_HEAD_START:
                head_starts[name] = share
    return Comparison(opened, names, settings, reports, differences, head_starts)
