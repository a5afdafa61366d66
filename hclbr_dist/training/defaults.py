"""What `auto` means for each setting, given the data and the number of workers."""

import math
from dataclasses import replace
from typing import Any

from data_prep.dataset import RELATIONS, TRAINING, Dataset
from data_prep.options import MAX_NODES
from hclbr_common.errors import InputError
from hclbr_dist.config import Config

# Up to these sizes a whole-graph step is about as quick as a sampled one, and it is exact.
FULL_PLAN_NODES, FULL_PLAN_EDGES = 300_000, 6_000_000
# The size of dataset that the base decay and UCL weight suit.
BASE_PAIRS = 35_000
FEWEST_STEPS, FEWEST_EPOCHS = 8000, 3
# Rare rows are updated as often at any global batch, and common ones less often, so the rate grows only slowly with it.
BASE_BATCH, RATE_EXPONENT = 2048, 0.2
# In a small catalogue, the hardest of several negatives is too often a bundle that the user would like.
# Beside a user-item table, hard negatives have validated worse at any size that was tried.
BUNDLES_PER_NEGATIVE, MOST_NEGATIVES = 2500, 16


def _within(value: float, low: int, high: int) -> int:
    return int(min(max(value, low), high))


def settle(config: Config, dataset: Dataset, workers: int) -> Config:
    """Fill in every `auto` but those that describe the machines."""
    nodes, bundles = sum(dataset.counts.values()), dataset.counts["bundle"]
    if nodes > MAX_NODES:
        raise InputError(f"{dataset.location} has over {MAX_NODES:,} nodes, the limit. Use --k-core or --since.")
    pairs = dataset.edge_count("user_bundle", TRAINING)
    small = nodes <= FULL_PLAN_NODES and sum(map(dataset.edge_count, RELATIONS)) <= FULL_PLAN_EDGES
    plan = config.plan or ("full" if small and config.tables != "sharded" else "sampled")
    tables = config.tables or ("replicated" if plan == "full" else "sharded")
    steps_per_epoch = pairs / (config.batch_size * workers)
    scale = max(1.0, config.batch_size * workers / BASE_BATCH)
    rate_factor, step_factor = scale**RATE_EXPONENT, scale ** (RATE_EXPONENT - 1)
    # A sharded row decays once for each worker that reads it, however many pairs that worker has.
    decay_factor = min(1.0, BASE_BATCH / config.batch_size) if tables == "sharded" else 1.0
    growth = max(1.0, pairs / BASE_PAIRS)
    has_items = bool(dataset.edge_count("user_item"))
    # Where a bundle is one item, that view would repeat the bundle view.
    has_only_contents = not has_items and dataset.edge_count("bundle_item") >= 2 * bundles
    automatic: dict[str, Any] = {
        "plan": plan,
        "tables": tables,
        "epochs": math.ceil(max(FEWEST_EPOCHS * rate_factor, FEWEST_STEPS * step_factor / steps_per_epoch)),
        # Tables that are nearly trained lose more to a high rate's noise than they gain from its pace.
        "learning_rate": (9e-4 if config.init_from else 3e-3) * rate_factor,
        # The loss is a mean, so each pair's pull on a row weakens as the data grows; decay must weaken too.
        "weight_decay": max(8e-5 * growth**-0.75, 1e-6) * decay_factor,
        "ucl_weight": min(0.012 * growth**0.5, 0.03) * (2 if config.ucl_directions == "item_to_bundle" else 1),
        "hard_negatives": _within(bundles / BUNDLES_PER_NEGATIVE, 1, 1 if has_items else MOST_NEGATIVES),
        "item_view_from": "bundles" if has_only_contents else "items",
        "validate_every": _within(min(steps_per_epoch, 2000 * step_factor), 50, 2000),
        "validation_users": _within(5e9 / bundles, 5_000, 20_000),
        "test_users": _within(2e10 / bundles, 10_000, 200_000),
    }
    return replace(config, **{key: value for key, value in automatic.items() if getattr(config, key) is None})
