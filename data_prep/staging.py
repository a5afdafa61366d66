"""The first stage: one source file becomes rows of text IDs and moments, with every row accounted for."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from data_prep.dataset import KINDS, Split, ends
from data_prep.reading.columns import GIVEN_SPLITS, NODE_TABLES, squeeze, tidy
from data_prep.reading.condition import Condition
from data_prep.reading.files import SourceFile
from data_prep.reading.values import (
    MONTH_FIRST,
    DateEvidence,
    as_ids,
    as_moments,
    plain,
    without_placeholders,
)
from data_prep.scratch import new_file
from data_prep.sql import database
from data_prep.storage import Location

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MOMENT_COLUMNS = ("timestamp", "available_from", "available_to")
# Contents read from order lines are staged apart, because a given bundle_item wins over them.
ORDERED_CONTENTS = "ordered_bundle_item"
_DATE_LIKE = r"(?i:date|time|(^|[\W_])(at|on|ts|dt|day|when)$)|[a-z](At|On)$"
_TRUE_WORDS = ("1", "1.0", "true", "t", "yes", "y", "x")
_RETURN_WORDS = r"^(return(ed)?|refund(ed)?|cancel(l?ed|lation)?|void(ed)?)([^a-z]|$)"


@dataclass
class Staged:
    """What one source file became."""

    origin: str
    table: str
    # The scratch files of each staged table.
    outputs: dict[str, list[Location]] = field(default_factory=lambda: defaultdict(list))
    rows: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    dates: dict[str, DateEvidence] = field(default_factory=lambda: defaultdict(DateEvidence))
    moment_range: tuple[int, int] | None = None
    # Kinds whose every ID here is typed as an integer, or is text like 7.0.
    integer_kinds: dict[str, bool] = field(default_factory=dict)
    float_text_kinds: dict[str, bool] = field(default_factory=dict)
    # Each of our columns, with the squeezed name that it had.
    columns_found: set[tuple[str, str]] = field(default_factory=set)
    filtered: bool = False
    # Columns whose names suggest a moment, in a table that was read without one.
    unread_dates: set[str] = field(default_factory=set)


def stage_file(file: SourceFile, scratch: Location) -> Staged:
    staged = Staged(str(file.location), file.columns.table)
    with ExitStack() as stack:
        # Most files need no database, and opening one takes longer than reading a small file.
        stager = _Stager(file, staged, cache(lambda: stack.enter_context(database())))
        writers: dict[tuple[str, pa.Schema], Any] = {}
        for batch in file.batches(stager.wanted):
            for table, rows in stager.stage(batch):
                if (table, rows.schema) not in writers:
                    staged.outputs[table].append(output := new_file(scratch / table))
                    writer = pa.ipc.new_file(stack.enter_context(output.create()), rows.schema)
                    writers[table, rows.schema] = stack.enter_context(writer)
                writers[table, rows.schema].write_batch(rows)
    staged.rows += len(file.blank_lines)
    staged.dropped["empty row"] += len(file.blank_lines)
    return staged


class _Stager:
    def __init__(self, file: SourceFile, staged: Staged, connect: Callable[[], "DuckDBPyConnection"]) -> None:
        self.file, self.staged, self.connect = file, staged, connect
        self.table = file.columns.table
        is_interaction = "timestamp" in file.columns.optional
        self.condition = Condition(file, connect()) if file.options.where and is_interaction else None

    def wanted(self, names: list[str]) -> list[str]:
        found = self.file.columns.require(names, self.file.location)
        self.staged.columns_found |= {(column, squeeze(names[at])) for column, at in found.items()}
        if "timestamp" in self.file.columns.optional and "timestamp" not in found:
            self.staged.unread_dates |= {name for name in names if re.search(_DATE_LIKE, name)}
        if self.table in NODE_TABLES:
            return [name for name in names if squeeze(name)]
        in_condition = set(map(squeeze, self.condition.columns if self.condition else ()))
        return [name for at, name in enumerate(names) if at in found.values() or squeeze(name) in in_condition]

    def stage(self, batch: pa.RecordBatch) -> Iterator[tuple[str, pa.RecordBatch]]:
        self.staged.rows += len(batch)
        self.keep = pa.repeat(True, len(batch))
        found = self.file.columns.find(batch.schema.names)
        raw = {column: plain(batch.column(position)) for column, position in found.items()}
        raw = self._without_repeated_header(raw, batch.schema.names, found)
        values = self._ids(raw) | self._moments(raw)

        missing = {kind: values[kind].is_null() for kind in KINDS if kind in values}
        if any(values[kind].null_count for kind in missing):
            self._drop("empty row", _all(list(missing.values())))
            if self.table == "orders":
                no_product = _all([absent for kind, absent in missing.items() if kind != "user"])
                missing = {"user": missing["user"], "item": no_product}
            for kind, absent in missing.items():
                self._drop(f"no {kind}_id", absent)
        if self.table == "orders":
            self._drop_returns(raw)
        if self.condition and (meets := self.condition.test(batch, values, self.keep)) is not None:
            self.staged.filtered = True
            self._drop("--where", pc.invert(meets))

        if self.table in NODE_TABLES:
            yield self.table, self._attributes(batch, found, raw, values).filter(self.keep)
        elif self.table == "orders":
            yield from self._order_lines(values)
        elif self.table in GIVEN_SPLITS:
            yield "user_bundle", self._edges("user_bundle", values, self.keep, GIVEN_SPLITS.index(self.table))
        else:
            yield self.table, self._edges(self.table, values, self.keep)

    def _drop(self, reason: str, rows: pa.Array) -> None:
        rows = pc.and_(self.keep, rows.fill_null(False))
        self.staged.dropped[reason] += rows.true_count
        self.keep = pc.and_not(self.keep, rows)

    def _without_repeated_header(
        self, raw: dict[str, pa.Array], names: list[str], found: dict[str, int]
    ) -> dict[str, pa.Array]:
        """Files joined end to end repeat their header."""
        required = [name for name in self.file.columns.required if name in raw]
        if self.file.format != "text":
            return raw
        repeats = _all([pc.ends_with(raw[name], names[found[name]]) for name in required[:1]])
        if not repeats.true_count:
            return raw
        # A later file may bring its byte-order mark along.
        repeats = _all([pc.equal(pc.utf8_ltrim(raw[name], "\ufeff"), names[found[name]]) for name in required])
        self._drop("repeated header", repeats)
        return {name: pc.if_else(repeats, "", column) for name, column in raw.items()}

    def _ids(self, raw: dict[str, pa.Array]) -> dict[str, pa.Array]:
        ids = {}
        integers, float_text = self.staged.integer_kinds, self.staged.float_text_kinds
        for kind in KINDS:
            if (column := raw.get(f"{kind}_id")) is None:
                continue
            ids[kind] = as_ids(column, self.file)
            if self.table == "orders" and kind == "bundle":
                ids[kind] = without_placeholders(ids[kind])
            elif self.table == "orders":
                ids[kind] = pc.if_else(pc.equal(ids[kind], "NULL"), None, ids[kind])
            if ids[kind].null_count == len(column):
                continue
            numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
            integers[kind] = integers.get(kind, True) and numeric
            if float_text.get(kind, True):
                float_text[kind] = pc.all(pc.match_substring_regex(ids[kind], r"^-?\d+\.0+$")).as_py()
        return ids

    def _moments(self, raw: dict[str, pa.Array]) -> dict[str, pa.Array]:
        moments = {}
        for name in MOMENT_COLUMNS:
            if name in raw:
                readings = as_moments(raw[name], self.file, self.staged.dates[name], self.connect)
                moments[name] = readings[0]
                if readings[1].null_count < len(readings[1]):
                    moments[name + MONTH_FIRST] = readings[1]
        if "timestamp" in moments and moments["timestamp"].null_count < len(moments["timestamp"]):
            seen = [*pc.min_max(moments["timestamp"]).as_py().values(), *(self.staged.moment_range or ())]
            self.staged.moment_range = min(seen), max(seen)
        return moments

    def _drop_returns(self, raw: dict[str, pa.Array]) -> None:
        def words(name: str) -> pa.Array:
            return pc.ascii_lower(raw[name].cast(pa.string()))

        if "quantity" in raw:
            negative_or_zero = r"^[-−(].*\d|\d-$|^0+([.,]0*)?$"
            self._drop("return", pc.match_substring_regex(words("quantity"), negative_or_zero))
        if "returned" in raw:
            self._drop("return", pc.is_in(words("returned"), pa.array(_TRUE_WORDS)))
        for name in raw.keys() & {"returned", "status", "line_type"}:
            self._drop("return", pc.match_substring_regex(words(name), _RETURN_WORDS))

    def _edges(
        self, relation: str, values: dict[str, pa.Array], keep: pa.Array, split: int = Split.TRAIN
    ) -> pa.RecordBatch:
        columns = {kind: values[kind] for kind in ends(relation)}
        if relation != "bundle_item":
            columns |= {name: column for name, column in values.items() if name.startswith("timestamp")}
        columns["split"] = pa.repeat(pa.scalar(int(split), pa.int8()), len(keep))
        rows = pa.record_batch(columns)
        return rows if keep.true_count == len(keep) else rows.filter(keep)

    def _order_lines(self, values: dict[str, pa.Array]) -> Iterator[tuple[str, pa.RecordBatch]]:
        values.setdefault("bundle", pa.nulls(len(self.keep), pa.string()))
        in_bundle = pc.and_(self.keep, values["bundle"].is_valid())
        yield "user_bundle", self._edges("user_bundle", values, in_bundle)
        yield "user_item", self._edges("user_item", values, pc.and_not(self.keep, in_bundle))
        # Any line shows what a bundle holds, even one that is dropped as a purchase.
        shows_content = pc.and_(values["bundle"].is_valid(), values["item"].is_valid())
        yield ORDERED_CONTENTS, self._edges("bundle_item", values, shows_content)

    def _attributes(
        self,
        batch: pa.RecordBatch,
        found: dict[str, int],
        raw: dict[str, pa.Array],
        values: dict[str, pa.Array],
    ) -> pa.RecordBatch:
        columns = {name: column for name, column in raw.items() if not name.endswith("_id")} | values
        for position, name in enumerate(batch.schema.names):
            if position not in found.values():
                free_name = tidy(name)
                while free_name in (*columns, "number"):
                    free_name += "_"
                columns[free_name] = plain(batch.column(position))
        for name, column in columns.items():
            if pa.types.is_string(column.type):
                columns[name] = pc.if_else(pc.equal(column, ""), None, column)
        return pa.record_batch(columns)


def _all(marks: list[pa.Array]) -> pa.Array:
    together = marks[0]
    for mark in marks[1:]:
        together = pc.and_(together, mark)
    return together
