"""One .npy file of a stored array. Nothing of it is used before it has matched its checksums."""

import math
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from hclbr_common.errors import Damaged, InputError
from hclbr_common.storage import Location
from hclbr_common.tasks import core_count, in_threads, thread_lock
from hclbr_common.watchdog import tick

CHUNK_BYTES = 32 << 20
# The running checksum is kept at the end of each block, so that a few rows of a large file can be verified alone.
BLOCK_BYTES = 1 << 20
BLOCKS_PER_THREAD = 32


def write_array(
    file: Location, dtype: np.dtype, shape: tuple[int, ...], pieces: Iterable[np.ndarray]
) -> dict[str, Any]:
    """Returns the file's entry in an index."""
    checksum, written, running = 0, 0, []
    with file.create() as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        for piece in pieces:
            raw = np.ascontiguousarray(piece).reshape(-1).view(np.uint8)
            for chunk in np.split(raw, range(-written % BLOCK_BYTES or BLOCK_BYTES, len(raw), BLOCK_BYTES)):
                running += [checksum] * bool(len(chunk) and written and written % BLOCK_BYTES == 0)
                stream.write(chunk)
                tick()
                checksum, written = zlib.crc32(chunk.data, checksum), written + len(chunk)
    return {
        "file": file.name,
        "rows": shape[0],
        "crc32": checksum,
        "block_bytes": BLOCK_BYTES,
        "running_crc32": running,
    }


class ArrayFile:
    def __init__(self, folder: Location, entry: dict[str, Any]) -> None:
        self.location, self.rows = folder / entry["file"], int(entry["rows"])
        # In format 1 a file is one block.
        self._block_bytes = entry.get("block_bytes", 2**62)
        self._checksums = [0, *entry.get("running_crc32", ()), entry["crc32"]]
        self._verified = np.zeros(len(self._checksums) - 1, bool)
        self._mapped: np.ndarray | None = None
        self._lock, self._process = thread_lock(), os.getpid()

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (FileNotFoundError, ValueError, TypeError, SyntaxError, TokenError, EOFError, OverflowError) as error:
            raise Damaged(self.location) from error

    def _header(self, stream: IO[bytes], size: int) -> tuple[tuple[int, ...], np.dtype]:
        """No checksum covers the header, so it must agree with the index and the file's size."""
        np.lib.format.read_magic(stream)
        shape, by_columns, dtype = np.lib.format.read_array_header_1_0(stream)
        data_bytes = math.prod(shape) * dtype.itemsize
        fits = shape[:1] == (self.rows,) and stream.tell() + data_bytes == size
        blocks = max(1, -(-data_bytes // self._block_bytes))
        if by_columns or dtype.kind not in "fiu" or not dtype.isnative or not fits or blocks != len(self._verified):
            raise Damaged(self.location)
        return shape, dtype

    def unverified(self) -> np.ndarray:
        """The file, mapped. A remote one is downloaded first."""
        with self._lock, self._named():
            if self._mapped is None:
                if not self.location.is_local and os.getpid() != self._process:
                    raise InputError(f"A forked process cannot fetch {self.location}. Load the run after the fork.")
                with self.location.local_copy() as local, open(local.path, "rb") as stream:
                    shape, dtype = self._header(stream, os.fstat(stream.fileno()).st_size)
                    # Copy-on-write, because Numba and torch want arrays that could be written.
                    self._mapped = np.asarray(np.memmap(stream, dtype, "c", stream.tell(), shape))
            return self._mapped

    def _verify(self, blocks: np.ndarray) -> None:
        raw, size = self.unverified().reshape(-1).view(np.uint8), self._block_bytes

        def verify(some: np.ndarray) -> None:
            for block in some.tolist():
                data = raw[block * size : (block + 1) * size].data
                if zlib.crc32(data, self._checksums[block]) != self._checksums[block + 1]:
                    raise Damaged(self.location)
                self._verified[block] = True

        if len(blocks):
            threads = max(1, min(core_count(), len(blocks) // BLOCKS_PER_THREAD))
            list(in_threads([partial(verify, some) for some in np.array_split(blocks, threads)], threads))

    def whole(self) -> np.ndarray:
        self._verify(np.flatnonzero(~self._verified))
        return self.unverified()

    def take(self, rows: np.ndarray) -> np.ndarray:
        array = self.unverified()
        if not self._verified.all():
            row_bytes, needed = array[:1].nbytes, np.zeros_like(self._verified)
            for offset in (*range(0, row_bytes, self._block_bytes), row_bytes - 1):
                needed[(rows.astype(np.int64) * row_bytes + offset) // self._block_bytes] = True
            self._verify(np.flatnonzero(needed & ~self._verified))
        return array[rows]

    def pieces(self) -> Iterator[np.ndarray]:
        """The rows, some at a time, verified at the end. Reading, unlike mapping, leaves none in this process."""
        checksum = 0
        with self._named(), self.location.open() as stream:
            shape, dtype = self._header(stream, stream.size())
            row_bytes = dtype.itemsize * math.prod(shape[1:])
            step = max(1, CHUNK_BYTES // max(row_bytes, 1))
            for first in range(0, self.rows, step):
                rows = min(step, self.rows - first)
                checksum = zlib.crc32(data := stream.read_buffer(rows * row_bytes), checksum)
                tick()
                yield np.frombuffer(data, dtype).reshape(rows, *shape[1:])
        if checksum != self._checksums[-1]:
            raise Damaged(self.location)
