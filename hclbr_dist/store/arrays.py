"""Arrays that several workers write in parts, as .npy files, and that any number can read."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hclbr_common.checksums import read_checked, write_checked
from hclbr_common.errors import Damaged
from hclbr_common.sets import all_below
from hclbr_common.storage import Location
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.ops.csr import CSR
from hclbr_dist.store.array_files import ArrayFile, write_array

INDEX = "index.json"


class ArrayWriter:
    """An array is its parts, in the order of the ranks and then of the calls. The index makes it exist."""

    def __init__(self, folder: Location, group: ProcessGroup) -> None:
        self.folder, self._group = folder, group
        self._parts: dict[str, list[dict[str, Any]]] = {}
        self._list_names: list[str] = []
        self.facts: dict[str, Any] = {}

    def add(self, name: str, array: np.ndarray) -> None:
        parts = self._parts.setdefault(name, [])
        file = self.folder / f"{name}.{self._group.rank}-{len(parts)}.npy"
        parts.append(write_array(file, array.dtype, array.shape, [array]))

    def add_once(self, name: str, array: np.ndarray) -> None:
        """Add an array that every worker has whole."""
        if self._group.is_leader:
            self.add(name, array)

    def add_csr(self, name: str, lists: CSR) -> None:
        """Every worker adds its run of the rows. They end up in one file, for kernels to walk."""
        self._list_names.append(name)
        sizes = self._group.all_gather(int(lists.lengths.sum()))
        dtype = np.int32 if sum(sizes) < 2**31 else np.int64
        ends = lists.lengths.cumsum(dtype=dtype) + sum(sizes[: self._group.rank])
        self.add(f"{name}.offsets", np.insert(ends, 0, 0) if self._group.is_leader else ends)
        self.add(f"{name}.values", lists.packed().values)

    def finish(self, facts: dict[str, Any] | None = None, durable: bool = True) -> None:
        group, arrays = self._group, self._gathered(self._parts)
        joined = [f"{name}.{half}" for name in self._list_names for half in ("offsets", "values")]
        own = {name: [self._join(name, arrays[name])] for name in joined[group.rank :: group.size] if group.size > 1}
        arrays |= self._gathered(own)
        if durable:
            for part in [part for parts in arrays.values() for part in parts][group.rank :: group.size]:
                (self.folder / part["file"]).sync()
        group.barrier()
        if group.is_leader:
            write_checked(self.folder / INDEX, {"arrays": arrays, "facts": self.facts | (facts or {})})
        group.barrier()

    def _gathered(self, own: dict[str, list[dict[str, Any]]]) -> dict[str, list[dict[str, Any]]]:
        arrays: dict[str, list[dict[str, Any]]] = {}
        for parts in self._group.all_gather(own):
            for name, described in parts.items():
                arrays[name] = arrays.get(name, []) + described
        return arrays

    def _join(self, name: str, parts: list[dict[str, Any]]) -> dict[str, Any]:
        files = [ArrayFile(self.folder, part) for part in parts]
        dtype = next((piece.dtype for file in files for piece in file.pieces()), np.dtype(np.int32))
        pieces = (piece for file in files for piece in file.pieces())
        joined = write_array(self.folder / f"{name}.npy", dtype, (sum(file.rows for file in files),), pieces)
        for file in files:
            file.location.remove()
        return joined


class Arrays:
    """Files are mapped, and only what is used is read and verified. An array given a shape must also be float32."""

    def __init__(self, folder: Location) -> None:
        self.folder, index = folder, read_checked(folder / INDEX)
        try:
            self._files = {name: [ArrayFile(folder, part) for part in parts] for name, parts in index["arrays"].items()}
            self.facts: dict[str, Any] = index["facts"]
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise Damaged(folder / INDEX) from error

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def _parts(self, name: str) -> list[ArrayFile]:
        if not self._files.get(name):
            raise Damaged(self.folder / INDEX)
        return self._files[name]

    def _require(self, holds: bool, name: str) -> None:
        if not holds:
            raise Damaged(self._parts(name)[0].location)

    def map_all(self) -> None:
        """Keep every local file readable, even if a later training replaces it."""
        for parts in self._files.values() if self.folder.is_local else ():
            for part in parts:
                part.unverified()

    def whole(self, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        parts = [part.whole() for part in self._parts(name)]
        array = parts[0] if len(parts) == 1 else np.concatenate(parts)
        self._require(shape is None or (array.shape, array.dtype) == (shape, np.float32), name)
        return array

    def numbers(self, name: str, count: int | None, bound: int) -> np.ndarray:
        """A vector of integers, each from 0 up to `bound`."""
        array = self.whole(name)
        self._require(array.ndim == 1 and count in (None, len(array)) and all_below(array, bound), name)
        return array

    def csr(self, name: str, rows: int, bound: int) -> CSR:
        values = self.numbers(f"{name}.values", None, bound)
        offsets = self.numbers(f"{name}.offsets", rows + 1, len(values) + 1)
        self._require(bool((offsets[1:] >= offsets[:-1]).all()), f"{name}.offsets")
        return CSR.from_offsets(offsets, values)

    def take(self, name: str, rows: np.ndarray, width: int) -> np.ndarray:
        parts = self._parts(name)
        firsts, out = np.cumsum([0, *(part.rows for part in parts)]), np.empty((len(rows), width), np.float32)
        self._require(all_below(rows, firsts[-1]), name)
        holders = np.searchsorted(firsts, rows, "right") - 1
        for holder in np.unique(holders):
            taken = parts[holder].take(rows[holders == holder] - firsts[holder])
            if (taken.shape[1:], taken.dtype) != ((width,), np.float32):
                raise Damaged(parts[holder].location)
            out[holders == holder] = taken
        return out

    def read(self, name: str, rows: range) -> Iterator[tuple[range, np.ndarray]]:
        """A run of rows, in pieces, verifying every part that holds any of them."""
        self._require(sum(part.rows for part in self._parts(name)) >= rows.stop, name)
        first = 0
        for part in self._parts(name):
            at, first = first, first + part.rows
            for piece in part.pieces() if first > rows.start and at < rows.stop else ():
                if wanted := range(max(at, rows.start), min(at + len(piece), rows.stop)):
                    yield wanted, piece[wanted.start - at : wanted.stop - at]
                at += len(piece)
