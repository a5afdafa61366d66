"""IDs become small integers as they are read, so that each one's text is stored once and not in every row."""

import numpy as np
import pyarrow as pa

from hclbr_common.compiling import kernel
from hclbr_common.hashing import MIXER

Array = np.ndarray
FIRST_SLOTS, IDS_AT_ONCE, WORD = 1 << 10, 512, 8
_FACTOR = np.uint64(MIXER[0][1])


class IdCoder:
    """A hash table that gives each distinct ID the next code. IDs whose hashes collide are told apart by their text."""

    # Tests keep fewer, to force collisions.
    hash_bits = 32

    def __init__(self) -> None:
        # A slot holds an ID's hash, and its code plus one.
        self._slots = np.zeros(FIRST_SLOTS, np.uint64)
        self._offsets, self._text, self.count = np.zeros(1, np.int32), np.empty(0, np.uint8), 0

    @property
    def nbytes(self) -> int:
        return self._slots.nbytes + 4 * self.count + int(self._offsets[self.count])

    def codes(self, ids: pa.Array) -> Array:
        _, offsets, text = ids.buffers()
        offsets = np.frombuffer(offsets or bytes(4), np.int32, len(ids) + 1, 4 * ids.offset)
        # Text is read a word at a time, so it is followed by a spare one.
        padded = np.zeros(offsets[-1] - offsets[0] + WORD, np.uint8)
        padded[:-WORD] = np.frombuffer(text or b"", np.uint8)[offsets[0] : offsets[-1]]
        self._make_room(len(ids), len(padded))
        codes, table = np.empty(len(ids), np.int32), (self._slots, self._offsets, _words(self._text))
        mask = np.uint64((1 << self.hash_bits) - 1)
        self.count = _encode(offsets - offsets[0], _words(padded), *table, self.count, mask, codes)
        return codes

    def _make_room(self, ids: int, text_bytes: int) -> None:
        self._offsets = _at_least(self._offsets, self.count + ids + 1)
        self._text = _at_least(self._text, int(self._offsets[self.count]) + text_bytes)
        if 3 * (self.count + ids) > 2 * len(self._slots):
            larger = np.zeros(1 << (2 * (self.count + ids)).bit_length(), np.uint64)
            _rehash(self._slots, larger)
            self._slots = larger

    def ids(self) -> pa.Array:
        """In the order of their codes."""
        return pa.StringArray.from_buffers(self.count, pa.py_buffer(self._offsets), pa.py_buffer(self._text))


def _at_least(array: Array, size: int) -> Array:
    if size <= len(array):
        return array
    larger = np.zeros(2 * size, array.dtype)
    larger[: len(array)] = array
    return larger


def _words(text: Array) -> Array:
    """The eight bytes that start at each byte."""
    return np.ndarray(len(text) - WORD + 1, "<u8", text, 0, (1,))


@kernel(inline="always")
def _word(words: Array, at: int, end: int) -> np.uint64:
    return words[np.uint64(at)] & (~np.uint64(0) >> np.uint64(8 * max(at + WORD - end, 0)))


@kernel
def _encode(
    offsets: Array, words: Array, slots: Array, starts: Array, stored: Array, count: int, mask: np.uint64, codes: Array
) -> int:
    last, half = np.uint64(len(slots) - 1), np.uint64(32)
    hashes, touched = np.empty(IDS_AT_ONCE, np.uint64), np.empty(IDS_AT_ONCE, np.uint64)
    for first in range(0, len(codes), IDS_AT_ONCE):
        size = min(IDS_AT_ONCE, len(codes) - first)
        for at in range(size):
            start, end = np.int64(offsets[first + at]), np.int64(offsets[first + at + 1])
            mixed = np.uint64(end - start)
            for place in range(start, end, WORD):
                mixed = (mixed ^ _word(words, place, end)) * _FACTOR
                mixed = (mixed ^ (mixed >> half)) * _FACTOR
            hashes[at] = (mixed >> half) & mask
        # Each look-up misses the cache three times. In loops of their own, those misses overlap.
        for at in range(size):
            touched[at] = slots[hashes[at] & last]
        for at in range(size):
            touched[at] = starts[np.uint32(touched[at]) - (touched[at] > 0)]
        for at in range(size):
            touched[at] = stored[touched[at]]
        for at in range(size):
            start, end = np.int64(offsets[first + at]), np.int64(offsets[first + at + 1])
            slot, code = hashes[at] & last, -1
            while code < 0 and slots[slot]:
                if slots[slot] >> half == hashes[at]:
                    code = int(np.int64(np.uint32(slots[slot]))) - 1
                    shift = starts[code] - start
                    is_same = starts[code + 1] == end + shift
                    for place in range(start, end if is_same else start, WORD):
                        is_same &= _word(words, place, end) == _word(stored, place + shift, end + shift)
                    code = code if is_same else -1
                slot = (slot + np.uint64(1)) & last
            if code < 0:
                code, count, shift = count, count + 1, starts[count] - start
                slots[slot], starts[count] = hashes[at] << half | np.uint64(count), end + shift
                for place in range(start, end, WORD):
                    stored[np.uint64(place + shift)] = words[np.uint64(place)]
            codes[first + at] = code
    return count


@kernel
def _rehash(slots: Array, larger: Array) -> None:
    last = np.uint64(len(larger) - 1)
    for entry in slots:
        if entry:
            slot = (entry >> np.uint64(32)) & last
            while larger[slot]:
                slot = (slot + np.uint64(1)) & last
            larger[slot] = entry
