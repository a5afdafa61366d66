"""A list of IDs: a file with one on each line or in a column, a frame, or Python's own values."""

from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from data_prep.errors import InputError
from data_prep.options import PrepareOptions
from data_prep.reading.arrays import as_column, as_table, is_frame, is_list, is_number, plain
from data_prep.reading.attributes import is_row_number
from data_prep.reading.columns import Columns, tidy
from data_prep.reading.files import SourceFile
from data_prep.reading.ids import as_ids
from data_prep.reading.origin import Origin
from data_prep.reading.parts import Part, SourceFrame
from data_prep.storage import Location, PathLike


def read_id_file(where: PathLike, kind: str) -> pa.Table:
    """The IDs in a column such as user_id, as integers if they were numbers, and any other named columns."""
    location = Location.of(where)
    if not location.is_file():
        raise InputError(f"{location} is not a file. Give one with a {kind}_id column, or one ID on each line.")
    file = SourceFile(location, Columns.of(f"{kind}s", {}), PrepareOptions(no_header=True), may_be_empty=True)
    return _read(file, kind)


def as_id_table(given: Any, kind: str, name: str) -> pa.Table:
    """The same from a frame, a collection of IDs or one ID. `name` is the argument that it came in."""
    if is_frame(given):
        return _read(SourceFrame(as_table(given), name, Columns.of(f"{kind}s", {}), PrepareOptions()), kind)
    column = as_column(given)
    return _typed(pa.table({f"{kind}_id": as_ids(column, Origin(name)).drop_null()}), kind, is_number(column.type))


def text_ids(table: pa.Table | pa.RecordBatch, kind: str) -> list[str]:
    return table[f"{kind}_id"].cast(pa.string()).to_pylist()


def _typed(table: pa.Table, kind: str, are_numbers: bool) -> pa.Table:
    with suppress(pa.ArrowInvalid):
        if are_numbers:
            return table.set_column(0, f"{kind}_id", table[0].cast(pa.int64()))
    return table


def _read(part: Part, kind: str) -> pa.Table:
    column, unnamed, are_numbers = f"{kind}_id", [], False

    def wanted(names: list[str]) -> list[str]:
        part.columns.require(names, part)
        return names

    tables = [pa.table({column: pa.array([], pa.string())})]
    for batch in part.batches(wanted):
        position = part.columns.find(batch.schema.names)[column]
        given, named = plain(batch.column(position)), {}
        for at, name in enumerate(batch.schema.names):
            if not is_row_number(name) and at != position:
                named[tidy(name)] = plain(batch.column(at))
            elif at != position and isinstance(part, SourceFile) and not part.has_header:
                unnamed.append(as_ids(batch.column(at), part).drop_null())
        if is_list(given.type):
            rows = pc.list_parent_indices(given)
            given, named = plain(given.flatten()), {name: values.take(rows) for name, values in named.items()}
        ids, are_numbers = as_ids(given, part), is_number(given.type)
        tables.append(pa.table(named | {column: ids}).filter(ids.is_valid()))
    table = pa.concat_tables(tables, promote_options="default")
    if not any(map(len, unnamed)):
        return _typed(table, kind, are_numbers)
    if len(table) > 1:
        raise InputError(f"{part} has several columns and no header. Name one {column}, or write one ID on each line.")
    cells = pa.concat_arrays([*table[column].chunks, *unnamed])
    is_bracketed = cells[0].as_py().startswith("[") and cells[-1].as_py().endswith("]")
    return pa.table({column: pc.utf8_trim(cells, "[]'\"") if is_bracketed else cells})
