"""Sets of integers as sorted arrays. np.unique and np.isin hash first, and are a hundred times slower on wide keys."""

import numpy as np


def sorted_set(values: np.ndarray) -> np.ndarray:
    values = np.sort(values)
    return values[np.append(True, values[1:] != values[:-1])] if len(values) else values


def among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Marks the values that are in a sorted array."""
    if not len(ordered):
        return np.zeros(values.shape, bool)
    return ordered.take(np.searchsorted(ordered, values), mode="clip") == values


def marks(numbers: np.ndarray, count: int) -> np.ndarray:
    marked = np.zeros(count, bool)
    marked[numbers] = True
    return marked


def all_below(numbers: np.ndarray, bound: int) -> bool:
    """Whether every number is a valid index into `bound` rows. Seen as unsigned, a negative one is too large."""
    if numbers.dtype.kind != "i":
        return False
    limit = min(bound, 2 ** (8 * numbers.itemsize - 1))
    return not numbers.size or int(numbers.view(f"u{numbers.itemsize}").max()) < limit


def pair_keys(edges: dict[str, np.ndarray]) -> np.ndarray:
    """Each edge's source and target in one integer, which sorts as the pair does."""
    return edges["source"].astype(np.int64) << 32 | edges["target"]
