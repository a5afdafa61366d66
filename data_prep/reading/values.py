"""IDs, moments and amounts, from however a file spells them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.errors import InputError
from data_prep.options import MAX_ID_BYTES
from data_prep.reading.files import SourceFile, holds
from data_prep.sql import database

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MICROSECONDS = 10**6
DAY = 86_400 * MICROSECONDS
SPREADSHEET_DAYS = range(20_000 * MICROSECONDS, 80_000 * MICROSECONDS)
_SPREADSHEET_DAY_OF_1970 = 25_569
# Ends the name of the column that holds a moment's other reading.
MONTH_FIRST = " month first"
NO_VALUE_WORDS = ("", "\\n", "null", "none", "nan", "nat", "na", "n/a", "#n/a", "-")
_NO_TEXT = pa.scalar(None, pa.string())


def plain(column: pa.Array) -> pa.Array:
    """The column without dictionary or extension wrapping, and any text as `string`."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.storage
    textual = (pa.types.is_large_string, pa.types.is_string_view, pa.types.is_null)
    return column.cast(pa.string()) if any(test(column.type) for test in textual) else column


def without_placeholders(text: pa.Array) -> pa.Array:
    """Text with NULL, N/A and the like made missing."""
    return pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array(NO_VALUE_WORDS)), _NO_TEXT, text)


def as_ids(column: pa.Array, file: SourceFile) -> pa.Array:
    """IDs as text, exactly as given. A missing one is null."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), pa.scalar(None, column.type), column)
        exact_below = 2.0 ** (np.finfo(column.type.to_pandas_dtype()).nmant + 1)
        inexact = pc.or_(pc.not_equal(pc.floor(column), column), pc.greater_equal(pc.abs(column), exact_below))
        file.refuse(inexact, column, "is a float that cannot hold an ID exactly. Export the IDs as text.")
        column = column.cast(pa.int64())
    elif pa.types.is_fixed_size_binary(column.type) and column.type.byte_width == 16:
        digits = pa.array([value and value.hex() for value in column.to_pylist()], pa.string())
        column = pc.replace_substring_regex(digits, "^(.{8})(.{4})(.{4})(.{4})", r"\1-\2-\3-\4-")
    try:
        ids = column.cast(pa.string())
    except pa.ArrowException as error:
        raise InputError(f"{file.location}: IDs of type {column.type} are not usable. Export text.") from error
    lengths = pc.binary_length(ids)
    bounds = pc.min_max(lengths).as_py()
    if (bounds["max"] or 0) > MAX_ID_BYTES:
        problem = f"is over the limit of {MAX_ID_BYTES} bytes for an ID. Check the column, or shorten it."
        file.refuse(pc.greater(lengths, MAX_ID_BYTES), ids, problem)
    if file.format == "text" and len(ids) and re.fullmatch(r"(?i)(grand )?totals?:?", ids[-1].as_py() or ""):
        raise InputError(
            f"{file.place(len(ids) - 1)} looks like a row of totals. Remove it, or if it is data, move it up."
        )
    if holds(ids, b"+"):
        rounded = pc.match_substring_regex(ids, r"^\d[.,]\d+[Ee]\+\d\d$")
        file.refuse(rounded, ids, "is an ID that a spreadsheet has rounded. Export the IDs as text.")
    if bounds["min"] == 0 or holds(ids, b"\\"):
        ids = pc.if_else(pc.is_in(ids, pa.array(["", "\\N"])), _NO_TEXT, ids)
    return ids


def _formats(*dates: str) -> str:
    clocks = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S %z")
    return str([date + clock for date in dates for clock in clocks])


_NAMED_MONTHS = [
    order.format(month=month, year=year)
    for year in ("%y", "%Y")
    for month in ("%b", "%B")
    for order in ("%d {month} {year}", "%d-{month}-{year}", "{month} %d {year}", "%a %d {month} {year}")
]
_NUMERIC_DATE = r"regexp_matches(text, '^\d\d?[-/.]\d\d?[-/.]\d')"
_WORDS = r"regexp_replace(replace(text, ',', ''), ' (GMT|UTC)$', '')"
_SLASHED = rf"regexp_replace({_WORDS}, '^(\d+)[-.](\d+)[-.]', '\1/\2/')"
_IMPOSSIBLE = -(2**62)
_READ_MOMENTS = rf"""
SELECT CASE
    WHEN regexp_matches(text, '^\d{{4}}[-/.]\d\d?[-/.]') THEN coalesce(
        epoch_us(TRY_CAST(text AS TIMESTAMPTZ)),
        epoch_us(try_strptime({_SLASHED}, {_formats("%Y/%m/%d")})))
    WHEN {_NUMERIC_DATE} THEN epoch_us(try_strptime({_SLASHED}, {_formats("%d/%m/%y", "%d/%m/%Y")}))
    ELSE epoch_us(try_strptime({_WORDS}, {_formats(*_NAMED_MONTHS, "%A %B %d %Y", "%Y%m%dT%H%M%S")}))
  END,
  CASE WHEN {_NUMERIC_DATE} AND NOT regexp_matches(text, '^\d+\.') THEN
    coalesce(epoch_us(try_strptime({_SLASHED}, {_formats("%m/%d/%y", "%m/%d/%Y")})), {_IMPOSSIBLE})
  END
FROM batch
"""


@dataclass
class DateEvidence:
    """What a column's dates show about their order. Each field is the first row that shows it."""

    only_day_first: str | None = None
    only_month_first: str | None = None
    either: str | None = None

    def merge(self, other: "DateEvidence") -> None:
        for name, seen in vars(other).items():
            setattr(self, name, getattr(self, name) or seen)

    def is_month_first(self, order: str | None) -> bool:
        if self.only_day_first and self.only_month_first:
            raise InputError(
                f"{self.only_day_first} has the day first, but {self.only_month_first} has the month first. "
                "Write the dates as 2024-02-01."
            )
        if against := {"dmy": self.only_month_first, "mdy": self.only_day_first, "ymd": self.either}.get(order or ""):
            raise InputError(f"{against} does not fit --date-order {order}. Check the option.")
        if self.either and not (order or self.only_day_first or self.only_month_first):
            raise InputError(f"{self.either} may have the day or the month first. Pass --date-order dmy or mdy.")
        return order == "mdy" or self.only_month_first is not None


def _from_numbers(numbers: pa.Array) -> pa.Array:
    """Unix times in any unit, or dates written as 20240201 or 20240201093000."""
    if pa.types.is_floating(numbers.type):
        numbers = pc.if_else(pc.is_finite(numbers), numbers, pa.scalar(None, numbers.type))
    values = numbers.fill_null(0).to_numpy()
    size = np.abs(values)
    moments = np.where(size < 1e11, values * MICROSECONDS, values * 1000)
    if size.max(initial=0) >= 1e14:
        moments = np.select([size < 1e14, size < 1e17], [moments, values], values // 1000)
    moments = moments.astype(np.int64) if values.dtype.kind == "i" else np.rint(moments).astype(np.int64)
    for scale, spelling in ((1, "%Y%m%d"), (10**6, "%Y%m%d%H%M%S")):
        rows = np.flatnonzero((values >= 19700101 * scale) & (values < 21000000 * scale))
        if len(rows):
            digits = pa.array(values[rows].astype(np.int64)).cast(pa.string())
            dates = pc.strptime(digits, spelling, "us", error_is_null=True).cast(pa.int64())
            moments[rows] = pc.coalesce(dates, pa.array(moments[rows])).to_numpy()
    return pa.array(moments, mask=numbers.is_null().to_numpy(zero_copy_only=False))


def _from_text(text: pa.Array, connection: "DuckDBPyConnection") -> tuple[pa.Array, pa.Array]:
    """Each value read day first, and month first where that is another reading."""
    connection.register("batch", pa.table({"text": text}))
    table = connection.sql(_READ_MOMENTS).to_arrow_table()
    is_number = pc.match_substring_regex(text, r"^-?\d+([.,]\d+)?([eE]\+?\d\d?)?$")
    numbers = pc.replace_substring(pc.if_else(is_number, text, _NO_TEXT), ",", ".").cast(pa.float64())
    day_first = pc.coalesce(_from_numbers(numbers), table.column(0).combine_chunks())
    return day_first, table.column(1).combine_chunks()


def as_moments(
    column: pa.Array, file: SourceFile, evidence: DateEvidence, connect: Callable[[], "DuckDBPyConnection"]
) -> tuple[pa.Array, pa.Array]:
    """Microseconds since 1970 in UTC, read day first; and read month first, where that can differ."""
    no_other_reading = pa.nulls(len(column), pa.int64())
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        zone = getattr(column.type, "tz", None)
        return column.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64()), no_other_reading
    if pa.types.is_integer(column.type):
        return _from_numbers(column.cast(pa.int64())), no_other_reading
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        return _from_numbers(column.cast(pa.float64())), no_other_reading
    if not pa.types.is_string(column.type):
        raise InputError(f"{file.location}: {column.type} is not a type for dates. Check --column timestamp.")
    text = without_placeholders(column)
    # Arrow reads the usual spellings many times faster, but all or nothing, so try a few values first.
    for usual in (pa.int64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
        try:
            text[:8].cast(usual)
            return as_moments(text.cast(usual), file, evidence, connect)
        except pa.ArrowInvalid:
            continue

    if file.options.date_order == "ymd":
        text = pc.replace_substring_regex(text, r"^(\d\d[-/.]\d\d?[-/.]\d\d?\b)", r"20\1")
    elif not file.options.date_order:
        # With dashes, the year comes first about as often as last.
        short = pc.match_substring_regex(text, r"^\d\d-\d\d-\d\d\b")
        file.refuse(short, text, "may have the year first or last. Pass --date-order ymd, dmy or mdy.")
    day_first, month_first = _from_text(text, connect())
    not_month_first = pc.equal(month_first, _IMPOSSIBLE).fill_null(False)
    month_first = pc.if_else(not_month_first, None, month_first)
    unread = pc.and_(text.is_valid(), pc.coalesce(day_first, month_first).is_null())
    file.refuse(unread, text, "is not a date or a Unix time. Write it as 2024-02-01 09:30:00.")

    def first(marked: pa.Array) -> str | None:
        row = pc.index(marked, True).as_py()
        return f"{file.place(row)}: {text[row].as_py()!r}" if row >= 0 else None

    only_month_first = pc.and_(day_first.is_null(), month_first.is_valid())
    differ = pc.not_equal(day_first, month_first)
    evidence.merge(DateEvidence(first(not_month_first), first(only_month_first), first(differ)))
    return day_first, month_first


def from_spreadsheet_days(moments: pa.Array) -> pa.Array:
    """Read again, as a spreadsheet's day numbers, those moments that were read as a few thousand seconds."""
    counted = pc.if_else(
        pc.and_(pc.greater_equal(moments, SPREADSHEET_DAYS.start), pc.less(moments, SPREADSHEET_DAYS.stop)),
        moments,
        None,
    )
    seconds = pc.round(pc.multiply(counted, 86_400 / MICROSECONDS)).cast(pa.int64())
    return pc.coalesce(pc.subtract(pc.multiply(seconds, MICROSECONDS), _SPREADSHEET_DAY_OF_1970 * DAY), moments)


def parse_moment(text: str, option: str) -> int:
    """A moment given on the command line."""
    with database() as connection:
        moment, other = (reading[0].as_py() for reading in _from_text(pa.array([text]), connection))
    if moment is None or other not in (None, _IMPOSSIBLE, moment):
        raise InputError(f"{option} {text} is not a clear date. Write it as 2024-02-01.")
    return moment


_AMOUNT_STYLES = {
    ".": re.compile(r"-?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?([eE][-+]?\d+)?"),
    ",": re.compile(r"-?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?"),
}


def as_amounts(column: pa.Array, place: str) -> pa.Array:
    """A whole column of prices or the like, with its decimal mark told from all its values."""
    if not pa.types.is_string(column.type):
        return column.cast(pa.float64())
    encoded = without_placeholders(column).dictionary_encode()
    given = encoded.dictionary.to_pylist()
    bare = [re.sub(r"[\s'’$€£¥₹+]|^[A-Z]{3}|[A-Z]{3}$", "", text).replace("−", "-") for text in given]
    bare = [re.sub(r"^\((.*)\)$|^(.*)-$", r"-\1\2", text) for text in bare]
    misfits = {
        mark: [at for at, text in enumerate(bare) if not (style.fullmatch(text) and re.search(r"\d", text))]
        for mark, style in _AMOUNT_STYLES.items()
    }
    if all(misfits.values()):
        example = given[min(misfits.values(), key=len)[0]]
        raise InputError(f"{place}: {example!r} is not a number like the others. Write it as 1234.5.")
    if not any(misfits.values()) and (unclear := [text for text in bare if "," in text]):
        raise InputError(f"{place}: the comma in {unclear[0]!r} may mark decimals or thousands. Write 1234.5.")
    thousands = "." if misfits["."] else ","
    amounts = [float(text.replace(thousands, "").replace(",", ".")) for text in bare]
    return pa.array(amounts, pa.float64()).take(encoded.indices)
