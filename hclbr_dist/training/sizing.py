"""How much memory a worker will need, and refusing a job that cannot fit (docs/sizing.md)."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from data_prep.dataset import KINDS, RELATIONS, Dataset, undirected
from hclbr_common.errors import InputError
from hclbr_dist.config import Config
from hclbr_dist.graph.shards import planner_count
from hclbr_dist.models.base import Model, build_model
from hclbr_dist.models.content import attribute_bytes

# Python, torch, DGL and the buffers of a step, slabs and the reranker's examples.
FIXED_BYTES = 1_100_000_000
PLANNER_BYTES = 400_000_000
# CUDA's own context, and a tile of scores.
DEVICE_BYTES = 2_000_000_000
MOST_WORKERS_SUGGESTED = 4096


def sizes_of(dataset: Dataset, config: Config) -> dict[str, int]:
    """The nodes of each kind, the edges of each relation, and the bytes of the attributes that will be encoded."""
    edges = {relation: dataset.edge_count(relation) for relation in RELATIONS}
    return dataset.counts | edges | {"attributes": attribute_bytes(dataset, config)}


def worker_bytes(sizes: Mapping[str, int], model: Model | None, config: Config, workers: int) -> dict[str, float]:
    """A worker's peak, by part. `tables`, `vectors` and `device` are on its device, and the rest on its host."""
    hops = [hop for view in (model.views.values() if model else ()) for hop in view]
    relations = {"user_bundle"} | (model.relations if model else set())
    nodes, row = sum(sizes[kind] for kind in KINDS), 4 * config.embedding_size * config.has_embeddings
    shares, graph_count = 1 if config.plan == "full" else workers, len(set(map(undirected, relations)))
    listed = sum(sizes[undirected(relation)] for relation in relations)
    # The full plan also keeps the graphs less their dropped edges; replicated tables, a gradient and two moments.
    graphs = 4 * (listed + graph_count * nodes) * (2 if config.plan == "full" else 1 / shares) + 4 * graph_count * nodes
    # The encoder's output and its sum with the tables take three more, with their gradients.
    copies = 4 + (workers > 1) + 3 * bool(sizes["attributes"])
    tables = nodes * (row + 8) / workers if config.tables == "sharded" else nodes * row * copies
    # Inference holds the bundles in each view beside the items' rows, and with more layers, two layers of all nodes.
    deepest = max((len(hop.weights) for hop in hops), default=0)
    in_views = sizes["item"] * (1 + bool(sizes["attributes"])) + sizes["bundle"] * (len(model.views) if model else 0)
    passing = max(in_views, nodes * (deepest - 1) * 2) * row / shares
    # On a GPU, the full plan keeps each layer's edges both ways with their weights, and passes over whole tables.
    resident = sum(
        len(hop.weights) * (24 * sum(sizes[undirected(r)] for r in hop.relations) + 4 * nodes * row) for hop in hops
    )
    planners = planner_count(config, torch.device(config.device or "cpu"))
    return {
        "device": DEVICE_BYTES + resident * (config.plan == "full") if config.device == "cuda" else 0,
        "fixed": FIXED_BYTES + PLANNER_BYTES * planners * (planners > 1),
        "graphs": graphs + sizes["attributes"] * (2 / workers if config.tables == "sharded" else 3),
        "tables": tables,
        "vectors": (len(model.embedding_names()) if model else 0) * row * sizes["bundle"] + passing,
    }


def check_fits(
    sizes: Mapping[str, int], config: Config, workers: int, host_bytes: float, device_bytes: float | None
) -> None:
    """`host_bytes` is one worker's share of its machine; `device_bytes` its GPU's memory, if it has one."""
    model = build_model(config) if config.has_embeddings else None

    def shortfall(config: Config, workers: int) -> tuple[float, float] | None:
        parts = worker_bytes(sizes, model, config, workers)
        on_device = parts["tables"] + parts["vectors"] + parts["device"] if device_bytes else 0
        needs = ((sum(parts.values()) - on_device, host_bytes), (on_device, device_bytes or 0))
        return next(((need, have) for need, have in needs if need > have), None)

    if short := shortfall(config, workers):
        sharded = replace(config, plan="sampled", tables="sharded")
        enough = next((count for count in range(1, MOST_WORKERS_SUGGESTED) if not shortfall(sharded, count)), None)
        remedy = (
            f"{enough} such workers would fit with plan=sampled tables=sharded"
            if enough
            else "No number of them would fit"
        )
        raise InputError(
            f"Each of {workers} workers needs about {short[0] / 1e9:.1f} GB and has {short[1] / 1e9:.1f} GB. {remedy}; "
            "a smaller embedding_size, features=off or `prepare --sample-users` needs less."
        )
