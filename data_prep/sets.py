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
