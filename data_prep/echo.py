"""The echo guard: a shop that logs a bundle's items as purchases gives its held-out bundles away.

A user has an item either of their own accord, with a chance that their activity, its popularity and their taste
give, or because a bundle's sale logged it. The guard measures the second chance, and undoes it for held-out sales.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from data_prep.dataset import TRAINING, is_among
from data_prep.scratch import Arrays
from hclbr_common.hashing import salt_for, uniform
from hclbr_common.sets import among, pair_keys

# Bundles' items that the measured users' pairs may expand to, and that each share is taken over.
ENTRIES_MEASURED, ENTRIES_COMPARED = 2_000_000, 100_000
# Taste shows in the items that a user was likely to have anyway. Echo shows as much in the least likely quarter.
UNLIKELY_SHARE = 0.25
# Echo is a logged share of LEAST_SHARE that is well above what taste gives, or any of PLAIN_SHARE.
LEAST_SHARE, TIMES_TASTE, PLAIN_SHARE = 0.04, 3.0, 0.2
STANDARD_ERRORS, FEWEST_ENTRIES = 4.0, 50
_ENTRIES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Echo:
    # The share of a bundle's items that its buyers have, and that other users have.
    own_bundles: float = 0.0
    other_bundles: float = 0.0
    # The share of a sale's items that is logged with it, or 0 where taste explains the above.
    logged_share: float = 0.0

    @property
    def found(self) -> bool:
        return self.logged_share > 0


def as_matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=shape)


def _within_budget(entries: np.ndarray) -> Iterator[slice]:
    """Runs of rows that together expand to a bounded number of entries."""
    starts = np.flatnonzero(np.diff(entries.cumsum() // _ENTRIES_AT_ONCE, prepend=-1))
    return map(slice, starts, [*starts[1:], len(entries)])


def _activity(unexplained: np.ndarray, explained: sparse.csr_array, item_shares: np.ndarray) -> np.ndarray:
    """How many items each user would have without echo, from their rows outside their bundles."""
    return unexplained / np.maximum(1 - explained.sign() @ item_shares, 0.05)


@dataclass(frozen=True)
class Guard:
    # Of training sales, and of held-out ones.
    logged_shares: tuple[float, float]
    # Each item's share of the rows that users have of their own accord, and how much taste raises it.
    item_shares: np.ndarray
    taste_lift: float

    def given_away(
        self, pairs: Arrays, user_items: Arrays, users: range, contents: sparse.csr_array
    ) -> tuple[np.ndarray, np.ndarray]:
        """Marks the item rows that only a held-out bundle explains, and the rows to withhold.

        Withholding all of the first would leave a hole in the shape of the held-out bundle. So a row stays with the
        chance that it would have been there without the held-out sales.
        """
        training = is_among(pairs["split"], TRAINING)
        shape = len(users), contents.shape[0]
        trained, held_out = (
            as_matrix(pairs["source"][part] - users.start, pairs["target"][part], shape)
            for part in (training, ~training)
        )
        only_held_out, withheld = np.zeros((2, len(user_items["source"])), bool)
        draws = uniform(pair_keys(user_items), salt_for("echo"))
        for run in _within_budget((held_out + trained).astype(np.int64) @ np.diff(contents.indptr)):
            first = users.start + run.start
            rows = slice(*np.searchsorted(user_items["source"], [first, users.start + run.stop]))
            if rows.stop > rows.start:
                owners, items = user_items["source"][rows] - first, user_items["target"][rows]
                by_trained, by_held_out = ((sales[run] @ contents).sorted_indices() for sales in (trained, held_out))
                before, more = by_trained[owners, items], by_held_out[owners, items]
                unexplained = np.bincount(owners, before + more == 0, by_trained.shape[0])
                activity = _activity(unexplained, by_trained + by_held_out, self.item_shares)
                absent = 1 - np.minimum(self.taste_lift * activity[owners] * self.item_shares[items], 1)
                absent *= (1 - self.logged_shares[0]) ** before
                present = 1 - absent * (1 - self.logged_shares[1]) ** more
                withheld[rows] = (more > 0) & (draws[rows] * present > 1 - absent)
                only_held_out[rows] = (more > 0) & (before == 0)
        return only_held_out, withheld


class _Entries(NamedTuple):
    """Pairs of a user and an item."""

    has: np.ndarray
    # The chance of that from activity and popularity alone, and how many of the user's own bundles hold the item.
    expected: np.ndarray
    sales: np.ndarray
    # The user's rows times the item's. Unlike `expected`, it does not depend on which rows bundles explain.
    degrees: np.ndarray
    # So that bundles count equally.
    weights: np.ndarray

    def share(self, chosen: np.ndarray | slice = slice(None)) -> float:
        return float(self.has[chosen] @ self.weights[chosen] / max(self.weights[chosen].sum(), 1e-9))


class _Sample:
    """The first users' bundles and items."""

    def __init__(self, pairs: Arrays, user_items: Arrays, contents: sparse.csr_array) -> None:
        self.contents, self.owned = contents, pair_keys(user_items)
        users, owners, items = int(pairs["source"][-1]) + 1, user_items["source"], user_items["target"]
        self.bought = as_matrix(pairs["source"], pairs["target"], (users, contents.shape[0]))
        self.items = as_matrix(owners, items, (users, contents.shape[1]))
        self.item_degrees = np.bincount(items, minlength=contents.shape[1])
        self.explained = (self.bought @ contents).sorted_indices()
        free = self.explained[owners, items] == 0
        self.user_rows, self.item_rows = np.bincount(owners, free, users), np.bincount(items, free, contents.shape[1])
        # Popular bundles hide their items from most users' free rows, which a few rounds of fitting correct.
        self.activity = self.user_rows
        for _ in range(3):
            exposure = self.activity.sum() - self.explained.sign().T @ self.activity
            self.item_shares = self.item_rows / np.maximum(exposure, 1)
            self.item_shares /= max(self.item_shares.sum(), 1e-9)
            self.activity = _activity(self.user_rows, self.explained, self.item_shares)

    def of_bundles(self, users: np.ndarray, bundles: np.ndarray) -> _Entries:
        pair, items = self.contents[bundles].nonzero()
        return self.entries(users[pair], items, 1 / np.diff(self.contents.indptr)[bundles][pair])

    def to_their_taste(self, users: np.ndarray, bundles: np.ndarray) -> Iterator[_Entries]:
        """Items near a pair: a fellow buyer's own, those of their other bundles, and those of a similar bundle."""
        repeats = max(1, ENTRIES_COMPARED // len(users))
        fellows = _neighbour(buyers := self.bought.T.tocsr(), np.repeat(bundles, repeats), "fellow")
        others = fellows != np.repeat(users, repeats)
        items = _neighbour(self.items, fellows[others], "item")
        yield self.entries(np.repeat(users, repeats)[others], items, np.ones(len(items)))
        for graph in (buyers, self.contents):
            yield self.of_bundles(users, _neighbour(graph.T.tocsr(), _neighbour(graph, bundles, "there"), "back"))

    def entries(self, users: np.ndarray, items: np.ndarray, weights: np.ndarray) -> _Entries:
        has = among(users.astype(np.int64) << 32 | items, self.owned)
        sales = self.explained[users, items] if len(users) else np.zeros(0)
        # A row must not count towards its own expectation.
        own = has & (sales == 0)
        activity = self.activity[users] * (1 - own / np.maximum(self.user_rows[users], 1))
        shares = self.item_shares[items] * (1 - own / np.maximum(self.item_rows[items], 1))
        degrees = (np.diff(self.items.indptr)[users] - has) * (self.item_degrees[items] - has)
        return _Entries(has, np.minimum(activity * shares, 1), sales, degrees, weights)


def _neighbour(graph: sparse.csr_array, rows: np.ndarray, purpose: str) -> np.ndarray:
    """One neighbour of each row, at random."""
    degrees = np.diff(graph.indptr)[rows]
    return graph.indices[graph.indptr[rows] + (uniform(np.arange(len(rows)), salt_for(purpose)) * degrees).astype(int)]


class _Finding(NamedTuple):
    """What the training pairs, or the held-out ones, show."""

    own_bundles: float = 0.0
    other_bundles: float = 0.0
    logged_share: float = 0.0
    is_echo: bool = False
    taste_lift: float = 1.0
    entries: int = 0


def _examine(sample: _Sample, users: np.ndarray, bundles: np.ndarray) -> _Finding:
    if not len(users):
        return _Finding()
    step = max(1, min(np.diff(sample.contents.indptr)[bundles].sum() // ENTRIES_COMPARED, len(users) // 2000))
    users, bundles = users[::step], bundles[::step]
    own, others = sample.of_bundles(users, bundles), sample.of_bundles(np.roll(users, len(users) // 2), bundles)
    unlikely, tastes, lifts = np.quantile(own.degrees, UNLIKELY_SHARE), [], []
    for alike in sample.to_their_taste(users, bundles):
        free = alike.sales == 0
        comparable = free & (alike.degrees <= unlikely)
        tastes.append(alike.share(comparable) if np.count_nonzero(comparable) >= FEWEST_ENTRIES else 0.0)
        lifts.append((alike.has[free].sum() + 1) / (alike.expected[free].sum() + 1))

    # Fellow buyers' items may share a taste that bundles do not follow, so they only speak against a faint echo.
    chosen, taste = own.degrees <= unlikely, max(tastes[1:])
    observed, entries = own.share(chosen), int(chosen.sum())
    logged = _logged_share(observed, taste, own.sales[chosen], own.weights[chosen])
    stands_out = logged >= PLAIN_SHARE or (logged >= LEAST_SHARE and observed >= TIMES_TASTE * max(tastes))
    is_echo = stands_out and observed - taste > STANDARD_ERRORS * np.sqrt((observed + taste) / 2 / entries)
    return _Finding(own.share(), others.share(), logged, bool(is_echo), max(lifts[1:]), entries)


def measure(pairs: Arrays, user_items: Arrays, contents: sparse.csr_array) -> tuple[Echo, Guard | None]:
    """Measure on users who have items. A shop may have begun or ceased to log them, so held-out pairs count apart."""
    sizes = np.diff(contents.indptr)
    usable = (sizes[pairs["target"]] > 0) & np.isin(pairs["source"], user_items["source"], kind="table")
    if not usable.any():
        return Echo(), None
    pairs = {name: values[usable] for name, values in pairs.items()}
    last = pairs["source"][min(np.searchsorted(sizes[pairs["target"]].cumsum(), ENTRIES_MEASURED), usable.sum() - 1)]
    pairs, user_items = ({name: v[rows["source"] <= last] for name, v in rows.items()} for rows in (pairs, user_items))
    sample, training = _Sample(pairs, user_items, contents), is_among(pairs["split"], TRAINING)
    trained, held_out = (_examine(sample, pairs["source"][at], pairs["target"][at]) for at in (training, ~training))
    if not (trained.is_echo or held_out.is_echo):
        return Echo(trained.own_bundles, trained.other_bundles), None
    shares = trained.logged_share, (held_out if held_out.entries >= FEWEST_ENTRIES else trained).logged_share
    guard = Guard(shares, sample.item_shares.astype(np.float32), trained.taste_lift)
    return Echo(
        trained.own_bundles, trained.other_bundles, (trained if trained.is_echo else held_out).logged_share
    ), guard


def _logged_share(observed: float, taste: float, sales: np.ndarray, weights: np.ndarray) -> float:
    """The share that gives the observed one, since an item in several of a user's bundles has several chances."""
    shares, by_count = np.linspace(0, 1, 1001), np.bincount(sales.astype(np.int64).clip(max=100), weights)
    predicted = 1 - (1 - taste) * (1 - shares[:, None]) ** np.arange(len(by_count)) @ by_count / by_count.sum()
    return 1.0 if observed > 1 - 1e-6 > taste else float(shares[np.abs(predicted - observed).argmin()])
