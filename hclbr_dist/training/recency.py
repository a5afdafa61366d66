"""What a state keeps of the event logs: each product's recent sales, and each user's own history."""

from collections.abc import Sequence

import numpy as np

from data_prep.dataset import NO_TIMESTAMP, Dataset, Split, ends, share
from hclbr_common.sets import among, pair_keys
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ranking.history import BOUGHT_ONCE, TREND_HALF_LIVES, marks_of
from hclbr_dist.store.arrays import ArrayWriter

USERS_DATING, BESTSELLER_DAYS = 100_000, 14
# A few dates may be mistyped, and lie far in the future.
NEWEST_SHARE = 0.001


class Clock:
    """Ages count back from the newest events that a state sees."""

    def __init__(self, dataset: Dataset, splits: Sequence[Split]) -> None:
        sample = dataset.event_chunks("user_bundle", range(min(dataset.counts["user"], USERS_DATING)), splits)
        seconds = np.concatenate([np.empty(0, np.int64), *(chunk["second"] for chunk in sample)])
        seconds = seconds[seconds != NO_TIMESTAMP]
        first, self.now = np.quantile(seconds if len(seconds) else [0], [NEWEST_SHARE, 1 - NEWEST_SHARE]).tolist()
        # Timestamps that only count are taken to span a year.
        self._day = max(self.now - first, 1) / 365 if dataset.manifest["split"].get("is_counter") else 86_400

    def ages(self, seconds: np.ndarray) -> np.ndarray:
        """In days. That of an undated event is infinite."""
        days = (np.maximum(self.now - seconds, 0) / self._day).astype(np.float32)
        return np.where(seconds == NO_TIMESTAMP, np.float32(np.inf), days)


def write_history(
    writer: ArrayWriter,
    dataset: Dataset,
    relation: str,
    splits: Sequence[Split],
    lists: CSR,
    clock: Clock,
    group: ProcessGroup,
) -> None:
    """`lists` are the products of this worker's users, packed. The marks are written in the same order."""
    kind, facts = ends(relation)[1], dataset.event_facts(relation)
    users, marks = share(dataset.counts["user"], group.rank, group.size), np.full(len(lists.values), BOUGHT_ONCE)
    # Purchases at each half-life, those of the last days, and views.
    trends = np.zeros((len(TREND_HALF_LIVES) + 2, dataset.counts[kind]))
    viewed = [(np.empty(0, np.int64), np.empty(0, np.int16))]
    for events in dataset.event_chunks(relation, users, splits):
        if not len(ages := clock.ages(events["second"])):
            continue
        bought = ~events["viewed"]
        weights = [*(np.exp2(-ages / half_life) for half_life in TREND_HALF_LIVES), ages < BESTSELLER_DAYS]
        for trend, weight in zip(trends, [*(own * bought for own in weights), weights[1] * ~bought], strict=True):
            np.add.at(trend, events["target"], weight.astype(np.float64))

        starts = np.flatnonzero(np.diff(keys := pair_keys(events) - (users.start << 32), prepend=-1))
        own = marks_of(np.minimum.reduceat(ages, starts), np.add.reduceat(bought, starts, dtype=np.int32))
        keys, first, last = keys[starts], int(keys[0] >> 32), int(keys[-1] >> 32)
        listed = lists.take(slice(first, last + 1)).keys() + (first << 32)
        has_events = among(listed, keys)
        marks[lists.starts[first] : lists.ends[last]][has_events] = own[np.searchsorted(keys, listed[has_events])]
        if kind == "bundle" and "views" in facts:
            viewed.append((keys[unlisted := ~among(keys, listed)], own[unlisted]))

    writer.add_csr(f"{relation}_marks", lists._replace(values=marks))
    if "dated" in facts:
        *decayed, bestsellers, views = group.all_reduce(trends).astype(np.float32)
        writer.add_once(f"{kind}_trends", np.column_stack([*decayed, views]))
        if kind == "bundle":
            writer.add_once("recent_popularity", bestsellers)
    if kind == "bundle" and "views" in facts:
        keys, own = map(np.concatenate, zip(*viewed, strict=True))
        writer.add_csr("viewed_user_bundle", only_viewed := CSR.from_keys(keys, len(users)))
        writer.add_csr("viewed_user_bundle_marks", only_viewed._replace(values=own))
