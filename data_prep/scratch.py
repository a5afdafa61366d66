"""Arrow files that carry rows from one stage of `prepare` to the next."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from hclbr_common.compiling import kernel
from hclbr_common.storage import Location

Arrays = dict[str, np.ndarray]
GROUPS, MOST_OPEN_FILES = 8, 32


def new_file(folder: Location) -> Location:
    return folder / f"{uuid.uuid4().hex}.arrow"


def write_batches(file: Location, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
    rows = 0
    with file.create() as stream, pa.ipc.new_file(stream, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
            rows += len(batch)
    return rows


def read_batches(file: Location, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    with file.open() as stream:
        reader = pa.ipc.open_file(stream)
        if columns:
            fields = [reader.schema.get_field_index(name) for name in columns]
            reader = pa.ipc.open_file(stream, options=pa.ipc.IpcReadOptions(included_fields=fields))
        for at in range(reader.num_record_batches):
            yield reader.get_batch(at)


def read_batch(file: Location, position: int) -> pa.RecordBatch:
    with file.open() as stream:
        return pa.ipc.open_file(stream).get_batch(position)


def _divided(edges: Arrays, parts: np.ndarray, count: int) -> Iterator[pa.RecordBatch]:
    """Each part's rows, in the order that they had."""
    sizes = np.bincount(parts, minlength=count)
    starts = sizes.cumsum() - sizes
    columns = {name: _by_part(values, parts, starts) if count > 1 else values for name, values in edges.items()}
    return map(pa.record_batch(columns).slice, starts, sizes)


@kernel
def _by_part(values: np.ndarray, parts: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """A counting sort, which unlike an argsort and a take reads and writes in runs."""
    out, filled = np.empty(len(values), values.dtype), starts.astype(np.uint64)
    for at in range(len(values)):
        part = np.uint64(parts[at])
        out[filled[part]] = values[at]
        filled[part] += np.uint64(1)
    return out


@dataclass(frozen=True)
class Shuffle:
    """Brings edges to the partition of their source.

    Were each writer to reach each partition, the files would grow as the square of the data. So a writer reaches only a
    few groups of partitions, and one task for each group then divides it, with a file open for each partition.
    """

    folder: Location
    source_count: int
    partitions: int

    @property
    def _sources_per_partition(self) -> int:
        return -(-max(self.source_count, 1) // self.partitions)

    @property
    def _group_size(self) -> int:
        return min(-(-self.partitions // GROUPS), MOST_OPEN_FILES)

    def groups(self) -> range:
        """The first partition of each group that must be divided."""
        return range(0, self.partitions * (self._group_size > 1), self._group_size)

    def place(self, part: int, of_group: bool = False) -> Location:
        return self.folder / f"{'group' if of_group else 'part'}-{part}"

    def write(self, name: str, edges: Arrays) -> None:
        """A task that is run again writes under the same `name`."""
        firsts = range(0, self.partitions, self._group_size)
        groups = edges["source"] // (self._sources_per_partition * self._group_size)
        for first, rows in zip(firsts, _divided(edges, groups, len(firsts)), strict=True):
            write_batches(self.place(first, bool(self.groups())) / name, rows.schema, [rows])

    def divide(self, first: int) -> None:
        count, writers = min(self._group_size, self.partitions - first), list[Any]()
        with ExitStack() as stack:
            for rows in (batch for file in self.place(first, of_group=True).files() for batch in read_batches(file)):
                for part in range(first + len(writers), first + count):
                    stream = stack.enter_context((self.place(part) / "all").create())
                    writers.append(stack.enter_context(pa.ipc.new_file(stream, rows.schema)))
                edges = {name: rows[name].to_numpy() for name in rows.schema.names}
                parts = edges["source"] // self._sources_per_partition - first
                for writer, own in zip(writers, _divided(edges, parts, count), strict=True):
                    writer.write_batch(own)

    def read(self, part: int) -> Arrays:
        table = pa.Table.from_batches([batch for file in self.place(part).files() for batch in read_batches(file)])
        return {name: table[name].to_numpy() for name in table.column_names}
