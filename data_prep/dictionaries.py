"""Scratch files of coded rows, and the dictionaries that say which ID each code stands for.

A dictionary is stored in ranges of its IDs' keys, so that numbering can share the ranges out among tasks.
"""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from data_prep.coding import IdCoder
from data_prep.keys import keys_of
from data_prep.scratch import new_file, read_batches, write_batches
from hclbr_common.storage import Location

MOST_RANGES, IDS_PER_RANGE = 256, 1 << 16
# A file is the least that a later task takes on.
ROWS_PER_FILE = 1 << 22
# Arrow's text offsets have 32 bits.
MOST_DICTIONARY_BYTES = 1 << 30


class CodedFile(NamedTuple):
    file: Location
    columns: tuple[str, ...]
    dictionaries: dict[str, Location]


def range_count(ids: int, per_range: int) -> int:
    """A power of two, so that any two such divisions of the keys nest."""
    return min(MOST_RANGES, 1 << (max(ids - 1, 0) // per_range).bit_length())


def write_dictionary(file: Location, ids: pa.Array) -> None:
    """Its rows are sorted by the first byte of their keys, with a batch for each range of those."""
    prefixes, count = (keys_of(ids) >> np.uint64(56)).astype(np.uint8), range_count(len(ids), IDS_PER_RANGE)
    codes = np.argsort(prefixes, kind="stable").astype(np.int32)
    rows = pa.record_batch({"prefix": prefixes[codes], "id": ids.take(codes), "code": codes})
    sizes = np.bincount(prefixes, None, MOST_RANGES).reshape(count, -1).sum(1)
    write_batches(file, rows.schema, map(rows.slice, sizes.cumsum() - sizes, sizes))


def read_dictionary(file: Location) -> pa.Array:
    """The IDs, in the order of their codes."""
    rows = pa.concat_batches(list(read_batches(file, ["id", "code"])))
    places = np.empty(len(rows), np.int32)
    places[rows["code"].to_numpy()] = np.arange(len(rows))
    return rows["id"].take(places)


def in_range(file: Location, nth: int, ranges: int) -> Iterator[pa.RecordBatch]:
    """The batches of a dictionary, or of a file laid out like one, that overlap one range of the keys."""
    with file.open() as stream:
        stored = (reader := pa.ipc.open_file(stream)).num_record_batches
        yield from map(reader.get_batch, range(nth * stored // ranges, -(-(nth + 1) * stored // ranges)))


class CodedWriter:
    """Writes rows with their IDs coded. Its files share dictionaries, until those outgrow their memory."""

    def __init__(self, scratch: Location, most_bytes: int) -> None:
        self._scratch, self._most_bytes = scratch, min(most_bytes, MOST_DICTIONARY_BYTES)
        self._coders: dict[str, tuple[IdCoder, Location]] = {}
        self._writers: dict[Hashable, Any] = {}
        self._open, self._rows = ExitStack(), 0

    def __enter__(self) -> "CodedWriter":
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        self.close_files() if error else self._flush()

    def write(self, table: str, rows: pa.RecordBatch, kinds: Iterable[str]) -> list[CodedFile]:
        """Code the columns of these `kinds`. Returns the file that was begun for the rows, if one was."""
        if sum(coder.nbytes for coder, _ in self._coders.values()) > self._most_bytes:
            self._flush()
        if self._rows >= ROWS_PER_FILE:
            self.close_files()
        self._rows += len(rows)
        kinds, begun = [kind for kind in kinds if kind in rows.schema.names], []
        for kind in kinds:
            coder, _ = self._coders.get(kind) or self._coders.setdefault(
                kind, (IdCoder(), new_file(self._scratch / "ids"))
            )
            ids = rows[kind].cast(pa.string())
            missing = ids.is_null().to_numpy(zero_copy_only=False) if ids.null_count else None
            rows = rows.set_column(rows.schema.get_field_index(kind), kind, pa.array(coder.codes(ids), mask=missing))
        if (table, rows.schema) not in self._writers:
            dictionaries = {kind: self._coders[kind][1] for kind in kinds}
            begun.append(CodedFile(file := new_file(self._scratch / table), tuple(rows.schema.names), dictionaries))
            writer = pa.ipc.new_file(self._open.enter_context(file.create()), rows.schema)
            self._writers[table, rows.schema] = self._open.enter_context(writer)
        self._writers[table, rows.schema].write_batch(rows)
        return begun

    def close_files(self) -> None:
        self._open.close()
        self._writers, self._rows = {}, 0

    def _flush(self) -> None:
        self.close_files()
        while self._coders:
            coder, file = self._coders.popitem()[1]
            write_dictionary(file, coder.ids())
