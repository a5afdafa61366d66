"""A function on every worker of a Ray Train job."""

import tempfile
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import ray.train
import torch
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from data_prep.errors import Diverged, InputError
from hclbr_dist.config import Config
from hclbr_dist.sharding.team import COLLECTIVE_SECONDS, Team

T = TypeVar("T")


class _WorkersJoinThemselves(Backend):
    share_cuda_visible_devices = True


class _FileRendezvous(TorchConfig):
    """torch's usual rendezvous listens on every interface and asks DNS for its own name. A file does neither."""

    @property
    def backend_cls(self) -> type:
        return _WorkersJoinThemselves


class _PrivateTrainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # This one warns every second when there is no dashboard, and a private Ray ends with the job anyway.
        return [c for c in super()._create_default_callbacks() if type(c).__name__ != "PlacementGroupCleanerCallback"]


def run_on_workers(work: Callable[[Team], T], config: Config, private: bool) -> T:
    """Call `work` on each of the settled config's workers, and return the leader's result."""
    gpu, threads = config.device == "cuda", config.threads or 1
    backend = "nccl" if gpu else "gloo"

    def in_worker() -> T | Exception:
        torch.set_num_threads(threads)
        if private:
            # A restarted group must not read the last one's file.
            meeting, context = broadcast_from_rank_zero(uuid.uuid4().hex), ray.train.get_context()
            ranks = context.get_world_size(), context.get_world_rank()
            dist.init_process_group(
                backend, f"file://{scratch}/{meeting}", timedelta(seconds=COLLECTIVE_SECONDS), *ranks
            )
        try:
            return work(Team.joined(get_device()))
        except (InputError, Diverged) as error:
            # Returned and not raised, or Ray Train would retry what can only fail again.
            return error

    with tempfile.TemporaryDirectory(prefix="hclbr-") as scratch:
        trainer = (_PrivateTrainer if private else TorchTrainer)(
            in_worker,
            torch_config=(_FileRendezvous if private else TorchConfig)(backend, timeout_s=COLLECTIVE_SECONDS),
            scaling_config=ray.train.ScalingConfig(
                num_workers=config.workers,
                use_gpu=gpu,
                resources_per_worker={"CPU": threads} | ({"GPU": 1} if gpu else {}),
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
