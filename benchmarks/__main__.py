"""Runs benchmarks one after another, printing each figure and keeping it in WORK/results.jsonl."""

import os

from benchmarks import (
    accuracy,
    budget,
    commands,
    drills,
    echo,
    epochs,
    models,
    preparing,
    retraining,
    safety,
    scale,
    shops,
    studies,
)
from benchmarks.bench import Bench, command_line

BENCHMARKS = {
    function.__name__: function
    for module in (
        epochs,
        commands,
        preparing,
        scale,
        accuracy,
        shops,
        models,
        echo,
        budget,
        retraining,
        studies,
        drills,
        safety,
    )
    for function in module.BENCHMARKS
}


def main() -> None:
    arguments = command_line("python -m benchmarks", BENCHMARKS).parse_args()
    os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    bench = Bench(arguments.data.resolve(), arguments.peer.resolve(), arguments.work.resolve())
    for name in arguments.names or BENCHMARKS:
        for figures in BENCHMARKS[name](bench):
            bench.record(name, figures)


if __name__ == "__main__":
    main()
