"""A function on every worker of a Ray Train job."""

import json
import math
import pickle
import tempfile
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import ray.train
import torch
import torch.distributed as dist
from ray.experimental import internal_kv
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

from hclbr_common.errors import Diverged, InputError
from hclbr_common.watchdog import watchdog
from hclbr_dist.cluster.autoscaler import wait_for_room, why_waiting
from hclbr_dist.cluster.capacity import resources_of
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import COLLECTIVE_SECONDS, ProcessGroup
from hclbr_dist.distributed.rendezvous import Rendezvous, use_interface_of
from hclbr_dist.ops.memory import gpu_problem

SECONDS_BETWEEN_REPORTS, START_ATTEMPT_SECONDS = 5, 60


class _WorkersJoinThemselves(Backend):
    share_cuda_visible_devices = True


class _OwnRendezvous(TorchConfig):
    """Ray Train would make the process group before a worker could choose its interface, or look at its GPU."""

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


def _join(gpu: bool, folder: str | None) -> ProcessGroup:
    """Make the process group. Workers that keep to one machine's loopback meet in a `folder`, and open no port."""
    context, address = ray.train.get_context(), ray.util.get_node_ip_address()
    rank, size = context.get_world_rank(), context.get_world_size()
    use_interface_of(address)
    store: dist.Store | None = None
    if rank == 0 and folder:
        # A restarted group must not read the last one's file.
        store = dist.FileStore(f"{folder}/{uuid.uuid4().hex}")
    elif rank == 0:
        store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
    rendezvous = broadcast_from_rank_zero(store and Rendezvous.of(store))
    store = store or rendezvous.connect()

    problem = gpu_problem() if gpu else ""
    store.set(
        f"worker {rank}", json.dumps([ray.get_runtime_context().get_node_id(), problem and f"{address}: {problem}"])
    )
    nodes, problems = zip(*(json.loads(store.get(f"worker {other}")) for other in range(size)), strict=True)
    if any(problems):
        raise InputError(
            f"{size} GPU workers started on {len(set(nodes))} nodes, but {sum(map(bool, problems))} cannot use "
            f"their GPU, as on {max(problems)}. Mend those nodes."
        )
    timeout = timedelta(seconds=COLLECTIVE_SECONDS)
    dist.init_process_group("nccl" if gpu else "gloo", None, timeout, size, rank, store)
    return ProcessGroup.joined(get_device())


def run_on_workers[T](work: Callable[[ProcessGroup], T], config: Config, private: bool) -> T:
    """Call `work` on each of the settled config's workers, and return the leader's result."""
    gpu, threads, workers, mistakes = config.device == "cuda", config.threads or 1, config.workers or 1, _Mistakes()
    on_loopback = ray.util.get_node_ip_address() in ("127.0.0.1", "::1")

    def in_worker() -> T | Exception:
        if reported := mistakes.first():
            return reported
        torch.set_num_threads(threads)
        try:
            with watchdog(config.stall_seconds, waits_busily=True):
                group = _join(gpu, scratch if on_loopback else None)
            return work(group)
        except (InputError, Diverged) as error:
            # Returned, or Ray Train would retry what can only fail again. But if other workers are
            # still waiting for this one, only a failure frees them; the restarted group then returns it.
            if mistakes.is_shared(error, ray.train.get_context().get_world_rank(), workers):
                return error
            raise

    wait_for_room(resources := resources_of(config.device, threads), workers, config.wait_seconds)
    # The wait for a lost node's replacement is Ray Train's, in turns of a fixed length.
    failures = ray.train.FailureConfig(
        config.max_failures, controller_failure_limit=math.ceil(config.wait_seconds / START_ATTEMPT_SECONDS)
    )
    with tempfile.TemporaryDirectory(prefix="hclbr-") as scratch:
        trainer = (_PrivateTrainer if private else TorchTrainer)(
            in_worker,
            torch_config=_OwnRendezvous(),
            scaling_config=ray.train.ScalingConfig(num_workers=workers, use_gpu=gpu, resources_per_worker=resources),
            # Checkpoints are in RUN, where a restarted worker finds them. Ray's own storage holds nothing.
            run_config=ray.train.RunConfig(f"hclbr-{uuid.uuid4().hex[:8]}", scratch, failure_config=failures),
        )
        try:
            result = trainer.fit().return_value
        except ray.train.TrainingFailedError as failure:
            if isinstance(getattr(failure, "controller_failure", None), WorkerGroupStartupTimeoutError):
                raise TimeoutError(f"Lost workers were not replaced within wait_seconds: {why_waiting()}.") from failure
            if (result := mistakes.first()) is None:
                raise
        except SystemExit as stop:
            # Ray Train answers Ctrl-C by exiting as if all were well.
            raise KeyboardInterrupt from stop
    if isinstance(result, Exception):
        raise result
    return result
