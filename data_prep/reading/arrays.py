"""Arrow columns without their wrappings, and columns from Python's own values."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hclbr_common.errors import InputError

# What pandas, R, SQL clients, JavaScript and spreadsheets write for a missing value. "Nan" and "Na" are names.
_BRACKETED_NULLS = (
    "(null)",
    "<null>",
    "[null]",
    "(none)",
    "<none>",
    "(blank)",
    "(empty)",
    "<nil>",
    "(not set)",
    "<na>",
)
_SPREADSHEET_ERRORS = ("#n/a", "#na", "#null!", "#ref!", "#value!", "#div/0!", "#name?", "#num!")
NULL_WORDS = frozenset(
    {"", "\\N", "\\\\N", "-", "nil", "undefined", "NAN", "NaN", "nan", "-nan", "NaT", "NA", "na"}
    | {
        case(word)
        for word in ("null", "none", "n/a", "n.a.", *_BRACKETED_NULLS, *_SPREADSHEET_ERRORS)
        for case in (str.lower, str.upper, str.title)
    }
)
NO_TEXT = pa.scalar(None, pa.string())
_LOWER_NULL_WORDS = pa.array(sorted({word.lower() for word in NULL_WORDS}))


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The column in one piece, without encodings or extension types, and any text as `string`."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column.type, pa.BaseExtensionType):
        return plain(column.storage)
    if pa.types.is_dictionary(column.type):
        return plain(column.dictionary).take(column.indices)
    if pa.types.is_run_end_encoded(column.type):
        return plain(pc.run_end_decode(column))
    if pa.types.is_float16(column.type):
        return column.cast(pa.float32())
    textual = (pa.types.is_large_string, pa.types.is_string_view, pa.types.is_null)
    return column.cast(pa.string()) if any(test(column.type) for test in textual) else column


def is_number(type_: pa.DataType) -> bool:
    return pa.types.is_integer(type_) or pa.types.is_floating(type_) or pa.types.is_decimal(type_)


def is_list(type_: pa.DataType) -> bool:
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    return isinstance(type_, lists) and not pa.types.is_map(type_)


def holds(column: pa.Array, *needles: bytes) -> bool:
    """A quick look at a text column's bytes. False means that no value contains any of `needles`."""
    data = column.buffers()[2]
    return data is not None and any(map(data.to_pybytes().__contains__, needles))


def without_placeholders(text: pa.Array) -> pa.Array:
    """Text that should be dates or amounts, with NULL, N/A and the like made missing."""
    return pc.if_else(pc.is_in(pc.ascii_lower(text), _LOWER_NULL_WORDS), NO_TEXT, text)


def as_column(values: Any) -> pa.Array:
    """One value, any collection, or a NumPy, pandas, Polars or Arrow column. Mixed types become text."""
    if str(getattr(values, "dtype", "")).startswith("period"):
        values = values.array.to_timestamp()
    if hasattr(values, "__arrow_c_stream__") and not hasattr(values, "iloc"):
        return plain(pa.chunked_array(values))
    if isinstance(values, pa.Scalar):
        values = values.as_py()
    if isinstance(values, str | bytes) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        values = [values[()] if isinstance(values, np.ndarray) else values]
    elif not isinstance(values, pa.Array) and not hasattr(values, "dtype"):
        values = [one.as_py() if isinstance(one, pa.Scalar) else one for one in values]
    try:
        return plain(values if isinstance(values, pa.Array) else pa.array(values, from_pandas=True))
    except (pa.ArrowException, OverflowError, TypeError):
        return pa.array(map(_as_text, values), pa.string())


def _as_text(value: Any) -> str | None:
    if value is None or (not isinstance(value, str) and str(value) in NULL_WORDS):
        return None
    is_whole = isinstance(value, float | np.floating) and value.is_integer() and abs(float(value)) < 2**53
    return str(int(value) if is_whole else value)


def is_frame(value: Any) -> bool:
    return isinstance(value, pa.RecordBatchReader | Mapping) or hasattr(value, "columns")


def as_table(frame: Any) -> pa.Table:
    """A pandas, Polars or Arrow table, or a mapping of columns. A pandas index counts where it has a name."""
    if hasattr(frame, "iloc"):
        frame = frame if hasattr(frame, "columns") else frame.to_frame()
        levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        columns = [*((name, frame.index.get_level_values(name)) for name in levels), *frame.items()]
    elif isinstance(frame, Mapping):
        columns = list(frame.items())
    else:
        return pa.table(frame)
    arrays = [as_column(values) for _, values in columns]
    if len(set(map(len, arrays))) > 1:
        raise InputError(
            f"The columns {[name for name, _ in columns]} differ in length. Give each a value for every row."
        )
    return pa.table(arrays, names=[str(name) for name, _ in columns])
