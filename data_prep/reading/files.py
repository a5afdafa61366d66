"""Parquet, delimited text and JSON Lines as a stream of Arrow tables. Text stays text."""

import lzma
import re
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from data_prep.options import MAX_LINE_BYTES, PrepareOptions
from data_prep.reading.arrays import holds
from data_prep.reading.columns import Columns
from data_prep.reading.layout import Layout, find_layout
from data_prep.reading.parts import BATCH_ROWS, Part, Wanted
from data_prep.sql import database
from hclbr_common.errors import InputError
from hclbr_common.storage import Location

COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4", "xz": "", "zip": ""}
FORMATS = {
    **dict.fromkeys(("parquet", "pq", "parq"), "parquet"),
    **dict.fromkeys(("csv", "tsv", "txt", "tab", "psv"), "text"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "json"),
}
RELEASE_SECONDS = 2.0


def format_of(name: str) -> str | None:
    suffixes = name.lower().split(".")[1:]
    known = [FORMATS[suffix] for suffix in suffixes if suffix in FORMATS]
    return known[-1] if known else "text" if suffixes and suffixes[-1] in COMPRESSIONS else None


class SourceFile(Part):
    def __init__(
        self,
        location: Location,
        columns: Columns,
        options: PrepareOptions,
        constants: dict[str, str | None] | None = None,
        may_be_empty: bool = False,
    ) -> None:
        """`constants` are the values that a Hive-partitioned path gives to every row."""
        super().__init__(str(location), columns, options)
        self.location, self.constants, self._may_be_empty = location, constants or {}, may_be_empty
        self.format = format_of(location.name) or self._format_from_content()
        self.encoding, self.has_header = options.encoding_of(columns.table), True

    def size(self) -> int:
        return self.location.size()

    def _format_from_content(self) -> str:
        with self.location.open() as stream:
            return "parquet" if stream.read(4) == b"PAR1" else "text"

    def _read(self, wanted: Wanted) -> Iterator[pa.RecordBatch]:
        reader = {"parquet": self._parquet, "text": self._text, "json": self._json}[self.format]

        def stored(names: list[str]) -> list[str]:
            return [name for name in wanted([*names, *self.constants]) if name in names]

        try:
            if self._is_empty():
                if self._may_be_empty:
                    return
                raise InputError(f"{self.location} is empty. Export it again, or remove it.")
            for batch in reader(stored):
                for name, value in self.constants.items():
                    if name not in batch.schema.names:
                        batch = batch.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(batch)))
                yield batch
        except UnicodeError as error:
            raise self._wrong_encoding() from error
        except (pa.ArrowException, OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
            if "straddl" in str(error):
                raise self._line_too_long() from error
            if not self.location.is_local and "AWS Error" in str(error):
                raise
            raise InputError(
                f"{self.location} is truncated or damaged ({str(error)[:200]}). Export or copy it again."
            ) from error

    def _wrong_encoding(self) -> InputError:
        remedy = f"Save it as UTF-8, or give `prepare` its encoding, as in --encoding {self.columns.table}=cp1252."
        return InputError(f"{self.location} is not {self.encoding} text. {remedy}")

    def _is_empty(self) -> bool:
        return self.location.is_empty() or (self.format != "parquet" and not self._head().strip(' \t\r\n,;|"'))

    def _line_too_long(self) -> InputError:
        return InputError(
            f"{self.location} has a line over the limit of {MAX_LINE_BYTES >> 20} MiB, or a quote that is "
            "never closed. Check its quotes and line ends."
        )

    def _parquet(self, wanted: Wanted) -> Iterator[pa.RecordBatch]:
        with self.location.open() as stream:
            # Nanoseconds, the default for INT96, cannot hold the year 9999.
            file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit="us")
            # pandas stores an index of evenly spaced integers as its start and step alone.
            indexes = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
            ranges = {i["name"]: i for i in indexes if isinstance(i, dict) and self.columns.find([str(i["name"])])}
            stored = file.schema_arrow.names
            names = wanted([*stored, *(name for name in ranges if name not in stored)])
            for batch in file.iter_batches(BATCH_ROWS, columns=[n for n in names if n in stored], use_threads=False):
                for name in ranges.keys() - set(stored):
                    rows = self._rows_before + np.arange(len(batch))
                    batch = batch.append_column(name, pa.array(ranges[name]["start"] + ranges[name]["step"] * rows))
                yield batch

    def _open(self) -> IO[bytes]:
        suffix = self.location.name.lower().rpartition(".")[2]
        if suffix == "xz":
            return lzma.open(self.location.open())
        if suffix == "zip":
            archive = zipfile.ZipFile(self.location.open())
            members = [name for name in archive.namelist() if not re.search(r"^__MACOSX|/$", name)]
            if len(members) != 1:
                raise InputError(f"{self.location} holds {len(members)} files, not one. Unpack it first.")
            return archive.open(members[0])
        filesystem, path = self.location.filesystem, self.location.path
        return filesystem.open_input_stream(path, compression=COMPRESSIONS.get(suffix))

    def _head(self) -> str:
        with self._open() as stream:
            head = stream.read(MAX_LINE_BYTES)
        if len(head) == MAX_LINE_BYTES and not re.search(b"[\r\n]", head):
            raise self._line_too_long()
        text = head.decode(self.encoding, errors="replace").removeprefix("\ufeff")
        return text if text.endswith(("\n", "\r")) else text + "\n"

    def _fields(self, layout: Layout, **parsing: Any) -> Iterator[pa.RecordBatch]:
        """Split the file into fields of bytes, accounting for every line."""
        self._first_line = layout.skip + 1
        malformed = []

        def on_uneven_row(row: Any) -> str:
            if row.text.strip(layout.separator + " \t\x1a"):
                malformed.append(row)
                return "error"
            self.blank_lines.append(row.number)
            return "skip"

        positions = [str(position) for position in range(len(layout.names))]
        reading = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=MAX_LINE_BYTES,
            skip_rows=layout.skip,
            column_names=positions,
            encoding=self.encoding,
        )
        weakref.finalize(on_uneven_row, (released := threading.Event()).set)
        splitting = pyarrow.csv.ParseOptions(
            delimiter=layout.separator, ignore_empty_lines=False, invalid_row_handler=on_uneven_row, **parsing
        )
        as_bytes = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.binary()))
        try:
            with self._open() as stream:
                yield from pyarrow.csv.open_csv(stream, reading, splitting, as_bytes)
        except pa.ArrowInvalid as error:
            if malformed:
                row = malformed[0]
                raise InputError(
                    f"{self.location}, line {row.number}: {row.actual_columns} fields where "
                    f"{row.expected_columns} are expected, in {row.text[:80]!r}. Mend or remove the line."
                ) from error
            if not re.search("Empty CSV|Could not skip", str(error)):
                raise
        finally:
            # One of Arrow's threads lets go of the handler last. If Python were exiting by then, it would abort.
            del splitting, on_uneven_row
            released.wait(RELEASE_SECONDS)

    def _decoded(self, column: pa.Array) -> pa.Array:
        try:
            return column.cast(pa.string())
        except pa.ArrowInvalid as error:
            raise self._wrong_encoding() from error

    def _text(self, wanted: Wanted) -> Iterator[pa.RecordBatch]:
        layout = find_layout(self._head(), self._stored_columns(), self.options.no_header, self.location)
        self.has_header, chosen = layout.has_header, wanted(layout.names)
        positions = [position for position, name in enumerate(layout.names) if name in chosen]
        # An unclosed quote swallows the rows after it, even from a column that is not used.
        separator = re.escape(layout.separator)
        # Prose has a space after its commas, and a row has none.
        cell = rf"([^\n {separator}][^\n{separator}]*)?"
        swallowed_row = rf"\n{cell}({separator}{cell}){{{max(len(layout.names) - 1, 1)}}}\r?\n"
        for batch in self._fields(layout, newlines_in_values=True):
            for column in batch.columns:
                if holds(column, b"\n"):
                    bad = pc.match_substring_regex(column, swallowed_row)
                    self.refuse(bad, column, "opens a quote that runs over later rows. Close the quote.")
            cells = [_trimmed(self._decoded(batch.column(position))) for position in positions]
            yield pa.record_batch(cells, names=[layout.names[position] for position in positions])

    def _stored_columns(self) -> Columns:
        """Our columns, less those that the path supplies."""
        in_path = self.columns.find(self.constants)
        required = tuple(name for name in self.columns.required if name not in in_path)
        return Columns(self.columns.table, required, self.columns.optional, self.columns.renamed)

    def _json(self, wanted: Wanted) -> Iterator[pa.RecordBatch]:
        keys: list[str] = []
        with database() as connection:
            for batch in self._fields(Layout("\x1f", ["line"], 0), quote_char=False):
                lines = pc.utf8_trim_whitespace(self._decoded(batch.column(0)))
                connection.register("batch", pa.table({"line": pc.if_else(pc.equal(lines, ""), "{}", lines)}))
                broken = connection.sql("SELECT NOT (line[1] = '{' AND json_valid(line)) FROM batch")
                self.refuse(
                    broken.to_arrow_table().column(0), lines, "is not a JSON object. Write one object on each line."
                )
                seen = connection.sql("SELECT DISTINCT unnest(json_keys(line)) FROM batch ORDER BY 1")
                keys += [key for (key,) in seen.fetchall() if key not in keys]
                names = wanted(keys)
                paths = ["/" + name.replace("~", "~0").replace("/", "~1") for name in names]
                values = connection.sql("SELECT json_extract_string(line, ?) FROM batch", params=[paths])
                flat = values.to_arrow_table().column(0).combine_chunks().flatten()
                cells = [flat.take(np.arange(at, len(flat), len(names))) for at in range(len(names))]
                yield pa.record_batch(cells, names=names)


def _trimmed(cells: pa.Array) -> pa.Array:
    if holds(cells, b' "'):
        # The parser keeps quotes that follow a space.
        cells = pc.replace_substring_regex(cells, r'^ +"([^"]*)" *$', r"\1")
    return pc.utf8_trim_whitespace(cells)
