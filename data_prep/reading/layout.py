"""Where a delimited file's header is, and what separates its fields."""

import csv
import re
from dataclasses import dataclass
from itertools import islice

from data_prep.options import MAX_LINE_BYTES
from data_prep.reading.columns import Columns
from hclbr_common.errors import InputError

SEPARATORS = ",\t;| "
ROWS_SEARCHED = 200
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_LOOKS_LIKE_TIME = re.compile(r"\d{8,}|\d{5}\.\d|\d+[-/.]\w+[-/.]\d+|.*[A-Za-z]{3}.* \d{4}")


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    # Lines before the first row of data.
    skip: int
    has_header: bool = True


def find_layout(head: str, columns: Columns, no_header: bool, file: object) -> Layout:
    """Read the layout from a file's first lines. A first row that could be either is refused."""
    # A space in a list of IDs is part of an ID.
    separators = SEPARATORS if len(columns.required) > 1 else SEPARATORS.strip(" ")
    if "\0" in head[:1000]:
        raise InputError(f"{file} is not text in the expected encoding. Save it as UTF-8, or pass --encoding.")
    readings = {separator: _rows(head, separator) for separator in separators}
    if not all(readings.values()):
        raise InputError(f"{file} is empty. Export it again, or remove it.")
    headers = [
        (-len(columns.find(row)), _fits(row, rows[at + 1 :]), line, -len(row), separator, at)
        for separator, rows in readings.items()
        for at, (line, row) in enumerate(rows)
        if len(row) >= len(columns.required) and not columns.missing(row)
    ]
    if headers:
        *_, separator, at = min(headers, key=lambda header: (not header[1], header[0], *header[2:4]))
        line, names = readings[separator][at]
        following = [row for _, row in readings[separator][at + 1 : at + 2]]
        if following and len(following[0]) > len(names) and not any(following[0][len(names) :]):
            names = names + [""] * (len(following[0]) - len(names))
        return Layout(separator, names, line)

    separator = max(readings, key=lambda candidate: _evenness(readings[candidate], candidate))
    rows = readings[separator]
    while len(rows) > 1 and _is_title(rows[0][1], len(columns.required)):
        rows = rows[1:]
    line, first = rows[0]
    later = [row for _, row in rows[1:]]
    wanted = len(columns.required)
    if len(first) >= wanted and (no_header or _is_data(first, wanted, later)):
        names = list(columns.required) + [""] * (len(first) - wanted)
        thirds = [row[wanted] for row in (first, *later) if len(row) > wanted and row[wanted]]
        dated = 2 * sum(bool(_LOOKS_LIKE_TIME.match(cell)) for cell in thirds) > len(thirds)
        if "timestamp" in columns.optional and len(first) > wanted and dated:
            names[wanted] = "timestamp"
        return Layout(separator, names, line - 1, has_header=False)
    missing = columns.missing(first)[0]
    raise InputError(
        f"{file}, line {line}: no {missing} column among {[cell[:40] for cell in first[:20]]}. "
        f"Name it with --column {missing}=NAME, or pass --no-header if that line is data."
    )


def _rows(head: str, separator: str) -> list[tuple[int, list[str]]]:
    """The first rows that hold anything, each with the line that it ends on."""
    csv.field_size_limit(2 * MAX_LINE_BYTES)
    reader = csv.reader((line[0] for line in _LINE.finditer(head)), delimiter=separator)
    stripped = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return list(islice(((line, row) for line, row in stripped if any(row)), ROWS_SEARCHED))


def _fits(header: list[str], later: list[tuple[int, list[str]]]) -> bool:
    return not later or len(later[0][1]) >= len(header)


def _evenness(rows: list[tuple[int, list[str]]], separator: str) -> tuple[bool, bool]:
    splits_most = sum(len(row) > 1 for _, row in rows) * 2 >= max(len(rows), 1)
    # Spaces also occur inside fields, so any other separator that works comes first.
    return splits_most, separator != " "


def _is_title(row: list[str], wanted: int) -> bool:
    filled = [cell for cell in row if cell]
    return len(filled) < wanted and any(character.isalpha() for character in filled[0])


def _is_data(first: list[str], wanted: int, later: list[list[str]]) -> bool:
    """Whether the first row's IDs hold digits, and differ from a later row's in those alone."""

    def shape(row: list[str]) -> list[str]:
        return [re.sub(r"\d+", "#", cell) for cell in row[:wanted]]

    # pandas names unnamed columns 0, 1, 2.
    if len(first) > 2 and first == list(map(str, range(len(first)))):
        return False
    return all("#" in cell for cell in shape(first)) and (not later or shape(first) in map(shape, later))
