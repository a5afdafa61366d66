"""The staged files as whole tables: what only all of a table's files can decide, and the cuts."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from data_prep.dataset import KINDS, RELATIONS, ends
from data_prep.errors import InputError
from data_prep.hashing import ID_KEY_SQL
from data_prep.options import PrepareOptions
from data_prep.reading.columns import GIVEN_SPLITS, NODE_TABLES, squeeze
from data_prep.reading.values import (
    MICROSECONDS,
    MONTH_FIRST,
    SPREADSHEET_DAYS,
    DateEvidence,
    from_spreadsheet_days,
    parse_moment,
)
from data_prep.scratch import new_file, read_batches, write_batches
from data_prep.sql import database
from data_prep.staging import MOMENT_COLUMNS, ORDERED_CONTENTS, Staged
from data_prep.storage import Location

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

SCAN_ROWS = 1 << 18
_SMALLEST_UNIX_TIME = 10**8 * MICROSECONDS


@dataclass(frozen=True)
class Piece:
    """A scratch file, and the readings that were settled after it was written."""

    file: Location
    origin: str
    month_first: frozenset[str] = frozenset()
    float_text_kinds: frozenset[str] = frozenset()
    spreadsheet_days: bool = False

    def batches(self, only: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        for batch in read_batches(self.file, only):
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            for name in list(columns):
                if name in self.float_text_kinds:
                    columns[name] = pc.replace_substring_regex(columns[name], r"\.0+$", "")
                elif name.endswith(MONTH_FIRST):
                    other, moment = columns.pop(name), name.removesuffix(MONTH_FIRST)
                    if moment in self.month_first:
                        columns[moment] = pc.coalesce(other, columns[moment])
            # Only a timestamp can be some other counter.
            for name in columns.keys() & MOMENT_COLUMNS:
                if self.spreadsheet_days or name != "timestamp":
                    columns[name] = from_spreadsheet_days(columns[name])
            yield pa.record_batch(columns)

    def scan(self) -> pa.RecordBatchReader:
        return pa.RecordBatchReader.from_batches(next(self.batches()).schema, self.batches())


@dataclass
class Tables:
    pieces: dict[str, list[Piece]] = field(default_factory=lambda: defaultdict(list))
    dated: set[str] = field(default_factory=set)
    integer_kinds: list[str] = field(default_factory=list)
    rows_read: Counter[str] = field(default_factory=Counter)
    dropped: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def scan(self, table: str, only: list[str] | None = None) -> pa.RecordBatchReader:
        """An edge table's rows, or any table's ID column, once."""
        fields = dict.fromkeys(only or ends(table.removeprefix("ordered_")), pa.string())
        if not only:
            fields |= {"split": pa.int8()} | ({"timestamp": pa.int64()} if table in self.dated else {})
        schema = pa.schema(fields)

        def batches() -> Iterator[pa.RecordBatch]:
            for piece in self.pieces[table]:
                for batch in piece.batches(only):
                    if "timestamp" in fields and "timestamp" not in batch.schema.names:
                        batch = batch.append_column("timestamp", pa.nulls(len(batch), pa.int64()))
                    yield batch.select(schema.names)

        return pa.RecordBatchReader.from_batches(schema, batches())

    def origin(self, table: str) -> str:
        origins = list(dict.fromkeys(piece.origin for piece in self.pieces[table]))
        return "".join(origins[:1]) + (f" and {len(origins) - 1} more" if len(origins) > 1 else "")


def gather(staged: list[Staged], options: PrepareOptions) -> Tables:
    tables = Tables()
    by_table: dict[str, list[Staged]] = defaultdict(list)
    for file in staged:
        by_table[file.table].append(file)
        tables.rows_read[file.table] += file.rows
        tables.dropped[file.table] += file.dropped
    _check_options_applied(staged, options)

    # 7.0 is 7 only where another file shows that the IDs are not really written so.
    plain_kinds = {kind for file in staged for kind, is_float in file.float_text_kinds.items() if not is_float}
    tables.integer_kinds = [kind for kind in KINDS if all(f.integer_kinds.get(kind, True) for f in staged)]
    for table, files in by_table.items():
        if tables.rows_read[table] == tables.dropped[table]["empty row"] and table != "user_item":
            raise InputError(f"{files[0].origin} has no rows. Export it again, or remove it.")
        # The files of a given split are one export, and so share a way of writing dates.
        related = [f for f in staged if f.table == table or {f.table, table} <= set(GIVEN_SPLITS)]
        dates: dict[str, DateEvidence] = defaultdict(DateEvidence)
        for file in related:
            for column, evidence in file.dates.items():
                dates[column].merge(evidence)
        month_first = frozenset(name for name, seen in dates.items() if seen.is_month_first(options.date_order))
        moments = [moment for file in files for moment in file.moment_range or ()]
        # Small numbers are day numbers only if no file shows them to be some other counter.
        has_days = all(moment in SPREADSHEET_DAYS or moment > _SMALLEST_UNIX_TIME for moment in moments)
        for file in files:
            in_days = has_days and all(moment in SPREADSHEET_DAYS for moment in file.moment_range or [0])
            float_text = frozenset(kind for kind in plain_kinds if file.float_text_kinds.get(kind))
            for name, outputs in file.outputs.items():
                tables.pieces[name] += [Piece(o, file.origin, month_first, float_text, in_days) for o in outputs]
                if (moments or month_first) and name in ("user_bundle", "user_item"):
                    tables.dated.add(name)
    return tables


def _check_options_applied(staged: list[Staged], options: PrepareOptions) -> None:
    if options.where:
        if not any(file.filtered for file in staged):
            raise InputError("No table of interactions has every column that --where names. Check the names.")
        filtered = {file.table for file in staged if file.filtered}
        for file in staged:
            if file.table in filtered and file.rows and not file.filtered:
                raise InputError(f"{file.origin} lacks a column that --where names. Add it, or move the file.")
    for key, name in options.column.items():
        scope, _, column = key.rpartition(".")
        if not any((column, squeeze(name)) in file.columns_found for file in staged if file.table.startswith(scope)):
            raise InputError(f"--column {key}={name}: no table has such a column. Check the name.")


class Cutter:
    """Applies the options that cut the data down, each by writing the tables that it changes again."""

    def __init__(self, tables: Tables, options: PrepareOptions, scratch: Location) -> None:
        self.tables, self.options, self.scratch = tables, options, scratch

    def run(self) -> Tables:
        options = self.options
        with database(options.memory_bytes // 2) as self.connection:
            if self.tables.pieces[ORDERED_CONTENTS]:
                self._merge_ordered_contents()
            if options.since:
                if "user_bundle" not in self.tables.dated:
                    raise InputError("--since needs timestamps. Name them with --column timestamp=NAME.")
                since = parse_moment(options.since, "--since")
                for table in self.tables.dated:
                    self._keep(table, f"coalesce(timestamp >= {since}, true)", "--since")
            if options.sample_users:
                self._sample_users(options.sample_users)
            if options.k_core > 1:
                self._k_core(options.k_core)
        return self.tables

    connection: "DuckDBPyConnection"

    def _write(self, query: str, origin: str) -> tuple[Piece, int]:
        rows = self.connection.sql(query).to_arrow_reader(SCAN_ROWS)
        piece = Piece(new_file(self.scratch / "cut"), origin)
        return piece, write_batches(piece.file, rows.schema, rows)

    def _keep(self, table: str, condition: str, reason: str) -> None:
        kept = []
        whole, origin = table in RELATIONS, self.tables.origin(table)
        for pieces in [self.tables.pieces[table]] if whole else [[p] for p in self.tables.pieces[table]]:
            if pieces:
                before = sum(len(batch) for piece in pieces for batch in piece.batches())
                rows = self.tables.scan(table) if whole else pieces[0].scan()
                self.connection.register("staged", rows)
                piece, after = self._write(f"FROM staged WHERE {condition}", origin)
                self.tables.dropped[table][reason] += before - after
                kept += [piece] if after or whole else []
        self.tables.pieces[table] = kept

    def _keep_nodes(self, kind: str, reason: str) -> None:
        for table in (*RELATIONS, *NODE_TABLES):
            if kind in table:
                self._keep(table, f'"{kind}" IN (FROM kept_{kind})', reason)

    def _merge_ordered_contents(self) -> None:
        tables = self.tables
        self.connection.register("lines", tables.scan(ORDERED_CONTENTS))
        self.connection.register("given", tables.scan("bundle_item", ["bundle"]))
        self.connection.execute("CREATE TABLE ordered AS SELECT DISTINCT * FROM lines")
        overruled = self.connection.execute("DELETE FROM ordered WHERE bundle IN (FROM given)").fetchall()[0][0]
        piece, rows = self._write("FROM ordered", tables.origin(ORDERED_CONTENTS))
        if tables.pieces["bundle_item"] and rows and not overruled and not self.options.allow_unmatched:
            raise InputError(
                f"{tables.origin('bundle_item')} and {piece.origin} share no bundle ID. Export both with the same "
                "IDs, or pass --allow-unmatched if that is right."
            )
        tables.pieces["bundle_item"].append(piece)

    def _sample_users(self, size: float) -> None:
        self.connection.register("pairs", self.tables.scan("user_bundle", ["user"]))
        self.connection.execute('CREATE TABLE buyers AS SELECT DISTINCT "user" FROM pairs')
        buyers = self.connection.sql("SELECT count(*) FROM buyers").fetchall()[0][0]
        count = int(size) if size >= 1 else max(1, round(size * buyers))
        order = ID_KEY_SQL.format(f"'{self.options.seed}:' || \"user\"")
        self.connection.execute(f"CREATE OR REPLACE TABLE kept_user AS FROM buyers ORDER BY {order} LIMIT {count}")
        self._keep_nodes("user", "--sample-users")

    def _k_core(self, least: int) -> None:
        self.connection.register("pairs", self.tables.scan("user_bundle"))
        self.connection.execute('CREATE TABLE core AS SELECT DISTINCT "user", bundle FROM pairs')
        thin = " OR ".join(
            f'"{kind}" IN (SELECT "{kind}" FROM core GROUP BY 1 HAVING count(*) < {least})'
            for kind in ("user", "bundle")
        )
        while self.connection.execute(f"DELETE FROM core WHERE {thin}").fetchall()[0][0]:
            pass
        for kind in ("user", "bundle"):
            self.connection.execute(f'CREATE OR REPLACE TABLE kept_{kind} AS SELECT DISTINCT "{kind}" FROM core')
            self._keep_nodes(kind, "--k-core")
