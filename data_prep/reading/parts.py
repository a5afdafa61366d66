"""One part of a table, as a stream of batches that knows each row's place: a frame here, a file in `files`."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from data_prep.options import PrepareOptions
from data_prep.reading.columns import Columns
from data_prep.reading.origin import Origin

BATCH_ROWS = 1 << 18
# Picks the columns to decode, given all their names.
Wanted = Callable[[list[str]], list[str]]


class Part(Origin):
    def __init__(self, name: str, columns: Columns, options: PrepareOptions) -> None:
        super().__init__(name)
        self.columns, self.options = columns, options
        self.blank_lines: list[int] = []
        # Where a batch's lists have been expanded, the row that each new row came from.
        self.parent_rows: np.ndarray | None = None
        self._first_line, self._rows_before = 1, 0

    def place(self, row: int) -> str:
        line = self._first_line + self._rows_before + int(row if self.parent_rows is None else self.parent_rows[row])
        for blank in self.blank_lines:
            line += blank <= line
        return f"{self}, {'line' if self.format in ('text', 'json') else 'row'} {line}"

    def batches(self, wanted: Wanted) -> Iterator[pa.RecordBatch]:
        # A task that is tried again reads it again.
        self.blank_lines, self._rows_before = [], 0
        for batch in self._read(wanted):
            self.parent_rows = None
            yield batch
            self._rows_before += len(batch)

    def size(self) -> int:
        """In bytes."""
        raise NotImplementedError

    def _read(self, wanted: Wanted) -> Iterator[pa.RecordBatch]:
        raise NotImplementedError


class SourceFrame(Part):
    def __init__(self, rows: pa.Table, name: str, columns: Columns, options: PrepareOptions) -> None:
        super().__init__(name, columns, options)
        self._rows = rows

    def size(self) -> int:
        return self._rows.nbytes

    def _read(self, wanted: Wanted) -> Iterator[pa.RecordBatch]:
        chosen = wanted(self._rows.column_names)
        positions = [at for at, name in enumerate(self._rows.column_names) if name in chosen]
        return iter(self._rows.select(positions).to_batches(BATCH_ROWS))
