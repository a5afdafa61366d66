"""`check`: a minute's test of a cluster, before a long job depends on it."""

import tempfile
import uuid
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from data_prep.dataset import KINDS, MANIFEST, Dataset
from data_prep.options import SynthOptions
from data_prep.prepare import prepare
from data_prep.synth import synth
from hclbr_common.errors import InputError
from hclbr_common.storage import Location, PathLike
from hclbr_dist.cluster.capacity import live_devices
from hclbr_dist.cluster.connection import lasting, on_a_cluster
from hclbr_dist.cluster.isolation import apart_from_caller
from hclbr_dist.cluster.launch import RayLauncher, require_shared
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.inference import Inference
from hclbr_dist.graph.steps import Step
from hclbr_dist.tracking.wandb_run import check_login
from hclbr_dist.training.defaults import settle
from hclbr_dist.training.stepper import Stepper, untrained

TOLERANCE = 1e-3
Outcome = tuple[str, bool, str]


def _trial_run(dataset: Dataset, config: Config, group: ProcessGroup) -> tuple[float, float, bool]:
    """The loss of ten steps and of ten more, and whether inference then gives finite vectors."""
    stepper = untrained(dataset, config, group)
    before, after = (stepper.run(range(at, at + 10), at * stepper.pairs_per_step, 0.05)["total"] for at in (0, 10))
    vectors = Inference(stepper.shard, stepper.replica).all_bundles()
    return before, after, all(group.all_gather(bool(vectors.isfinite().all())))


def _gradients(stepper: Stepper, step: Step) -> list[torch.Tensor]:
    """A step's loss, the gradient of this worker's rows, and that of each dense parameter."""
    loss, dense = stepper.differentiate(step)[-1], stepper.replica.model.parameters()
    found = loss, stepper.replica.tables.gradient(step.lookup), *(p * 0 if p.grad is None else p.grad for p in dense)
    return [tensor.detach().to("cpu", copy=True) for tensor in found]


def gradient_error(dataset: Dataset, config: Config, group: ProcessGroup) -> float:
    """How far one step's loss and gradients are from those of a lone CPU worker which averages the same batches."""
    stepper = untrained(dataset, config, group)
    found = _gradients(stepper, step := next(stepper.planned(range(1), 0)))
    found[0] = torch.tensor(np.mean(group.all_gather(float(found[0]))))

    lone = untrained(dataset, replace(config, plan="full", tables="replicated"), ProcessGroup())
    batches = (lone.batches.assemble(*nodes) for nodes in group.all_gather(step.drawn.picked_nodes()))
    each = [_gradients(lone, lone.steps.of(batch, 0, 0)) for batch in batches]
    expected = [torch.stack(alike).mean(0) for alike in zip(*each, strict=True)]
    expected[1] = torch.cat([expected[1][stepper.replica.tables.ownership.nodes(kind)] for kind in KINDS])
    errors = [float((a - b).abs().max() / (b.abs().max() + 1e-30)) for a, b in zip(found, expected, strict=True)]
    # NumPy's maximum keeps a NaN, where Python's may drop it.
    return float(np.max(group.all_gather(errors)))


def collectives_work(group: ProcessGroup) -> bool:
    ranks = torch.arange(group.size, dtype=torch.float32, device=group.device)
    total, swapped = ranks.clone(), torch.empty_like(ranks)
    dist.all_reduce(total)
    sent = ranks * group.size + group.rank
    swapped[group.rank] = sent[group.rank]
    group.swap(dict(enumerate(sent.split(1))), dict(enumerate(swapped.split(1))), of_rows=True)
    return all(
        group.all_gather(
            torch.equal(total, ranks * group.size) and torch.equal(swapped, group.rank * group.size + ranks)
        )
    )


def _checks(dataset: Dataset, config: Config, group: ProcessGroup) -> list[Outcome]:
    import ray

    nodes = len(set(group.all_gather(ray.get_runtime_context().get_node_id())))
    outcomes = [("Collectives", collectives_work(group), f"{group.size} {group.device.type} workers, nodes: {nodes}")]
    try:
        require_shared([dataset.location / MANIFEST], group)
        (dataset.location / f"rank-{group.rank}").write_json(group.rank)
        group.barrier()
        require_shared([dataset.location / f"rank-{rank}" for rank in (0, group.size - 1)], group)
    except InputError as error:
        return [*outcomes, ("Shared storage", False, str(error))]
    outcomes.append(("Shared storage", True, f"every worker reads and writes {dataset.location.parent}"))
    for plan, tables in (("full", "replicated"), ("sampled", "sharded")):
        layout = Config.of(config.values() | {"plan": plan, "tables": tables})
        gap = gradient_error(dataset, layout, group)
        before, after, finite = _trial_run(dataset, layout, group)
        found = f"gradients within {gap:.0e} of one worker's; the loss went from {before:.2f} to {after:.2f}"
        outcomes.append((f"plan={plan} tables={tables}", gap < TOLERANCE and after < before and finite, found))
    return outcomes + ([("W&B", *check_login(config.wandb_mode))] if group.is_leader else [])


def _watched_checks(dataset: Dataset, config: Config, group: ProcessGroup) -> list[Outcome]:
    with group.watchdog(config.stall_seconds):
        return _checks(dataset, config, group)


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
            return launcher.run(partial(_watched_checks, dataset, config), config)
    finally:
        folder.remove()
