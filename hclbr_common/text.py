"""Tables as text for a terminal."""

from collections.abc import Sequence

SHOWN = ("recall@20", "ndcg@20", "recall@40", "ndcg@40")


def cell_text(cell: object) -> str:
    text = f"{cell:.4f}" if isinstance(cell, float) else "" if cell is None else str(cell)
    return text if text.isprintable() else repr(text)


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[cell_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
