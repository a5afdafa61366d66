"""The users that a split is scored on, and what they hold out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from data_prep.dataset import TESTING, Dataset, Split, share
from hclbr_common.hashing import salt_for, uniform
from hclbr_common.sets import among, pair_keys, sorted_set
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.shards import read_csr
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ranking.audience import Audience
from hclbr_dist.ranking.availability import AVAILABILITY, as_floats, is_available
from hclbr_dist.ranking.state import State

USERS_AT_ONCE = 1 << 21
# Gives the bundles that a model has seen with each of some users.
Seen = Callable[[np.ndarray], CSR]


def _on_offer(dataset: Dataset, timestamp: int) -> np.ndarray | None:
    names = [name for name in AVAILABILITY if name in dataset.manifest["attributes"].get("bundle", ())]
    offered = np.ones(dataset.counts["bundle"], bool)
    for rows in (
        dataset.attribute_batches("bundle", names) if names and not dataset.manifest["split"]["is_counter"] else ()
    ):
        dates = (as_floats(rows[name]) if name in names else None for name in AVAILABILITY)
        offered[rows["number"].to_numpy()] = is_available(timestamp, *dates)
    return None if offered.all() else offered


def _purchases(dataset: Dataset, relation: str, users: range | np.ndarray, splits: Sequence[Split]) -> CSR:
    """As `read_csr`, with what the users bought again in those splits."""
    run, keys = range(users[0], users[-1] + 1) if len(users) else range(0), [np.empty(0, np.int64)]
    keys += (pair_keys(events)[~events["viewed"]] for events in dataset.event_chunks(relation, run, splits))
    lists = CSR.from_keys(sorted_set(np.concatenate(keys)) - (run.start << 32), len(run))
    return lists if isinstance(users, range) else lists.take(users - run.start)


@dataclass
class HeldOut:
    """One worker's part of the scored users."""

    users: np.ndarray
    bundles: CSR
    # Pairs that an earlier model has seen. They are neither scored nor ranked.
    leaked: CSR
    # How many users of all the workers hold anything out, and how many of them are scored.
    population: int
    scored: int
    # How many of the split's pairs were leaked.
    left_out: int = 0
    # The bundles that were on offer when the window started, if any were not, and the pairs of the others.
    offered: np.ndarray | None = None
    not_offered: int = 0

    @classmethod
    def read(
        cls,
        dataset: Dataset,
        splits: tuple[Split, ...],
        most: int,
        group: ProcessGroup,
        seen: Sequence[Seen] = (),
        with_repeats: bool = False,
    ) -> "HeldOut":
        """About `most` users at most, the same whatever the group's size."""
        offered = _on_offer(dataset, dataset.cuts[splits == TESTING]) if dataset.cuts else None
        lists_of = partial(_purchases if with_repeats else read_csr, dataset, "user_bundle", splits=splits)
        held_out = cls._read(lists_of, dataset.counts["user"], offered, most, splits[0].name, group, seen)
        if held_out.not_offered and not held_out.population:
            # Nothing that sold was on offer, so those dates mean something else.
            return cls._read(lists_of, dataset.counts["user"], None, most, splits[0].name, group, seen)
        return held_out

    @classmethod
    def _read(
        cls,
        lists_of: Callable[..., CSR],
        user_count: int,
        offered: np.ndarray | None,
        most: int,
        name: str,
        group: ProcessGroup,
        seen: Sequence[Seen],
    ) -> "HeldOut":
        own, holders, dropped = share(user_count, group.rank, group.size), [np.empty(0, np.int64)], np.zeros(2, int)

        def scored(users: np.ndarray, bundles: CSR) -> tuple[CSR, CSR, list[int]]:
            leaked = CSR.empty(len(users))
            for pairs_of in seen:
                leaked = leaked.union(pairs_of(users))
            unseen = bundles.without(leaked) if seen else bundles.packed()
            kept = unseen if offered is None else unseen.among(offered)
            return kept, leaked, [bundles.lengths.sum() - len(unseen.values), len(unseen.values) - len(kept.values)]

        for first in range(0, len(own), USERS_AT_ONCE):
            bundles = lists_of(some := own[first : first + USERS_AT_ONCE])
            rows = np.flatnonzero(bundles.lengths)
            kept, _, counts = scored(rows + some.start, bundles.take(rows))
            holders.append(rows[kept.lengths > 0] + some.start)
            dropped += counts
        population = sum(group.all_gather(len(users := np.concatenate(holders))))
        users = users[uniform(users, salt_for(f"scoring {name}")) * population < most]
        bundles, leaked, _ = scored(users, lists_of(users))
        left_out, not_offered = sum(group.all_gather(dropped), np.zeros(2, int)).tolist()
        count = sum(group.all_gather(len(users)))
        return cls(users, bundles, leaked, population, count, left_out, offered, not_offered)

    def pairs(self) -> np.ndarray:
        """Each pair's user and bundle in one integer."""
        rows, bundles = self.bundles.pairs()
        return self.users[rows] << 32 | bundles

    def within(self, pairs: np.ndarray) -> "HeldOut":
        """Only those of the pairs that are among `pairs`. For a group of one."""
        kept = CSR.from_keys(self.bundles.keys()[among(self.pairs(), np.sort(pairs))], len(self.users))
        rows, leaked = np.flatnonzero(kept.lengths), self.leaked.union(self.bundles.without(kept))
        return replace(
            self, users=self.users[rows], bundles=kept.take(rows), leaked=leaked.take(rows), scored=len(rows)
        )

    def audience(self, state: State) -> Audience:
        audience = state.known_users(self.users)
        return replace(audience, hidden=audience.hidden.union(self.leaked))
