"""A dataset with a split in time, seen as if it had been cut at other times."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from data_prep.dataset import EDGE_COLUMNS, INTERACTIONS, NO_TIMESTAMP, Dataset, Split, is_among, periods, undirected
from data_prep.timeline import MICROSECONDS
from hclbr_common.hashing import uniform
from hclbr_common.sets import among, pair_keys

Chunk = dict[str, np.ndarray]


def first_seconds(events: Chunk, relation: str) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of a chunk of events, and when each was first seen. One with no date has NO_TIMESTAMP."""
    if relation == "user_bundle":
        events = {name: values[~events["viewed"]] for name, values in events.items()}
    starts = np.flatnonzero(np.diff(keys := pair_keys(events), prepend=-1))
    # Shifted by one, NO_TIMESTAMP wraps round to the latest.
    return keys[starts], np.minimum.reduceat(events["second"] - 1, starts) + 1


@dataclass(frozen=True)
class Recut(Dataset):
    """It holds the pairs that change their split in memory, so the cuts must be near the end of a large dataset."""

    # The splits whose dated events are cut again, and the three new cuts in seconds.
    moved: Sequence[Split] = ()
    seconds: Sequence[int] = ()
    # For each relation, sorted pairs and their new splits.
    pairs: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, repr=False)
    original: Dataset | None = field(default=None, repr=False)

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        moved: Sequence[Split],
        cuts: Sequence[int],
        users: range,
        joined: Callable[[np.ndarray], np.ndarray],
    ) -> "Recut":
        """Each worker reads its own `users`, and `joined` gives it everyone's."""
        assert dataset.cuts
        seconds, pairs = [cut // MICROSECONDS for cut in cuts], {}
        since = min(seconds[0], dataset.cuts[0] // MICROSECONDS)
        for relation in INTERACTIONS:
            found = [(np.empty(0, np.int64), np.empty(0, np.int8))]
            for chunk in dataset.event_chunks(relation, users, moved) if dataset.event_facts(relation) else ():
                keys, firsts = first_seconds(chunk, relation)
                keys, firsts = keys[firsts >= since], firsts[firsts >= since]
                splits = periods(firsts, *seconds)
                if relation == "user_bundle" and seconds[0] == seconds[1]:
                    # Dates without a time of day may put both windows on one, so chance divides its pairs.
                    splits[(firsts == seconds[0]) & (uniform(keys) < 0.5)] = Split.VALIDATION
                found.append((keys, splits))
            keys, splits = (joined(np.concatenate(parts)) for parts in zip(*found, strict=True))
            pairs[relation] = keys, splits
        manifest = dataset.manifest | {"split": dataset.manifest["split"] | {"cuts": list(cuts)}}
        return cls(dataset.location, manifest, dataset._verified, moved, seconds, pairs, dataset)

    def edge_count(self, relation: str, splits: Sequence[Split] = tuple(Split)) -> int:
        """At most."""
        return super().edge_count(relation, [*splits, *self.moved] if min(splits) < Split.RETURNED else splits)

    def edge_chunks(
        self, relation: str, sources: range, splits: Sequence[Split], columns: Sequence[str] = ("source", "target")
    ) -> Iterator[Chunk]:
        assert self.original
        keys, new_splits = self.pairs.get(undirected(relation) if relation.count("_") == 1 else "", (np.empty(0),) * 2)
        if relation not in INTERACTIONS and len(keys):
            order = np.argsort(keys := keys << 32 | keys >> 32)
            keys, new_splits = keys[order], new_splits[order]
        for chunk in self.original.edge_chunks(relation, sources, tuple(Split), list({*EDGE_COLUMNS, *columns})):
            own, chunk["split"] = pair_keys(chunk), chunk["split"].copy()
            changes = among(own, keys) & is_among(chunk["split"], self.moved)
            chunk["split"][changes] = new_splits[np.searchsorted(keys, own[changes])]
            kept = is_among(chunk["split"], splits)
            yield {name: chunk[name][kept] for name in columns}

    def event_chunks(self, relation: str, sources: range, splits: Sequence[Split]) -> Iterator[Chunk]:
        assert self.original
        for chunk in self.original.event_chunks(relation, sources, tuple(Split)):
            changes = is_among(chunk["split"], self.moved) & (chunk["second"] != NO_TIMESTAMP)
            chunk["split"] = np.where(changes, periods(chunk["second"], *self.seconds), chunk["split"])
            kept = is_among(chunk["split"], splits)
            yield {name: values[kept] for name, values in chunk.items()}
