"""A list of IDs: a file with one on each line or in a column, a frame, or Python's own values."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.options import PrepareOptions
from data_prep.reading.arrays import as_column, as_table, is_frame, is_list, is_number, plain
from data_prep.reading.attributes import is_row_number
from data_prep.reading.columns import Columns, tidy
from data_prep.reading.files import SourceFile
from data_prep.reading.ids import as_ids
from data_prep.reading.origin import Origin
from data_prep.reading.parts import Part, SourceFrame
from hclbr_common.errors import InputError
from hclbr_common.storage import Location, PathLike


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
        columns = Columns.of(f"{kind}s", {})
        # Any other mapping is a collection of its keys.
        if not (isinstance(given, Mapping) and columns.missing(map(str, given))):
            return _read(SourceFrame(as_table(given), name, columns, PrepareOptions()), kind)
    column = _one_column(given, kind, name)
    return _typed(pa.table({f"{kind}_id": as_ids(column, Origin(name)).drop_null()}), kind, is_number(column.type))


def _one_column(given: Any, kind: str, name: str) -> pa.Array:
    """Anything else would be turned into text, and pass for an unknown ID."""
    if hasattr(given, "__array__") and not hasattr(given, "iloc") and not isinstance(given, pa.Array | pa.ChunkedArray):
        given = array.reshape(-1) if (array := np.asarray(given)).shape[1:] == (1,) else array
    given = list(given) if isinstance(given, Iterator) else given
    kinds = set(map(type, given)) if isinstance(given, list | tuple | set | frozenset) else {type(given)}
    is_matrix = isinstance(given, np.ndarray) and (given.ndim > 1 or given.dtype.names)
    holds_lists = isinstance(given, list | tuple) and any(
        hasattr(one, "__len__") and not issubclass(one, str | bytes | pa.Scalar) for one in kinds
    )
    if is_matrix or holds_lists or any(issubclass(one, os.PathLike) for one in kinds):
        raise InputError(f"{name} must be IDs, or a frame with a {kind}_id column.")
    if pa.types.is_boolean((column := as_column(given)).type):
        raise InputError(f"{name} is a mask. Give the IDs themselves.")
    return column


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
        if part.columns.missing(names):
            raise InputError(f"{part} has no {column} column among {names[:20]}. Rename the one that holds the IDs.")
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
    # One line of codes is a list. Numbers, or cells that are unlike each other, may be an ID and its details.
    cells = pa.concat_arrays([*table[column].chunks, *unnamed])
    is_bracketed = cells[0].as_py().startswith("[") and cells[-1].as_py().endswith("]")
    shapes = {re.sub(r"\d+", "#", cell) for cell in cells.to_pylist()}
    if len(table) > 1 or not (is_bracketed or (len(shapes) == 1 and shapes != {"#"})):
        raise InputError(f"{part} has several columns and no header. Name one {column}, or write one ID on each line.")
    return pa.table({column: pc.utf8_trim(cells, "[]'\"") if is_bracketed else cells})
