"""A function on every worker of a Ray Train job."""

import pickle
import tempfile
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import ray.train
import torch
import torch.distributed as dist
from ray.experimental import internal_kv
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from hclbr_common.errors import Diverged, InputError
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import COLLECTIVE_SECONDS, ProcessGroup

T = TypeVar("T")
SECONDS_BETWEEN_REPORTS = 5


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


class _Mistakes:
    """The errors that a job's workers have met, kept in Ray's own store so that they outlive a restart."""

    def __init__(self) -> None:
        self._prefix = f"hclbr-{uuid.uuid4().hex}-"

    def first(self) -> Exception | None:
        keys = internal_kv._internal_kv_list(self._prefix)
        return pickle.loads(internal_kv._internal_kv_get(min(keys))) if keys else None

    def is_shared(self, error: Exception, rank: int, workers: int) -> bool:
        """Report an error, and wait a little to see whether every worker has one."""
        internal_kv._internal_kv_put(f"{self._prefix}{rank}", pickle.dumps(error))
        for _ in range(50):
            if len(internal_kv._internal_kv_list(self._prefix)) == workers:
                return True
            time.sleep(0.1)
        return False


class Reporter:
    """Passes progress to `ray.train.report`, on every worker. That waits for Ray's controller, so it is kept rare."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group, self._latest, self._due = group, dict[str, float](), 0.0

    def __call__(self, row: dict[str, float]) -> None:
        self._latest |= row
        if self._group.broadcast_object(time.monotonic() >= self._due):
            ray.train.report(dict(self._latest))
            self._due = time.monotonic() + SECONDS_BETWEEN_REPORTS

    def finish(self, metrics: dict[str, Any]) -> None:
        final = {f"{split}/{name}": value for split in ("validation", "test") for name, value in metrics[split].items()}
        ray.train.report(self._latest | final)


def run_on_workers(work: Callable[[ProcessGroup], T], config: Config, private: bool) -> T:
    """Call `work` on each of the settled config's workers, and return the leader's result."""
    gpu, threads = config.device == "cuda", config.threads or 1
    backend, mistakes = "nccl" if gpu else "gloo", _Mistakes()
    on_loopback = ray.util.get_node_ip_address() in ("127.0.0.1", "::1")

    def in_worker() -> T | Exception:
        if reported := mistakes.first():
            return reported
        torch.set_num_threads(threads)
        if on_loopback:
            # A restarted group must not read the last one's file.
            meeting, context = broadcast_from_rank_zero(uuid.uuid4().hex), ray.train.get_context()
            ranks = context.get_world_size(), context.get_world_rank()
            dist.init_process_group(
                backend, f"file://{scratch}/{meeting}", timedelta(seconds=COLLECTIVE_SECONDS), *ranks
            )
        try:
            return work(ProcessGroup.joined(get_device()))
        except (InputError, Diverged) as error:
            # Returned, or Ray Train would retry what can only fail again. But if other workers are
            # still waiting for this one, only a failure frees them; the restarted group then returns it.
            if mistakes.is_shared(error, dist.get_rank(), dist.get_world_size()):
                return error
            raise

    with tempfile.TemporaryDirectory(prefix="hclbr-") as scratch:
        trainer = (_PrivateTrainer if private else TorchTrainer)(
            in_worker,
            torch_config=(_FileRendezvous if on_loopback else TorchConfig)(backend, timeout_s=COLLECTIVE_SECONDS),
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
        except ray.train.TrainingFailedError:
            if (result := mistakes.first()) is None:
                raise
        except SystemExit as stop:
            # Ray Train answers Ctrl-C by exiting as if all were well.
            raise KeyboardInterrupt from stop
    if isinstance(result, Exception):
        raise result
    return result
