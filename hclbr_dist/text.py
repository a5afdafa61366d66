"""Metrics as text for a terminal."""

from collections.abc import Sequence
from typing import Any

SHOWN = ("recall@20", "ndcg@20", "recall@40", "ndcg@40")


def cell_text(cell: object) -> str:
    text = f"{cell:.4f}" if isinstance(cell, float) else "" if cell is None else str(cell)
    return text if text.isprintable() else repr(text)


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[cell_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def describe_metrics(metrics: dict[str, Any]) -> str:
    scored = {"validation": metrics.get("validation"), "test": metrics["test"]}
    scored |= {f"  baseline: {name}": values for name, values in metrics["baselines"].items()}
    if len(groups := metrics.get("groups", {})) > 1:
        scored |= {f"  {group['users']:,} users: {name}": group["test"] for name, group in groups.items()}
    lines = [table([["", *SHOWN], *([name, *map(values.get, SHOWN)] for name, values in scored.items() if values)])]
    for split, users in metrics["users"].items():
        if users["sampled"]:
            margins = ", ".join(f"{name} ±{users['margin_95'][name]:.4f}" for name in SHOWN[:2])
            lines.append(f"The {split} figures are from {users['users']:,} of {users['of']:,} users (95%: {margins}).")
        if left_out := users.get("seen_pairs_left_out"):
            lines.append(f"{left_out:,} {split} pairs are left out, since a run has trained on them.")
    if served := metrics.get("served_by"):
        lines.append(
            "Served by " + "; ".join(f"{method} for users with {what}" for what, method in served.items()) + "."
        )
    if curve := metrics.get("profit_curve"):
        lines += ["", table([list(curve[0]), *(list(point.values()) for point in curve)])]
    return "\n".join(lines)
