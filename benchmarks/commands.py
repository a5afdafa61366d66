"""Each command's time and memory as a user runs it, on a small input and on the reference catalogue."""

import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import hclbr_dist as api
from benchmarks.bench import SHAPES, Bench, Figures, Measured, Trainer, hclbr, peak_disk, seconds, size_arguments
from data_prep.dataset import Dataset


def _answer_ms(run: Path, users: list[str]) -> dict[str, float]:
    recommender = api.Recommender.load(run)
    recommender.recommend(users[0])
    times = sorted(1e3 * seconds(partial(recommender.recommend, user)) for user in users[1:])
    return {"median_ms": statistics.median(times), "p99_ms": times[int(0.99 * len(times))]}


def _after_training(bench: Bench, name: str, run: Path) -> Figures:
    yield {"evaluate --dataset": hclbr("evaluate", run, "--dataset", bench.dataset(name).location).figures()}
    yield {"export": hclbr("export", run, bench.fresh("vectors")).figures()}
    yield {"compare --html": hclbr("compare", run, run, "--html", bench.work / "page.html").figures()}


def small(bench: Bench) -> Figures:
    """Every command on Youshu, and one user's answer on NetEase-subset."""
    yield {"--help": min(hclbr("--help").seconds for _ in range(5))}
    yield {"synth": hclbr("synth", bench.fresh("source")).figures()}
    yield {"prepare": hclbr("prepare", bench.source("Youshu"), bench.fresh("dataset")).figures()}
    run, metrics, measured = bench.train("Youshu")
    yield {"train": measured.figures(), "phases": metrics["seconds"]}
    yield {"recommend": hclbr("recommend", run, bench.fresh("out")).figures()}
    yield from _after_training(bench, "Youshu", run)
    run, metrics, _ = bench.train("NetEase-subset", "max_steps=200", "refit=false")
    yield {"one user": _answer_ms(run, list(map(str, range(500)))), "served_by": metrics["served_by"]["a history"]}


def first_use(bench: Bench) -> Figures:
    """Training on Youshu when no kernel has been compiled yet."""
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=empty):
        yield {"rerank=false refit=false": bench.train("Youshu", "rerank=false", "refit=false")[2].figures()}


def reference(bench: Bench) -> Figures:
    """Ten million users: synth, prepare, an epoch on two workers, and the commands that read the run."""
    source = bench.work / "sources" / "reference"
    yield {"synth": hclbr("synth", source, *size_arguments("reference")).figures()}
    yield {"prepare": hclbr("prepare", source, bench.work / "datasets" / "reference").figures()}
    run, metrics, measured = bench.train("reference", "workers=2", "epochs=1", "features=off")
    kept = ("steps", "seconds", "test", "baselines", "users", "choices")
    yield {"train": measured.figures()} | {key: metrics[key] for key in kept}
    yield from _after_training(bench, "reference", run)


def serve_reference(bench: Bench) -> Figures:
    """Recommendations for 100,000 users, and the index beside exact search, on the run that `reference` left."""
    run = bench.work / "runs" / "reference-workers=2-epochs=1"
    users, excluded, out = bench.work / "users.txt", bench.work / "excluded.txt", bench.fresh("out")
    users.write_text("".join(f"u{number}\n" for number in range(0, 10**7, 100)))
    excluded.write_text("".join(f"b{number}\n" for number in range(0, 10**6, 10)))
    yield {"first answer": hclbr("recommend", run, bench.fresh("one"), "--user", "u1").figures()}
    measured = hclbr("recommend", run, out, "--users", users, "--exclude", excluded)
    yield {"recommend": measured.figures(), "users_per_second": 10**5 / measured.seconds} | json.loads(
        (out / "_summary.json").read_text()
    )

    recommender = api.Recommender.load(run)
    audience = recommender.state.known_users(np.arange(50_000, 52_000))
    times, found = {}, {}
    for search in ("exact", "index"):
        started = time.perf_counter()
        finder = recommender.pool(api.RecommendOptions(search=search), 0)
        finder.nearest(audience.vectors[:8], 20, audience.hidden.take(slice(8)))
        ready = time.perf_counter()
        found[search] = finder.nearest(audience.vectors, 20, audience.hidden)[0]
        times[search] = {
            "setting_up": ready - started,
            "users_per_second": len(audience) / (time.perf_counter() - ready),
        }
    yield times | {"recall": float((found["exact"][:, :, None] == found["index"][:, None]).any(2).mean())}


def bulk(bench: Bench) -> Figures:
    """Seconds to recommend for 100,000 users of a tenth of the reference catalogue, taking turns with release 0.1.0."""
    (users := bench.work / "users.txt").write_text("".join(f"u{number}\n" for number in range(0, 10**6, 10)))
    commands: dict[str, Callable[..., Measured]] = {
        "now": hclbr,
        "release": partial(bench.released, "-m", "hclbr_dist"),
    }
    for name, command in commands.items():
        if not (home := bench.work / f"bulk-{name}").exists():
            command("prepare", bench.source("tenth"), home / "dataset")
            command("train", home / "dataset", home / "run", "max_steps=300", "test_users=2000", "wandb_mode=disabled")
            command("recommend", home / "run", bench.fresh("out"), "--user", "u1")
    for name, command in [*commands.items()] * 2:
        measured = command(
            "recommend", run := bench.work / f"bulk-{name}" / "run", bench.fresh("out"), "--users", users
        )
        yield {
            "code": name,
            "served_by": json.loads((run / "metrics.json").read_text())["served_by"],
        } | measured.figures()


def billion(bench: Bench) -> Figures:
    """A billion edges, from synth to recommendations for 100,000 users, and a step beside the reference catalogue's."""
    shutil.rmtree(home := bench.work / "billion", ignore_errors=True)
    source, dataset, run, users = (home / name for name in ("source", "dataset", "run", "users.txt"))
    home.mkdir(parents=True)
    users.write_text("".join(f"u{number}\n" for number in range(0, SHAPES["1B"][0], 200)))
    for command, *arguments in (
        ("synth", source, *size_arguments("1B")),
        ("prepare", source, dataset),
        ("train", dataset, run, "max_steps=2000"),
        ("recommend", run, home / "lists", "--users", users),
    ):
        with peak_disk(home, "**/*", 1.0) as disk:
            figures = hclbr(command, *arguments).figures()
        yield {str(command): figures, "disk_gb": disk["bytes"] / 1e9}
        if command == "prepare":
            shutil.rmtree(source)
    metrics = json.loads((run / "metrics.json").read_text())
    yield {key: metrics[key] for key in ("seconds", "test", "baselines", "users")}
    shutil.rmtree(run)
    datasets = {"reference": bench.dataset("reference"), "1B": Dataset.open(dataset)}
    times = {name: 1e3 * Trainer.of(own, features="off").step_seconds(300, 20) for name, own in datasets.items()}
    yield {"step_ms": times, "ratio": times["1B"] / times["reference"]}


BENCHMARKS = (small, first_use, reference, serve_reference, bulk, billion)
