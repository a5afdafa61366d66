"""The --where condition, tested on a file's own columns."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from data_prep.dataset import KINDS
from data_prep.reading.arrays import plain, without_placeholders
from data_prep.reading.columns import squeeze
from data_prep.reading.parts import Part
from data_prep.reading.timestamps import MICROSECONDS, MONTH_FIRST, DateEvidence
from data_prep.sql import Connection
from hclbr_common.errors import InputError


def _column_names(tree: Any) -> Iterator[str]:
    if isinstance(tree, dict):
        yield from tree.get("column_names", [])[-1:]
        tree = list(tree.values())
    for branch in tree if isinstance(tree, list) else ():
        yield from _column_names(branch)


class Condition:
    def __init__(self, file: Part, connection: Connection) -> None:
        self._file, self._connection = file, connection
        self._query = f"SELECT coalesce(({file.options.where})::BOOLEAN, false) FROM batch"
        tree = json.loads(connection.execute("SELECT json_serialize_sql(?)", [self._query]).fetchall()[0][0])
        if tree["error"] or len(tree["statements"]) != 1:
            raise InputError(f"--where is not one SQL condition ({tree.get('error_message')}). Check it.")
        self.columns, self.tests_time = set(_column_names(tree)), False

    def test(
        self, batch: pa.RecordBatch, values: dict[str, pa.Array], kept: pa.Array, dates: DateEvidence
    ) -> pa.Array | None:
        """Which rows meet the condition, or None if the file lacks one of its columns."""
        import duckdb

        available = {squeeze(name): plain(batch[name]) for name in batch.schema.names}
        available |= {f"{kind}id": values[kind] for kind in KINDS if kind in values}
        named = set(map(squeeze, self.columns))
        if "timestamp" in values:
            own_name = batch.schema.names[self._file.columns.find(batch.schema.names)["timestamp"]]
            for name in named & {"timestamp", squeeze(own_name)}:
                available[name], self.tests_time = self._timestamps(values, dates), True
        if not named <= available.keys():
            return None
        text = {name: pc.if_else(kept, available[squeeze(name)], None) for name in self.columns}
        numbers = {name: _as_numbers(column) for name, column in text.items()}
        # Text files have no types. Columns of numbers are numbers, and IDs text, unless the condition needs otherwise.
        usual = {name: (text if squeeze(name).endswith("id") else numbers)[name] for name in text}
        for columns in (usual, text, numbers):
            try:
                return self._evaluate(columns, kept)
            except duckdb.Error as error:
                cause = str(error).splitlines()[0]
        raise InputError(f"--where fails on {self._file} ({cause}). Check it.")

    def _evaluate(self, columns: dict[str, pa.Array], kept: pa.Array) -> pa.Array:
        # The extra column gives the table its length when the condition names none.
        self._connection.register("batch", pa.table(columns | {" kept": kept}))
        return self._connection.sql(self._query).to_arrow_table().column(0).combine_chunks()

    def _timestamps(self, values: dict[str, pa.Array], dates: DateEvidence) -> pa.Array:
        other, order = values.get("timestamp" + MONTH_FIRST), self._file.options.date_order
        if other is not None and not order:
            raise InputError(f"--where needs the order of dates in {self._file}. Pass --date-order.")
        reading = dates.reading("timestamp", order)
        timestamps = reading.apply(values["timestamp"], other)
        return pc.divide(timestamps, float(MICROSECONDS)) if reading.is_counter else timestamps.cast(pa.timestamp("us"))


def _as_numbers(column: pa.Array) -> pa.Array:
    """The column as numbers, if every value is one."""
    for number_type in (pa.int64(), pa.float64()) if pa.types.is_string(column.type) else ():
        try:
            return without_placeholders(column).cast(number_type)
        except pa.ArrowInvalid:
            continue
    return column
