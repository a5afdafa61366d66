"""A comparison as one self-contained HTML page, with no script."""

import io
from collections.abc import Callable
from html import escape
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from hclbr_common.storage import Location, PathLike
from hclbr_dist.evaluation.comparison import Comparison
from hclbr_dist.evaluation.scoring import BAND_NAMES
from hclbr_dist.serving.recommender import Recommender
from hclbr_dist.text import cell_text

EXAMPLE_USERS, EXAMPLE_LENGTH = 3, 5
_TITLE = "<title>Run comparison</title>"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h2 { font-size: 1.05em; margin: 1.6em 0 .4em } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .9em .25em 0; text-align: left;
  border-bottom: 1px solid #d8dde4; overflow-wrap: break-word; max-width: 20em }
.warning { background: #fff3d6; padding: .6em 1em } .key { margin-right: 1.4em; overflow-wrap: anywhere }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(340px, 1fr)); gap: 0 2em }
section { overflow-x: auto } .charts > div { align-self: end }
svg { width: 100%; height: auto }
"""
Series = Callable[[dict[str, Any]], dict[Any, float]]


def _colour(run: int) -> str:
    """Ten strong colours, and then their pale forms."""
    return matplotlib.colors.to_hex(matplotlib.colormaps["tab20"](2 * run % 20 + run // 10 % 2))


def _curve(key: str) -> Series:
    return lambda report: {row["epoch"]: row[key] for row in report["history"] if key in row}


def _banded(section: str, key: str) -> Series:
    return lambda report: {band: report[section][band][key] for band in BAND_NAMES if band in report[section]}


_CHARTS: tuple[tuple[str, str, Series], ...] = (
    ("Validation NDCG@20 of the embeddings", "epoch", _curve("validation/ndcg@20")),
    ("Training loss", "epoch", _curve("loss/total")),
    ("Test NDCG@20 by user activity", "training bundles of the user", _banded("by_user_activity", "ndcg@20")),
    (
        "Test pairs in the top 20, by bundle popularity",
        "training users of the bundle",
        _banded("by_bundle_popularity", "found@20"),
    ),
    ("Share of bundles in anyone's top 20", "", lambda report: {"coverage": report["coverage@20"]}),
    ("Seconds per phase", "", lambda report: report["seconds"]),
)


def _chart(series: list[dict[Any, float]], label: str) -> str:
    """Runs are told apart by colour alone, so that no text of the user's reaches the drawing."""
    figure = Figure((4.8, 3), layout="constrained")
    axes = figure.subplots()
    keys = list(dict.fromkeys(key for points in series for key in points))
    for run, points in enumerate(series):
        if label == "epoch":
            axes.plot(list(points), list(points.values()), color=_colour(run), marker=".", markersize=3)
        else:
            width = 0.8 / len(series)
            places = [keys.index(key) - 0.4 + (run + 0.5) * width for key in points]
            axes.bar(places, list(points.values()), width, color=_colour(run))
            slant: dict[str, Any] = {} if label or len(keys) < 2 else {"rotation": 35, "horizontalalignment": "right"}
            axes.set_xticks(range(len(keys)), keys, **slant)
    axes.set_xlabel(label)
    axes.spines[["top", "right"]].set_visible(False)
    drawing = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(drawing, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return drawing.getvalue()[drawing.getvalue().index("<svg") :]


def _table(title: str, rows: list[list[Any]]) -> str:
    def line(row: list[Any], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell_text(cell))}</{tag}>" for cell in row) + "</tr>"

    lines = line(rows[0], "th") + "".join(line(row, "td") for row in rows[1:])
    return f"<h2>{escape(title)}</h2><section><table>{lines}</table></section>"


def _examples(comparison: Comparison) -> list[list[Any]]:
    """What each run serves to the same few users. A page gets passed around, so it shows no user's ID or history."""
    rows, users = [["example", "run", *(f"rank {rank + 1}" for rank in range(EXAMPLE_LENGTH))]], None
    for name, run in zip(comparison.names, comparison.runs, strict=True):
        catalogue = (model := Recommender(run)).catalogue
        if users is None:
            users = catalogue.ids_of("user", model.state.sample_audience(0).numbers[:EXAMPLE_USERS]).to_pylist()
        for nth, user in enumerate(users, 1):
            ids = model.recommend([user], EXAMPLE_LENGTH, ignore_availability=True, allow_unknown=True)["bundle_id"]
            numbers = catalogue.numbers("bundle", list(map(str, ids.to_pylist())))
            rows.append([str(nth), name, *catalogue.names("bundle", numbers).to_pylist()])
    return [rows[0], *sorted(rows[1:], key=lambda row: row[0])]


def _is_own(file: Location) -> bool:
    with file.open() as stream:
        return (head := stream.read(1000)).startswith(b"<!doctype html>") and _TITLE.encode() in head


def write_page(comparison: Comparison, file: PathLike) -> None:
    (page := Location.of(file)).check_replaceable("comparison", lambda: _is_own(page))
    keys = (
        f'<span class="key"><span style="color:{_colour(run)}">■</span> {escape(name)}</span>'
        for run, name in enumerate(comparison.names)
    )
    charts = (
        f"<div><h2>{escape(title)}</h2>{_chart([series(report) for report in comparison.reports], label)}</div>"
        for title, label, series in _CHARTS
    )
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"{_TITLE}<style>{_STYLE}</style><h1>Run comparison</h1>",
        *(f'<p class="warning">{escape(warning)}</p>' for warning in comparison.warnings()),
        *(_table(title, rows) for title, rows in comparison.tables().items()),
        _table("Example lists", _examples(comparison)),
        f'<h2>Charts</h2><p>{" ".join(keys)}</p><div class="charts">{"".join(charts)}</div></html>',
    ]
    with page.replace() as stream:
        stream.write("\n".join(parts).encode())
