"""A stage's tasks as Ray tasks."""

import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hclbr_common.errors import InputError
from hclbr_common.storage import Location
from hclbr_common.tasks import Map, MethodCall, Retried
from hclbr_common.watchdog import STALL_SECONDS, watchdog
from hclbr_dist.cluster.autoscaler import wait_for_room
from hclbr_dist.cluster.capacity import node_types, resources_of
from hclbr_dist.config import Config

# Cores for a task that can use many.
MOST_THREADS = 8
TASKS_AHEAD = 256


@contextmanager
def marked(target: Location) -> Iterator[Location]:
    """A file beside `target`, by which a node can tell that it sees the same storage."""
    marker = target.parent / f".hclbr-{uuid.uuid4().hex}" if target.is_local else target.parent
    if target.is_local:
        marker.create().close()
    try:
        yield marker
    finally:
        if target.is_local:
            marker.remove()


def on_ray(shared: Sequence[Location], gpus: int = 0) -> Map:
    """Runs tasks on nodes that must all see the `shared` places."""
    import ray

    config = Config(device="cuda" if gpus else "cpu")
    if not (nodes := [node.resources for node in node_types(config) if node.resources.get("GPU", 0) >= gpus]):
        raise InputError("--device is cuda, but the cluster has no GPU. Leave it out.")
    cores = max(1, min(MOST_THREADS, max(int(node.get("CPU", 0) / (node["GPU"] if gpus else 1)) for node in nodes)))
    wait_for_room(resources_of(config.device, cores), 1, config.wait_seconds)
    owners: dict[str, Any] = {}

    # Ray unpickles this function, and `owners` with it, once in a process. It would end one after each GPU task.
    @ray.remote(num_gpus=gpus, max_calls=0)
    def call(task: Callable[[], Any]) -> Any:
        try:
            for place in shared:
                if place.is_local and not place.exists():
                    raise InputError(f"Not every node can see {place.parent}. Put it on shared storage, or on S3.")
            if isinstance(inner := task.task if isinstance(task, Retried) else task, MethodCall):
                inner.owner = owners.setdefault(inner.owner.key, inner.owner)
            with watchdog(STALL_SECONDS, waits_busily=bool(gpus)):
                return task()
        except InputError as error:
            return error

    return lambda tasks, at_once: _in_order(call.options(num_cpus=cores if at_once == 1 else 1), tasks)


def _in_order(remote: Any, tasks: Sequence[Callable[[], Any]]) -> Iterator[Any]:
    import ray

    pending = deque[Any]()

    def finished() -> Any:
        result = ray.get(pending.popleft())
        if isinstance(result, InputError):
            raise result
        return result

    try:
        for task in tasks:
            pending.append(remote.remote(task))
            if len(pending) >= TASKS_AHEAD:
                yield finished()
        while pending:
            yield finished()
    finally:
        # Nothing may still be writing when the caller clears up.
        for task in pending:
            ray.cancel(task, force=True)
        if pending:
            ray.wait(list(pending), num_returns=len(pending), timeout=30)
