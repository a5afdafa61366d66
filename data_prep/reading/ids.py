"""IDs, as exact text, from a column of any type."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.options import MAX_ID_BYTES
from data_prep.reading.arrays import NO_TEXT, NULL_WORDS, holds
from data_prep.reading.origin import Origin
from hclbr_common.errors import InputError

# No option or attribute table makes these an ID.
ALWAYS_MISSING = frozenset({"", "\\N"})


def as_ids(column: pa.Array, origin: Origin) -> pa.Array:
    """Null words stay, since only the caller knows which of them are real IDs."""
    ids = _as_text(column, origin)
    lengths = pc.binary_length(ids)
    bounds = pc.min_max(lengths).as_py()
    if (bounds["max"] or 0) > MAX_ID_BYTES:
        # A cell that lists several IDs is checked when it is split.
        too_long = pc.and_not(pc.greater(lengths, MAX_ID_BYTES), pc.match_substring_regex(ids, r"[|;,+/\s]"))
        refuse_long_ids(too_long, ids, origin)
    if origin.format == "text" and len(ids) and re.fullmatch(r"(?i)(grand )?totals?:?", ids[-1].as_py() or ""):
        raise InputError(
            f"{origin.place(len(ids) - 1)} looks like a row of totals. Remove it, or if it is data, move it up."
        )
    if holds(ids, b"+"):
        rounded = pc.match_substring_regex(ids, r"^\d[.,]\d+[Ee]\+\d\d$")
        origin.refuse(rounded, ids, "is an ID that a spreadsheet has rounded. Export the IDs as text.")
    return without_words(ids, ALWAYS_MISSING) if bounds["min"] == 0 or holds(ids, b"\\") else ids


def refuse_long_ids(too_long: pa.Array, ids: pa.Array, origin: Origin) -> None:
    origin.refuse(
        too_long, ids, f"is over the limit of {MAX_ID_BYTES} bytes for an ID. Check the column, or shorten it."
    )


def _as_text(column: pa.Array, origin: Origin) -> pa.Array:
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), pa.scalar(None, column.type), column)
        exact_below = 2.0 ** (np.finfo(column.type.to_pandas_dtype()).nmant + 1)
        inexact = pc.or_(pc.not_equal(pc.floor(column), column), pc.greater_equal(pc.abs(column), exact_below))
        origin.refuse(inexact, column, "is a float that cannot hold an ID exactly. Export the IDs as text.")
        column = column.cast(pa.int64())
    elif pa.types.is_decimal(column.type):
        try:
            column = column.cast(pa.decimal256(76, 0))
        except pa.ArrowInvalid:
            return pc.replace_substring_regex(column.cast(pa.string()), r"^(0)E-\d+$|(\.\d*[1-9])0*$|\.0+$", r"\1\2")
    elif pa.types.is_fixed_size_binary(column.type) and column.type.byte_width == 16:
        digits = pa.array([value and value.hex() for value in column.to_pylist()], pa.string())
        column = pc.replace_substring_regex(digits, "^(.{8})(.{4})(.{4})(.{4})", r"\1-\2-\3-\4-")
    try:
        return column.cast(pa.string())
    except pa.ArrowException as error:
        raise InputError(f"{origin}: IDs of type {column.type} are not usable. Export text.") from error


def without_words(ids: pa.Array, words: Collection[str]) -> pa.Array:
    return pc.if_else(pc.is_in(ids, pa.array(list(words), pa.string())), NO_TEXT, ids)


def null_words_in(ids: pa.Array) -> set[str]:
    # No null word ends in a digit, and most IDs do, so few need to be looked up.
    _, offsets, data = ids.buffers()
    if data is None or not data.size:
        return set()
    ends = np.frombuffer(offsets, np.int32, len(ids) + 1, 4 * ids.offset)[1:]
    last_bytes = np.frombuffer(data, np.uint8).take(ends - 1, mode="clip")
    candidates = ids.take(np.flatnonzero(last_bytes - np.uint8(ord("0")) > 9))
    # A database pads a CHAR column with spaces.
    trimmed = pc.ascii_trim_whitespace(candidates) if holds(candidates, b" ") else candidates
    return set(candidates.filter(pc.is_in(trimmed, pa.array(NULL_WORDS))).unique().to_pylist())
