"""Checks and times the GPU path in one go. It needs no Ray, W&B or network.

With --rehearse it runs the same code on a CPU with the kernels off, on small catalogues. Those timings mean nothing.
"""

import math
import os
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import hclbr_dist as api
from benchmarks import bench as shared
from benchmarks.bench import Bench, Figures, Trainer, command_line, seconds
from benchmarks.crosscbr import CrossCBR
from benchmarks.epochs import LIKE, step_against_floors
from benchmarks.scale import against_stock_recipe
from data_prep.dataset import TRAINING
from hclbr_common.tasks import core_count
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph import steps as graph_steps
from hclbr_dist.graph.shards import Shard
from hclbr_dist.models.views import light_gcn
from hclbr_dist.ops import blocks, memory
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.topk import top_k

CATALOGUES = ("Youshu", "NetEase-shaped", "iFashion-shaped")
# The peers compute in float32, and read no attributes.
EQUAL = {"precision": "float32", "features": "off"}
PEER_DROPOUT = dict.fromkeys(("item_level_ratio", "bundle_level_ratio", "bundle_agg_ratio"), Config().dropout)
REHEARSAL_SHAPE = (3000, 2000, 3000, 20_000, 40_000, 10_000)


def _median_ms(work: Callable[[], object], repeats: int = 9) -> float:
    work()
    return 1e3 * float(np.median([seconds(work) for _ in range(repeats)]))


def checks(bench: Bench) -> Figures:
    """The tests of the code that a GPU runs."""
    marks = "gpu" if bench.device == "cuda" else "not gpu"
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, "tests/test_devices.py", "tests/test_ops.py"]
    subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
    yield {"passed": marks}


def _epoch_seconds(bench: Bench, name: str, cuda_graphs: bool) -> float:
    trainer = Trainer.of(bench.dataset(name), bench.group, **EQUAL, cuda_graphs=cuda_graphs)
    steps = trainer.stepper.pair_count / trainer.config.batch_size
    return steps * trainer.step_seconds(math.ceil(max(steps, 50)))


def epoch(bench: Bench) -> Figures:
    """Seconds an epoch, and CrossCBR's at each loader setting."""
    for name in CATALOGUES:
        peer = CrossCBR(bench.peer, bench.dataset(name), LIKE[name], bench.device)
        peer.restart(**PEER_DROPOUT)
        peer.epoch_seconds(0, 2)
        loaders = sorted({min(count, core_count()) for count in (0, 4, 10)})
        # With no loader workers there is no start-up to spread, so twenty steps stand for the epoch.
        theirs = {count: peer.epoch_seconds(count, None if count else 20) for count in loaders}
        ours = _epoch_seconds(bench, name, cuda_graphs=False)
        yield {"data": name, "ours": ours, "crosscbr_by_loader_workers": theirs, "ratio": min(theirs.values()) / ours}


def graphed_epoch(bench: Bench) -> Figures:
    """Seconds an epoch with cuda_graphs=true. It comes last, since a failed capture may spoil the process."""
    for name in CATALOGUES:
        yield {"data": name, "ours": _epoch_seconds(bench, name, cuda_graphs=True)}


def accuracy(bench: Bench) -> Figures:
    """Youshu's test metrics for each seed, to set beside the CPU's in docs/benchmarks.md."""
    settings = {"device": bench.device, "workers": 1, "rerank": False, "refit": False, "wandb_mode": "disabled"}
    settings |= {} if bench.device == "cuda" else {"max_steps": 5}
    for seed in range(3):
        report = api.train(bench.dataset("Youshu").location, bench.fresh("accuracy"), seed=seed, **settings)
        yield {"seed": seed, "test": report["test"], "steps": report["steps"], "seconds": report["seconds"]}


def aggregation(bench: Bench) -> Figures:
    """Milliseconds for one sum over a whole graph, by each method. Ours is segments of SEGMENT."""
    device, hop = bench.group.device, light_gcn("user_item", [1], False)
    for name in CATALOGUES:
        graph = Shard(bench.dataset(name), TRAINING, ProcessGroup(), set(hop.relations)).graph("user_item")
        weights, count = hop.column_scale(graph.degrees[graph.neighbours]), len(graph.degrees)
        source, times = torch.randn(count, 64, device=device), {}
        for segment in (32, 128, 512, len(weights)):
            with mock.patch.object(blocks, "SEGMENT", segment):
                bags = blocks.Bags.on(device, graph.csr, weights)
            times[f"segments of {segment}"] = _median_ms(lambda: bags(source))
        offsets, columns, values = (memory.upload(part, device) for part in (graph.offsets, graph.neighbours, weights))
        matrix = torch.sparse_csr_tensor(offsets, columns, values, size=(count, count), check_invariants=False)
        times["sparse CSR"] = _median_ms(lambda: matrix @ source)
        yield {"data": name, "edges": len(weights), "largest_degree": int(graph.degrees.max()), "ms": times}


def floors(bench: Bench) -> Figures:
    """Milliseconds in each phase of a step without a CUDA graph, and the least that the card allows."""
    for name in CATALOGUES:
        yield {"data": name} | step_against_floors(Trainer.of(bench.dataset(name), bench.group, features="off"))


def sampled(bench: Bench) -> Figures:
    """Pairs a second on 10M users: ours, what the host's planning alone allows, and DGL's stock recipe."""
    dataset = bench.dataset("reference")
    trainer = Trainer.of(dataset, bench.group, plan="sampled", features="off")
    yield {"planning_alone": trainer.planned_pairs_per_second()}
    yield against_stock_recipe(dataset, trainer)


def top_20(bench: Bench) -> Figures:
    """Users a second for the exact top 20 of the reference catalogue's bundles, with 20 hidden from each."""
    bundle_count = shared.SHAPES["reference"][1]
    user_count, rng = bundle_count // 10, np.random.default_rng(0)
    users, bundles = torch.randn(user_count, 128), torch.randn(bundle_count, 128, device=bench.device)
    hidden = np.sort(rng.integers(bundle_count, size=(user_count, 20), dtype=np.int32))
    known = CSR.from_lengths(np.full(user_count, 20), hidden.ravel())
    yield {"users_per_second": 1e3 * user_count / _median_ms(lambda: top_k(users, bundles, 20, known), 3)}


def main() -> int:
    named = {f.__name__: f for f in (checks, epoch, accuracy, aggregation, floors, top_20, sampled, graphed_epoch)}
    parser = command_line("python -m benchmarks.gpu", named)
    parser.add_argument("--rehearse", action="store_true", help="try this script out on a CPU")
    arguments = parser.parse_args()
    if arguments.rehearse:
        memory.KERNEL_DEVICES, graph_steps.WHOLE_GRAPH_DEVICES = (), ("cpu",)
        shared.SHAPES.update(dict.fromkeys(shared.SHAPES, REHEARSAL_SHAPE))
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
