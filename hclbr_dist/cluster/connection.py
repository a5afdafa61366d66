"""Joining the job's Ray cluster, or running a private one that talks to nothing outside this machine."""

import logging
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hclbr_common.errors import InputError
from hclbr_common.storage import Location, PathLike
from hclbr_common.tasks import core_count, environment

RAY_SETTINGS = {
    # Ray Train would wait ten minutes for a frozen worker, and two seconds between looks at finished ones.
    "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": "60",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    # It tells a training function of coming preemptions, and ours does not ask.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # Tune would answer Ctrl-C by returning the trials so far, as if the sweep were whole.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # Its newer output advertises folders that end with the command.
    "RAY_AIR_NEW_OUTPUT": "0",
    # Under `uv run`, Ray would upload the current folder.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Progress lines differ only in their numbers, and would be merged.
    "RAY_DEDUP_LOGS": "0",
}
OBJECT_STORE_BYTES = 300 << 20


def on_a_cluster() -> bool:
    """Whether there is a cluster to join: `ray job submit` sets RAY_ADDRESS, and so can a user."""
    ray = sys.modules.get("ray")
    return os.environ.get("RAY_ADDRESS", "local") != "local" or bool(ray and ray.is_initialized())


def private_environment(home: Path) -> dict[str, str]:
    """The settings of a Ray that starts here and keeps to the loopback interface."""
    # Without this file in its home folder, Ray asks cloud metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # At Ray's usual niceness of 15, any other busy program on the machine would starve the workers.
        "RAY_worker_niceness": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
    }


# Ray reads its token once in a process.
_TOKEN = secrets.token_hex(32)


@contextmanager
def connected(cpus: int = 1) -> Iterator[None]:
    """A private Ray is told that it has at least `cpus`, so that it runs more workers than there are cores."""
    with ExitStack() as stack:
        stack.enter_context(environment(RAY_SETTINGS))
        if on_a_cluster():
            import ray

            if not ray.is_initialized():
                ray.init(logging_level=logging.WARNING)
                stack.callback(ray.shutdown)
            yield
            return
        home, scratch = str(Path.home()), Path(tempfile.mkdtemp(prefix="hclbr-", dir="/tmp"))
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        stack.enter_context(environment(private_environment(scratch), overriding=True))
        import ray

        ray.init(
            address="local",
            num_cpus=max(cpus, core_count()),
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.WARNING,
            # Workers need the real home folder, for W&B and S3 credentials.
            runtime_env={"env_vars": {"HOME": home}},
            _temp_dir=str(scratch),
        )
        stack.callback(ray.shutdown)
        os.environ["HOME"] = home
        yield


def lasting(where: PathLike, name: str) -> Location:
    """Refuse a place for results inside the job's uploaded working directory, which Ray deletes."""
    location = Location.of(where)
    if location.is_local and "runtime_resources/working_dir_files" in location.path:
        raise InputError(
            f"{name} {where} is inside the job's uploaded working directory, and would vanish with it. "
            "Give an absolute path on shared storage, or an s3:// address."
        )
    return location
