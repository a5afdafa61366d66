"""Timestamps, as microseconds since 1970 in UTC, from however a column spells them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.reading.arrays import NO_TEXT, is_number, without_placeholders
from data_prep.reading.origin import Origin
from data_prep.sql import Connection, lazy_database
from data_prep.timeline import MICROSECONDS
from hclbr_common.errors import InputError

DAY = 86_400 * MICROSECONDS
# Ends the name of the column that holds a timestamp's other reading.
MONTH_FIRST = " month first"
LAST_DAY = 2_932_896 * DAY
# An event outside 1970-01-02 to 2200 is a tool's way to say that it has no date.
EVENT_DATES = range(DAY, 84_006 * DAY)
# Unix time in each unit is read from here, in 1979, up to a thousand times that, which is beyond the year 9999.
# A smaller number is a spreadsheet's day or a counter, and is carried as that many seconds until that is settled.
_FIRST_UNIX_TIME = 3 * 10**8
_SPREADSHEET_DAYS, _SPREADSHEET_DAY_OF_1970 = (25_570, 80_000), 25_569
_NO_DATE_NUMBERS = (0, -1, 1_01_01)
# The last is 9999-12-31 as a spreadsheet's day.
_FOR_EVER_NUMBERS = (9999, 999_999, 99_999_999, 2_958_465)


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
_READ_DATES = rf"""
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


@dataclass(frozen=True)
class DateReading:
    """How a column is read, once all its values have been seen."""

    month_first: bool = False
    # Its numbers only count, as days since a launch do. They keep their order and are no dates.
    is_counter: bool = False
    has_small_numbers: bool = False
    # Anything outside these stands for no date. None if nothing is outside.
    dates: range | None = None

    def apply(self, timestamps: pa.Array, month_first: pa.Array | None = None) -> pa.Array:
        if self.month_first and month_first is not None:
            timestamps = pc.coalesce(month_first, timestamps)
        if self.is_counter or not (self.has_small_numbers or self.dates):
            return timestamps
        values, missing = timestamps.fill_null(0).to_numpy(), timestamps.is_null().to_numpy(zero_copy_only=False)
        if self.has_small_numbers:
            numbers = values / MICROSECONDS
            is_day = (numbers >= _SPREADSHEET_DAYS[0]) & (numbers < _SPREADSHEET_DAYS[1])
            seconds = np.rint((numbers - _SPREADSHEET_DAY_OF_1970) * 86_400 * is_day).astype(np.int64)
            values = np.select(
                [is_day, np.isin(numbers, _FOR_EVER_NUMBERS)], [seconds * MICROSECONDS, LAST_DAY], values
            )
            missing = missing | np.isin(numbers, _NO_DATE_NUMBERS)
        if self.dates:
            missing = missing | (values < self.dates.start) | (values >= self.dates.stop)
        return pa.array(values, mask=missing)


@dataclass
class DateEvidence:
    """What a column's values show about how to read it. Each text is the first row that shows it."""

    only_day_first: str | None = None
    only_month_first: str | None = None
    either: str | None = None
    # A number that is no Unix time, compact date, spreadsheet's day or placeholder.
    stray_number: str | None = None
    has_small_numbers: bool = False
    has_spreadsheet_days: bool = False
    has_dates: bool = False
    has_placeholders: bool = False

    def merge(self, other: "DateEvidence") -> None:
        for name, seen in vars(other).items():
            setattr(self, name, getattr(self, name) or seen)

    @property
    def has_values(self) -> bool:
        return bool(self.has_dates or self.has_spreadsheet_days or self.stray_number)

    def reading(self, column: str, order: str | None) -> DateReading:
        """Only an event's `timestamp` may be a counter."""
        month_first = self._is_month_first(order)
        if column == "timestamp" and self.stray_number and not self.has_dates:
            return DateReading(is_counter=True)
        if self.stray_number:
            raise InputError(f"{self.stray_number} is not a date or a Unix time. Write it as 2024-02-01.")
        dates = {"timestamp": EVENT_DATES, "available_to": range(EVENT_DATES.start, 2**63 - 1)}.get(column)
        suspect = self.has_placeholders or self.has_small_numbers
        return DateReading(month_first, False, self.has_small_numbers, dates if suspect else None)

    def _is_month_first(self, order: str | None) -> bool:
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


def _compact_dates(numbers: np.ndarray, clock_digits: int) -> tuple[np.ndarray, np.ndarray]:
    """Numbers such as 20240201 or 202402010930 as timestamps, and which of them are dates at all."""
    date, clock = np.divmod(numbers, 10**clock_digits)
    clock = clock * 10 ** (9 - clock_digits)
    month, day, hour, minute, milliseconds = (
        date // 100 % 100,
        date % 100,
        clock // 10**7,
        clock // 10**5 % 100,
        clock % 10**5,
    )
    months = ((date // 10_000 - 1970) * 12 + month - 1).astype("datetime64[M]")
    first, next_first = (
        (months + np.timedelta64(later, "M")).astype("datetime64[D]").astype(np.int64) for later in (0, 1)
    )
    valid = (month >= 1) & (month <= 12) & (day >= 1) & (day <= next_first - first)
    valid &= (hour < 24) & (minute < 60) & (milliseconds < 60_000)
    return (first + day - 1) * DAY + ((hour * 60 + minute) * 60_000 + milliseconds) * 1000, valid


def _from_numbers(column: pa.Array, origin: Origin, evidence: DateEvidence) -> pa.Array:
    """Unix times in any unit, and dates written in digits alone."""
    if not pa.types.is_signed_integer(column.type):
        column = column.cast(pa.float64(), safe=False)
        column = pc.if_else(pc.is_nan(column), None, column)
    given = column.is_valid().to_numpy(zero_copy_only=False)
    values = column.fill_null(0).to_numpy()
    values = values.astype(np.int64) if values.dtype.kind == "i" else values.clip(-9e18, 9e18)
    size = np.abs(values)
    largest, limits = size.max(initial=0), [_FIRST_UNIX_TIME * 1000**unit for unit in (1, 2, 3)]
    timestamps = values * MICROSECONDS
    if largest >= limits[0]:
        timestamps = np.select([size < limit for limit in limits], [timestamps, values * 1000, values], values // 1000)
    timestamps = timestamps if values.dtype.kind == "i" else np.rint(timestamps).astype(np.int64)
    small = given & (size < _FIRST_UNIX_TIME)
    for digits in (0, 2, 4, 6, 9):
        if largest >= (least := 19000101 * 10**digits):
            rows = np.flatnonzero((values >= least) & (values < 99991232 * 10**digits))
            dates, valid = _compact_dates(values[rows].astype(np.int64), digits)
            # A few of any other numbers look like dates by chance.
            if 2 * valid.sum() >= len(rows):
                timestamps[rows[valid]], small[rows[valid]] = dates[valid], False
    if small.any():
        is_day = small & (values >= _SPREADSHEET_DAYS[0]) & (values < _SPREADSHEET_DAYS[1])
        stray = small & ~is_day & ~np.isin(values, _NO_DATE_NUMBERS + _FOR_EVER_NUMBERS)
        example = origin.first(pa.array(stray), column)
        evidence.merge(DateEvidence(stray_number=example, has_small_numbers=True, has_spreadsheet_days=is_day.any()))
    _note_dates(pa.array(timestamps, mask=small | ~given), evidence)
    return pa.array(timestamps, mask=~given)


def _end_with_years(column: pa.Array) -> bool:
    """Whether these are dates such as 28012024."""
    if not 1_011_970 <= (pc.max(column).as_py() or 0) <= 31_129_999:
        return False
    date, year = np.divmod(column.drop_null().to_numpy(), 10_000)
    smaller, larger = np.sort(np.divmod(date, 100), axis=0)
    is_year = ((year >= 1970) & (year < 2200)) | (year == 9999)
    return bool((is_year & (smaller >= 1) & (smaller <= 12) & (larger <= 31)).all())


def _note_dates(timestamps: pa.Array, evidence: DateEvidence) -> pa.Array:
    if timestamps.null_count < len(timestamps):
        first, last = pc.min_max(timestamps).as_py().values()
        evidence.has_placeholders |= first not in EVENT_DATES or last not in EVENT_DATES
        evidence.has_dates |= last >= EVENT_DATES.start
    return timestamps


def _from_typed(column: pa.Array) -> pa.Array:
    is_days = pa.types.is_date32(column.type)
    unit = DAY if is_days else {"s": MICROSECONDS, "ms": 1000}.get(getattr(column.type, "unit", "ms"), 1)
    values = column.view(pa.int32() if is_days else pa.int64()).cast(pa.int64())
    if getattr(column.type, "unit", "") == "ns":
        return pc.divide(values, 1000)
    # Databases store infinity as the largest integer, which would wrap round.
    limit = (LAST_DAY + DAY - 1) // unit
    if len(values) > values.null_count and max(map(abs, pc.min_max(values).as_py().values())) > limit:
        values = pc.max_element_wise(pc.min_element_wise(values, limit, skip_nulls=False), -limit, skip_nulls=False)
    return pc.multiply(values, unit)


def as_timestamps(
    column: pa.Array,
    origin: Origin,
    evidence: DateEvidence,
    connect: Callable[[], Connection],
    order: str | None = None,
    is_end: bool = False,
) -> tuple[pa.Array, pa.Array]:
    """Read day first; and month first, where that can differ. The column's `DateReading` settles which."""
    no_other_reading = pa.nulls(len(column), pa.int64())
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _note_dates(_from_typed(column), evidence), no_other_reading
    if pa.types.is_integer(column.type) and _end_with_years(column):
        digits = pc.utf8_lpad(column.cast(pa.string()), 8, "0")
        return _from_text(
            pc.replace_substring_regex(digits, "^(..)(..)", r"\1/\2/"), origin, evidence, connect(), order
        )
    if is_number(column.type):
        return _from_numbers(column, origin, evidence), no_other_reading
    if not pa.types.is_string(column.type):
        raise InputError(f"{origin}: {column.type} is not a type for dates. Check --column timestamp.")
    text = without_placeholders(column)
    # Arrow reads the usual spellings many times faster, but all or nothing, so try a few values first.
    for usual in (pa.int64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
        try:
            text[:8].cast(usual)
            typed = text.cast(usual)
        except pa.ArrowInvalid:
            continue
        return as_timestamps(typed, origin, evidence, connect, order)
    if is_end:
        # The year 9999, printed with two digits.
        text = pc.replace_substring_regex(text, r"(?i)^(31[-/. ](12|dec\w*)|12[-/.]31)[-/. ]99\b.*", "9999-12-31")
    return _from_text(text, origin, evidence, connect(), order)


def _from_text(
    text: pa.Array, origin: Origin, evidence: DateEvidence, connection: Connection, order: str | None
) -> tuple[pa.Array, pa.Array]:
    text = pc.if_else(pc.match_substring_regex(text, r"(?i)^(0+[-/.]0+[-/.]0+\b.*|-inf(inity)?)$"), NO_TEXT, text)
    text = pc.replace_substring_regex(text, r"(?i)^\+?inf(inity)?$", "9999-12-31")
    if order == "ymd":
        text = pc.replace_substring_regex(text, r"^(\d\d[-/.]\d\d?[-/.]\d\d?\b)", r"20\1")
    elif not order:
        # With dashes, the year comes first about as often as last.
        short = pc.match_substring_regex(text, r"^\d\d-\d\d-\d\d\b")
        origin.refuse(short, text, "may have the year first or last. Pass --date-order ymd, dmy or mdy.")
    connection.register("batch", pa.table({"text": text}))
    day_first, month_first = (column.combine_chunks() for column in connection.sql(_READ_DATES).to_arrow_table())
    not_month_first = pc.equal(month_first, _IMPOSSIBLE).fill_null(False)
    month_first = pc.if_else(not_month_first, None, month_first)
    _note_dates(pc.coalesce(day_first, month_first), evidence)

    numbers = pc.if_else(pc.match_substring_regex(text, r"^-?\d+([.,]\d+)?([eE]\+?\d\d?)?$"), text, NO_TEXT)
    numbers = pc.replace_substring(numbers, ",", ".").cast(pa.float64())
    day_first = pc.coalesce(_from_numbers(numbers, origin, evidence), day_first)
    unread = pc.and_(text.is_valid(), pc.coalesce(day_first, month_first).is_null())
    origin.refuse(unread, text, "is not a date or a Unix time. Write it as 2024-02-01 09:30:00.")
    only_month_first = pc.and_(day_first.is_null(), month_first.is_valid())
    shown = (not_month_first, only_month_first, pc.not_equal(day_first, month_first))
    only_day, only_month, either = (origin.first(rows, text) for rows in shown)
    evidence.merge(DateEvidence(only_day, only_month, either))
    return day_first, month_first


def read_timestamps(column: pa.Array, name: str, origin: Origin) -> pa.Array:
    """A whole column at once. `name` is what it holds, such as available_to."""
    evidence = DateEvidence()
    with lazy_database() as connect:
        readings = as_timestamps(column, origin, evidence, connect, is_end=name == "available_to")
    return evidence.reading(name, None).apply(*readings)


@lru_cache(64)
def parse_timestamp(text: str, option: str, is_counter: bool = False) -> int:
    """An option's value: a date, or the start of a year or a month. Where the data counts, it is a count."""
    if is_counter and re.fullmatch(r"-?\d{1,9}(\.\d+)?", text):
        return round(float(text) * MICROSECONDS)
    if year := re.fullmatch(r"((?:19|20|21)\d\d)(?:[-/]?(0[1-9]|1[0-2]))?", text):
        text = f"{year[1]}-{year[2] or '01'}-01"
    try:
        timestamp = read_timestamps(pa.array([text]), option, Origin(option))[0].as_py()
    except InputError:
        timestamp = None
    if timestamp is None:
        raise InputError(f"{option} {text} is not a clear date. Write it as 2024-02-01.")
    if is_counter and timestamp >= _FIRST_UNIX_TIME * MICROSECONDS:
        raise InputError(f"{option} {text} is a date, but the timestamps are small numbers. Give such a number.")
    return timestamp
