"""`sweep`: Ray Tune over a grid of settings, pruning trials that validate badly."""

import math
import random
import signal
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import yaml

from data_prep.dataset import Dataset
from data_prep.generations import held_dataset
from hclbr_common.errors import Diverged, InputError, Pruned
from hclbr_common.lock import LOCK, locked
from hclbr_common.options import plain_value
from hclbr_common.storage import Location, PathLike
from hclbr_dist.cluster.autoscaler import wait_for_room
from hclbr_dist.cluster.capacity import node_types, place_on, resources_of
from hclbr_dist.cluster.connection import connected, lasting
from hclbr_dist.cluster.isolation import apart_from_caller
from hclbr_dist.config import Config
from hclbr_dist.evaluation.metrics import DECIDING
from hclbr_dist.store.run import Run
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
FINISHED, PRUNED, DIVERGED, FAILED = "finished", "pruned", "diverged", "failed"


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


def _name(trial: int) -> str:
    return f"trial-{trial:03d}"


def _pruner(folder: Location) -> Any:
    from ray.tune.schedulers import ASHAScheduler

    class Pruner(ASHAScheduler):
        def on_trial_result(self, controller: Any, trial: Any, result: dict[str, Any]) -> str:
            # Tune would kill the trial before its W&B run is written out, so the trial is told to stop itself.
            if super().on_trial_result(controller, trial, result) == self.STOP:
                (folder / _name(trial.config["trial"]) / PRUNED).write_json(result[SCORE])
            return self.CONTINUE

    return Pruner("validations", max_t=10**6, grace_period=VALIDATIONS_BEFORE_PRUNING, reduction_factor=2)


def _quiet_at_exit(trial: Callable[[dict[str, int]], None]) -> type:
    from ray.tune.trainable import wrap_function

    function_trainable: Any = wrap_function(trial, "trial")

    class Trial(function_trainable):
        def cleanup(self) -> None:
            super().cleanup()
            # Ray now sends SIGTERM. Its handler would raise SystemExit anywhere, at times with a printed traceback.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    return Trial


def _trial(dataset: Dataset, folder: Location, settings: list[dict[str, Any]], params: dict[str, int]) -> None:
    from ray import tune

    run, best = folder / _name(params["trial"]), 0.0

    def report(row: dict[str, float]) -> None:
        nonlocal best
        if (score := row.get(f"validation/{DECIDING}")) is not None:
            # Counted from the step, so that a resumed trial meets the others at the same rungs.
            best, validations = max(best, score), int(row["step"]) // (Run.open(run).config.validate_every or 1)
            tune.report({SCORE: best, "validations": validations})
            if (run / PRUNED).exists():
                raise Pruned

    # Tune retries whatever is raised, and these errors would only recur.
    try:
        if not (folder / LOCK).exists() or not dataset.folder.exists():
            raise InputError(f"Not every node can see {folder} and {dataset.location}. Put them on shared storage.")
        if (run / PRUNED).exists():
            raise Pruned
        config = Config.of(settings[params["trial"]])
        metrics = run_job(dataset, run, config, InProcess(report, is_watched=True))
        ending = {"outcome": FINISHED, SCORE: metrics["validation"][DECIDING]}
    except Pruned:
        ending = {"outcome": PRUNED, SCORE: (run / PRUNED).read_json()}
    except Diverged:
        ending = {"outcome": DIVERGED}
    except InputError as error:
        ending = {"outcome": FAILED, "mistake": str(error)}
    if wandb := sys.modules.get("wandb"):
        # Ray would kill W&B's service under it.
        wandb.teardown()
    # No trial is pruned at 0 validations.
    tune.report({SCORE: 0.0, "validations": 0} | ending)


def sweep(
    dataset: PathLike, out: PathLike, grid: dict[str, Any] | None = None, trials: int = 12, **settings: Any
) -> list[dict[str, Any]]:
    """Train one RUN in `out` for each point, and save the best one's settings. Returns the trials, best first."""
    with held_dataset(dataset) as data:
        return apart_from_caller(
            partial(_sweep, data, lasting(out, "OUT"), *map(plain_value, (grid, trials, settings)))
        )


def _sweep(
    data: Dataset, folder: Location, grid: dict[str, Any] | None, trials: int, settings: dict[str, Any]
) -> list[dict[str, Any]]:
    base = Config.of(settings)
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

        one = Config.of({"threads": 1} | settings | {"workers": 1})
        placed = place_on(node_types(one), one)
        wait_for_room(resources_of(placed.device, placed.threads), 1, base.wait_seconds)
        machine = {"device": placed.device, "threads": placed.threads}
        trainable = partial(_trial, data, folder, [lean | settings | point | machine for point in points])
        results = tune.Tuner(
            tune.with_resources(
                _quiet_at_exit(trainable), {"cpu": placed.threads, "gpu": int(placed.device == "cuda")}
            ),
            param_space={"trial": tune.grid_search(list(range(len(points))))},
            tune_config=tune.TuneConfig(metric=SCORE, mode="max", scheduler=_pruner(folder), reuse_actors=True),
            run_config=tune.RunConfig(
                name="sweep", storage_path=scratch, verbose=0, failure_config=tune.FailureConfig(base.max_failures)
            ),
        ).fit()
        rows = _outcomes(list(results), points)
        (folder / TRIALS).write_json(rows)
        if not rows[0]["finished"]:
            raise Diverged(f"No trial finished. {folder / TRIALS} says how each one ended.")
        # The sweep's own limits and machines are not the winner's.
        shared = {key: value for key, value in base.fixed_values().items() if key in settings}
        with (folder / BEST).replace() as stream:
            stream.write(yaml.safe_dump(shared | rows[0]["settings"]).encode())
    return rows


def _outcomes(results: list[Any], points: list[dict[str, Any]]) -> list[dict[str, Any]]:
    rows = []
    for trial, (result, point) in enumerate(zip(results, points, strict=True)):
        if "mistake" in result.metrics:
            raise InputError(result.metrics["mistake"])
        outcome = FAILED if result.error else result.metrics["outcome"]
        rows.append(
            {
                "trial": _name(trial),
                "finished": outcome == FINISHED,
                "outcome": outcome,
                DECIDING: result.metrics.get(SCORE, 0.0),
                "settings": point,
            }
        )
    # A pruned trial's figure leaves out users with no history, so it does not compare with a finished one's.
    return sorted(rows, key=lambda row: (row["finished"], row[DECIDING]), reverse=True)
