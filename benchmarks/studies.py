"""The paper's studies on Youshu, on validation pairs, and the profit curve. Each draws a plot in WORK."""

import json

from matplotlib.figure import Figure

import hclbr_dist as api
from benchmarks.bench import Bench, Figures, hclbr

# Each study's labels and settings. An empty one is the default.
STUDIES = {
    "augmentation": {"none": "augmentation=none", "edge": "", "message": "augmentation=message"},
    "embedding size": {"16": "embedding_size=16", "32": "embedding_size=32", "64": "", "128": "embedding_size=128"},
    "τ": {"0.1": "temperature=0.1", "0.25": "", "0.5": "temperature=0.5"},
    "contrastive terms": {
        "neither": "ucl_weight=0 scl_weight=0",
        "SCL": "ucl_weight=0",
        "UCL": "scl_weight=0",
        "both": "",
    },
}


def studies(bench: Bench) -> Figures:
    """Augmentations, embedding size, τ, and UCL and SCL on and off. One seed."""
    changes = list(dict.fromkeys(change for study in STUDIES.values() for change in study.values()))
    trained = bench.train_all(("Youshu", "rerank=false", "refit=false", *change.split()) for change in changes)
    scores = {change: report["validation"]["ndcg@20"] for change, (_, report, _) in zip(changes, trained, strict=True)}
    figure = Figure((10, 2.6), layout="constrained")
    for axes, (name, study) in zip(figure.subplots(1, len(STUDIES), sharey=True), STUDIES.items(), strict=True):
        values = {label: scores[change] for label, change in study.items()}
        axes.scatter(list(values), list(values.values()), c=["C0" if change else "C1" for change in study.values()])
        axes.set(xlabel=name, xmargin=0.2)
        yield {"study": name} | values
    figure.axes[0].set_ylabel("validation NDCG@20")
    figure.savefig(bench.work / "studies.png", dpi=90)


def profit_curve(bench: Bench) -> Figures:
    """Expected profit against Recall@20 as β moves, on the demo's catalogue."""
    hclbr("demo", "--folder", folder := bench.fresh("demo"))
    curve = api.evaluate(folder / "run", profit_curve=True)["profit_curve"]
    figure = Figure((5, 3.2), layout="constrained")
    axes, recalls = figure.subplots(), [point["recall@20"] for point in curve]
    for key, label in (("expected_profit", "expected"), ("test_profit", "on test pairs")):
        axes.plot(recalls, [point[key] for point in curve], marker="o", label=label)
    for point in curve[::2]:
        axes.annotate(f" β={point['beta']:g}", (point["recall@20"], point["expected_profit"]))
    axes.set(xlabel="Recall@20", ylabel="profit from the next purchase", xmargin=0.15)
    axes.legend()
    figure.savefig(bench.work / "profit.png", dpi=90)
    yield from curve


def sweep(bench: Bench) -> Figures:
    """Twelve trials from the paper's grid, on Youshu."""
    measured = hclbr("sweep", bench.dataset("Youshu").location, out := bench.fresh("sweep"))
    yield measured.figures() | {"trials": json.loads((out / "trials.json").read_text())}


BENCHMARKS = (studies, profit_curve, sweep)
