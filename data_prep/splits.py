"""Which user-bundle pairs are held out, and which user-item rows must wait with them."""

from dataclasses import dataclass

import numpy as np

from data_prep.dataset import NO_TIMESTAMP, Split, periods
from data_prep.options import PrepareOptions
from data_prep.reading.timestamps import DAY, MICROSECONDS, parse_timestamp
from data_prep.scratch import Arrays
from data_prep.timeline import NEVER, date_text
from hclbr_common.errors import InputError
from hclbr_common.hashing import scramble, uniform
from hclbr_common.sets import pair_keys

# A window in time is long enough once it has this many users: as many as the reranker is fitted on.
WINDOW_USERS = 6000
# Earlier windows make up for a small one, and a random split would train on the future.
FEWEST_USERS = 20


@dataclass(frozen=True)
class Cuts:
    """Where the future starts for some users' rows."""

    users: range
    are_in_time: bool
    # One timestamp for each of them.
    validation_from: np.ndarray
    # Only a split in time has a state that sees validation's rows and not the test's.
    test_from: int | None = None

    def at_validation(self, rows: Arrays) -> np.ndarray:
        return self.validation_from[rows["source"] - self.users.start]

    def periods(self, rows: Arrays) -> np.ndarray:
        """The split of rows that are never scored themselves."""
        if "timestamp" not in rows:
            return np.zeros(len(rows["source"]), np.int8)
        if self.test_from is None:
            return (rows["timestamp"] >= self.at_validation(rows)) * np.int8(Split.WITHHELD)
        return periods(rows["timestamp"], self.validation_from[0] if self.users else NEVER, *[self.test_from] * 2)


@dataclass(frozen=True)
class SplitRule:
    method: str
    reason: str
    options: PrepareOptions
    validation_from: int = NEVER
    test_from: int = NEVER
    test_until: int = NEVER
    # The share of the pairs at `test_from` itself that validate, where no others would.
    tied_validation: float = 0.0
    # Whether a random split leaves every user a training pair.
    keeps_history: bool = True
    # A given split that has no validation part lends it from training.
    lends_validation: bool = False

    def assign(self, pairs: Arrays) -> np.ndarray:
        """The split of each of some users' distinct pairs, which are sorted by user."""
        options = self.options
        if self.method == "time":
            split = periods(timestamps := pairs["timestamp"], self.validation_from, self.test_from, self.test_until)
            if self.tied_validation:
                draws = uniform(pair_keys(pairs), options.seed)
                split[(timestamps == self.test_from) & (draws < self.tied_validation)] = Split.VALIDATION
            return split
        if self.method == "given" and not self.lends_validation:
            return pairs["split"]
        if self.method == "given":
            split, training = pairs["split"].copy(), pairs["split"] == Split.TRAIN
            split[training] = self._at_random({name: v[training] for name, v in pairs.items()}, 0.0)
            return split
        if self.method == "last":
            later, size = _places(pairs, options.seed, pairs["timestamp"])
            test = np.minimum(options.last, size - 1)
            return _from_the_end(later, np.minimum(options.last, size - 1 - test), test)
        return self._at_random(pairs, options.shares[1])

    def _at_random(self, pairs: Arrays, test_share: float) -> np.ndarray:
        later, size = _places(pairs, self.options.seed)
        # Rounding at random keeps the shares right among users with few pairs.
        held_share = test_share + self.options.shares[0]
        held = np.minimum(
            size * held_share + uniform(pairs["source"], 2 * self.options.seed), size - self.keeps_history
        )
        held = held.astype(np.int64)
        test = (held * test_share / held_share + uniform(pairs["source"], 2 * self.options.seed + 1)).astype(np.int64)
        return _from_the_end(later, held - test, test)

    def cuts(self, pairs: Arrays, users: range) -> Cuts:
        firsts = np.full(len(users), self.validation_from)
        if self.method == "last":
            held = (pairs["split"] != Split.TRAIN) & (pairs["timestamp"] != NO_TIMESTAMP)
            np.minimum.at(firsts, pairs["source"][held] - users.start, pairs["timestamp"][held])
        return Cuts(users, self.method in ("time", "last"), firsts, self.test_from if self.method == "time" else None)


def _places(pairs: Arrays, seed: int, timestamps: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """How many of the user's pairs come after each, and how many the user has. Ties fall at random."""
    users = pairs["source"].astype(np.int64)
    chance = (scramble(users << 32 | pairs["target"], seed) >> np.uint64(32)).astype(np.int64)
    order = np.lexsort((users << 32 | chance,) if timestamps is None else (chance, timestamps, users))
    starts = np.flatnonzero(np.diff(users, prepend=-1))
    sizes = np.diff(starts, append=len(users))
    later = np.empty(len(users), np.int64)
    later[order] = np.repeat(starts + sizes, sizes) - 1 - np.arange(len(users))
    return later, np.repeat(sizes, sizes)


def _from_the_end(later: np.ndarray, validation: np.ndarray, test: np.ndarray) -> np.ndarray:
    return (later < test + validation).astype(np.int8) + (later < test)


def choose_rule(
    sample: Arrays,
    with_items: np.ndarray,
    sampled_share: float,
    given: bool,
    lacks_validation: bool,
    options: PrepareOptions,
    is_counter: bool,
) -> SplitRule:
    """Settle the split on the distinct pairs of a fixed sample of users, some of whom are `with_items`."""
    method = options.split_method
    if method == "given" and not given:
        raise InputError("--split given needs user_bundle_train and user_bundle_valid. Add them.")
    if given and method in ("auto", "given"):
        reason = "the source has one" + (", and validation is drawn from training" if lacks_validation else "")
        return SplitRule("given", reason, options, lends_validation=lacks_validation)

    reason = "it was asked for"
    if not (sample.get("timestamp", np.empty(0)) != NO_TIMESTAMP).any():
        if method in ("time", "last"):
            raise InputError(f"--split {method} needs timestamps. Name them with --column timestamp=NAME.")
        reason = reason if method == "random" else "there are no timestamps"
    elif method == "last":
        return SplitRule("last", reason, options)
    elif method != "random":
        starts = _DatedPairs(sample, sampled_share, is_counter).cuts(options)
        split = SplitRule("time", reason, options, *starts).assign(sample)
        with_history = np.concatenate([sample["source"][split == Split.TRAIN], with_items])
        users = len(np.intersect1d(sample["source"][split == Split.VALIDATION], with_history))
        leaves = f"leaves {users:,} validation users with a history"
        if method == "time" or users >= FEWEST_USERS:
            reason = reason if method == "time" else "there are timestamps, and it leaves enough to validate on"
            return SplitRule("time", reason, options, *starts)
        reason = f"a time split {leaves}, and {FEWEST_USERS} are needed"
    rule = SplitRule("random", reason, options)
    if (rule.assign(sample) == Split.VALIDATION).any():
        return rule
    return SplitRule("random", f"{reason}; users have too few pairs to keep one each", options, keeps_history=False)


class _DatedPairs:
    """The dated pairs of a share of the users, in order."""

    def __init__(self, sample: Arrays, sampled_share: float, is_counter: bool) -> None:
        dated = np.flatnonzero(sample["timestamp"] != NO_TIMESTAMP)
        order = dated[np.argsort(sample["timestamp"][dated], kind="stable")]
        self.timestamps, self.users = sample["timestamp"][order], sample["source"][order]
        self.enough_users, self.is_counter = WINDOW_USERS * sampled_share, is_counter

    def at(self, position: float) -> int:
        return int(self.timestamps[max(round(position), 0)]) if round(position) < len(self.timestamps) else NEVER

    def before(self, timestamp: int) -> int:
        return int(np.searchsorted(self.timestamps, timestamp))

    def window_start(self, end: int, share: float) -> int:
        """Of the shortest window that has enough users and lasts a day. It takes at most a `share` of what is left."""
        last = self.before(end)
        first = min(round(last * (1 - share)), last - 1)
        newest = np.sort(np.unique(self.users[first:last][::-1], return_index=True)[1])
        if len(newest) > self.enough_users:
            short = last - 1 - int(newest[int(self.enough_users)])
            a_day = last if self.is_counter else self.before(self.at(last - 1) - DAY + 1)
            first = max(first, min(short, a_day))
        return self.at(first)

    def _given(self, text: str | None, option: str) -> int | None:
        return parse_timestamp(text, option, self.is_counter) if text else None

    def cuts(self, options: PrepareOptions) -> tuple[int, int, int, float]:
        """The fields of a `SplitRule`. With --test-from, no row after that date has a say in them."""
        start = self._given(options.validation_from, "--validation-from")
        test_from = self._given(options.test_from, "--test-from")
        if start is not None and not self.timestamps[0] < start <= self.timestamps[-1]:
            span = " to ".join(date_text(int(timestamp), self.is_counter) for timestamp in self.timestamps[[0, -1]])
            raise InputError(f"The user-bundle pairs run from about {span}. Put --validation-from between those.")
        if start is not None and test_from is not None and start >= test_from:
            date = date_text(test_from, self.is_counter)
            raise InputError(f"The test starts at {date}. Put --validation-from before that.")
        if options.horizon:
            return *self._by_horizon(options, start, test_from), 0.0

        count, (validation_share, test_share) = len(self.timestamps), options.shares
        if is_short := options.validation_share is None and not options.test_share:
            test_share = min(test_share, validation_share)
        validating = validation_share / (validation_share + test_share)
        if test_from is not None:
            validation_share = (
                validation_share if is_short else validation_share * count / max(self.before(test_from), 1)
            )
        elif start is not None:
            test_from = self.at(count - (count - self.before(start)) * (1 - validating))
        else:
            shorten = is_short and test_share
            test_from = self.window_start(NEVER, test_share) if shorten else self.at(count * (1 - test_share))
            validation_share *= count / max(self.before(test_from), 1)
        if start is None:
            earlier = self.before(test_from) * (1 - validation_share)
            start = self.window_start(test_from, min(validation_share, 1)) if is_short else self.at(earlier)
        tied = 0.0
        if not options.test_from and test_from != NEVER and self.before(start) == self.before(test_from):
            # Dates without a time of day put all of validation at the test's first timestamp, so chance divides it.
            tied = (count - self.before(start)) * validating / (self.before(test_from + 1) - self.before(test_from))
        return start, test_from, NEVER, tied

    def _by_horizon(self, options: PrepareOptions, start: int | None, test_from: int | None) -> tuple[int, int, int]:
        if (options.horizon or "")[-1].isdigit() != self.is_counter:
            form = "small numbers, so give a number" if self.is_counter else "dates, so give a unit, as in 14d"
            raise InputError(f"--horizon is {options.horizon}, but the timestamps are {form}.")
        length, end = round(options.horizon_seconds * MICROSECONDS), int(self.timestamps[-1]) + 1
        if options.test_share == 0 and test_from is None:
            return end - length if start is None else start, NEVER, NEVER
        is_last = start is None and test_from is None
        if test_from is None:
            test_from = end - length if start is None else start + length
        return test_from - length if start is None else start, test_from, NEVER if is_last else test_from + length
