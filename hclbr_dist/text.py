"""Metrics as text for a terminal."""

from collections.abc import Sequence
from typing import Any

from data_prep.timeline import windows_of

SHOWN = ("recall@20", "ndcg@20", "recall@40", "ndcg@40")
# Embeddings that add less than this share of the NDCG@20 are said to add nothing.
LEAST_GAIN = 0.01


def cell_text(cell: object) -> str:
    text = f"{cell:.4f}" if isinstance(cell, float) else "" if cell is None else str(cell)
    return text if text.isprintable() else repr(text)


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[cell_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _about_split(split: dict[str, Any]) -> str:
    if not split["is_backtest"]:
        return f"Split: {split['method']}. The scored model has seen the training pairs alone."
    return f"Split: time, with {', '.join(windows_of(split))}. The tested model is refitted on all that came before."


def _about_embeddings(metrics: dict[str, Any]) -> list[str]:
    choices, method = metrics.get("choices", {}), metrics.get("served_by", {}).get("a history")
    if "embeddings" not in choices.get("history", {}) or method == "embeddings":
        return []
    if method != "reranker":
        return [f"The embeddings add nothing here: {method} validated better, and serves in their place."]
    if "embeddings" not in choices:
        return []
    with_them, without = (choices["embeddings"][name] for name in ("reranker", "reranker_without_embeddings"))
    if with_them >= (1 + LEAST_GAIN) * without:
        return []
    return [
        f"The embeddings add nothing here: validation NDCG@20 is {with_them:.4f} with them and {without:.4f} without."
    ]


def describe_metrics(metrics: dict[str, Any]) -> str:
    scored = {"validation": metrics.get("validation"), "test": metrics["test"]}
    scored |= {f"  baseline: {name}": values for name, values in metrics["baselines"].items()}
    if len(groups := metrics.get("groups", {})) > 1:
        scored |= {f"  {group['users']:,} users: {name}": group["test"] for name, group in groups.items()}
    if repeats := metrics.get("with_repeats"):
        scored |= {"test with repeat purchases": repeats["default"], "  with --allow-repeats": repeats["allow_repeats"]}
    lines = [table([["", *SHOWN], *([name, *map(values.get, SHOWN)] for name, values in scored.items() if values)])]
    lines += [_about_split(metrics["split"])] if "split" in metrics else []
    for split, users in metrics["users"].items():
        if users["sampled"]:
            margins = ", ".join(f"{name} ±{users['margin_95'][name]:.4f}" for name in SHOWN[:2])
            lines.append(f"The {split} figures are from {users['users']:,} of {users['of']:,} users (95%: {margins}).")
        if left_out := users.get("seen_pairs_left_out"):
            lines.append(f"{left_out:,} {split} pairs are left out, since a run has trained on them.")
        if absent := users.get("pairs_not_on_offer"):
            lines.append(f"{absent:,} {split} pairs are left out, since their bundles were not on offer at its start.")
    if served := metrics.get("served_by"):
        lines.append(
            "Served by " + "; ".join(f"{method} for users with {what}" for what, method in served.items()) + "."
        )
    lines += _about_embeddings(metrics)
    if curve := metrics.get("profit_curve"):
        lines += ["", table([list(curve[0]), *(list(point.values()) for point in curve)])]
    return "\n".join(lines)
