"""Arrays that several workers write in parts, as .npy files, and that any number can read."""

import atexit
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from functools import cache
from tokenize import TokenError
from typing import Any

import numpy as np

from data_prep.errors import InputError
from data_prep.storage import Location
from hclbr_dist.ops.lists import Lists
from hclbr_dist.sharding.team import Team

INDEX = "index.json"
CHUNK_BYTES = 32 << 20


class Damaged(InputError):
    """A stored file is missing, or is not what was written."""


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return (raw[start : start + CHUNK_BYTES] for start in range(0, len(raw), CHUNK_BYTES))


def _write_file(
    file: Location, dtype: np.dtype, shape: tuple[int, ...], pieces: Iterator[np.ndarray]
) -> dict[str, Any]:
    checksum = 0
    with file.create() as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        for piece in pieces:
            for chunk in _chunks(piece):
                stream.write(chunk)
                checksum = zlib.crc32(chunk.data, checksum)
    return {"file": file.name, "rows": shape[0], "crc32": checksum}


def _pieces(file: Location) -> Iterator[np.ndarray]:
    """A file's rows, some at a time. Reading, unlike mapping, leaves none of them in this process."""
    with file.open() as stream:
        np.lib.format.read_magic(stream)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        row_bytes = dtype.itemsize * int(np.prod(shape[1:]))
        step = max(1, CHUNK_BYTES // max(row_bytes, 1))
        for first in range(0, shape[0], step):
            rows = min(step, shape[0] - first)
            yield np.frombuffer(stream.read_buffer(rows * row_bytes), dtype).reshape(rows, *shape[1:])


class ArrayWriter:
    """An array is its parts, in the order of the ranks and then of the calls. The index makes it exist."""

    def __init__(self, folder: Location, team: Team) -> None:
        self.folder, self._team = folder, team
        self._parts: dict[str, list[dict[str, Any]]] = {}
        self._list_names: list[str] = []

    def add(self, name: str, array: np.ndarray) -> None:
        parts = self._parts.setdefault(name, [])
        file = self.folder / f"{name}.{self._team.rank}-{len(parts)}.npy"
        parts.append(_write_file(file, array.dtype, array.shape, iter([array])))

    def add_once(self, name: str, array: np.ndarray) -> None:
        """Add an array that every worker has whole."""
        if self._team.leads:
            self.add(name, array)

    def add_lists(self, name: str, lists: Lists) -> None:
        """Every worker adds its run of the rows. They end up in one file, for kernels to walk."""
        self._list_names.append(name)
        sizes = self._team.gather(int(lists.lengths.sum()))
        dtype = np.int32 if sum(sizes) < 2**31 else np.int64
        ends = lists.lengths.cumsum(dtype=dtype) + sum(sizes[: self._team.rank])
        self.add(f"{name}.offsets", np.insert(ends, 0, 0) if self._team.leads else ends)
        self.add(f"{name}.values", lists.packed().values)

    def finish(self, facts: dict[str, Any] | None = None, durable: bool = True) -> None:
        team, arrays = self._team, self._gathered(self._parts)
        joined = [f"{name}.{half}" for name in self._list_names for half in ("offsets", "values")]
        own = {name: [self._join(name, arrays[name])] for name in joined[team.rank :: team.size] if team.size > 1}
        arrays |= self._gathered(own)
        if durable:
            for part in [part for parts in arrays.values() for part in parts][team.rank :: team.size]:
                (self.folder / part["file"]).sync()
        team.gather(None)
        if team.leads:
            (self.folder / INDEX).write_json({"arrays": arrays, "facts": facts or {}})
        team.gather(None)

    def _gathered(self, own: dict[str, list[dict[str, Any]]]) -> dict[str, list[dict[str, Any]]]:
        arrays: dict[str, list[dict[str, Any]]] = {}
        for parts in self._team.gather(own):
            for name, described in parts.items():
                arrays[name] = arrays.get(name, []) + described
        return arrays

    def _join(self, name: str, parts: list[dict[str, Any]]) -> dict[str, Any]:
        files = [self.folder / part["file"] for part in parts]
        dtype = next((piece.dtype for file in files for piece in _pieces(file)), np.dtype(np.int32))
        pieces = (piece for file in files for piece in _pieces(file))
        joined = _write_file(self.folder / f"{name}.npy", dtype, (sum(part["rows"] for part in parts),), pieces)
        for file in files:
            file.remove()
        return joined


@cache
def _download_folder() -> Location:
    folder = tempfile.mkdtemp(prefix="hclbr-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Location.of(folder)


def remove_downloads() -> None:
    """For a process that will be killed, as Ray's workers are, rather than exit."""
    _download_folder().remove()
    _download_folder.cache_clear()


class Arrays:
    """Files are mapped, so only the pages that are used get read. Remote ones are first downloaded."""

    def __init__(self, folder: Location, checked: tuple[str, ...] = ()) -> None:
        """Files whose names start with one of `checked` are read whole, for their checksums, when first mapped."""
        self.folder, self._checked = folder, checked
        try:
            index = (folder / INDEX).read_json()
            self._arrays: dict[str, list[dict[str, Any]]] = index["arrays"]
            self.facts: dict[str, Any] = index["facts"]
        except (FileNotFoundError, ValueError, KeyError) as error:
            raise Damaged(f"{folder / INDEX} is missing or damaged. Copy it again.") from error
        self._mapped: dict[str, np.ndarray] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def _map(self, part: dict[str, Any]) -> np.ndarray:
        if part["file"] not in self._mapped:
            file = self.folder / part["file"]
            try:
                if not file.is_local:
                    file.copy_to(file := _download_folder() / file.path)
                # Copy-on-write, because Numba and torch want arrays that could be written.
                mapped = np.asarray(np.load(file.path, mmap_mode="c", allow_pickle=False))
            except (FileNotFoundError, ValueError, EOFError) as error:
                raise Damaged(f"{self.folder / part['file']} is missing or damaged. Copy it again.") from error
            if part["file"].startswith(self._checked) and zlib.crc32(mapped.data) != part["crc32"]:
                raise Damaged(f"{self.folder / part['file']} does not match its checksum. Copy it again.")
            self._mapped[part["file"]] = mapped
        return self._mapped[part["file"]]

    def map_all(self) -> None:
        """Keep every local file readable, even if a later training replaces it."""
        for parts in self._arrays.values() if self.folder.is_local else ():
            for part in parts:
                self._map(part)

    def whole(self, name: str) -> np.ndarray:
        parts = [self._map(part) for part in self._arrays[name]]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def lists(self, name: str) -> Lists:
        return Lists.from_offsets(self.whole(f"{name}.offsets"), self.whole(f"{name}.values"))

    def take(self, name: str, rows: np.ndarray) -> np.ndarray:
        parts = self._arrays[name]
        firsts = np.cumsum([0, *(part["rows"] for part in parts)])
        holders = np.searchsorted(firsts, rows, "right") - 1
        model = self._map(parts[holders[0] if len(rows) else 0])
        out = np.empty((len(rows), *model.shape[1:]), model.dtype)
        for holder in np.unique(holders):
            out[holders == holder] = self._map(parts[holder])[rows[holders == holder] - firsts[holder]]
        return out

    def read(self, name: str, rows: range) -> Iterator[tuple[range, np.ndarray]]:
        """A run of rows, in pieces, checking every part that holds any of them."""
        first = 0
        for part in self._arrays[name]:
            file, at, checksum = self.folder / part["file"], first, 0
            first += part["rows"]
            if first <= rows.start or at >= rows.stop:
                continue
            try:
                for piece in _pieces(file):
                    checksum = zlib.crc32(piece.data, checksum)
                    if wanted := range(max(at, rows.start), min(at + len(piece), rows.stop)):
                        yield wanted, piece[wanted.start - at : wanted.stop - at]
                    at += len(piece)
            except (FileNotFoundError, ValueError, SyntaxError, TokenError) as error:
                raise Damaged(f"{file} is missing or damaged. Copy it again.") from error
            if checksum != part["crc32"] or at != first:
                raise Damaged(f"{file} does not match its checksum. Copy it again.")
