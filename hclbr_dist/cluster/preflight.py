"""`check`: a minute's test of a cluster, before a long job depends on it."""

import tempfile
import uuid
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from data_prep.dataset import MANIFEST, Dataset
from data_prep.errors import InputError
from data_prep.options import SynthOptions
from data_prep.prepare import prepare
from data_prep.storage import Location, PathLike
from data_prep.synth import synth
from hclbr_dist.cluster.capacity import live_devices
from hclbr_dist.cluster.connection import lasting, on_a_cluster
from hclbr_dist.cluster.isolation import apart_from_caller
from hclbr_dist.cluster.launch import RayLauncher, require_shared
from hclbr_dist.config import Config
from hclbr_dist.graph.inference import Inference
from hclbr_dist.sharding.team import Team
from hclbr_dist.tracking.wandb_run import check_login
from hclbr_dist.training.defaults import settle
from hclbr_dist.training.stepper import untrained

TOLERANCE = 1e-3
COLLECTIVES_SECONDS, PLAN_SECONDS = 60, 300
Outcome = tuple[str, bool, str]


def _trial_run(dataset: Dataset, config: Config, team: Team) -> tuple[float, float, bool]:
    """The loss of ten steps and of ten more, and whether inference then gives finite vectors."""
    shard, tables, stepper = untrained(dataset, config, team)
    before, after = (
        stepper.run(range(first, first + 10), first * stepper.pairs_per_step, 0.05)["total"] for first in (0, 10)
    )
    with team.deadline(PLAN_SECONDS):
        return before, after, all(team.gather(bool(Inference(shard, tables, config).bundles().isfinite().all())))


def gradient_error(dataset: Dataset, config: Config, team: Team) -> float:
    """How far one step's loss and gradient are from those of a lone CPU worker which averages the same batches."""
    _, tables, stepper = untrained(dataset, config, team)
    step = next(stepper.planned(range(1), 0))
    loss = sum(team.gather(float(stepper.differentiate(step)["total"])))

    _, lone_tables, lone = untrained(dataset, replace(config, plan="full", tables="replicated"), Team())
    expected = torch.zeros(())
    for drawn in team.gather(step.batch.drawn()):
        loss -= float(lone.differentiate(lone.planner.plan(lone.batches.assemble(*drawn), 0, 0))["total"])
        expected = expected + lone_tables.dense_gradient(None) / team.size
        lone_tables.update(None, 1, rate=0.0, decay=0.0)
    own_nodes = tables.ownership.nodes_of(np.arange(tables.ownership.row_count, dtype=np.int32))
    error = (tables.dense_gradient(step.ticket).cpu() - expected[own_nodes]).abs().max() / expected.abs().max()
    # NumPy's maximum keeps a NaN, where Python's may drop it.
    return float(np.max([abs(loss) / team.size, *team.gather(float(error))]))


def collectives_work(team: Team) -> bool:
    ranks = torch.arange(team.size, dtype=torch.float32, device=team.device)
    total, swapped = ranks.clone(), torch.empty_like(ranks)
    dist.all_reduce(total)
    sent = ranks * team.size + team.rank
    swapped[team.rank] = sent[team.rank]
    team.swap(dict(enumerate(sent.split(1))), dict(enumerate(swapped.split(1))), of_rows=True)
    return all(
        team.gather(torch.equal(total, ranks * team.size) and torch.equal(swapped, team.rank * team.size + ranks))
    )


def _checks(dataset: Dataset, config: Config, team: Team) -> list[Outcome]:
    import ray

    nodes = len(set(team.gather(ray.get_runtime_context().get_node_id())))
    with team.deadline(COLLECTIVES_SECONDS):
        outcomes = [("Collectives", collectives_work(team), f"{team.size} {team.device.type} workers, nodes: {nodes}")]
    try:
        require_shared([dataset.location / MANIFEST], team)
        (dataset.location / f"rank-{team.rank}").write_json(team.rank)
        team.gather(None)
        require_shared([dataset.location / f"rank-{rank}" for rank in (0, team.size - 1)], team)
    except InputError as error:
        return [*outcomes, ("Shared storage", False, str(error))]
    outcomes.append(("Shared storage", True, f"every worker reads and writes {dataset.location.parent}"))
    for plan, tables in (("full", "replicated"), ("sampled", "sharded")):
        layout = Config.of(config.values() | {"plan": plan, "tables": tables})
        with team.deadline(PLAN_SECONDS):
            gap = gradient_error(dataset, layout, team)
        before, after, finite = _trial_run(dataset, layout, team)
        found = f"gradients within {gap:.0e} of one worker's; the loss went from {before:.2f} to {after:.2f}"
        outcomes.append((f"plan={plan} tables={tables}", gap < TOLERANCE and after < before and finite, found))
    return outcomes + ([("W&B", *check_login(config.wandb_mode))] if team.leads else [])


def check(storage: PathLike, **settings: Any) -> list[Outcome]:
    """Each check's name, whether it passed, and what it found. `storage` is where runs will be kept."""
    folder = lasting(storage, "STORAGE") / f"hclbr-check-{uuid.uuid4().hex[:8]}"
    config = Config.of({"fanouts": [2**31 - 1], "precision": "float32", "batch_size": 64, "max_failures": 0} | settings)
    return apart_from_caller(partial(_check, folder, config))


def _check(folder: Location, config: Config) -> list[Outcome]:
    try:
        with RayLauncher() as launcher, tempfile.TemporaryDirectory(prefix="hclbr-") as scratch:
            placed = launcher.place(config)
            if config.workers is None and on_a_cluster():
                placed = launcher.place(replace(config, workers=max(placed.workers, live_devices(placed.device))))
            dataset = prepare(synth(scratch, SynthOptions(max(400, 20 * placed.workers), 200, 300)), folder)
            config = placed.applied_to(settle(config, dataset, placed.workers))
            return launcher.run(partial(_checks, dataset, config), config)
    finally:
        folder.remove()
