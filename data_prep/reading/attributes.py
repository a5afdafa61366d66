"""The columns of a users, bundles or items table, in types that can be stored and compared."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.reading.arrays import is_number, plain
from data_prep.reading.columns import tidy

# The names that pandas, Polars, Dask, Spark and R give to row numbers.
_ROW_NUMBERS = re.compile(
    r"|index|idx|(index_level|level|unnamed)(_\d+)+|row(_(id|nr|number|num|names?))?|null_dask_index"
)


def is_row_number(name: str) -> bool:
    return name in ("...1", "_c0") or bool(_ROW_NUMBERS.fullmatch(tidy(name)))


def as_attribute(column: pa.Array) -> pa.Array | None:
    """None for what has no single value to compare, such as lists, maps and images."""
    type_ = column.type
    if pa.types.is_duration(type_):
        per_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[type_.unit]
        return pc.divide(column.view(pa.int64()).cast(pa.float64(), safe=False), per_second)
    if is_number(type_) and not pa.types.is_integer(type_):
        numbers = column.cast(pa.float64()) if pa.types.is_decimal(type_) else column
        return pc.if_else(pc.is_nan(numbers), None, numbers)
    if pa.types.is_timestamp(type_):
        return column.cast(pa.timestamp("us", type_.tz and "UTC"), safe=False)
    if pa.types.is_integer(type_) or pa.types.is_boolean(type_) or pa.types.is_date32(type_):
        return column
    try:
        text = column.cast(pa.string())
    except pa.ArrowException:
        return None
    return pc.if_else(pc.equal(text, ""), None, text)


def attribute_text(column: pa.Array) -> pa.Array:
    attribute = as_attribute(plain(column))
    text = pa.nulls(len(column), pa.string()) if attribute is None else attribute.cast(pa.string())
    return pc.utf8_lower(pc.utf8_trim_whitespace(text))


def attribute_numbers(column: pa.Array) -> np.ndarray:
    """NaN where a value is not a number."""
    text = attribute_text(column)
    numeric = pc.if_else(pc.match_substring_regex(text, r"^-?\d+([.,]\d+)?(e[-+]\d\d?)?$"), text, None)
    return pc.replace_substring(numeric, ",", ".").cast(pa.float64()).to_numpy(zero_copy_only=False)


def bin_edges(numbers: np.ndarray, bins: int) -> list[float]:
    """Between bins of equal count. Edges are stored, so each is a mean of many values, and no one person's."""
    ordered = np.sort(numbers[np.isfinite(numbers)])
    middles = np.clip(len(ordered) * np.arange(1, bins) // bins, 5, len(ordered) - 5) if len(ordered) >= 10 else ()
    return sorted({float(ordered[at] + (ordered[at - 5 : at + 5] - ordered[at]).mean()) for at in middles})
