"""The staged files as whole tables, with what only all of a table's files can decide."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from data_prep.dataset import KINDS, Split
from data_prep.dictionaries import CodedWriter, read_dictionary
from data_prep.options import PrepareOptions
from data_prep.reading.cells import JoinedCells
from data_prep.reading.columns import GIVEN_SPLITS, NODE_TABLES, squeeze
from data_prep.reading.timestamps import MONTH_FIRST, DateEvidence, DateReading
from data_prep.scratch import read_batch, read_batches
from data_prep.sql import Connection
from data_prep.staging import Staged
from hclbr_common.errors import InputError
from hclbr_common.storage import Location

SCAN_ROWS = 1 << 18
# The columns that a staged table of edges may have. A piece that lacks one has it as nulls, or as training.
_TYPES = {
    **dict.fromkeys((*KINDS, "line", "word", "order_id"), pa.string()),
    **dict.fromkeys(("split", "event"), pa.int8()),
    **dict.fromkeys(("timestamp", "returned_at"), pa.int64()),
    "quantity": pa.float64(),
}


@dataclass(frozen=True)
class Piece:
    """A scratch file, and the readings that were settled after it was written."""

    file: Location
    columns: tuple[str, ...]
    dictionaries: dict[str, Location]
    origin: str
    # The table of SOURCE that it came from.
    source: str = ""
    # A date column that has no reading here is left out.
    dates: dict[str, DateReading | None] = field(default_factory=dict)
    float_text_kinds: frozenset[str] = frozenset()

    def coded_batches(self, only: Iterable[str] | None = None) -> Iterator[pa.RecordBatch]:
        stored = [name for name in self.columns if only is None or name.removesuffix(MONTH_FIRST) in only]
        for batch in read_batches(self.file, stored):
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            for name in columns.keys() & self.dates.keys():
                other, reading = columns.pop(name + MONTH_FIRST, None), self.dates[name]
                columns[name] = reading.apply(columns[name], other) if reading else pa.nulls(len(batch), pa.int64())
            yield pa.record_batch(columns)


# Pieces that share a dictionary mostly follow each other, so the last of each kind is kept.
_Last = dict[str, tuple[object, pa.Array]]


def numbers_file(dictionary: Location) -> Location:
    return dictionary.parent.parent / "numbers" / dictionary.name


def _decoded(
    pieces: Iterable[Piece], only: Iterable[str] | None, read: Callable[[Location, bool], pa.Array], last: _Last
) -> Iterator[pa.RecordBatch]:
    for piece in pieces:
        for batch in piece.coded_batches(only):
            for kind in piece.dictionaries.keys() & batch.schema.names:
                wanted = piece.dictionaries[kind], kind in piece.float_text_kinds
                if kind not in last or last[kind][0] != wanted:
                    last[kind] = wanted, read(*wanted)
                batch = batch.set_column(batch.schema.get_field_index(kind), kind, last[kind][1].take(batch[kind]))
            yield batch


def _text(dictionary: Location, is_float_text: bool) -> pa.Array:
    ids = read_dictionary(dictionary)
    return pc.replace_substring_regex(ids, r"\.0+$", "") if is_float_text else ids


def text_batches(pieces: Iterable[Piece], only: Iterable[str] | None = None) -> Iterator[pa.RecordBatch]:
    return _decoded(pieces, only, _text, {})


def numbered_batches(pieces: Iterable[Piece], only: Iterable[str] | None = None) -> Iterator[pa.RecordBatch]:
    return _decoded(pieces, only, lambda dictionary, _: read_batch(numbers_file(dictionary), 0)["number"], {})


def present_in(pieces: Iterable[Piece], kind: str, ids: Iterable[str]) -> set[str]:
    """Those of the IDs that any of the pieces has as its `kind`."""
    wanted, found = pa.array(list(ids), pa.string()), set()
    for batch in text_batches(pieces, [kind]):
        found.update(batch[kind].filter(pc.is_in(batch[kind], wanted)).unique().to_pylist())
    return found


@dataclass
class Tables:
    scratch: Location
    dictionary_bytes: int
    pieces: dict[str, list[Piece]] = field(default_factory=lambda: defaultdict(list))
    dated: set[str] = field(default_factory=set)
    # Whether the timestamps count something other than time.
    is_counter: bool = False
    with_purchases: set[str] = field(default_factory=set)
    # By table of SOURCE, and kind.
    joined: dict[tuple[str, str], JoinedCells] = field(default_factory=lambda: defaultdict(JoinedCells))
    integer_kinds: list[str] = field(default_factory=list)
    rows_read: Counter[str] = field(default_factory=Counter)
    dropped: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    notes: list[str] = field(default_factory=list)

    def scan(self, table: str, columns: Iterable[str] | None = None) -> pa.RecordBatchReader:
        """A table's rows, once: these columns, or all that a table of edges has."""
        pieces = list(self.pieces[table])
        columns = columns or [name for name in _TYPES if any(name in piece.columns for piece in pieces)]
        schema = pa.schema({name: _TYPES[name] for name in columns})

        def batches() -> Iterator[pa.RecordBatch]:
            for batch in text_batches(pieces, schema.names):
                for name in set(schema.names) - set(batch.schema.names):
                    absent = pa.scalar(int(Split.TRAIN) if name == "split" else None, _TYPES[name])
                    batch = batch.append_column(name, pa.repeat(absent, len(batch)))
                yield batch.select(schema.names)

        return pa.RecordBatchReader.from_batches(schema, batches())

    def count(self, table: str) -> int:
        return sum(len(batch) for piece in self.pieces[table] for batch in read_batches(piece.file, [piece.columns[0]]))

    def write(self, rows: Iterable[pa.RecordBatch], origin: str) -> list[Piece]:
        """Edges or bare IDs as new pieces."""
        with CodedWriter(self.scratch, self.dictionary_bytes) as writer:
            files = [file for batch in filter(len, rows) for file in writer.write("rewritten", batch, KINDS)]
        return [Piece(*file, origin) for file in files]

    def rewrite(
        self, pieces: list[Piece], change: Callable[[Piece, pa.RecordBatchReader], Iterable[pa.RecordBatch]]
    ) -> list[Piece]:
        """Each piece's rows after a change, as new pieces. They may differ in their columns."""
        rewritten, last = list[Piece](), _Last()
        with CodedWriter(self.scratch, self.dictionary_bytes) as writer:
            for piece in pieces:
                first = next(batches := _decoded([piece], None, _text, last))
                rows = change(piece, pa.RecordBatchReader.from_batches(first.schema, chain([first], batches)))
                for batch in filter(len, rows):
                    files = writer.write("rewritten", batch, piece.dictionaries)
                    rewritten += (Piece(*file, piece.origin, piece.source) for file in files)
                writer.close_files()
        return rewritten

    def write_query(self, connection: Connection, query: str, origin: str) -> list[Piece]:
        return self.write(connection.sql(query).to_arrow_reader(SCAN_ROWS), origin)

    def origin(self, table: str) -> str:
        origins = list(dict.fromkeys(piece.origin for piece in self.pieces[table]))
        return "".join(origins[:1]) + (f" and {len(origins) - 1} more" if len(origins) > 1 else "")


def gather(staged: list[Staged], options: PrepareOptions, scratch: Location, dictionary_bytes: int) -> Tables:
    tables = Tables(scratch, dictionary_bytes)
    by_table: dict[str, list[Staged]] = defaultdict(list)
    for file in staged:
        by_table[file.table].append(file)
        tables.rows_read[file.table] += file.rows
        tables.dropped[file.table] += file.dropped
        tables.with_purchases |= file.with_purchases
        for kind, cells in file.joined.items():
            tables.joined[file.table, kind].merge(cells)
    _check_options_applied(staged, options)

    # 7.0 is 7 only where another file shows that the IDs are not really written so.
    plain_kinds = {kind for file in staged for kind, is_float in file.float_text_kinds.items() if not is_float}
    tables.integer_kinds = [kind for kind in KINDS if all(f.integer_kinds.get(kind, True) for f in staged)]
    readings = _date_readings(by_table, tables, options)
    for table, files in by_table.items():
        if tables.rows_read[table] == tables.dropped[table]["empty row"] and table != "user_item":
            raise InputError(f"{files[0].origin} has no rows. Export it again, or remove it.")
        for file in files:
            float_text = frozenset(kind for kind in plain_kinds if file.float_text_kinds.get(kind))
            for name, outputs in file.outputs.items():
                tables.pieces[name] += [
                    Piece(*output, file.origin, table, readings[table], float_text) for output in outputs
                ]
                if readings[table].get("timestamp"):
                    tables.dated.add(name)
    return tables


def _date_readings(
    by_table: dict[str, list[Staged]], tables: Tables, options: PrepareOptions
) -> dict[str, dict[str, DateReading | None]]:
    readings: dict[str, dict[str, DateReading | None]] = {}
    for table in by_table:
        # The files of a given split are one export, and so share a way of writing dates.
        related = [table] if table not in GIVEN_SPLITS else by_table.keys() & GIVEN_SPLITS
        dates: dict[str, DateEvidence] = defaultdict(DateEvidence)
        for file in (file for name in sorted(related) for file in by_table[name]):
            for column, evidence in file.dates.items():
                dates[column].merge(evidence)
        readings[table] = {
            column: seen.reading(column, options.date_order) if seen.has_values or table in NODE_TABLES else None
            for column, seen in dates.items()
        }
    # Every table is cut on the clock of the bundles' purchases.
    clocks = {table: reading for table, own in readings.items() if (reading := own.get("timestamp"))}
    leading = next((clocks[table] for table in (GIVEN_SPLITS[0], "user_bundle", "orders") if table in clocks), None)
    tables.is_counter = bool(leading and leading.is_counter)
    for table, reading in clocks.items():
        if leading and reading.is_counter != leading.is_counter:
            readings[table]["timestamp"] = None
            tables.notes.append(f"{table}'s timestamps were not used, since only one table's are dates")
    return readings


def _check_options_applied(staged: list[Staged], options: PrepareOptions) -> None:
    if options.where:
        if not any(file.filtered for file in staged):
            raise InputError("No table of interactions has every column that --where names. Check the names.")
        filtered = {file.table for file in staged if file.filtered}
        if filtered & {"user_bundle", "orders"}:
            filtered |= set(GIVEN_SPLITS)
        for file in staged:
            if file.table in filtered and file.rows and not file.filtered:
                raise InputError(f"{file.origin} lacks a column that --where names. Add it, or move the file.")
    for key, name in options.column.items():
        scope, _, column = key.rpartition(".")
        if not any((column, squeeze(name)) in file.columns_found for file in staged if file.table.startswith(scope)):
            raise InputError(f"--column {key}={name}: no table has such a column. Check the name.")
    if options.event and not any(file.events for file in staged):
        raise InputError("--event is given, but no table has a column of events. Name it with --column line_type=NAME.")
