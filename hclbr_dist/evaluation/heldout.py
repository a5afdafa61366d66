"""The users that a split is scored on, and what they hold out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from data_prep.dataset import Dataset, Split, share
from hclbr_common.hashing import salt_for, uniform
from hclbr_common.sets import among
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.shards import read_csr
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ranking.audience import Audience
from hclbr_dist.ranking.state import State

USERS_AT_ONCE = 1 << 21
# Gives the bundles that a model has seen with each of some users.
Seen = Callable[[np.ndarray], CSR]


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

    @classmethod
    def read(
        cls, dataset: Dataset, split: Split, most: int, group: ProcessGroup, seen: Sequence[Seen] = ()
    ) -> "HeldOut":
        """About `most` users at most, the same whatever the group's size."""
        own, holders, left_out = share(dataset.counts["user"], group.rank, group.size), [np.empty(0, np.int64)], 0

        def unseen(users: np.ndarray, bundles: CSR) -> tuple[CSR, CSR]:
            leaked = CSR.empty(len(users))
            for pairs_of in seen:
                leaked = leaked.union(pairs_of(users))
            return bundles.without(leaked) if seen else bundles.packed(), leaked

        for first in range(0, len(own), USERS_AT_ONCE):
            bundles = read_csr(dataset, "user_bundle", some := own[first : first + USERS_AT_ONCE], [split])
            rows = np.flatnonzero(bundles.lengths)
            kept, _ = unseen(rows + some.start, bundles.take(rows))
            holders.append(rows[kept.lengths > 0] + some.start)
            left_out += len(bundles.values) - len(kept.values)
        population = sum(group.all_gather(len(users := np.concatenate(holders))))
        users = users[uniform(users, salt_for(f"scoring {split.name}")) * population < most]
        bundles, leaked = unseen(users, read_csr(dataset, "user_bundle", users, [split]))
        return cls(
            users, bundles, leaked, population, sum(group.all_gather(len(users))), sum(group.all_gather(left_out))
        )

    def pairs(self) -> np.ndarray:
        """Each pair's user and bundle in one integer."""
        rows, bundles = self.bundles.pairs()
        return self.users[rows] << 32 | bundles

    def within(self, pairs: np.ndarray) -> "HeldOut":
        """Only those of the pairs that are among `pairs`. For a group of one."""
        kept = CSR.from_keys(self.bundles.keys()[among(self.pairs(), np.sort(pairs))], len(self.users))
        rows, leaked = np.flatnonzero(kept.lengths), self.leaked.union(self.bundles.without(kept))
        return HeldOut(self.users[rows], kept.take(rows), leaked.take(rows), self.population, len(rows), self.left_out)

    def audience(self, state: State) -> Audience:
        audience = state.known_users(self.users)
        return replace(audience, hidden=audience.hidden.union(self.leaked))
