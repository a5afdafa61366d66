"""The sampled plan: against the catalogue's size, DGL's stock recipe, and the number of workers."""

import json
import os
import tempfile
from pathlib import Path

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


def planning(bench: Bench) -> Figures:
    """Pairs a second that one thread can sample and plan on the reference catalogue."""
    yield {"pairs_per_second": Trainer.of(bench.dataset("reference"), features="off").planned_pairs_per_second()}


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


BENCHMARKS = (step_growth, planning, stock_recipe, workers)
