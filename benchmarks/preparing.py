"""`prepare` beside release 0.1.0 and pandas, with its scratch space and the files that it opens."""

import json
import shutil
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import hclbr_dist as api
from benchmarks.bench import SHAPES, Bench, Figures, hclbr, measure, peak_disk
from hclbr_common.storage import Location

SECONDS_BETWEEN_LOOKS = 0.1


def _scratch_and_opens(source: Path, dataset: Path) -> dict[str, int]:
    """Watching costs time, so this is a run of its own."""
    found = Counter[str]()

    def counting(method: Any) -> Any:
        return lambda file: (found.update(["opens"]), method(file))[1]

    methods = {name: getattr(Location, name) for name in ("open", "create")}
    try:
        for name, method in methods.items():
            setattr(Location, name, counting(method))
        with peak_disk(dataset, "*/scratch/**/*", SECONDS_BETWEEN_LOOKS) as scratch:
            api.prepare(source, dataset)
    finally:
        for name, method in methods.items():
            setattr(Location, name, method)
    return {"opens": found["opens"], "scratch_bytes": scratch["bytes"]}


def _beside_release(bench: Bench, name: str) -> dict[str, Any]:
    source, rows = bench.source(name), sum(SHAPES[name][3:])
    watched, fingerprints = _scratch_and_opens(source, bench.fresh("dataset")), set()
    figures: dict[str, Any] = {
        "rows": name,
        "opens": watched["opens"],
        "scratch_per_row": watched["scratch_bytes"] / rows,
    }
    for who, run in (("ours", hclbr), ("released", lambda *words: bench.released("-m", "hclbr_dist", *words))):
        figures[who] = run("prepare", source, dataset := bench.fresh("dataset")).figures()
        fingerprints.add(json.loads((dataset / "manifest.json").read_text())["fingerprint"])
    ratio = figures["released"]["seconds"] / figures["ours"]["seconds"]
    return figures | {"ratio": ratio, "same_fingerprint": len(fingerprints) == 1}


def prepare(bench: Bench) -> Figures:
    """30 million rows with string IDs, beside release 0.1.0 and pandas."""
    figures = _beside_release(bench, "30M")
    pandas = measure(sys.executable, "-m", "benchmarks.pandas_prepare", bench.source("30M"), bench.fresh("pandas"))
    yield figures | {"pandas": pandas.figures()}


def prepare_large(bench: Bench) -> Figures:
    """300 million rows beside release 0.1.0."""
    yield _beside_release(bench, "300M")
    shutil.rmtree(bench.source("300M"))


BENCHMARKS = (prepare, prepare_large)
