"""Recommendations in one file: its format, and what it may replace."""

import itertools
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from hclbr_common.errors import InputError
from hclbr_common.progress import say
from hclbr_common.storage import Location

_DELIMITERS = {"csv": ",", "tsv": "\t"}
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}
_WRITTEN = re.compile(rf".*\.(?:parquet|pq|({'|'.join(_DELIMITERS)})(?:\.({'|'.join(_CODECS)}))?)")
# Whoever gives such a name expects one file, and not a folder of parts.
_OTHER_FILES = re.compile(
    r".*\.(xls[xmb]?|ods|(nd)?jsonl?|txt|tab|psv|feather|arrow|ipc|orc|avro|parq|pkl|pickle|np[yz]|h(df)?5|"
    r"(duck)?db|sqlite3?|html?|xml|ya?ml|pdf|zip|tar|tgz|gz|gzip|bz2|xz|zstd?|lz4|snappy)"
)
_OWN_COLUMNS = re.compile(r"user_id (bundle|item)_id rank score source( probability| title| from_\w+| because_\w+)*")
# A spreadsheet would run these. IDs such as -42 or +ab3 cannot call anything, and stay as they are.
_FORMULA, _HARMFUL_ID = r"^([-=+@\t\r])", r"^([=\t\r]|[-+@].*[(|!])"


class OutputFile(NamedTuple):
    location: Location
    # None for Parquet.
    delimiter: str | None = None
    codec: str | None = None

    @classmethod
    def named(cls, location: Location) -> "OutputFile | None":
        """The file that a name asks for, or None if it is a folder's."""
        if written := _WRITTEN.fullmatch(location.name.lower()):
            return cls(location, _DELIMITERS.get(written[1]), _CODECS.get(written[2]))
        if _OTHER_FILES.fullmatch(location.name.lower()):
            raise InputError(
                f"{location} asks for a format that is not written. Name a .parquet, .csv or .tsv file, "
                "the last two also as .gz, .bz2 or .zst, or a folder."
            )
        return None

    def column_names(self) -> list[str]:
        """Those of the file that is there now, if it can be read."""
        try:
            with self.location.open() as stream:
                if not self.delimiter:
                    return pq.read_schema(stream).names
                head = pa.input_stream(stream, self.codec).read(1 << 16)
        except (pa.ArrowException, OSError):
            return []
        return head.decode(errors="replace").partition("\n")[0].strip().replace('"', "").split(self.delimiter)

    def is_whole(self) -> bool:
        """Whether a Parquet file is there, and matches its pages' checksums."""
        try:
            with self.location.open() as stream:
                pq.ParquetFile(stream, page_checksum_verification=True).read()
        except (pa.ArrowException, OSError):
            return False
        return True

    def check_replaceable(self, own_columns: re.Pattern[str] = _OWN_COLUMNS) -> None:
        self.location.check_replaceable("output", lambda: own_columns.fullmatch(" ".join(self.column_names())))

    def write(self, tables: Iterator[pa.Table]) -> int:
        tables = map(_safe_in_spreadsheets, tables) if self.delimiter else tables
        first, rows = next(tables), 0
        with ExitStack() as stack:
            stream = stack.enter_context(self.location.replace())
            if self.codec:
                stream = stack.enter_context(pa.CompressedOutputStream(stream, self.codec))
            if self.delimiter:
                options = pyarrow.csv.WriteOptions(delimiter=self.delimiter)
                writer = stack.enter_context(pyarrow.csv.CSVWriter(stream, first.schema, write_options=options))
            else:
                writer = stack.enter_context(pq.ParquetWriter(stream, first.schema, write_page_checksum=True))
            for table in itertools.chain([first], tables):
                writer.write_table(table)
                rows += len(table)
        return rows


def _safe_in_spreadsheets(table: pa.Table) -> pa.Table:
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        column = pc.binary_join(column, "; ") if pa.types.is_list(column.type) else column
        columns[name] = column
        if pa.types.is_string(column.type):
            columns[name] = pc.replace_substring_regex(
                column, _HARMFUL_ID if name.endswith("_id") else _FORMULA, r"'\1"
            )
            if name.endswith("_id") and not columns[name].equals(column):
                say(f"Some {name}s look like formulas, so the CSV has ' before them. Parquet keeps them as they are.")
    return pa.table(columns)
