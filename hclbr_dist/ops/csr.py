"""Sparse rows of node numbers, and the integer work done on them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hclbr_common.compiling import kernel
from hclbr_common.sets import among, sorted_set

Array = np.ndarray


class CSR(NamedTuple):
    """Row r is values[starts[r]:ends[r]], so rows can be picked and reordered without copying values."""

    starts: np.ndarray
    ends: np.ndarray
    values: np.ndarray

    @classmethod
    def from_offsets(cls, offsets: np.ndarray, values: np.ndarray) -> "CSR":
        return cls(offsets[:-1], offsets[1:], values)

    @classmethod
    def from_lengths(cls, lengths: np.ndarray, values: np.ndarray) -> "CSR":
        return cls.from_offsets(offsets_of(lengths), values)

    @classmethod
    def of(cls, rows: Sequence[Sequence[int] | np.ndarray]) -> "CSR":
        values = np.concatenate([np.empty(0, np.int32), *(np.asarray(row, np.int32) for row in rows)])
        return cls.from_lengths(np.array([len(row) for row in rows], np.int32), values)

    @classmethod
    def empty(cls, rows: int) -> "CSR":
        return cls.from_offsets(np.zeros(rows + 1, np.int32), np.empty(0, np.int32))

    @classmethod
    def joined(cls, parts: Sequence["CSR"]) -> "CSR":
        values = np.concatenate([part.packed().values for part in parts])
        return cls.from_lengths(np.concatenate([part.lengths for part in parts]), values)

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.starts

    def row(self, row: int) -> np.ndarray:
        return self.values[self.starts[row] : self.ends[row]]

    def take(self, rows: np.ndarray | slice) -> "CSR":
        return CSR(self.starts[rows], self.ends[rows], self.values)

    def only(self, kept: np.ndarray) -> "CSR":
        """The same rows, with those that `kept` does not mark made empty."""
        return self._replace(ends=np.where(kept, self.ends, self.starts))

    def packed(self) -> "CSR":
        """The same rows, with just their values, in order."""
        offsets = offsets_of(self.lengths)
        values = np.empty(offsets[-1], self.values.dtype)
        _pack(self.starts, self.ends, self.values, values)
        return CSR.from_offsets(offsets, values)

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        return np.repeat(np.arange(len(self.starts)), self.lengths), self.packed().values

    @classmethod
    def from_keys(cls, keys: np.ndarray, rows: int) -> "CSR":
        return cls.from_lengths(np.bincount(keys >> 32, minlength=rows), keys.astype(np.int32))

    def keys(self) -> np.ndarray:
        """Each entry's row and value in one integer."""
        rows, values = self.pairs()
        return rows << 32 | values

    def union(self, other: "CSR") -> "CSR":
        return CSR.from_keys(sorted_set(np.concatenate([self.keys(), other.keys()])), len(self.starts))

    def without(self, other: "CSR") -> "CSR":
        own = sorted_set(self.keys())
        return CSR.from_keys(own[~among(own, np.sort(other.keys()))], len(self.starts))

    def among(self, marked: np.ndarray) -> "CSR":
        """Only the values that a mask marks."""
        keys = self.keys()
        return CSR.from_keys(keys[marked[keys & 0xFFFFFFFF]], len(self.starts))

    def renumbered(self, new_numbers: np.ndarray) -> "CSR":
        """Sorted rows of the values' new numbers, less those that have a negative one."""
        rows, values = self.pairs()
        values = new_numbers[values]
        return CSR.from_keys(sorted_set((rows << 32 | values)[values >= 0]), len(self.starts))

    def between(self, low: int, high: int) -> "CSR":
        """The part of each sorted row from `low` up to `high`."""
        starts, ends = _between(self.starts, self.ends, self.values, low, high)
        return CSR(starts, ends, self.values)

    def kept_edges(self, nodes: np.ndarray, key: int, rate: float) -> np.ndarray:
        """Edge dropout, where row r is nodes[r]. An edge's fate depends on its ends and the key, either way round."""
        kept = np.empty(int(self.lengths.sum()), np.bool_)
        _keep(self.starts, self.ends, self.values, nodes, np.uint64(key), np.uint64(threshold_of(rate)), kept)
        return kept

    def drop_edges(self, nodes: np.ndarray, key: int, rate: float) -> "CSR":
        kept = self.kept_edges(nodes, key, rate)
        offsets = _compress(self.starts, self.ends, self.values, kept, values := np.empty(len(kept) + 1, np.int32))
        return CSR.from_offsets(offsets, values[: offsets[-1]])


def threshold_of(rate: float) -> int:
    """Dropout keeps whatever hashes to at least this, in 32 bits."""
    return int(rate * 2**32)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int32 if lengths.sum() < 2**31 else np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def distinct(numbers: np.ndarray, bound: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct numbers, all below `bound`, and where each given one stands among them."""
    if bound <= 16 * len(numbers):
        return _distinct_by_marking(numbers, bound)
    if bound <= 256 * len(numbers):
        return _distinct_by_bits(numbers, bound)
    keys = numbers.astype(np.int64) << 32
    keys |= np.arange(len(keys))
    keys.sort()
    return _distinct_of_sorted(keys)


def key_of(*numbers: int) -> int:
    """One 63-bit key for a random choice that these numbers decide."""
    key = 0
    for number in numbers:
        key = int(mix(np.uint64((key + number + 1) % 2**64))) >> 1
    return key


@kernel(inline="always")
def mix(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel(inline="always")
def first_at_least(values: np.ndarray, start: int, end: int, wanted: int) -> int:
    low, high = np.int64(start), np.int64(end)
    while low < high:
        middle = (low + high) >> 1
        if values[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return int(low)


@kernel(inline="always")
def contains(values: np.ndarray, start: int, end: int, wanted: int) -> bool:
    at = first_at_least(values, start, end, wanted)
    return at < end and values[at] == wanted


@kernel
def _pack(starts: np.ndarray, ends: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    filled = 0
    for row in range(len(starts)):
        for at in range(starts[row], ends[row]):
            out[np.uint64(filled)] = values[np.uint64(at)]
            filled += 1


@kernel
def _between(
    starts: np.ndarray, ends: np.ndarray, values: np.ndarray, low: int, high: int
) -> tuple[np.ndarray, np.ndarray]:
    firsts, lasts = np.empty_like(starts), np.empty_like(ends)
    for row in range(len(starts)):
        firsts[row] = first_at_least(values, starts[row], ends[row], low)
        lasts[row] = first_at_least(values, firsts[row], ends[row], high)
    return firsts, lasts


@kernel
def _keep(starts: Array, ends: Array, values: Array, nodes: Array, key: int, threshold: int, kept: Array) -> None:
    filled = 0
    for row in range(len(starts)):
        for at in range(starts[row], ends[row]):
            node, other = np.int64(nodes[row]), np.int64(values[np.uint64(at)])
            bits = mix(np.uint64(min(node, other) << 32 | max(node, other)) ^ key) >> np.uint64(32)
            # A loop is no edge of the data: it passes a node through a mean.
            kept[np.uint64(filled)] = (bits >= threshold) | (node == other)
            filled += 1


@kernel
def _compress(starts: Array, ends: Array, values: Array, kept: Array, out: Array) -> Array:
    offsets, seen, filled = np.zeros(len(starts) + 1, np.int32), 0, 0
    for row in range(len(starts)):
        for at in range(starts[row], ends[row]):
            out[np.uint64(filled)] = values[np.uint64(at)]
            filled, seen = filled + kept[np.uint64(seen)], seen + 1
        offsets[row + 1] = filled
    return offsets


@kernel
def _distinct_by_marking(numbers: np.ndarray, bound: int) -> tuple[np.ndarray, np.ndarray]:
    place = np.zeros(bound, np.int32)
    for number in numbers:
        place[np.uint64(number)] = 1
    found, count = np.empty(min(bound, len(numbers)) + 1, np.int32), 0
    for number in range(bound):
        found[np.uint64(count)] = number
        present, place[number] = place[number], count
        count += present
    positions = np.empty(len(numbers), np.int32)
    for at in range(len(numbers)):
        positions[at] = place[np.uint64(numbers[at])]
    return found[:count], positions


@kernel(inline="always")
def _ones(word: np.uint64) -> int:
    """LLVM makes one instruction of this."""
    word -= (word >> np.uint64(1)) & np.uint64(0x5555555555555555)
    word = (word & np.uint64(0x3333333333333333)) + ((word >> np.uint64(2)) & np.uint64(0x3333333333333333))
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return int(np.int64((word * np.uint64(0x0101010101010101)) >> np.uint64(56)))


@kernel
def _distinct_by_bits(numbers: np.ndarray, bound: int) -> tuple[np.ndarray, np.ndarray]:
    """A number's position is how many bits are set before its own."""
    words, one = np.zeros(bound // 64 + 1, np.uint64), np.uint64(1)
    for number in numbers:
        words[np.uint64(number >> 6)] |= one << np.uint64(number & 63)
    before, count = np.empty(len(words), np.int32), 0
    for at in range(len(words)):
        before[at] = count
        count += _ones(words[at])
    found, positions = np.empty(count, np.int32), np.empty(len(numbers), np.int32)
    for at, number in enumerate(numbers):
        word = np.uint64(number >> 6)
        positions[at] = before[word] + _ones(words[word] & ((one << np.uint64(number & 63)) - one))
        found[np.uint64(positions[at])] = number
    return found, positions


@kernel
def _distinct_of_sorted(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    found, positions = np.empty(len(keys), np.int32), np.empty(len(keys), np.int32)
    count, last = 0, -1
    for key in keys:
        count += key >> 32 != last
        last = key >> 32
        found[count - 1] = last
        positions[key & 0xFFFFFFFF] = count - 1
    return found[:count], positions
