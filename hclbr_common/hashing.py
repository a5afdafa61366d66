"""Hashes that never change between releases: splits and stored ID maps depend on them."""

import hashlib
from collections.abc import Iterable

import numpy as np

# The same value as `id_keys`, in DuckDB.
ID_KEY_SQL = "md5_number_upper({})"
MIXER = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def id_keys(ids: Iterable[str]) -> np.ndarray:
    """The keys that IDs are sorted by: the first eight bytes of their MD5."""
    digests = (hashlib.md5(text.encode(), usedforsecurity=False).digest()[:8] for text in ids)
    return np.frombuffer(b"".join(digests), dtype="<u8")


def salt_offset(salt: int) -> int:
    return (salt + 1) * 0x9E3779B97F4A7C15 % 2**64


def scramble(values: np.ndarray, salt: int = 0) -> np.ndarray:
    """SplitMix64: one well-spread uint64 for each integer."""
    mixed = values.astype(np.uint64)
    mixed += np.uint64(salt_offset(salt))
    for shift, factor in MIXER:
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def salt_for(purpose: str) -> int:
    """A salt that no other draw on the same numbers shares, whatever its seed."""
    return int(id_keys([purpose])[0])


def uniform(values: np.ndarray, salt: int = 0) -> np.ndarray:
    """A repeatable draw from [0, 1) for each integer."""
    return (scramble(values, salt) >> np.uint64(11)) / 2.0**53
