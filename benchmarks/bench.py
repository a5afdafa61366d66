"""What every benchmark shares: datasets by name, and commands timed with their memory."""

import argparse
import io
import json
import shutil
import subprocess
import sys
import tarfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

import hclbr_dist as api
from data_prep.dataset import Dataset
from data_prep.options import PrepareOptions, SynthOptions
from hclbr_common.tasks import core_count
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.ops.similarity import has_fast_bfloat16
from hclbr_dist.training.defaults import settle
from hclbr_dist.training.stepper import Stepper, untrained

Figures = Iterator[dict[str, Any]]
M = 10**6
# Users, bundles, items, and then user-bundle, user-item and bundle-item rows.
SHAPES = {
    "NetEase-shaped": (18_528, 22_864, 123_628, 302_276, 1_128_065, 1_778_838),
    "iFashion-shaped": (53_897, 27_694, 42_563, 1_679_708, 2_290_645, 108_000),
    "tenth": (M, M // 10, M // 5, 4 * M, 15 * M, M),
    "43M": (2 * M, 300_000, M, 10 * M, 30 * M, 3 * M),
    "reference": (10 * M, M, 2 * M, 40 * M, 150 * M, 10 * M),
    "1B": (20 * M, 2 * M, 4 * M, 200 * M, 750 * M, 50 * M),
    "30M": (1_500_000, 150_000, 300_000, 6 * M, 22_500_000, 1_500_000),
    "300M": (15 * M, 1_500_000, 3 * M, 60 * M, 225 * M, 15 * M),
}
SECONDS_BETWEEN_LOOKS = 1.0
RELEASE = "4512157"


class Measured(NamedTuple):
    seconds: float
    # The larger of the summed PSS of all its processes, looked at each second, and any one's peak RSS.
    peak_gb: float
    output: str

    def figures(self) -> dict[str, float]:
        return {"seconds": round(self.seconds, 2), "peak_gb": round(self.peak_gb, 2)}


def measure(*command: object) -> Measured:
    """Run a command under GNU time, which counts none of this process's memory."""
    started, peak = time.perf_counter(), 0
    timed = ["/usr/bin/time", "--format=%M", *map(str, command)]
    with psutil.Popen(timed, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        while True:
            try:
                output = process.communicate(timeout=SECONDS_BETWEEN_LOOKS)[0]
                break
            except subprocess.TimeoutExpired:
                total = 0
                for child in process.children(recursive=True):
                    with suppress(psutil.Error):
                        total += child.memory_full_info().pss
                peak = max(peak, total)
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{output[-3000:]}")
    return Measured(time.perf_counter() - started, max(peak, 1024 * int(output.split()[-1])) / 1e9, output)


@contextmanager
def peak_disk(folder: Path, pattern: str, seconds_between_looks: float) -> Iterator[dict[str, int]]:
    """The most `bytes` that some files are seen to hold. A file with several names counts once."""
    found, done = {"bytes": 0}, threading.Event()

    def watch() -> None:
        while not done.wait(seconds_between_looks):
            with suppress(FileNotFoundError):
                sizes = {stat.st_ino: stat.st_size for stat in map(Path.stat, folder.glob(pattern))}
                found["bytes"] = max(found["bytes"], sum(sizes.values()))

    threading.Thread(target=watch).start()
    try:
        yield found
    finally:
        done.set()


def hclbr(*arguments: object) -> Measured:
    return measure(sys.executable, "-m", "hclbr_dist", *arguments)


def size_arguments(name: str) -> list[str]:
    flags = ("users", "bundles", "items", "user-bundle", "user-item", "bundle-item")
    return [f"--{flag}={count}" for flag, count in zip(flags, SHAPES[name], strict=True)]


@dataclass
class Bench:
    data: Path
    peer: Path
    work: Path
    device: str = "cpu"

    @property
    def group(self) -> ProcessGroup:
        return ProcessGroup(device=torch.device(self.device))

    def record(self, name: str, figures: dict[str, Any]) -> None:
        """Print some figures, and keep them in WORK/results.jsonl."""
        rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
        print(line := json.dumps({"benchmark": name} | rounded), flush=True)
        self.work.mkdir(parents=True, exist_ok=True)
        with open(self.work / "results.jsonl", "a") as results:
            print(line, file=results)

    def source(self, name: str) -> Path:
        if name not in SHAPES:
            return self.data / name
        if not (folder := self.work / "sources" / name).exists():
            api.synth(folder, SynthOptions(*SHAPES[name]))
        return folder

    def dataset(self, name: str) -> Dataset:
        if not ((folder := self.work / "datasets" / name) / "manifest.json").exists():
            # The shaped catalogues stand in for benchmarks, which are split at random.
            api.prepare(self.source(name), folder, PrepareOptions(split="random" if "shaped" in name else "auto"))
        return Dataset.open(folder)

    def released(self, *arguments: object) -> Measured:
        """Run Python on release 0.1.0's code, which is taken from this repository's history."""
        if not (folder := self.work / "release").exists():
            archive = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parent.parent)
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(folder, filter="data")
        return measure("env", f"PYTHONPATH={folder}", sys.executable, "-P", *arguments)

    def fresh(self, name: str) -> Path:
        shutil.rmtree(folder := self.work / "runs" / name, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        return folder

    def train(self, name: str, *settings: str) -> tuple[Path, dict[str, Any], Measured]:
        run = self.fresh("-".join((name, *(setting.partition("/")[0] for setting in settings))))
        measured = hclbr("train", self.dataset(name).location, run, *settings)
        return run, json.loads((run / "metrics.json").read_text()), measured

    def train_all(self, jobs: Iterable[tuple[str, ...]]) -> list[tuple[Path, dict[str, Any], Measured]]:
        """For accuracy only: one job on each core."""
        jobs = list(jobs)
        for name, *_ in jobs:
            self.dataset(name)
        with ThreadPoolExecutor(core_count()) as pool:
            return list(pool.map(lambda job: self.train(*job, "threads=1", "wandb_mode=disabled"), jobs))


class Trainer(NamedTuple):
    """The parts of the training loop, with default settings, for timing steps alone."""

    config: Config
    stepper: Stepper

    @classmethod
    def of(cls, dataset: Dataset, group: ProcessGroup | None = None, **settings: Any) -> "Trainer":
        group = group or ProcessGroup()
        precision = "bfloat16" if has_fast_bfloat16(group.device) else "float32"
        config = settle(Config.of({"precision": precision} | settings), dataset, group.size)
        return cls(config, untrained(dataset, config, group))

    def planned_pairs_per_second(self, steps: int = 100) -> float:
        """What the host's planning alone allows, however fast the device."""
        self.step_seconds(1)
        planned = self.stepper.planned(range(steps + 20), 0)
        # Planners start, and fill their queues, before the clock does.
        list(islice(planned, 20))
        return steps * self.config.batch_size / seconds(lambda: sum(1 for _ in planned))

    def step_seconds(self, steps: int, warm_up: int = 5) -> float:
        rate, per_step = self.config.learning_rate or 0.0, self.stepper.pairs_per_step
        self.stepper.run(range(warm_up), 0, rate)
        return seconds(lambda: self.stepper.run(range(warm_up, warm_up + steps), warm_up * per_step, rate)) / steps


def seconds(work: Callable[[], object]) -> float:
    """With the time that a GPU takes to finish it."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def command_line(program: str, benchmarks: Mapping[str, Callable[[Bench], Figures]]) -> argparse.ArgumentParser:
    def known(name: str) -> str:
        if name not in benchmarks:
            raise argparse.ArgumentTypeError(f"there is no benchmark named {name}")
        return name

    listing = "\n".join(f"  {name:20}{function.__doc__}" for name, function in benchmarks.items())
    parser = argparse.ArgumentParser(program, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", type=known, metavar="NAME", help="which to run (default: all)")
    parser.add_argument("--data", type=Path, required=True, help="the folder of public datasets")
    parser.add_argument("--peer", type=Path, required=True, help="a checkout of github.com/mysbupt/CrossCBR")
    parser.add_argument("--work", type=Path, required=True, help="a scratch folder")
    return parser
