"""Training and evaluation beside CrossCBR's own code, and each phase of a step against its floor."""

import math
import statistics
from collections import Counter
from functools import partial
from typing import Any

import torch

from benchmarks.bench import Bench, Figures, Trainer, seconds
from benchmarks.crosscbr import CrossCBR
from data_prep.dataset import TESTING, Split
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.evaluation.heldout import HeldOut
from hclbr_dist.graph.steps import Step
from hclbr_dist.models.views import through_layers
from hclbr_dist.ops.blocks import Block
from hclbr_dist.ops.gradients import accumulating
from hclbr_dist.ops.memory import zeros
from hclbr_dist.store.checkpoints import Checkpoints
from hclbr_dist.tracking.phases import Phases
from hclbr_dist.training.loop import Loop
from hclbr_dist.training.stepper import Stepper

LIKE = {"Youshu": "Youshu", "NetEase-subset": "NetEase", "NetEase-shaped": "NetEase", "iFashion-shaped": "iFashion"}
# Our settings, and the peer's.
VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "edge": ({}, {}),
    "none": ({"augmentation": "none"}, {"aug_type": "OP"}),
    "message": ({"augmentation": "message"}, {"aug_type": "MD"}),
    "K=2": ({"layers": 2}, {"num_layers": 2}),
}
# CrossCBR runs a whole epoch on Youshu. Elsewhere its first steps stand for the rest.
PEER_STEPS = {"edge": 10, "none": 3, "message": 3, "K=2": 3}


def epoch(bench: Bench) -> Figures:
    """Seconds per epoch, ours and CrossCBR's."""
    ratios: dict[str, list[float]] = {variant: [] for variant in VARIANTS}
    for name, like in LIKE.items():
        dataset, loader = bench.dataset(name), 0
        peer = CrossCBR(bench.peer, dataset, like)
        for variant, (ours, theirs) in VARIANTS.items():
            peer.restart(**theirs)
            peer.epoch_seconds(0, 1)
            loaders = (
                (0, 1, 2) if variant == "edge" and name == "Youshu" else (0, 1) if variant == "edge" else (loader,)
            )
            most = None if name == "Youshu" else PEER_STEPS[variant]
            times = {count: peer.epoch_seconds(count, most) for count in loaders}
            loader = min(times, key=times.__getitem__)
            trainer = Trainer.of(dataset, features="off", **ours)
            steps = trainer.stepper.pair_count / trainer.config.batch_size
            # Whole epochs for the headline, so that redrawing the dropout is counted.
            own = steps * trainer.step_seconds(
                math.ceil(max(3 * steps * (steps < 50), steps)) if variant == "edge" else 30
            )
            ratios[variant].append(times[loader] / own)
            yield {
                "data": name,
                "variant": variant,
                "ours": own,
                "crosscbr_by_loader_workers": times,
                "ratio": ratios[variant][-1],
            }
    yield {"geometric_means": {variant: statistics.geometric_mean(values) for variant, values in ratios.items()}}


def evaluation(bench: Bench) -> Figures:
    """Full-ranking evaluation of the test split, propagation included."""
    dataset = bench.dataset("NetEase-subset")
    trainer, peer = Trainer.of(dataset), CrossCBR(bench.peer, dataset, "NetEase")
    trainer.step_seconds(100)
    test, unused = (
        HeldOut.read(dataset, TESTING, 10**9, ProcessGroup()),
        Checkpoints(dataset.location, ProcessGroup()),
    )
    loop = Loop(trainer.stepper, test, unused, Phases())
    loop.validate()
    ours, theirs = (
        seconds(loop.validate),
        {count: seconds(partial(peer.evaluate, Split.TEST, count)) for count in (0, 1)},
    )
    yield {"ours": ours, "crosscbr_by_loader_workers": theirs, "ratio": min(theirs.values()) / ours}


def time_to_accuracy(bench: Bench) -> Figures:
    """On Youshu, CrossCBR's time to its best epoch, and our whole command's."""
    peer, spent, best = CrossCBR(bench.peer, bench.dataset("Youshu"), "Youshu"), 0.0, {"ndcg@20": 0.0}
    for number in range(1, peer.conf["epochs"] + 1):
        spent += peer.epoch_seconds()
        if number % peer.conf["test_interval"] == 0:
            found: dict[str, float] = {}
            spent += seconds(lambda: found.update(peer.evaluate(Split.VALIDATION)))
            if found["ndcg@20"] > best["ndcg@20"]:
                best = {"ndcg@20": found["ndcg@20"], "epoch": number, "seconds": spent}
    yield {"crosscbr": best}
    _, metrics, measured = bench.train("Youshu", "rerank=false", "refit=false")
    reached = next((row for row in metrics["history"] if row["validation/ndcg@20"] >= best["ndcg@20"]), None)
    yield {"whole_run": measured.figures(), "validation": metrics["validation"]["ndcg@20"], "test": metrics["test"]}
    if reached:
        _, metrics, measured = bench.train("Youshu", "rerank=false", "refit=false", f"max_steps={reached['step']}")
        yield {
            "stopped_at": reached["step"],
            "run": measured.figures(),
            "ratio": best["seconds"] / measured.seconds,
            "test": metrics["test"],
        }


def _peak_rates(dtype: torch.dtype, rows: int, device: torch.device) -> tuple[float, float]:
    """The device's bytes a second through a table of this size, and its arithmetic a second."""
    side, repeats = (2048, 1) if device.type == "cpu" else (8192, 20)
    table, other = (zeros(rows, 64, device).normal_() for _ in range(2))
    square = torch.randn(side, side, dtype=dtype, device=device)
    stream = min(seconds(lambda: [table.add_(other) for _ in range(repeats)]) for _ in range(20)) / repeats
    return 3 * table.nbytes / stream, 2 * side**3 / min(seconds(lambda: square @ square) for _ in range(5))


def _views(stepper: Stepper, step: Step) -> dict[str, torch.Tensor]:
    rows, names = stepper.replica.tables(step.lookup, None), stepper.replica.model.views
    return {name: through_layers(rows, layers) for name, layers in zip(names, step.views, strict=True)}


def _edges_and_rows(stepper: Stepper, step: Step) -> tuple[int, int]:
    if blocks := [layer.block for view in step.views for layer in view if isinstance(layer.block, Block)]:
        return sum(int(b.csr.lengths.sum()) for b in blocks), sum(len(b.csr.starts) for b in blocks)
    return sum(len(graph.neighbours) for graph in stepper.shard.graphs.values()), len(stepper.replica.tables.values)


def step_against_floors(trainer: Trainer, count: int = 100) -> dict[str, Any]:
    whole, spent, (config, stepper) = trainer.step_seconds(count), Counter[str](), trainer
    replica, tables, steps = stepper.replica, stepper.replica.tables, stepper.planned(range(count), 0)
    step: list[Step] = []

    def propagation() -> torch.Tensor:
        return torch.stack([view.sum() for view in _views(stepper, step[-1]).values()]).sum(0, keepdim=True)

    def losses(views: dict[str, torch.Tensor]) -> None:
        terms = replica.model.loss_terms({name: accumulating(rows) for name, rows in views.items()}, step[-1].batch)
        torch.stack([weight * term for weight, term in terms.values()]).sum().backward()

    for number in range(count):
        times = {"batch and blocks": seconds(lambda: step.append(next(steps)))}
        times["propagation"] = seconds(partial(replica.differentiate, propagation))
        times["optimiser"] = seconds(partial(replica.update, step[-1].lookup, number + 1, 0.0, 0.0))
        fixed = {name: rows.detach().requires_grad_() for name, rows in _views(stepper, step[-1]).items()}
        spent.update(times | {"losses": seconds(partial(losses, fixed))})
        del step[:-1]
    edges, rows = _edges_and_rows(stepper, step[-1])
    users, positives = len(step[-1].batch.users.rows), len(step[-1].batch.positives.rows)
    bandwidth, arithmetic = _peak_rates(getattr(torch, str(config.precision)), len(tables.values), tables.device)
    least = {
        # An edge reads a row forward, and reads and writes one backward. Adam reads and writes four tables.
        "propagation": 256 * (3 * edges + 4 * rows) / bandwidth,
        "losses": 3 * 2 * 64 * (users**2 + positives**2 + 2 * users * config.scl_negatives) / arithmetic,
        "optimiser": 8 * tables.values.nbytes / bandwidth,
    }
    return {"step_ms": 1e3 * whole, "gb_per_s": bandwidth / 1e9, "gflops": arithmetic / 1e9} | {
        phase: {"ms": 1e3 * taken / count, "floor_ms": 1e3 * least.get(phase, 0)} for phase, taken in spent.items()
    }


def floors(bench: Bench) -> Figures:
    """Milliseconds in each phase of a step, and the least that its bytes or arithmetic allow."""
    for name in ("Youshu", "NetEase-subset"):
        yield {"data": name} | step_against_floors(Trainer.of(bench.dataset(name), features="off"))


BENCHMARKS = (epoch, evaluation, time_to_accuracy, floors)
