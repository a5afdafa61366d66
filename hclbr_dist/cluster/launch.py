"""`train`: in the calling process for one worker, and under Ray Train for more."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from data_prep.dataset import MANIFEST, Dataset
from data_prep.generations import held_dataset
from hclbr_common.errors import InputError
from hclbr_common.storage import Location, PathLike
from hclbr_dist.cluster.capacity import node_types, place_on
from hclbr_dist.cluster.connection import connected, lasting, on_a_cluster
from hclbr_dist.cluster.isolation import apart_from_caller
from hclbr_dist.config import Config
from hclbr_dist.store.run import RECORD, Run
from hclbr_dist.training.job import InProcess, run_job
from hclbr_dist.training.machine import Placement, place_on_this_machine
from hclbr_dist.training.sizing import check_fits, sizes_of


def require_shared(files: list[Location], group: Any) -> None:
    """Raise on every worker if one of them cannot see a file."""
    for file in files:
        if not all(group.all_gather(file.exists())):
            raise InputError(f"Not every node can see {file.parent}. Put it on shared storage, or on S3.")


def _train(dataset: Dataset, run: Run, group: Any) -> dict[str, Any]:
    import torch

    from hclbr_dist.cluster.ray_train import Reporter
    from hclbr_dist.training.pipeline import run_worker

    require_shared([dataset.location / MANIFEST, run.location / RECORD], group)
    if group.device.type == "cuda":
        # Ray does not say how large a GPU is, so this is the first chance to know.
        smallest = min(group.all_gather(torch.cuda.get_device_properties(group.device).total_memory))
        check_fits(sizes_of(dataset, run.config), run.config, group.size, math.inf, smallest)
    metrics = run_worker(dataset, run, group, reporter := Reporter(group), is_watched=True)
    reporter.finish(metrics)
    return metrics


class RayLauncher(ExitStack):
    """Holds the connection to Ray while it is entered."""

    def place(self, config: Config) -> Placement:
        if not on_a_cluster():
            return place_on_this_machine(config)
        self.enter_context(connected())
        return place_on(node_types(config), config)

    def launch(self, dataset: Dataset, run: Run) -> dict[str, Any]:
        return self.run(partial(_train, dataset, run), run.config)

    def run[T](self, work: Callable[[Any], T], config: Config) -> T:
        assert config.workers and config.threads
        private = not on_a_cluster()
        self.enter_context(connected(config.workers * config.threads))
        # Ray reads its settings on import, so that waits until they are in place.
        from hclbr_dist.cluster.ray_train import run_on_workers

        return run_on_workers(work, config, private)


def train(dataset: PathLike, run: PathLike, *, always_ray: bool = False, **settings: Any) -> dict[str, Any]:
    """Train, or resume, a run. Returns what it writes to metrics.json."""
    config, place = Config.of(settings), lasting(run, "RUN")
    with held_dataset(dataset) as data:
        if not always_ray and (config.workers or place_on_this_machine(config).workers) == 1:
            return run_job(data, place, config, InProcess())
        return apart_from_caller(partial(_train_on_ray, data, place, config))


def _train_on_ray(dataset: Dataset, run: Location, config: Config) -> dict[str, Any]:
    with RayLauncher() as launcher:
        return run_job(dataset, run, config, launcher)
