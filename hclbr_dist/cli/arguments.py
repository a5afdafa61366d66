"""The command line. Options come from the fields that declare them."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, get_origin

from data_prep.options import PrepareOptions, SynthOptions
from hclbr_common.errors import InputError
from hclbr_common.options import choices
from hclbr_dist.config import Config, RecommendOptions


def settings_rows() -> list[tuple[str, str, str]]:
    """Each setting's name, default and meaning."""
    rows = []
    for entry in fields(Config):
        default = ",".join(map(str, entry.default)) if isinstance(entry.default, tuple) else str(entry.default).lower()
        words = f" ({', '.join(choices(entry))})" if choices(entry) else ""
        rows.append((entry.name, "auto" if entry.default is None else default, entry.metadata["help"] + words))
    return rows


def _add_options(parser: argparse.ArgumentParser, options: type) -> None:
    for entry in fields(options):
        argument = {key: entry.metadata[key] for key in entry.metadata.keys() & {"help", "metavar"}}
        if words := choices(entry):
            argument.setdefault("metavar", f"{{{','.join(words)}}}")
        if entry.type is bool:
            argument["action"] = "store_true"
        elif get_origin(entry.type) is dict or "repeats" in entry.metadata:
            argument["action"] = "append"
        if entry.type is not bool and isinstance(entry.default, str | int | float):
            argument["help"] += f" (default: {entry.default})"
        parser.add_argument("--" + entry.name.replace("_", "-"), default=argparse.SUPPRESS, **argument)


def given_options(arguments: argparse.Namespace, options: type) -> dict[str, Any]:
    given = {entry.name: getattr(arguments, entry.name) for entry in fields(options) if entry.name in arguments}
    for name, values in given.items():
        if name == "where":
            given[name] = " AND ".join(f"({condition})" for condition in values) if len(values) > 1 else values[0]
        elif isinstance(values, list) and name not in ("allow", "exclude"):
            pairs = [pair.split("=", 1) if "=" in pair or name != "encoding" else ["", pair] for pair in values]
            if min(map(len, pairs)) < 2:
                raise InputError(f"--{name} takes NAME=VALUE. See --help.")
            given[name] = dict(pairs)
            for key, value in pairs:
                if given[name][key] != value:
                    raise InputError(f"--{name} gives {key or 'every table'} two values. Keep one.")
    return given


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser("hclbr", description="Train and serve bundle recommenders.")
    group = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, *places: str, settings: bool = False) -> argparse.ArgumentParser:
        listing = "settings:\n" + "\n".join(f"  {f'{key}={default}':28}{doc}" for key, default, doc in settings_rows())
        added = group.add_parser(
            name,
            help=purpose,
            description=purpose,
            epilog=listing if settings else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        for place in places:
            added.add_argument(place.lower(), metavar=place)
        if settings:
            added.add_argument("settings", nargs="*", metavar="KEY=VALUE", default=[])
            added.add_argument(
                "--config",
                metavar="FILE",
                action="append",
                default=[],
                help="settings in YAML; KEY=VALUE overrides them",
            )
        return added

    _add_options(command("synth", "write a synthetic catalogue", "SOURCE"), SynthOptions)
    download = command("download", "fetch Youshu, NetEase, iFashion or Steam", "NAME")
    download.add_argument("source", metavar="SOURCE", nargs="?", help="where to put it (default: NAME)")
    download.add_argument("--mirror", metavar="URL", help="a server with the paths of raw.githubusercontent.com")
    _add_options(command("prepare", "turn interaction logs into a dataset", "SOURCE", "DATASET"), PrepareOptions)
    command("train", "train a model, or resume one", "DATASET", "RUN", settings=True)

    evaluate = command("evaluate", "show a run's metrics, or score it on new data", "RUN")
    evaluate.add_argument("--dataset", help="score on this dataset's test pairs")
    evaluate.add_argument("--profit-curve", action="store_true", help="add profit and Recall@20 as --beta moves")
    evaluate.add_argument("--json", action="store_true", help="print every figure, as JSON")

    recommend = command("recommend", "write recommendations to .parquet, .csv, .tsv or a folder of parts", "RUN", "OUT")
    recommend.add_argument("--user", nargs="+", action="extend", metavar="ID", help="only for these users")
    recommend.add_argument("--users", metavar="FILE", action="append", help="only for the users in this file")
    _add_options(recommend, RecommendOptions)
    command("export", "write user and bundle vectors to Parquet", "RUN", "OUT")

    compare = command("compare", "compare runs with the first")
    compare.add_argument("runs", nargs="+", metavar="RUN")
    compare.add_argument("--dataset", help="score them all on this dataset's test pairs")
    compare.add_argument("--html", metavar="FILE", help="also write a page with charts")
    compare.add_argument("--fail-if-worse", action="store_true", help="exit 1 if a run is worse than the first")

    sweep = command("sweep", "search a grid of settings with Ray Tune", "DATASET", "OUT", settings=True)
    sweep.add_argument("--grid", metavar="FILE", help="YAML lists of values (default: the paper's grid)")
    sweep.add_argument("--trials", type=int, default=12, help="the most points to try (default: 12)")
    command("check", "test a cluster's devices, shared storage and W&B login", "STORAGE", settings=True)
    demo = command("demo", "prepare, train and recommend on a synthetic catalogue", settings=True)
    demo.add_argument("--folder", help="where to keep it (default: a new folder in $HCLBR_STORAGE, or a temporary one)")
    return parser, group.choices


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, commands = _parsers()
    if not argv or argv[0] not in commands:
        return parser.parse_args(argv)
    # Only a command's own parser lets KEY=VALUE stand on both sides of an option.
    return commands[argv[0]].parse_intermixed_args(argv[1:], argparse.Namespace(command=argv[0]))
