"""What a cluster can ever offer, counting nodes that have yet to scale up."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hclbr_common.errors import InputError
from hclbr_dist.cluster.autoscaler import HEAD, autoscaling_config
from hclbr_dist.config import Config
from hclbr_dist.training.machine import Placement

# For a GPU worker's sampling and batching.
MOST_THREADS_PER_GPU = 8
UNLIMITED = 1 << 20


class NodeType(NamedTuple):
    most: int
    resources: dict[str, float]

    def slots(self, device: str, threads: int) -> int:
        by_cores = int(self.resources.get("CPU", 0) // threads)
        return min(by_cores, int(self.resources.get("GPU", 0))) if device == "cuda" else by_cores


def _live_nodes() -> list[NodeType]:
    import ray

    return [NodeType(1, node["Resources"]) for node in ray.nodes() if node["Alive"]]


def live_devices(device: str) -> int:
    """The GPUs that are up, or the nodes with cores."""
    slots = [node.slots(device, 1) for node in _live_nodes()]
    return sum(slots if device == "cuda" else map(bool, slots))


def _total(nodes: Sequence[NodeType], resource: str) -> float:
    return sum(node.most * node.resources.get(resource, 0) for node in nodes)


def node_types(config: Config) -> list[NodeType]:
    """The nodes to place a job on. One on CPUs has none started for it while those that are up will do."""
    live, threads = _live_nodes(), config.threads or 1
    suffice = sum(node.slots("cpu", threads) for node in live) >= (config.workers or 1)
    if suffice and config.device == "cpu":
        return live
    if (scaling := autoscaling_config()) is None:
        if not _total(live, "GPU") and config.device is None:
            raise InputError(
                "No GPU is up, and this cluster does not say which nodes it can start. Set device=cuda or device=cpu."
            )
        possible = [node._replace(most=UNLIMITED) for node in live]
        if not _total(live, "GPU") or config.device == "cpu":
            possible.append(NodeType(UNLIMITED, dict(resources_of(config.device, threads))))
    else:
        possible = [node for node in live if HEAD in node.resources]
        for name, described in scaling.get("available_node_types", {}).items():
            most = min(place.get("max_workers", UNLIMITED) for place in (scaling, described))
            if most and name != scaling["head_node_type"]:
                possible.append(NodeType(most, described.get("resources", {})))
    if suffice and not _total(possible, "GPU"):
        return live
    return max(live, possible, key=lambda nodes: (_total(nodes, "GPU"), _total(nodes, "CPU")))


def resources_of(device: str | None, threads: int) -> dict[str, int]:
    return {"CPU": threads} | ({"GPU": 1} if device == "cuda" else {})


def place_on(nodes: Sequence[NodeType], config: Config) -> Placement:
    device = config.device or ("cuda" if _total(nodes, "GPU") else "cpu")
    most = sum(node.most * node.slots(device, config.threads or 1) for node in nodes)
    one_node = max(node.slots(device, 1) for node in nodes)
    workers = config.workers or (one_node if device == "cuda" else 1)
    if not 0 < workers <= most:
        remedy = f"Use workers={most}" if most else "Use device=cpu" if device == "cuda" else "Lower threads"
        raise InputError(
            f"The cluster can never run {max(workers, 1)} {device} workers, only {most}. {remedy}, or add nodes."
        )

    def fits(threads: int) -> bool:
        # A GPU worker's cores must not keep the node's other GPUs idle.
        slots = sum(node.most * node.slots(device, threads) for node in nodes)
        return slots >= (most if device == "cuda" else workers)

    ceiling = MOST_THREADS_PER_GPU if device == "cuda" else one_node
    threads = config.threads or next(count for count in range(ceiling, 0, -1) if fits(count))
    usable = [(node, slots) for node in nodes if (slots := node.slots(device, threads))]
    # A node that has not started may not say how much memory it has.
    host_bytes = max(
        (node.resources.get("memory", math.inf) + node.resources.get("object_store_memory", 0)) / min(slots, workers)
        for node, slots in usable
    )
    return Placement(workers, device, threads, host_bytes, math.inf if device == "cuda" else None)
