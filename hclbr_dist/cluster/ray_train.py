"""Workers under Ray Train."""

import tempfile
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from data_prep.dataset import MANIFEST, Dataset
from data_prep.errors import InputError
from data_prep.storage import Location
from hclbr_dist.cluster.capacity import node_types, place_on
from hclbr_dist.cluster.connection import connected, on_a_cluster
from hclbr_dist.config import Config
from hclbr_dist.store.run import RECORD, Run
from hclbr_dist.training.job import Placement, place_on_this_machine

T = TypeVar("T")
# Long enough for the slowest worker's share of loading or saving. A frozen one is noticed much sooner.
COLLECTIVE_SECONDS = 7200


def require_shared(files: list[Location], team: Any) -> None:
    """Raise on every worker if one of them cannot see a file."""
    for file in files:
        if not all(team.gather(file.exists())):
            raise InputError(f"Not every node can see {file.parent}. Put it on shared storage, or on S3.")


def _in_worker(work: Callable[[Any], T], threads: int) -> T | Exception:
    import ray.train.torch
    import torch

    from hclbr_dist.sharding.team import Team
    from hclbr_dist.training.loop import Diverged

    torch.set_num_threads(threads)
    team = Team.joined(ray.train.torch.get_device())
    try:
        return work(team)
    except (InputError, Diverged) as error:
        # Returned and not raised, or Ray Train would retry what can only fail again.
        return error


def run_on_workers(work: Callable[[Any], T], config: Config) -> T:
    """Call `work(team)` on each of the settled config's workers, and return the leader's result."""
    import ray.train
    from ray.train.torch import TorchConfig, TorchTrainer

    assert config.threads
    gpu = config.device == "cuda"
    with tempfile.TemporaryDirectory(prefix="hclbr-") as scratch:
        trainer = TorchTrainer(
            partial(_in_worker, work, config.threads),
            torch_config=TorchConfig("nccl" if gpu else "gloo", timeout_s=COLLECTIVE_SECONDS),
            scaling_config=ray.train.ScalingConfig(
                num_workers=config.workers,
                use_gpu=gpu,
                resources_per_worker={"CPU": config.threads} | ({"GPU": 1} if gpu else {}),
            ),
            # Checkpoints are in RUN, where a restarted worker finds them. Ray's own storage holds nothing.
            run_config=ray.train.RunConfig(
                name=f"hclbr-{uuid.uuid4().hex[:8]}",
                storage_path=scratch,
                failure_config=ray.train.FailureConfig(max_failures=config.max_failures),
            ),
        )
        try:
            result = trainer.fit().return_value
        except SystemExit as stop:
            # Ray Train answers Ctrl-C by exiting as if all were well.
            raise KeyboardInterrupt from stop
    if isinstance(result, Exception):
        raise result
    return result


def _train(dataset: Dataset, run: Run, team: Any) -> dict[str, Any]:
    from hclbr_dist.training.pipeline import run_worker

    require_shared([dataset.location / MANIFEST, run.location / RECORD], team)
    return run_worker(dataset, run, team)


class RayLauncher(ExitStack):
    """Holds the connection to Ray while it is entered."""

    def place(self, config: Config) -> Placement:
        if not on_a_cluster():
            return place_on_this_machine(config)
        self.enter_context(connected())
        return place_on(node_types(), config)

    def launch(self, dataset: Dataset, run: Run) -> dict[str, Any]:
        return self.run(partial(_train, dataset, run), run.config)

    def run(self, work: Callable[[Any], T], config: Config) -> T:
        assert config.workers and config.threads
        self.enter_context(connected(config.workers * config.threads))
        return run_on_workers(work, config)
