"""A stored Parquet file: verified when it is opened, named when it fails, and safe to share between threads."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import pyarrow as pa
import pyarrow.parquet as pq

from hclbr_common.checksums import file_checksum
from hclbr_common.errors import Damaged
from hclbr_common.storage import Location
from hclbr_common.tasks import thread_lock


class StoredParquet:
    def __init__(self, location: Location, checksum: int | None = None) -> None:
        """Format 1 kept no `checksum`."""
        self.location, self._lock = location, thread_lock()
        # A file that is verified is read whole anyway, so a remote one is fetched just once.
        with self._named(), nullcontext(location) if checksum is None else location.local_copy() as file:
            if checksum is not None and file_checksum(file) != checksum:
                raise Damaged(location)
            self._file = pq.ParquetFile(file.open())

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, KeyError, AttributeError, UnicodeError) as error:
            # Arrow reports a file that it cannot parse as an OSError with no errno, as it does a network's fault.
            if type(error) is OSError and not self.location.is_local:
                raise
            raise Damaged(self.location) from error

    @contextmanager
    def reading(self) -> Iterator[pq.ParquetFile]:
        with self._lock, self._named():
            yield self._file
