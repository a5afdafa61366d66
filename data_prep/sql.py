"""DuckDB, closed off from files and the network: pyarrow hands it every row."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

type Connection = DuckDBPyConnection


@contextmanager
def database(memory_bytes: int | None = None) -> Iterator[Connection]:
    import duckdb

    with tempfile.TemporaryDirectory(prefix="hclbr-") as spill:
        settings: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": spill}
        if memory_bytes:
            settings |= {"memory_limit": f"{memory_bytes}B", "preserve_insertion_order": False}
        with duckdb.connect(config=settings) as connection:
            connection.execute(
                "SET TimeZone='UTC'; SET enable_progress_bar=false; SET streaming_buffer_size='32MB';"
                "SET python_enable_replacements=false; SET enable_external_access=false"
            )
            # Streams have no statistics, so joins stay as written: the right side is the hash table.
            connection.execute("SET disabled_optimizers='join_order,build_side_probe_side'")
            yield connection


@contextmanager
def lazy_database() -> Iterator[Callable[[], Connection]]:
    """Most columns need no database, and opening one takes longer than reading a small file."""
    with ExitStack() as stack:
        yield cache(lambda: stack.enter_context(database()))


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
