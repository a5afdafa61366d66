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
        own = share(dataset.counts["user"], group.rank, group.size)
        bundles = read_csr(dataset, "user_bundle", own, [split])
        rows = np.flatnonzero(bundles.lengths)
        users, bundles = rows + own.start, bundles.take(rows)
        leaked, pairs = CSR.empty(len(rows)), int(bundles.lengths.sum())
        for pairs_of in seen:
            leaked = leaked.union(pairs_of(users))
            bundles = bundles.without(leaked)
        population = sum(group.all_gather(int(np.count_nonzero(bundles.lengths))))
        rows = np.flatnonzero(
            (bundles.lengths > 0) & (uniform(users, salt_for(f"scoring {split.name}")) * population < most)
        )
        return cls(
            users[rows],
            bundles.take(rows).packed(),
            leaked.take(rows).packed(),
            population,
            sum(group.all_gather(len(rows))),
            sum(group.all_gather(pairs - int(bundles.lengths.sum()))),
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
