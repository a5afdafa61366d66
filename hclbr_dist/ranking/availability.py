"""When a product is on offer."""

import numpy as np
import pyarrow as pa

from data_prep.reading.timestamps import DAY

AVAILABILITY = ("available_from", "available_to")


def as_floats(column: pa.Array) -> np.ndarray:
    """Amounts, or timestamps in microseconds, with NaN where they are missing."""
    numbers = column.cast(pa.int64()) if pa.types.is_timestamp(column.type) else column
    return numbers.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def is_available(now: float, start: np.ndarray | None, end: np.ndarray | None) -> np.ndarray | bool:
    has_started = start is None or ~(now < start)
    # A date with no time of day includes that day.
    return has_started & (end is None or ~(now > end) | (end == now // DAY * DAY))
