"""Cells of an ID column that may hold several IDs, such as `a|b` or `[1, 2]`, and what they show."""

import re
from collections import Counter
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from data_prep.options import MAX_ID_BYTES
from data_prep.reading.arrays import holds
from data_prep.reading.origin import Origin
from hclbr_common.errors import InputError

CELLS_SAMPLED = 5000
BRACKETS = "[]"
# The rare ones are looked for among bundles' items only, since paths and codes hold them too.
SEPARATORS, RARE_SEPARATORS = "|;,\n\t", "+/"
_BRACKETED = re.compile(r"\[.*\]|[({].*,.*[)}]", re.DOTALL)
_LIST_LITERAL = re.compile(r"""\[\s*(["'].*["']|[\d\s,]*)\s*\]""", re.DOTALL)
# Names hold spaces too, so a space counts only between codes.
_SPACED_CODES = r"^\S*\d\S*( +\S*\d\S*)+$"


@dataclass
class JoinedCells:
    """A sample of a column's cells that hold a separator or a bracket."""

    rows: int = 0
    joined_rows: int = 0
    sample: list[str] = field(default_factory=list)
    # The first that would be too long for one ID.
    too_long: str | None = None

    def note(self, ids: pa.Array, origin: Origin, separator: str | None, rare_separators: str) -> None:
        self.rows += len(ids) - ids.null_count
        marks = [mark for mark in (*SEPARATORS, "[", separator, *rare_separators) if mark]
        if not holds(ids, b" ", *(mark.encode() for mark in marks)):
            return
        self.too_long = self.too_long or origin.first(pc.greater(pc.binary_length(ids), MAX_ID_BYTES), ids)
        pattern = "|".join([*map(re.escape, marks), _SPACED_CODES])
        joined = ids.filter(pc.match_substring_regex(ids, pattern))
        self.merge(JoinedCells(0, len(joined), joined[:CELLS_SAMPLED].unique().to_pylist()))

    def merge(self, other: "JoinedCells") -> None:
        self.rows, self.joined_rows = self.rows + other.rows, self.joined_rows + other.joined_rows
        self.sample = list(dict.fromkeys(self.sample + other.sample))[:CELLS_SAMPLED]
        self.too_long = self.too_long or other.too_long

    @property
    def are_common(self) -> bool:
        return 2 * self.joined_rows >= self.rows


def are_bracketed(cells: list[str], are_common: bool) -> bool:
    bracketed = [cell for cell in cells if _BRACKETED.fullmatch(cell)]
    if 2 * len(bracketed) < len(cells):
        return False
    # A title such as [REC] is no list, and nor is a column of codes such as [A12].
    return all(map(_LIST_LITERAL.fullmatch, bracketed)) or (are_common and any(" " in c or "," in c for c in bracketed))


@dataclass
class Delimited:
    """Some cells, read as lists with their commonest separator."""

    separator: str
    lists: dict[str, list[str]]

    @classmethod
    def of(cls, cells: list[str]) -> "Delimited":
        counts = Counter({mark: sum(mark in cell for cell in cells) for mark in SEPARATORS + RARE_SEPARATORS})
        separator, count = counts.most_common(1)[0]
        separator = separator if 2 * count >= len(cells) else " "
        lists = {cell: [part.strip() for part in cell.split(separator) if part.strip()] for cell in cells}
        return cls(separator, {cell: parts for cell, parts in lists.items() if separator in cell and parts})

    def are_lists(self, known: set[str], are_common: bool, one_row_each: bool, are_items: bool, origin: str) -> bool:
        """`known` are the cells that another table has as IDs, and the parts that any table has."""
        firsts = {parts[0] for parts in self.lists.values()}
        others = {part for parts in self.lists.values() for part in parts[1:]} or firsts
        if not firsts:
            return False
        known_whole = 2 * len(known & self.lists.keys()) >= len(self.lists)
        known_apart = all(2 * len(known & parts) >= len(parts) for parts in (firsts, others))
        # A bundle may be named after its items, so only other tables can show that such a cell is a list.
        if known_apart or not are_items:
            return known_apart and (are_items or not known_whole)
        # The fields of a compound ID, such as SKU|RED, are always as many, and keep to their own places.
        varied = len(set(map(len, self.lists.values()))) > 1 or not are_common
        interchangeable = 3 * len(firsts & others) >= len(firsts)
        if known_whole and not (one_row_each and interchangeable):
            return False
        is_prose = any(" " in part for part in firsts | others)
        if are_common and (
            (interchangeable and (varied or one_row_each)) or (one_row_each and varied and not is_prose)
        ):
            return True
        if self.separator in RARE_SEPARATORS:
            return False
        if (are_common and (one_row_each or interchangeable)) or (one_row_each and self.separator in "|;"):
            raise InputError(
                f"{origin}: {next(iter(self.lists))[:60]!r} may be one ID or several. "
                f"Pass --list-separator '{self.separator}' to split such cells, or --literal-ids to keep them."
            )
        return False
