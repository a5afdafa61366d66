"""How much memory a worker will need, and refusing a job that cannot fit (docs/sizing.md)."""

from collections.abc import Mapping
from dataclasses import replace

from data_prep.dataset import RELATIONS, Dataset
from hclbr_common.errors import InputError
from hclbr_dist.config import Config

# Python, torch, DGL and the buffers of a step, slabs and the reranker's examples.
FIXED_BYTES = 1_100_000_000
# CUDA's own context, and a tile of scores.
DEVICE_BYTES = 2_000_000_000
MOST_WORKERS_SUGGESTED = 4096


def edge_counts(dataset: Dataset) -> dict[str, int]:
    return {relation: dataset.edge_count(relation) for relation in RELATIONS}


def worker_bytes(counts: Mapping[str, int], edges: Mapping[str, int], config: Config, workers: int) -> dict[str, float]:
    """A worker's peak, by part. `tables`, `vectors` and `device` are on its device, and the rest on its host."""
    nodes, row = sum(counts.values()), 4 * config.embedding_size * config.has_embeddings
    graph_shares = 1 if config.plan == "full" else workers
    listed = 2 * edges["user_bundle"] + 2 * edges["user_item"] + edges["bundle_item"]
    # The full plan also keeps the graphs as thinned by dropout; replicated tables, a gradient and two moments.
    graphs = (4 * listed + 12 * nodes) * (2 if config.plan == "full" else 1 / workers) + 12 * nodes
    tables = nodes * (row + 8) / workers if config.tables == "sharded" else nodes * row * (4 + (workers > 1))
    passing = max(counts["item"] + counts["bundle"], nodes * (config.layers - 1) * 2) * row / graph_shares
    # On a GPU, the full plan keeps its edges with their weights and keys, and a step passes over whole tables.
    resident = (
        21 * (listed + edges["bundle_item"]) + 24 * edges["user_bundle"] + 12 * nodes * row * max(config.layers, 1)
    )
    return {
        "device": DEVICE_BYTES + resident * (config.plan == "full") if config.device == "cuda" else 0,
        "fixed": FIXED_BYTES,
        "graphs": graphs,
        "tables": tables,
        "vectors": 2 * row * counts["bundle"] + passing,
    }


def check_fits(
    counts: Mapping[str, int],
    edges: Mapping[str, int],
    config: Config,
    workers: int,
    host_bytes: float,
    device_bytes: float | None,
) -> None:
    """`host_bytes` is one worker's share of its machine; `device_bytes` its GPU's memory, if it has one."""

    def shortfall(config: Config, workers: int) -> tuple[float, float] | None:
        parts = worker_bytes(counts, edges, config, workers)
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
            "a smaller embedding_size, or `prepare --sample-users`, needs less."
        )
