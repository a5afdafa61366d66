"""`sweep`: Ray Tune over a grid of settings, pruning trials that validate badly."""

import itertools
import math
import random
import tempfile
from functools import partial
from typing import Any

import yaml

from data_prep.dataset import Dataset
from data_prep.errors import Diverged, InputError
from data_prep.storage import Location, PathLike
from hclbr_dist.cluster.capacity import node_types, place_on
from hclbr_dist.cluster.connection import connected, lasting
from hclbr_dist.config import Config
from hclbr_dist.ranking.metrics import DECIDING
from hclbr_dist.store.lock import LOCK, locked
from hclbr_dist.training.job import InProcess, run_job

_CONTRAST = [0.01, 0.04, 0.1, 0.5, 1.0]
# A key that names several settings sets them together. The paper has one λ1 for all six terms.
PAPER_GRID: dict[str, list[Any]] = {
    "layers": [1, 2, 3],
    "ucl_weight+scl_weight": _CONTRAST,
    "weight_decay": [1e-6, 1e-5, 2e-5, 4e-5, 1e-4],
    "temperature": [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5],
    "dropout": [0.0, 0.1, 0.2, 0.5],
}
SCORE = "best_validation"
VALIDATIONS_BEFORE_PRUNING = 4
BEST, TRIALS = "best.yaml", "trials.json"


def draw_points(grid: dict[str, Any], trials: int, seed: int) -> list[dict[str, Any]]:
    """Distinct points of the grid, drawn evenly."""
    axes = {key: values if isinstance(values, list) else [values] for key, values in grid.items()}
    size = math.prod(map(len, axes.values()))
    if not (axes and size and trials >= 1):
        raise InputError("A sweep needs at least one trial, and a grid with lines like `layers: [1, 2]`.")
    points = []
    for index in sorted(random.Random(seed).sample(range(size), min(trials, size))):
        point: dict[str, Any] = {}
        for key, values in axes.items():
            index, place = divmod(index, len(values))
            point |= dict.fromkeys(str(key).split("+"), values[place])
        points.append(point)
    return points


def _trial(dataset: Dataset, folder: Location, settings: list[dict[str, Any]], params: dict[str, int]) -> None:
    from ray import tune

    if not (folder / LOCK).exists() or not dataset.folder.exists():
        raise InputError(f"Not every node can see {folder} and {dataset.location}. Put them on shared storage.")
    best, count = -1.0, itertools.count(1)

    def report(row: dict[str, float]) -> None:
        nonlocal best
        if (score := row.get(f"validation/{DECIDING}")) is not None:
            best = max(best, score)
            # When Tune prunes the trial, this call exits it.
            tune.report({SCORE: best, "validations": next(count), "final": -1.0})

    try:
        run = folder / f"trial-{params['trial']:03d}"
        metrics = run_job(dataset, run, Config.of(settings[params["trial"]]), InProcess(report))
    except Diverged:
        return
    best = max([best, *(row[f"validation/{DECIDING}"] for row in metrics["history"])])
    tune.report({SCORE: best, "validations": next(count), "final": metrics["validation"][DECIDING]})


def sweep(
    dataset: PathLike, out: PathLike, grid: dict[str, Any] | None = None, trials: int = 12, **settings: Any
) -> list[dict[str, Any]]:
    """Train one RUN in `out` for each point, and save the best one's settings. Returns the trials, best first."""
    data, folder, base = Dataset.open(dataset), lasting(out, "OUT"), Config.of(settings)
    if (base.workers or 1) > 1:
        raise InputError("Each trial of a sweep has one worker, and trials run side by side. Remove `workers`.")
    points = draw_points(PAPER_GRID if grid is None else grid, trials, base.seed)
    if grid is None:
        # The defaults take part, so that the winner is never worse than not sweeping.
        points = [{}, *({k: v for k, v in point.items() if k not in settings} for point in points[1:])]
    if folder.is_file() or any(not e.name.startswith(("trial-", ".", BEST, TRIALS)) for e in folder.children()):
        raise InputError(f"{folder} holds other files. Choose a new folder.")
    lean = {"rerank": False, "refit": False, "wandb_group": folder.name, "workers": 1}
    for point in points:
        Config.of(lean | settings | point)

    with locked(folder), connected(), tempfile.TemporaryDirectory(prefix="hclbr-") as scratch:
        from ray import tune

        placed = place_on(node_types(), Config.of({"threads": 1} | settings | {"workers": 1}))
        machine = {"device": placed.device, "threads": placed.threads}
        trainable = partial(_trial, data, folder, [lean | settings | point | machine for point in points])
        pruner = tune.schedulers.ASHAScheduler(
            "validations", max_t=10**6, grace_period=VALIDATIONS_BEFORE_PRUNING, reduction_factor=2
        )
        results = tune.Tuner(
            tune.with_resources(trainable, {"cpu": placed.threads, "gpu": int(placed.device == "cuda")}),
            param_space={"trial": tune.grid_search(list(range(len(points))))},
            tune_config=tune.TuneConfig(metric=SCORE, mode="max", scheduler=pruner),
            run_config=tune.RunConfig(name="sweep", storage_path=scratch, verbose=0),
        ).fit()
        for result in results:
            if result.error:
                raise (
                    result.error.cause if isinstance(getattr(result.error, "cause", None), InputError) else result.error
                )
        rows = [
            {
                "trial": f"trial-{result.config['trial']:03d}",
                "finished": result.metrics.get("final", -1) >= 0,
                DECIDING: result.metrics["final"]
                if result.metrics.get("final", -1) >= 0
                else result.metrics.get(SCORE, 0.0),
                "settings": points[result.config["trial"]],
            }
            for result in results
        ]
        # A pruned trial's figure leaves out users with no history, so it does not compare with a finished one's.
        rows.sort(key=lambda row: (row["finished"], row[DECIDING]), reverse=True)
        (folder / TRIALS).write_json(rows)
        with (folder / BEST).replace() as stream:
            stream.write(yaml.safe_dump(settings | rows[0]["settings"]).encode())
    return rows
