"""The echo guard: a shop that logs a bundle's items as purchases gives its held-out bundles away."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from data_prep.dataset import Split
from data_prep.scratch import Arrays
from data_prep.sets import among

PAIRS_MEASURED = 20_000
NEARLY_ALL = 0.9
# Taste alone makes buyers own a few bundles whole. Youshu's excess is .01, MealRec-H's .99.
ECHO_FROM = 0.1
_ENTRIES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Echo:
    """How often a user's items cover a bundle: one of their training bundles, and someone else's."""

    own_bundles: float
    other_bundles: float

    @property
    def found(self) -> bool:
        return self.own_bundles - self.other_bundles >= ECHO_FROM


def as_matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=shape)


def _within_budget(entries: np.ndarray) -> Iterator[slice]:
    """Runs of rows that together expand to a bounded number of entries."""
    starts = np.flatnonzero(np.diff(entries.cumsum() // _ENTRIES_AT_ONCE, prepend=-1))
    return map(slice, starts, [*starts[1:], len(entries)])


def measure(pairs: Arrays, user_items: Arrays, contents: sparse.csr_array) -> Echo:
    """Measure on the training pairs of users who have items."""
    sizes = np.diff(contents.indptr)
    usable = (pairs["split"] == Split.TRAIN) & (sizes[pairs["target"]] > 0)
    usable &= np.isin(pairs["source"], user_items["source"], kind="table")
    rows = np.flatnonzero(usable)
    if not len(rows):
        return Echo(0.0, 0.0)
    rows = rows[:: -(-len(rows) // PAIRS_MEASURED)]
    users, bundles = pairs["source"][rows], pairs["target"][rows]
    owned = user_items["source"].astype(np.int64) << 32 | user_items["target"]

    def covered(buyers: np.ndarray) -> float:
        whole = 0
        for run in _within_budget(sizes[bundles]):
            pair, item = contents[bundles[run]].nonzero()
            wanted = buyers[run][pair].astype(np.int64) << 32 | item
            has = among(wanted, owned)
            whole += int((np.bincount(pair, has) >= NEARLY_ALL * sizes[bundles[run]]).sum())
        return whole / len(rows)

    return Echo(covered(users), covered(np.roll(users, len(users) // 2)))


def given_away(pairs: Arrays, user_items: Arrays, users: range, contents: sparse.csr_array) -> np.ndarray:
    """Marks the item rows that a held-out bundle explains and no training bundle does."""
    held = pairs["split"] != Split.TRAIN
    shape = len(users), contents.shape[0]
    held_out, training = (
        as_matrix(pairs["source"][part] - users.start, pairs["target"][part], shape) for part in (held, ~held)
    )
    marks = np.zeros(len(user_items["source"]), bool)
    for run in _within_budget((held_out + training) @ np.diff(contents.indptr)):
        first = users.start + run.start
        rows = slice(*np.searchsorted(user_items["source"], [first, users.start + run.stop]))
        if rows.stop > rows.start:
            only_held_out = (held_out[run] @ contents) > (training[run] @ contents)
            only_held_out.sort_indices()
            marks[rows] = only_held_out[user_items["source"][rows] - first, user_items["target"][rows]]
    return marks
