"""Drills for what must never go wrong: overlapping jobs, damaged files and shared use."""

import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa

import hclbr_dist as api
from benchmarks.bench import Bench, Figures
from data_prep.dataset import RELATIONS, SERVING, Dataset

COMMAND = (sys.executable, "-m", "hclbr_dist")
FLIPS_PER_FILE = 20


def _small_run(bench: Bench) -> Path:
    dataset = api.prepare(api.synth(bench.fresh("source"), api.SynthOptions(600, 400, 600)), bench.fresh("dataset"))
    api.train(dataset.location, run := bench.fresh("small"), max_steps=100, batch_size=256, wandb_mode="disabled")
    return run


def overlapping(bench: Bench) -> Figures:
    """Fifty pairs of `prepare` on one DATASET, and `train` again and again beside them."""
    sources = [str(api.synth(bench.fresh(f"source{n}"), api.SynthOptions(600, 400, 600, seed=n))) for n in (0, 1)]
    api.prepare(sources[0], place := bench.fresh("dataset"))
    rng, exits, whole, most_folders = random.Random(0), Counter[int](), 0, 0
    trainings: list[subprocess.Popen[bytes]] = []
    for _ in range(50):
        if not trainings or trainings[-1].poll() is not None:
            settings = ("max_steps=300", "threads=1", "wandb_mode=disabled")
            command = [*COMMAND, "train", str(place), str(bench.fresh("beside")), *settings]
            trainings.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        jobs = []
        for source in sources:
            command = [*COMMAND, "prepare", source, str(place)]
            jobs.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
            time.sleep(rng.random())
        exits.update(job.wait() for job in jobs)
        dataset = Dataset.open(place)
        read = (len(c["source"]) for r in RELATIONS for c in dataset.edge_chunks(r, range(600), SERVING))
        whole += sum(read) == sum(map(dataset.edge_count, RELATIONS))
        most_folders = max(most_folders, len(list(place.glob("data-*"))))
    trained = Counter(job.wait() for job in trainings)
    yield {"whole": whole, "prepare_exits": exits, "train_exits": trained, "most_generations": most_folders}


def bit_flips(bench: Bench) -> Figures:
    """One bit at a time, twenty times in each file of a RUN."""
    run, rng, outcomes = _small_run(bench), random.Random(0), Counter[str]()

    def answers() -> list[pa.Table]:
        (model := api.Recommender.load(run)).add_bundles({"new": ["i1", "i2"]})
        return [model.recommend([f"u{n}" for n in range(30)], explain=True), model.recommend_new(items=["i1"])]

    expected, files = answers(), [file for file in sorted(run.rglob("*")) if file.is_file()]
    for file in files:
        content = file.read_bytes()
        for flip in range(FLIPS_PER_FILE):
            # Every other one is in the header.
            bit, flipped = rng.randrange(8 * (min(len(content), 128) if flip % 2 else len(content))), bytearray(content)
            flipped[bit // 8] ^= 1 << bit % 8
            file.write_bytes(flipped)
            try:
                outcomes["same lists" if answers() == expected else "other lists"] += 1
            except api.InputError as error:
                outcomes["named" if str(file) in str(error) else "not named"] += 1
        file.write_bytes(content)
    yield {"files": len(files)} | outcomes


def shared_recommender(bench: Bench) -> Figures:
    """20,000 calls with different filters from eight threads, beside the same calls from one."""
    run = _small_run(bench)

    def call(model: api.Recommender, number: int) -> pa.Table:
        rng = np.random.default_rng(number)
        listed = [f"b{n}" for n in rng.choice(400, rng.integers(1, 400), replace=False)]
        options = {str(rng.choice(["allow", "exclude"])): listed, "search": "index" if number % 7 == 0 else "exact"}
        return model.recommend(f"u{number % 700}", 10, **options)

    shared, alone = api.Recommender.load(run), api.Recommender.load(run)
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda number: call(shared, number), range(20_000)))
    yield {"calls": len(together), "equal": sum(rows == call(alone, number) for number, rows in enumerate(together))}


BENCHMARKS = (overlapping, bit_flips, shared_recommender)
