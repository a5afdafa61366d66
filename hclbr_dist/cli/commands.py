"""One function for each command: arguments in, one library call, result out."""

import json
import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import hclbr_dist as api
from data_prep.options import PrepareOptions, SynthOptions
from hclbr_dist.cli.arguments import given_options
from hclbr_dist.config import Config, RecommendOptions, read_settings, read_yaml
from hclbr_dist.text import describe_metrics, table


def _settings(arguments: Namespace) -> dict[str, Any]:
    settings = read_settings(arguments.config, arguments.settings)
    # A misspelling is reported before torch loads.
    Config.of(settings)
    return settings


@contextmanager
def _tasks(arguments: Namespace, source: str, target: str, name: str, gpus: int = 0) -> Iterator[dict[str, Any]]:
    """The argument that makes a job's tasks run on Ray."""
    if not arguments.as_job:
        yield {}
        return
    from hclbr_common.storage import Location
    from hclbr_dist.cluster.connection import connected, lasting
    from hclbr_dist.cluster.tasks import marked, on_ray

    with connected(), marked(lasting(target, name)) as marker:
        yield {"run_tasks": on_ray([Location.of(source), marker], gpus)}


def synth(arguments: Namespace) -> None:
    print(f"Wrote {api.synth(arguments.source, SynthOptions(**given_options(arguments, SynthOptions)))}")


def download(arguments: Namespace) -> None:
    mirror = {"mirror": arguments.mirror} if arguments.mirror else {}
    print(f"Wrote {api.download(arguments.name, arguments.source, **mirror)}")


def prepare(arguments: Namespace) -> None:
    from data_prep.summary import describe

    options = PrepareOptions(**given_options(arguments, PrepareOptions))
    with _tasks(arguments, arguments.source, arguments.dataset, "DATASET") as tasks:
        print(describe(api.prepare(arguments.source, arguments.dataset, options, **tasks).manifest))


def train(arguments: Namespace) -> None:
    settings = _settings(arguments)
    print(describe_metrics(api.train(arguments.dataset, arguments.run, always_ray=arguments.as_job, **settings)))


def evaluate(arguments: Namespace) -> None:
    report = api.evaluate(arguments.run, arguments.dataset, arguments.profit_curve)
    print(json.dumps(report, indent=2) if arguments.json else describe_metrics(report))


def recommend(arguments: Namespace) -> None:
    from hclbr_common.storage import Location

    given = given_options(arguments, RecommendOptions)
    given |= {name: list(map(Location.of, given[name])) for name in given.keys() & {"allow", "exclude"}}
    options = RecommendOptions(**given)
    with _tasks(arguments, arguments.run, arguments.out, "OUT", int(options.device == "cuda")) as tasks:
        summary = api.recommend(arguments.run, arguments.out, arguments.user, arguments.users, options, **tasks)
    found = summary.get("recall@20_of_exact")
    search = f", with an index that finds {found:.1%} of the exact top 20" if found is not None else ""
    print(f"Wrote {summary['rows']:,} rows for {summary['users']:,} users to {arguments.out}{search}")
    removed = f"; availability removed {summary['unavailable']:,}" * bool(summary["unavailable"])
    print(f"{summary['on_offer']:,} {options.products}s were on offer{removed}")


def export(arguments: Namespace) -> None:
    print(f"Wrote users.parquet and bundles.parquet in {api.export(arguments.run, arguments.out)}")


def compare(arguments: Namespace) -> int:
    comparison = api.compare(arguments.runs, arguments.dataset)
    print(comparison)
    if arguments.html:
        from hclbr_dist.tracking.page import write_page

        write_page(comparison, arguments.html)
    worse = comparison.worse() if arguments.fail_if_worse else []
    for name in worse:
        print(f"{name} is worse than {comparison.names[0]}.")
    return int(bool(worse))


def sweep(arguments: Namespace) -> None:
    settings, grid = _settings(arguments), read_yaml(arguments.grid) if arguments.grid else None
    trials = api.sweep(arguments.dataset, arguments.out, grid, arguments.trials, **settings)
    print(table([list(trials[0]), *(list(trial.values()) for trial in trials)]))
    print(f"Train the winner with --config {arguments.out}/best.yaml")


def check(arguments: Namespace) -> int:
    outcomes = api.check(arguments.storage, **_settings(arguments))
    print(table([["ok" if passed else "FAILED", name, found] for name, passed, found in outcomes]))
    return int(not all(passed for _, passed, _ in outcomes))


def demo(arguments: Namespace) -> None:
    from hclbr_common.storage import Location
    from hclbr_dist.cluster.connection import lasting

    storage = os.environ.get("HCLBR_STORAGE", tempfile.gettempdir())
    folder = lasting(arguments.folder or Location.of(storage) / time.strftime("hclbr-demo-%Y%m%d-%H%M%S"), "--folder")
    print(f"This is the demo, on a synthetic catalogue. Its RUN is {folder / 'run'}", flush=True)
    api.prepare(api.synth(folder / "source"), folder / "dataset")
    settings = {"epochs": 30} | _settings(arguments)
    print(describe_metrics(api.train(folder / "dataset", folder / "run", always_ray=arguments.as_job, **settings)))
    rows = api.Recommender.load(folder / "run").recommend(["u1", "u2", "a new visitor"], k=3)
    print("\n" + table([rows.column_names, *(list(row.values()) for row in rows.to_pylist())]))
