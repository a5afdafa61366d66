"""IDs become numbers: the ID maps, the attributes, and the edges sent to their partitions."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from data_prep.dataset import DISLIKES, RELATIONS, attribute_file, ends, id_file
from data_prep.options import MAX_NODES
from data_prep.reading.amounts import as_amounts
from data_prep.reading.arrays import is_number
from data_prep.scratch import Shuffle
from data_prep.sql import Connection, database, quoted
from data_prep.tables import SCAN_ROWS, Tables
from hclbr_common.errors import InputError
from hclbr_common.hashing import ID_KEY_SQL
from hclbr_common.storage import Location

NO_TIMESTAMP = np.iinfo(np.int64).min
EDGE_TABLES = (*RELATIONS, *DISLIKES, "returned_user_bundle", "returned_user_item")
IDS_PER_ROW_GROUP = 1 << 16
EXAMPLES_KEPT = 1000
_ID_SCHEMA = pa.schema({"key": pa.uint64(), "id": pa.string()})


@dataclass
class Numbered:
    """What numbering one kind found."""

    kind: str
    count: int
    digest: int
    fits_int64: bool
    # How many IDs stand in exactly these tables.
    presence: Counter[frozenset[str]]
    # A fair sample of each table's IDs, and the rows that name any of this kind.
    examples: dict[str, list[str]]
    rows: dict[str, int]

    def count_in(self, *tables: str) -> int:
        return sum(count for present, count in self.presence.items() if present >= set(tables))


def number_ids(kind: str, tables: Tables, declared: int, folder: Location, memory: int) -> Numbered:
    """Write a kind's ID map. IDs are numbered in the order of their keys, so any range is a fair sample."""
    names = [name for name in (*EDGE_TABLES, f"{kind}s") if kind in name and tables.pieces[name]]
    found = Numbered(kind, 0, 0, kind in tables.integer_kinds, Counter(), {name: [] for name in names}, {})

    def marked() -> Iterator[pa.RecordBatch]:
        for bit, name in enumerate(names):
            for batch in tables.scan(name, [kind]):
                found.rows[name] = found.rows.get(name, 0) + len(batch)
                yield batch.append_column("mark", pa.repeat(pa.scalar(1 << bit, pa.uint8()), len(batch)))

    schema = pa.schema({kind: pa.string(), "mark": pa.uint8()})
    with database(memory) as connection, id_file(folder, kind).create() as stream:
        connection.register("marked", pa.RecordBatchReader.from_batches(schema, marked()))
        query = f"""
            SELECT {ID_KEY_SQL.format("id")} AS key, id, bit_or(mark) AS marks
            FROM (SELECT "{kind}" AS id, mark FROM marked
                  UNION ALL SELECT range::VARCHAR, 0::UTINYINT FROM range({declared}))
            GROUP BY id ORDER BY key, id"""
        with pq.ParquetWriter(stream, _ID_SCHEMA, use_dictionary=False) as writer:
            for batch in connection.sql(query).to_arrow_reader(IDS_PER_ROW_GROUP):
                writer.write_batch(batch.select(["key", "id"]))
                _take_note(found, batch, names)
    return found


def _take_note(found: Numbered, batch: pa.RecordBatch, names: list[str]) -> None:
    found.count += len(batch)
    if found.count > MAX_NODES:
        raise InputError(f"There are over {MAX_NODES:,} {found.kind} IDs, the limit. Cut the data down.")
    found.digest = (found.digest + int(batch["key"].to_numpy().sum())) % 2**64
    marks = batch["marks"].to_numpy()
    for mark, count in enumerate(np.bincount(marks)):
        found.presence[frozenset(name for bit, name in enumerate(names) if mark >> bit & 1)] += int(count)
    for bit, name in enumerate(names):
        room = EXAMPLES_KEPT - len(found.examples[name])
        found.examples[name] += batch["id"].take(np.flatnonzero(marks >> bit & 1)[:room]).to_pylist()
    if found.fits_int64:
        try:
            batch["id"].cast(pa.int64())
        except pa.ArrowInvalid:
            found.fits_int64 = False


def _register_numbers(connection: Connection, folder: Location, kind: str) -> None:
    def batches() -> Iterator[pa.RecordBatch]:
        first = 0
        for batch in pq.ParquetFile(id_file(folder, kind).open()).iter_batches(SCAN_ROWS, columns=["id"]):
            yield batch.append_column("number", pa.array(np.arange(first, first + len(batch), dtype=np.int32)))
            first += len(batch)

    schema = pa.schema({"id": pa.string(), "number": pa.int32()})
    connection.register(f"{kind}_numbers", pa.RecordBatchReader.from_batches(schema, batches()))


def number_edges(
    relation: str, tables: Tables, folder: Location, shuffle: Shuffle, memory: int, chunk_rows: int
) -> None:
    source, target = ends(relation)
    with database(memory) as connection:
        dates = ["timestamp"] * (relation in tables.dated) + ["returned_at"] * relation.startswith("returned")
        connection.register("edges", tables.scan(relation, [source, target, "split", *dates]))
        for kind in (source, target):
            _register_numbers(connection, folder, kind)
        dated = "".join(f", coalesce({name}, {NO_TIMESTAMP})::BIGINT AS {name}" for name in dates)
        rows = connection.sql(f"""
            SELECT sources.number AS source, targets.number AS target, split {dated}
            FROM edges JOIN {source}_numbers sources ON edges."{source}" = sources.id
                       JOIN {target}_numbers targets ON edges."{target}" = targets.id
        """).to_arrow_reader(chunk_rows)
        # Even an empty table leaves a file, so that every partition finds its columns.
        shuffle.write({name: column.to_numpy() for name, column in _columns(rows.schema.empty_table())})
        for batch in rows:
            shuffle.write({name: column.to_numpy() for name, column in _columns(batch)})


def _columns(rows: pa.Table | pa.RecordBatch) -> Iterator[tuple[str, pa.Array]]:
    return zip(rows.schema.names, rows.columns, strict=True)


def write_attributes(
    kind: str, tables: Tables, folder: Location, memory: int, decimal_mark: str | None
) -> tuple[list[str], int]:
    """Write a kind's attributes in the order of its numbers. Returns their names and the rows repeated."""
    pieces, origin = tables.pieces[f"{kind}s"], tables.origin(f"{kind}s")
    types: dict[str, pa.DataType] = {}
    for piece in pieces:
        for name, column in _columns(next(piece.batches())):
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
        return (conformed(batch) for piece in pieces for batch in piece.batches())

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
        _register_numbers(connection, folder, kind)
        rows = connection.sql(f"""
            SELECT DISTINCT numbers.number, given.*
            FROM given JOIN {kind}_numbers numbers ON given.{quoted(kind)} = numbers.id ORDER BY 1
        """).to_arrow_reader(IDS_PER_ROW_GROUP)
        names = ["number", *sorted(types.keys() - {kind})]
        with pq.ParquetWriter(stream, pa.schema([rows.schema.field(name) for name in names])) as writer:
            for batch in rows:
                numbers = batch["number"].to_numpy()
                if len(twice := np.flatnonzero(np.diff(numbers, prepend=last) == 0)):
                    raise InputError(
                        f"{origin}: {kind} {batch[kind][twice[0]].as_py()!r} has two rows that differ. Keep one."
                    )
                writer.write_batch(batch.select(names))
                written, last = written + len(batch), numbers[-1]
    return names[1:], written
