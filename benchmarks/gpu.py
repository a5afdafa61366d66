"""Checks and times the GPU path in one go. It needs no Ray, W&B or network.

With --rehearse it runs the same code on a CPU in Triton's interpreter, on tiny catalogues. Those timings mean nothing.
"""

import math
import os
import subprocess
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

import hclbr_dist as api
from benchmarks import bench as shared
from benchmarks.bench import Bench, Figures, Trainer, command_line, seconds
from benchmarks.crosscbr import CrossCBR
from benchmarks.epochs import LIKE
from benchmarks.rehearsal import as_a_gpu
from benchmarks.scale import against_stock_recipe
from data_prep.dataset import TRAINING, Split
from hclbr_common.tasks import core_count
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.evaluation.heldout import HeldOut
from hclbr_dist.graph.shards import Shard
from hclbr_dist.models.views import light_gcn
from hclbr_dist.ops import torch_topk
from hclbr_dist.ops.aggregate import aggregate
from hclbr_dist.ops.blocks import Block
from hclbr_dist.ops.csr import CSR, offsets_of
from hclbr_dist.ops.edges import DeviceBlock
from hclbr_dist.ops.memory import to_device, upload
from hclbr_dist.ops.topk import top_k
from hclbr_dist.store.checkpoints import Checkpoints
from hclbr_dist.tracking.phases import Phases
from hclbr_dist.training.loop import Loop

CATALOGUES = ("Youshu", "NetEase-shaped", "iFashion-shaped")
# The peers compute in float32, and read no attributes.
EQUAL = {"precision": "float32", "features": "off"}
PEER_DROPOUT = dict.fromkeys(("item_level_ratio", "bundle_level_ratio", "bundle_agg_ratio"), Config().dropout)
REHEARSAL_SHAPE = (300, 200, 300, 4000, 3000, 1000)


def _steps(bench: Bench, count: int) -> int:
    return count if bench.device == "cuda" else 7


def _trainer(bench: Bench, name: str, **settings: Any) -> Trainer:
    small = {} if bench.device == "cuda" else {"batch_size": 64, "planners": 1}
    return Trainer.of(bench.dataset(name), bench.group, **EQUAL | small | settings, threads=core_count())


def _median_ms(work: Callable[[], object], repeats: int = 9) -> float:
    work()
    return 1e3 * float(np.median([seconds(work) for _ in range(repeats)]))


def checks(bench: Bench) -> Figures:
    """The tests of the code that a GPU runs."""
    marks = "gpu" if bench.device == "cuda" else "not gpu"
    files = [f"tests/test_{name}.py" for name in ("devices", "ops", "content", "planners")]
    command = [sys.executable, "-m", "pytest", "-q", f"--numprocesses={min(core_count(), 8)}", "-m", marks, *files]
    subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
    yield {"passed": marks}


def epoch(bench: Bench) -> Figures:
    """Seconds an epoch, with and without CUDA graphs, and CrossCBR's at each loader setting. Then a test's seconds."""
    for name in CATALOGUES:
        peer = CrossCBR(bench.peer, dataset := bench.dataset(name), LIKE[name], bench.device)
        peer.restart(**PEER_DROPOUT)
        peer.epoch_seconds(0, 2)
        loaders = sorted({min(count, core_count()) for count in (0, 10)})
        # With no loader workers there is no start-up to spread, so twenty steps stand for the epoch.
        theirs = {count: peer.epoch_seconds(count, None if count else 20) for count in loaders}
        ours = {}
        for cuda_graphs, fewest in ((False, 50), (True, 500)):
            trainer = _trainer(bench, name, cuda_graphs=cuda_graphs)
            steps = trainer.stepper.pair_count / trainer.config.batch_size
            ours[cuda_graphs] = steps * trainer.step_seconds(_steps(bench, fewest), _steps(bench, 30))
        figures = {"data": name, "steps": math.ceil(steps), "ours": ours[True], "without_graphs": ours[False]}
        yield figures | {"crosscbr_by_loader_workers": theirs, "ratio": min(theirs.values()) / ours[True]}

        test = HeldOut.read(dataset, Split.TEST, 10**9, ProcessGroup())
        loop = Loop(trainer.stepper, test, Checkpoints(dataset.location, ProcessGroup()), Phases())
        own, peers = _median_ms(loop.validate, 3) / 1e3, seconds(lambda: peer.evaluate(Split.TEST, loaders[-1]))
        yield {"data": name, "evaluation": own, "crosscbr": peers, "ratio": peers / own}


def accuracy(bench: Bench) -> Figures:
    """Youshu's test metrics for each seed, to set beside the CPU's in docs/benchmarks.md."""
    settings = {"device": bench.device, "workers": 1, "rerank": False, "refit": False, "wandb_mode": "disabled"}
    settings |= {} if bench.device == "cuda" else {"max_steps": 2, "batch_size": 64}
    for seed in range(3):
        report = api.train(bench.dataset("Youshu").location, bench.fresh("accuracy"), seed=seed, **settings)
        yield {"seed": seed, "test": report["test"], "steps": report["steps"], "seconds": report["seconds"]}


def _in_segments(csr: CSR, weights: np.ndarray, length: int, device: torch.device) -> Callable[[Any], torch.Tensor]:
    """embedding_bag gives a row one thread for each column, so a hub's row is summed in parts."""
    firsts = offsets_of(counts := -(-csr.lengths // length))
    parts = np.arange(firsts[-1], dtype=np.int32)
    starts = np.repeat(csr.starts, counts) + length * (parts - np.repeat(firsts[:-1], counts))
    columns, offsets, values, *rest = (upload(own, device) for own in (csr.values, starts, weights, parts, firsts[:-1]))

    def sums(source: torch.Tensor) -> torch.Tensor:
        partial_sums = F.embedding_bag(columns, source, offsets, mode="sum", per_sample_weights=values)
        return F.embedding_bag(rest[0], partial_sums, rest[1], mode="sum")

    return sums


def aggregation(bench: Bench) -> Figures:
    """Milliseconds for one sum over the whole user-item graph, by each method."""
    device, hop, repeats = bench.group.device, light_gcn("user_item", [1], False), range(_steps(bench, 20))
    for name in CATALOGUES:
        graph = Shard(bench.dataset(name), TRAINING, ProcessGroup(), set(hop.relations)).graph("user_item")
        scale, count = hop.column_scale(graph.degrees), len(graph.degrees)
        source, weights = torch.randn(count, 64, device=device), scale[graph.neighbours]
        offsets, columns, values = (upload(part, device) for part in (graph.offsets, graph.neighbours, weights))
        matrix = torch.sparse_csr_tensor(offsets, columns, values, size=(count, count), check_invariants=False)
        block = to_device(DeviceBlock.of(Block(graph.csr, column_scale=scale)), device)
        methods = {"Triton": lambda rows: aggregate(block, rows), "sparse CSR": lambda rows: matrix @ rows}
        methods |= {f"embedding_bag by {n}": _in_segments(graph.csr, weights, n, device) for n in (32, 128, 512, 2**30)}
        times = {}
        for method, sums in methods.items():
            torch.testing.assert_close(sums(source), matrix @ source, rtol=1e-3, atol=1e-3)
            times[method] = _median_ms(lambda: [sums(source) for _ in repeats], 3) / len(repeats)
        yield {"data": name, "edges": len(weights), "largest_degree": int(graph.degrees.max()), "ms": times}


def _profile(trainer: Trainer, steps: int) -> dict[str, Any]:
    whole, spent = trainer.step_seconds(steps, steps), Counter[str]()
    with torch.profiler.profile() as profiler:
        trainer.stepper.run(range(count := min(steps, 10)), 0, 0.0)
    kernels = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    for event in kernels:
        spent[event.name if event.name.startswith(("_", "Memcpy H")) else "torch"] += event.device_time / count / 1e3
    planning = trainer.config.batch_size / trainer.planned_pairs_per_second(steps)
    return {"step_ms": 1e3 * whole, "planning_ms": 1e3 * planning, "kernels": len(kernels) / count, "ms": dict(spent)}


def profile(bench: Bench) -> Figures:
    """Milliseconds in a step, in the host's planning of it, and in each kernel."""
    for name in CATALOGUES:
        yield {"data": name} | _profile(_trainer(bench, name), _steps(bench, 200))


def sampled(bench: Bench) -> Figures:
    """Pairs a second on 10M users: with default settings, and beside DGL's stock recipe, which drops nothing."""
    steps, defaults = _steps(bench, 1000), {"precision": "bfloat16", "features": "auto"}
    trainer = _trainer(bench, "reference", plan="sampled", **defaults if bench.device == "cuda" else {})
    with trainer.stepper:
        yield {"with_defaults": trainer.config.batch_size / trainer.step_seconds(steps, steps // 7)}
    trainer = _trainer(bench, "reference", plan="sampled", augmentation="none")
    yield against_stock_recipe(bench.dataset("reference"), trainer, steps)


def top_20(bench: Bench) -> Figures:
    """Users a second for the exact top 20 of the reference catalogue's bundles, with 20 hidden from each."""
    bundle_count = shared.SHAPES["reference"][1]
    user_count, rng = bundle_count // 10, np.random.default_rng(0)
    users, bundles = torch.randn(user_count, 128), torch.randn(bundle_count, 128, device=bench.device)
    hidden = np.sort(rng.integers(bundle_count, size=(user_count, 20), dtype=np.int32))
    known = CSR.from_lengths(np.full(user_count, 20), hidden.ravel())
    for method, runs_from in (("best runs first", 0), ("all scores", math.inf)):
        with mock.patch.object(torch_topk, "RUNS_FROM", runs_from):
            milliseconds = _median_ms(lambda: top_k(users, bundles, 20, known), 3)
        yield {"method": method, "users_per_second": 1e3 * user_count / milliseconds}


def main() -> int:
    named = {f.__name__: f for f in (checks, epoch, accuracy, aggregation, top_20, sampled, profile)}
    parser = command_line("python -m benchmarks.gpu", named)
    parser.add_argument("--rehearse", action="store_true", help="try this script out on a CPU")
    arguments = parser.parse_args()
    if arguments.rehearse:
        as_a_gpu()
        shared.SHAPES.update(dict.fromkeys([*shared.SHAPES, "Youshu"], REHEARSAL_SHAPE))
    elif not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    work = arguments.work.resolve() / ("rehearsal" if arguments.rehearse else "")
    bench = Bench(arguments.data.resolve(), arguments.peer.resolve(), work, "cpu" if arguments.rehearse else "cuda")
    card = "none" if arguments.rehearse else torch.cuda.get_device_name()
    bench.record("machine", {"card": card, "cores": os.cpu_count(), "torch": torch.__version__})
    failed = []
    for name in arguments.names or named:
        # One failure must not cost the other figures.
        try:
            for figures in named[name](bench):
                bench.record(name, figures)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    bench.record("failed", {"names": failed})
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
