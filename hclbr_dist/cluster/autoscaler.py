"""The nodes that a cluster can start, and waiting for them."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import yaml

from hclbr_common.progress import say

SECONDS_BEFORE_SAYING, SECONDS_BETWEEN_LINES = 3, 60
HEAD = "node:__internal_head__"


def _monitor_options(session: str) -> dict[str, str] | None:
    """The command line of the process that scales this cluster."""
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if any(word.endswith("/monitor.py") for word in words) and any(session in word for word in words):
            return dict(word.partition("=")[::2] for word in words)
    return None


def _read_config(session: str) -> dict[str, Any] | None:
    if (options := _monitor_options(session)) is None:
        return None
    file = options.get("--autoscaling-config")
    return yaml.safe_load(Path(file).expanduser().read_text()) if file else {}


def _read_failures(session: str) -> dict[str, str]:
    """The provider's last error for each node type. Ray's status leaves it out, and only logs it."""
    folder = (_monitor_options(session) or {}).get("--logs-dir")
    log = Path(folder, "monitor.log").read_text(errors="replace") if folder else ""
    return dict(re.findall(r"Failed to launch \d+ nodes of type (\S+): (.*)", log))


def _on_head[T](read: Callable[[str], T]) -> T:
    import ray

    remote = ray.remote(num_cpus=0, resources={HEAD: 0.001})(read)
    return ray.get(remote.remote(ray.get_runtime_context().get_session_name()))


def autoscaling_config() -> dict[str, Any] | None:
    """The cluster's YAML, which Ray has no call for. It is empty on a fixed cluster.

    It is None where the autoscaler runs out of the head's sight, as KubeRay's does.
    """
    return _on_head(_read_config)


def why_waiting() -> str:
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status

    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    free = ray.available_resources()
    states = [f"{free.get('GPU', 0):g} GPUs and {free.get('CPU', 0):g} cores are free"]
    if starting := len(status.pending_nodes) + sum(launch.count for launch in status.pending_launches):
        states.append(f"{starting} nodes are starting")
    failures = {launch.ray_node_type_name: launch.details for launch in status.failed_launches}
    failures |= _on_head(_read_failures)
    return "; ".join(states + [f"a {name} node failed to start ({details})" for name, details in failures.items()])


def wait_for_room(each: dict[str, int], count: int, seconds: float) -> None:
    """Have nodes started until there is room for `count` workers at once. Ray itself would wait for ever."""
    from ray.util import placement_group, remove_placement_group

    wanted = f"{count} × ({each['CPU']} cores{' and a GPU' * ('GPU' in each)})"
    group, deadline = placement_group([each] * count), time.monotonic() + seconds
    try:
        pause = SECONDS_BEFORE_SAYING
        while not group.wait(max(1, round(min(pause, deadline - time.monotonic())))):
            if (left := deadline - time.monotonic()) < 1:
                raise TimeoutError(
                    f"The cluster had no room for {wanted} within {seconds:g} seconds: {why_waiting()}. "
                    "Check its quota and `ray status`, or raise wait_seconds."
                )
            say(f"Waiting up to {left:.0f} more seconds for {wanted}: {why_waiting()}.")
            pause = SECONDS_BETWEEN_LINES
    finally:
        remove_placement_group(group)
