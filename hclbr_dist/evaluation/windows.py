"""Other cuts of a split in time: earlier windows, the middle of validation, and where an earlier run's data ended."""

from collections.abc import Iterator

import numpy as np

from data_prep.dataset import INTERACTIONS, NO_TIMESTAMP, SERVING, TESTING, TRAINING, VALIDATING, Dataset, Split, share
from data_prep.recut import Recut, first_seconds
from data_prep.timeline import MICROSECONDS, NEVER
from hclbr_common.sets import among
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.evaluation.heldout import Seen

USERS_SAMPLED = 100_000
# Each earlier window has this share of the training pairs, and takes a pass over all the data.
WINDOW_SHARE, MOST_WINDOWS, MOST_EDGES = 0.07, 8, 20_000_000


def _sample(dataset: Dataset, splits: tuple[Split, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The first users' pairs in some splits, and the second of each, oldest first."""
    users, none = range(min(dataset.counts["user"], USERS_SAMPLED)), np.empty(0, np.int64)
    found = [(none, none)] + [
        first_seconds(c, "user_bundle") for c in dataset.event_chunks("user_bundle", users, splits)
    ]
    keys, seconds = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(seconds)[np.count_nonzero(seconds == NO_TIMESTAMP) :]
    return keys[order], seconds[order]


def _recut(dataset: Dataset, moved: tuple[Split, ...], cuts: list[int], group: ProcessGroup) -> Dataset:
    users = share(dataset.counts["user"], group.rank, group.size)
    return Recut.of(dataset, moved, cuts, users, lambda own: np.concatenate(group.all_gather(own)))


def _pairs_from(dataset: Dataset, splits: tuple[Split, ...]) -> tuple[np.ndarray, np.ndarray]:
    """As `_sample`, of the pairs that are first seen once validation has started."""
    assert dataset.cuts
    keys, seconds = _sample(dataset, splits)
    first = np.searchsorted(seconds, dataset.cuts[0] // MICROSECONDS)
    return keys[first:], seconds[first:] * MICROSECONDS


def earlier_windows(dataset: Dataset, group: ProcessGroup) -> Iterator[Dataset]:
    """The dataset with validation moved back into its training pairs, a window at a time."""
    is_echoed = dataset.manifest["summary"]["echo"]["found"] and "dated" not in dataset.event_facts("user_item")
    if not dataset.cuts or is_echoed or sum(map(dataset.edge_count, INTERACTIONS)) > MOST_EDGES:
        return
    seconds, end = _sample(dataset, TRAINING)[1], dataset.cuts[0]
    for nth in range(1, MOST_WINDOWS + 1) if len(seconds) else ():
        start = int(seconds[int(len(seconds) * (1 - nth * WINDOW_SHARE))])
        if seconds[0] < start and (start := start * MICROSECONDS) < end:
            yield _recut(dataset, (*TRAINING, *VALIDATING), [start, end, end], group)
            end = start


def later_half(dataset: Dataset, group: ProcessGroup) -> Dataset | None:
    """The dataset with the earlier half of its validation window given to training, if that can be halved."""
    assert dataset.cuts
    timestamps = _pairs_from(dataset, (*TRAINING, *VALIDATING))[1]
    if not len(timestamps) or (middle := int(timestamps[len(timestamps) // 2])) == timestamps[0]:
        return None
    return _recut(dataset, VALIDATING, [middle, NEVER, NEVER], group)


def after(seen: Seen, dataset: Dataset, group: ProcessGroup) -> Dataset:
    """The dataset with validation and the test moved past what an earlier run has seen, if they start before that."""
    keys, timestamps = _pairs_from(dataset, SERVING)
    known = np.count_nonzero(among(keys, seen(np.arange((keys >> 32).max(initial=0) + 1)).keys()))
    if known == len(keys) or timestamps[known] == timestamps[0]:
        return dataset
    test_from = int(timestamps[(known + len(keys)) // 2]) if dataset.edge_count("user_bundle", TESTING) else NEVER
    return _recut(dataset, SERVING, [int(timestamps[known]), test_from, NEVER], group)
