"""Runs benchmarks one after another, printing each figure and keeping it in WORK/results.jsonl."""

import argparse
import json
import os
from pathlib import Path

from benchmarks import accuracy, commands, drills, epochs, preparing, retraining, scale, studies
from benchmarks.bench import Bench

BENCHMARKS = {
    function.__name__: function
    for module in (epochs, commands, preparing, scale, accuracy, retraining, studies, drills)
    for function in module.BENCHMARKS
}


def main() -> None:
    listing = "\n".join(f"  {name:20}{function.__doc__}" for name, function in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks", epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="which to run (default: all)")
    parser.add_argument("--data", type=Path, required=True, help="the folder of public datasets")
    parser.add_argument("--peer", type=Path, required=True, help="a checkout of github.com/mysbupt/CrossCBR")
    parser.add_argument("--work", type=Path, required=True, help="a scratch folder with 80 GB free")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark named {min(unknown)}")
    os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    bench = Bench(arguments.data.resolve(), arguments.peer.resolve(), arguments.work.resolve())
    bench.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or BENCHMARKS:
        for figures in BENCHMARKS[name](bench):
            rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
            line = json.dumps({"benchmark": name} | rounded)
            print(line, flush=True)
            with open(bench.work / "results.jsonl", "a") as results:
                print(line, file=results)


if __name__ == "__main__":
    main()
