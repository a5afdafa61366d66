"""Which user-bundle pairs are held out, and which user-item rows must wait with them."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np

from data_prep.dataset import Split
from data_prep.numbering import NO_TIMESTAMP
from data_prep.options import ENOUGH_USERS, PrepareOptions
from data_prep.reading.timestamps import MICROSECONDS, parse_timestamp
from data_prep.scratch import Arrays
from hclbr_common.errors import InputError
from hclbr_common.hashing import scramble, uniform
from hclbr_common.sets import pair_keys

NEVER = np.iinfo(np.int64).max


def date_text(timestamp: int, is_counter: bool) -> str:
    if is_counter:
        return f"{timestamp / MICROSECONDS:.15g}"
    return f"{datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=timestamp):%Y-%m-%d %H:%M:%S}"


@dataclass(frozen=True)
class SplitRule:
    method: str
    reason: str
    options: PrepareOptions
    validation_from: int = NEVER
    test_from: int = NEVER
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
            timestamps = pairs["timestamp"]
            tested = timestamps >= self.test_from
            if self.tied_validation:
                draws = uniform(pair_keys(pairs), options.seed)
                tested &= (timestamps > self.test_from) | (draws >= self.tied_validation)
            return (timestamps >= self.validation_from).astype(np.int8) + tested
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
        return self._at_random(pairs, options.test_share)

    def _at_random(self, pairs: Arrays, test_share: float) -> np.ndarray:
        later, size = _places(pairs, self.options.seed)
        # Rounding at random keeps the shares right among users with few pairs.
        held_share = test_share + self.options.validation_share
        held = np.minimum(
            size * held_share + uniform(pairs["source"], 2 * self.options.seed), size - self.keeps_history
        )
        held = held.astype(np.int64)
        test = (held * test_share / held_share + uniform(pairs["source"], 2 * self.options.seed + 1)).astype(np.int64)
        return _from_the_end(later, held - test, test)

    def cutoffs(self, pairs: Arrays, users: range) -> np.ndarray | None:
        """For each user, the timestamp from which rows are the future."""
        if self.method == "time":
            return np.full(len(users), self.validation_from)
        if self.method != "last":
            return None
        cutoffs, held = np.full(len(users), NEVER), pairs["split"] != Split.TRAIN
        held &= pairs["timestamp"] != NO_TIMESTAMP
        np.minimum.at(cutoffs, pairs["source"][held] - users.start, pairs["timestamp"][held])
        return cutoffs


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
    sample: Arrays, given: bool, lacks_validation: bool, options: PrepareOptions, is_counter: bool
) -> SplitRule:
    """Settle the split on the distinct pairs of a fixed sample of users."""
    method = options.split_method
    if method == "given" and not given:
        raise InputError("--split given needs user_bundle_train and user_bundle_valid. Add them.")
    if given and method in ("auto", "given"):
        reason = "the source has one" + (", and validation is drawn from training" if lacks_validation else "")
        return SplitRule("given", reason, options, lends_validation=lacks_validation)

    timestamps = sample.get("timestamp", np.empty(0, np.int64))
    timestamps = np.sort(timestamps[timestamps != NO_TIMESTAMP])
    reason = "it was asked for"
    if not len(timestamps):
        if method in ("time", "last"):
            raise InputError(f"--split {method} needs timestamps. Name them with --column timestamp=NAME.")
        reason = reason if method == "random" else "there are no timestamps"
    elif method == "last":
        return SplitRule("last", reason, options)
    elif method != "random":
        starts = _time_cutoffs(timestamps, options, is_counter)
        split = SplitRule("time", reason, options, *starts).assign(sample)
        users = len(np.intersect1d(*(sample["source"][split == s] for s in (Split.TRAIN, Split.VALIDATION))))
        leaves = f"leaves {users:,} validation users with a history"
        if method == "time" or users >= ENOUGH_USERS:
            reason = reason if method == "time" else "there are timestamps, and it leaves enough to validate on"
            return SplitRule("time", reason, options, *starts)
        reason = f"a time split {leaves}, and {ENOUGH_USERS} are needed"
    rule = SplitRule("random", reason, options)
    if (rule.assign(sample) == Split.VALIDATION).any():
        return rule
    return SplitRule("random", f"{reason}; users have too few pairs to keep one each", options, keeps_history=False)


def _time_cutoffs(timestamps: np.ndarray, options: PrepareOptions, is_counter: bool) -> tuple[int, int, float]:
    def timestamp_at(share: float) -> int:
        position = round(share * len(timestamps))
        return int(timestamps[position]) if position < len(timestamps) else NEVER

    def share_before(timestamp: int) -> float:
        return float(np.searchsorted(timestamps, timestamp)) / len(timestamps)

    validation_from = (
        parse_timestamp(options.validation_from, "--validation-from", is_counter) if options.validation_from else None
    )
    if validation_from is not None and not timestamps[0] < validation_from <= timestamps[-1]:
        span = " to ".join(date_text(int(timestamp), is_counter) for timestamp in timestamps[[0, -1]])
        raise InputError(f"The user-bundle pairs run from about {span}. Put --validation-from between those.")
    # What follows the start of validation is divided in the ratio of the two shares.
    held_share = options.validation_share + options.test_share
    held = held_share if validation_from is None else 1 - share_before(validation_from)
    test_from = timestamp_at(1 - held * options.test_share / held_share)
    if options.test_from:
        test_from = parse_timestamp(options.test_from, "--test-from", is_counter)
        if validation_from is not None and validation_from >= test_from:
            raise InputError(
                f"The test starts at {date_text(test_from, is_counter)}. Put --validation-from before that."
            )
    if validation_from is None:
        validation_from = timestamp_at(max(share_before(test_from) - options.validation_share, 0))
    tied = 0.0
    if not options.test_from and test_from != NEVER and share_before(validation_from) == share_before(test_from):
        # Dates without a time of day put all of validation at the test's first timestamp, so chance divides its pairs.
        held = 1 - share_before(validation_from)
        tied = held * options.validation_share / held_share / (share_before(test_from + 1) - share_before(test_from))
    return validation_from, test_from, tied
