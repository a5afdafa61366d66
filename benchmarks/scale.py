"""The sampled plan: against the catalogue's size, DGL's stock recipe, and the number of workers."""

import json
import os
import statistics
import tempfile
import zlib
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing

from benchmarks.bench import Bench, Figures, Trainer, seconds
from benchmarks.dgl_stock import StockRecipe
from data_prep.dataset import Dataset
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.inference import Inference


def step_growth(bench: Bench) -> Figures:
    """A step on the reference catalogue, and on one a tenth its size."""
    times = {
        name: 1e3 * Trainer.of(bench.dataset(name), features="off").step_seconds(150, 20)
        for name in ("tenth", "reference")
    }
    yield {"step_ms": times, "ratio": times["reference"] / times["tenth"]}


RELEASED_PLANNING = """
import sys
from benchmarks.bench import Dataset, Trainer
trainer = Trainer.of(Dataset.open(sys.argv[1]))
print(sorted(trainer.planned_pairs_per_second(200) for _ in range(3))[1])
"""


def _samples(trainer: Trainer) -> int:
    """A checksum of the nodes and edges of some steps."""
    checksum = 0
    for step in trainer.stepper.planned(range(20), 0):
        for array in (step.lookup.nodes, *(layer.block.csr.values for view in step.views for layer in view)):
            checksum = zlib.crc32(np.asarray(array).data, checksum)
    return checksum


def _planning_worker(rank: int, dataset: str, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)
    group, checksums = ProcessGroup.joined(torch.device("cpu")), set()
    for planners in (1, 2):
        trainer = Trainer.of(Dataset.open(dataset), group, features="off", planners=planners)
        with trainer.stepper:
            checksums.add(tuple(group.all_gather(_samples(trainer))))
        del trainer
    Path(folder, "same").write_text(json.dumps(len(checksums) == 1))


def planning(bench: Bench) -> Figures:
    """Pairs a second that one and two planners make on the reference catalogue, beside release 0.1.0's one."""
    if not (theirs := bench.work / "datasets" / "released-reference").exists():
        bench.released("-m", "hclbr_dist", "prepare", bench.source("reference"), theirs)
    rates, checksums = {"released": float(bench.released("-c", RELEASED_PLANNING, theirs).output.split()[-2])}, set()
    for planners in (1, 2):
        trainer = Trainer.of(Dataset.open(theirs), features="off", planners=planners)
        with trainer.stepper:
            rates[str(planners)] = statistics.median(trainer.planned_pairs_per_second(300) for _ in range(3))
            checksums.add(_samples(trainer))
        del trainer
    ratios = {"one_against_released": rates["1"] / rates["released"], "two_against_one": rates["2"] / rates["1"]}
    yield {"pairs_per_second": rates, "same_samples": len(checksums) == 1} | ratios


def planning_on_workers(bench: Bench) -> Figures:
    """Whether two workers draw the same samples of the reference catalogue with one planner each and with two."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_planning_worker, (bench.dataset("reference").location.path, folder), nprocs=2)
        yield {"same_samples": json.loads(Path(folder, "same").read_text())}


def global_batch(bench: Bench) -> Figures:
    """Accuracy on a million users with default settings, as the global batch grows. One worker stands in for many."""
    sizes = (2048, 16384, 65536)
    runs = bench.train_all(("tenth", f"batch_size={size}", "refit=false") for size in sizes)
    for size, (_, report, _) in zip(sizes, runs, strict=True):
        served, embeddings = report["test"]["ndcg@20"], report["baselines"]["embeddings"]["ndcg@20"]
        yield {"global_batch": size, "served": served, "embeddings": embeddings}


def against_stock_recipe(dataset: Dataset, trainer: Trainer) -> dict[str, float]:
    ours = trainer.config.batch_size / trainer.step_seconds(150, 20)
    stock = StockRecipe(dataset, trainer.config, trainer.stepper.replica.tables.device)
    times = [seconds(stock.step) for _ in range(25)][5:]
    theirs = trainer.config.batch_size * len(times) / sum(times)
    return {"ours": ours, "stock": theirs, "ratio": ours / theirs}


def stock_recipe(bench: Bench) -> Figures:
    """Pairs a second beside DGL's stock recipe, with equal batch, fan-outs and cores."""
    yield against_stock_recipe(dataset := bench.dataset("43M"), Trainer.of(dataset, features="off"))


def _peak_bytes() -> int:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return 1024 * int(line.split()[1])


def _worker(rank: int, size: int, small: str, large: str, steps: int, folder: str) -> None:
    cores = sorted(os.sched_getaffinity(0))
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, {cores[rank % len(cores)]})
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=size, rank=rank)
    group = ProcessGroup.joined(torch.device("cpu"))
    # An idle worker is one that has loaded its libraries and kernels.
    Trainer.of(Dataset.open(small), group, plan="sampled", batch_size=8).step_seconds(1, 1)
    idle, trainer = _peak_bytes(), Trainer.of(Dataset.open(large), group, features="off")
    rate = trainer.stepper.pairs_per_step / trainer.step_seconds(steps, 10)
    figures = {"pairs_per_second": rate, "idle_gb": idle / 1e9}
    figures["gb_above_idle_in_steps"] = max(group.all_gather(_peak_bytes() - idle)) / 1e9
    Inference(trainer.stepper.shard, trainer.stepper.replica).all_bundles()
    figures["gb_above_idle_with_inference"] = max(group.all_gather(_peak_bytes() - idle)) / 1e9
    if group.is_leader:
        Path(folder, "figures.json").write_text(json.dumps(figures))
    dist.destroy_process_group()


def workers(bench: Bench) -> Figures:
    """Speed and memory of one, two and four one-core workers on the reference catalogue."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    small, large = (bench.dataset(name).location.path for name in ("Youshu", "reference"))
    for size, steps in ((1, 150), (2, 150), (4, 10)):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_worker, (size, small, large, steps, folder), nprocs=size)
            yield {"workers": size} | json.loads(Path(folder, "figures.json").read_text())


BENCHMARKS = (step_growth, planning, planning_on_workers, global_batch, stock_recipe, workers)
