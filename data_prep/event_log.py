"""A graph's rows as its events, and as the distinct pairs that they make."""

from typing import NamedTuple

import numpy as np

from data_prep.dataset import BACKTEST, EDGE_COLUMNS, NO_TIMESTAMP, SERVING, TRAINING, Split
from data_prep.scratch import Arrays
from hclbr_common.compiling import kernel
from hclbr_common.sets import pair_keys

# For each split, a bit for each of the three states that see it. Then a split for each such set of bits.
_STATES = np.array([(split in TRAINING) + 2 * (split in BACKTEST) + 4 * (split in SERVING) for split in Split])
_SPLITS = np.array([np.argmax(states == _STATES) for states in range(8)], np.int8)


def packed(edges: Arrays) -> np.ndarray:
    """Source, target and split in one integer, which sorts many times faster than three."""
    keys = edges["source"].astype(np.uint64)
    keys <<= np.uint64(31)
    keys |= edges["target"].astype(np.uint32)
    keys <<= np.uint64(2)
    # The splits of returned sales need a third bit, which is lost.
    keys |= edges["split"].astype(np.uint8) & np.uint8(3)
    return keys


@kernel
def _first_of_each_pair(keys: np.ndarray) -> tuple[np.ndarray, ...]:
    """Among sorted keys: where it stands, and its source, target and split."""
    sources, targets = np.empty(len(keys), np.int32), np.empty(len(keys), np.int32)
    starts, splits, count = np.empty(len(keys), np.int64), np.empty(len(keys), np.int8), 0
    for at, key in enumerate(keys.view(np.int64)):
        if at == 0 or keys[at] ^ keys[at - 1] > 3:
            starts[count], sources[count], targets[count] = at, key >> 33 & 0x7FFFFFFF, key >> 2 & 0x7FFFFFFF
            splits[count], count = key & 3, count + 1
    return starts[:count], sources[:count], targets[:count], splits[:count]


def distinct(edges: Arrays) -> Arrays:
    """Each pair once, sorted, in the earliest split that it has."""
    (keys := packed(edges)).sort()
    return dict(zip(EDGE_COLUMNS, _first_of_each_pair(keys)[1:], strict=True))


class Log(NamedTuple):
    # Each pair once, sorted, in its earliest split and at its earliest timestamp.
    pairs: Arrays
    # In the order of their pairs, and where each pair's start.
    events: Arrays
    starts: np.ndarray

    @classmethod
    def of(cls, rows: Arrays, are_order_lines: bool = False) -> "Log":
        """Rows of a pair at one timestamp are one event. Undated ones each count, unless they are a bundle's lines."""
        keys, details = packed(rows), {name: rows[name] for name in ("event", "timestamp") if name in rows}
        if details:
            keys = keys[order := np.argsort(keys)]
            details = {name: values[order] for name, values in details.items()}
        else:
            keys.sort()
        if (repeats := keys[1:] == keys[:-1]).any():
            at = np.flatnonzero(np.append(repeats, False) | np.append(False, repeats))
            # Shifted by one, NO_TIMESTAMP wraps round to the latest.
            order = at[np.lexsort((*(values[at] - 1 for values in details.values()), keys[at]))]
            for values in details.values():
                values[at] = values[order]
                repeats &= values[1:] == values[:-1]
            if not are_order_lines:
                repeats &= "timestamp" in details and details["timestamp"][1:] != NO_TIMESTAMP
            kept = np.append(True, ~repeats)
            keys, details = keys[kept], {name: values[kept] for name, values in details.items()}
        starts, *columns = _first_of_each_pair(keys)
        pairs = dict(zip(EDGE_COLUMNS, columns, strict=True))
        log = cls(pairs, details | {"split": (keys & np.uint64(3)).astype(np.int8)}, starts)
        log.events.update({name: log.for_events(pairs[name]) for name in EDGE_COLUMNS[:2]})
        if "timestamp" in details:
            timestamps = details["timestamp"]
            pairs["timestamp"] = np.minimum.reduceat(timestamps - 1, starts) + 1 if log.has_repeats else timestamps
        return log

    @property
    def has_repeats(self) -> bool:
        return len(self.starts) < len(self.events["split"])

    def for_events(self, of_pairs: np.ndarray) -> np.ndarray:
        if not self.has_repeats:
            return of_pairs
        return np.repeat(of_pairs, np.diff(self.starts, append=len(self.events["split"])))

    def split_events(self, periods: np.ndarray) -> Arrays:
        """The events once the pairs have their splits. None is seen before its pair is, or before its own period."""
        splits = np.maximum(np.maximum(periods, self.events["split"]), self.for_events(self.pairs["split"]))
        splits[self.starts] = self.pairs["split"]
        return self.events | {"split": splits}


def merged(first: Arrays, second: Arrays) -> Arrays:
    """The rows of both, by pair. Those that lack a column are purchases, or undated."""
    both = {}
    for name in first.keys() | second.keys():
        missing = np.int64(NO_TIMESTAMP) if name == "timestamp" else np.int8(0)
        both[name] = np.concatenate([own.get(name, np.full(len(own["source"]), missing)) for own in (first, second)])
    order = np.argsort(pair_keys(both), kind="stable")
    return {name: values[order] for name, values in both.items()}


def held_at_cuts(rows: Arrays, at_validation: np.ndarray, at_test: np.ndarray) -> Arrays:
    """Those of some returned sales that were still owned at either cut, each in the split that says so."""
    states = at_validation + 2 * at_test
    kept = {name: rows[name][states > 0] for name in ("source", "target", "timestamp")}
    return kept | {"split": _SPLITS[states[states > 0]]}


def with_returned(pairs: Arrays, returned: Arrays) -> Arrays:
    """A pair is in every state that any of its sales is in."""
    both = merged(pairs, returned)
    starts = np.flatnonzero(np.diff(pair_keys(both), prepend=-1))
    united = {name: both[name][starts] for name in EDGE_COLUMNS}
    states = np.bitwise_or.reduceat(_STATES[both["split"]], starts)
    united["split"] = np.where(states == _STATES[united["split"]], united["split"], _SPLITS[states])
    if "timestamp" in pairs:
        united["timestamp"] = np.minimum.reduceat(both["timestamp"] - 1, starts) + 1
    return united
