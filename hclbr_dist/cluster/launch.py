"""`train`: in the calling process for one worker, and under Ray Train for more."""

from typing import Any

from data_prep.dataset import Dataset
from data_prep.storage import PathLike
from hclbr_dist.cluster.connection import lasting
from hclbr_dist.cluster.ray_train import RayLauncher
from hclbr_dist.config import Config
from hclbr_dist.training.job import InProcess, place_on_this_machine, run_job


def train(dataset: PathLike, run: PathLike, *, always_ray: bool = False, **settings: Any) -> dict[str, Any]:
    """Train, or resume, a run. Returns what it writes to metrics.json."""
    config, place, data = Config.of(settings), lasting(run, "RUN"), Dataset.open(dataset)
    if not always_ray and (config.workers or place_on_this_machine(config).workers) == 1:
        return run_job(data, place, config, InProcess())
    with RayLauncher() as launcher:
        return run_job(data, place, config, launcher)
