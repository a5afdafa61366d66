"""The attribute tables, typed and in the order of their nodes' numbers."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from data_prep.dataset import attribute_file, id_file
from data_prep.idmap import IdMap
from data_prep.numbering import IDS_PER_ROW_GROUP
from data_prep.parquet import StoredParquet
from data_prep.reading.amounts import as_amounts
from data_prep.reading.arrays import is_number
from data_prep.sql import database, quoted
from data_prep.tables import Tables, numbered_batches
from hclbr_common.errors import InputError
from hclbr_common.storage import Location


def _columns(rows: pa.Table | pa.RecordBatch) -> Iterator[tuple[str, pa.Array]]:
    return zip(rows.schema.names, rows.columns, strict=True)


def write_attributes(
    kind: str, count: int, tables: Tables, folder: Location, memory: int, decimal_mark: str | None
) -> tuple[list[str], int]:
    """Write a kind's attributes in the order of its numbers. Returns their names and the rows written."""
    pieces, origin = tables.pieces[f"{kind}s"], tables.origin(f"{kind}s")
    types: dict[str, pa.DataType] = {}
    for piece in pieces:
        for name, column in _columns(next(piece.coded_batches())):
            # A file whose column is all null has it as text, which says nothing of its type.
            known = types.get(name, column.type)
            both_numbers = is_number(known) and is_number(column.type)
            types[name] = known if known == column.type else pa.float64() if both_numbers else pa.string()
    schema = pa.schema(types)

    def conformed(batch: pa.RecordBatch) -> pa.RecordBatch:
        present = {name: column for name, column in _columns(batch) if column.null_count < len(column)}
        try:
            columns = [
                present.get(name, pa.nulls(len(batch), type_)).cast(type_, safe=False) for name, type_ in types.items()
            ]
        except pa.ArrowException as error:
            raise InputError(f"{origin} give one column different types ({error}). Export them alike.") from error
        return pa.record_batch(columns, schema=schema)

    def batches() -> Iterator[pa.RecordBatch]:
        return (conformed(batch) for batch in numbered_batches(pieces))

    # A decimal mark can only be told from a whole column, so each distinct amount is read once, first.
    amounts = {}
    for name in types.keys() & {"price", "profit"}:
        spelt = pa.chunked_array([batch[name].unique() for batch in batches()]).unique()
        amounts[name] = spelt, as_amounts(spelt, f"{origin}, column {name}", decimal_mark)

    def typed(batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = dict(_columns(batch))
        for name, (spelt, values) in amounts.items():
            columns[name] = values.take(pc.index_in(columns[name], spelt))
        for name in columns.keys() & {"available_from", "available_to"}:
            columns[name] = columns[name].cast(pa.timestamp("us", "UTC"))
        return pa.record_batch(columns)

    empty = typed(pa.RecordBatch.from_pylist([], schema=schema))
    written, last = 0, -1
    with database(memory) as connection, attribute_file(folder, kind).create() as stream:
        connection.register("given", pa.RecordBatchReader.from_batches(empty.schema, map(typed, batches())))
        present = np.zeros(count, bool)
        for batch in numbered_batches(pieces, [kind]):
            present[batch[kind].to_numpy()] = True
        # DISTINCT hashes every row, and most tables have no repeat.
        distinct = "DISTINCT" if np.count_nonzero(present) < tables.count(f"{kind}s") else ""
        query = f"SELECT {distinct} * RENAME ({quoted(kind)} AS number) FROM given ORDER BY number"
        rows = connection.sql(query).to_arrow_reader(IDS_PER_ROW_GROUP)
        names = ["number", *sorted(types.keys() - {kind})]
        with pq.ParquetWriter(stream, pa.schema([rows.schema.field(name) for name in names])) as writer:
            for batch in rows:
                numbers = batch["number"].to_numpy()
                if len(twice := np.flatnonzero(np.diff(numbers, prepend=last) == 0)):
                    (name,) = IdMap(StoredParquet(id_file(folder, kind)), count).ids(numbers[twice[:1]]).to_pylist()
                    raise InputError(f"{origin}: {kind} {name!r} has two rows that differ. Keep one.")
                writer.write_batch(batch.select(names))
                written, last = written + len(batch), numbers[-1]
    return names[1:], written
