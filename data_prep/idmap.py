"""From IDs to numbers and back, reading only the parts of an ID map that a question touches."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.parquet import StoredParquet
from hclbr_common.errors import Damaged
from hclbr_common.hashing import id_keys

UNKNOWN = -1
GROUPS_KEPT = 32


class IdMap:
    def __init__(self, stored: StoredParquet, count: int) -> None:
        self._stored = stored
        with stored.reading() as file:
            groups = [file.metadata.row_group(at) for at in range(file.num_row_groups)]
            self._firsts = np.cumsum([0, *(group.num_rows for group in groups)])
            self._last_keys = np.array([group.column(0).statistics.max for group in groups], np.uint64)
        if len(self) != count:
            raise Damaged(stored.location)
        self._group = lru_cache(GROUPS_KEPT)(self._read_group)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def _read_group(self, group: int) -> tuple[np.ndarray, pa.Array]:
        with self._stored.reading() as file:
            table = file.read_row_group(group, use_threads=False)
            return table["key"].to_numpy(), table["id"].combine_chunks()

    def _by_group(self, groups: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        order = np.argsort(groups, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
            if len(rows) and groups[rows[0]] < len(self._last_keys):
                yield int(groups[rows[0]]), rows

    def ids(self, numbers: np.ndarray) -> pa.Array:
        pieces, places, filled = [pa.array([], pa.string())], np.empty(len(numbers), np.int64), 0
        for group, rows in self._by_group(np.searchsorted(self._firsts, numbers, "right") - 1):
            pieces.append(self._group(group)[1].take(numbers[rows] - self._firsts[group]))
            places[rows] = np.arange(filled, filled := filled + len(rows))
        return pa.concat_arrays(pieces).take(places)

    def numbers(self, ids: Sequence[str]) -> np.ndarray:
        """Each ID's number, or UNKNOWN."""
        return self._find(id_keys(ids), pa.array(ids, pa.string()))

    def numbers_from(self, other: "IdMap", numbers: np.ndarray) -> np.ndarray:
        """This map's numbers for the IDs that have `numbers` in another."""
        found = np.empty(len(numbers), np.int32)
        for group, rows in other._by_group(np.searchsorted(other._firsts, numbers, "right") - 1):
            keys, ids = other._group(group)
            at = numbers[rows] - other._firsts[group]
            found[rows] = self._find(keys[at], ids.take(at))
        return found

    def keys(self, numbers: np.ndarray) -> np.ndarray:
        """The 64-bit hash of each number's ID."""
        keys = np.empty(len(numbers), np.uint64)
        for group, rows in self._by_group(np.searchsorted(self._firsts, numbers, "right") - 1):
            keys[rows] = self._group(group)[0][numbers[rows] - self._firsts[group]]
        return keys

    def numbers_of_keys(self, keys: np.ndarray) -> np.ndarray:
        """The number of the first ID that has each hash, or UNKNOWN."""
        numbers = np.full(len(keys), UNKNOWN, np.int32)
        for group, rows in self._by_group(np.searchsorted(self._last_keys, keys)):
            own_keys = self._group(group)[0]
            at = np.searchsorted(own_keys, keys[rows])
            numbers[rows] = np.where(own_keys[at] == keys[rows], self._firsts[group] + at, UNKNOWN)
        return numbers

    def _find(self, keys: np.ndarray, ids: pa.Array) -> np.ndarray:
        numbers = np.full(len(keys), UNKNOWN, np.int32)
        # IDs with equal keys stand side by side, and may run on into the next group.
        first_groups, last_groups = (np.searchsorted(self._last_keys, keys, side) for side in ("left", "right"))
        for groups in (first_groups, np.where(last_groups > first_groups, last_groups, len(self._last_keys))):
            for group, rows in self._by_group(groups):
                own_keys, own_ids = self._group(group)
                first, last = (np.searchsorted(own_keys, keys[rows], side) for side in ("left", "right"))
                for shift in range(int((last - first).max())):
                    at = np.minimum(first + shift, len(own_keys) - 1)
                    same = pc.equal(own_ids.take(at), ids.take(rows)).to_numpy(zero_copy_only=False)
                    numbers[rows[same]] = self._firsts[group] + at[same]
        return numbers
