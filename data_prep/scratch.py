"""Arrow files that carry rows from one stage of `prepare` to the next."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hclbr_common.storage import Location

Arrays = dict[str, np.ndarray]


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


@dataclass(frozen=True)
class Shuffle:
    """Brings edges to the partition of their source. Each file has one batch for each partition."""

    folder: Location
    source_count: int
    partitions: int

    def write(self, edges: Arrays) -> None:
        part = (edges["source"] // -(-max(self.source_count, 1) // self.partitions)).astype(np.uint16)
        order = np.argsort(part, kind="stable")
        batch = pa.record_batch({name: values[order] for name, values in edges.items()})
        sizes = np.bincount(part, minlength=self.partitions)
        pieces = (batch.slice(end - size, size) for end, size in zip(sizes.cumsum(), sizes, strict=True))
        write_batches(new_file(self.folder), batch.schema, pieces)

    def read(self, part: int) -> Arrays:
        batches = []
        for file in self.folder.files():
            with file.open() as stream:
                batches.append(pa.ipc.open_file(stream).get_batch(part))
        table = pa.Table.from_batches(batches)
        return {name: table[name].to_numpy() for name in table.column_names}
