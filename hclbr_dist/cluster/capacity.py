"""What a cluster can ever offer, counting nodes that have yet to scale up."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hclbr_common.errors import InputError
from hclbr_dist.config import Config
from hclbr_dist.training.job import Placement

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


def node_types() -> list[NodeType]:
    import ray

    # Ray Train reads the autoscaler's limits from the same place; there is no public call for them.
    scaling = ray._private.state.state.get_cluster_config()
    groups = [g for g in (scaling.node_group_configs if scaling else ()) if g.max_count]
    possible = [NodeType(g.max_count if g.max_count > 0 else UNLIMITED, dict(g.resources)) for g in groups]

    def total(types: list[NodeType]) -> tuple[float, float]:
        return (
            sum(t.most * t.resources.get("GPU", 0) for t in types),
            sum(t.most * t.resources.get("CPU", 0) for t in types),
        )

    return max(_live_nodes(), possible, key=total)


def place_on(nodes: Sequence[NodeType], config: Config) -> Placement:
    gpus = sum(node.most * int(node.resources.get("GPU", 0)) for node in nodes)
    device = config.device or ("cuda" if gpus else "cpu")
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
