"""The users that a split is scored on, and what they hold out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from data_prep.dataset import Dataset, Split, share
from data_prep.hashing import salt_for, uniform
from data_prep.sets import among
from hclbr_dist.graph.shards import read_lists
from hclbr_dist.ops.lists import Lists
from hclbr_dist.ranking.audience import Audience
from hclbr_dist.ranking.state import State
from hclbr_dist.sharding.team import Team

# Gives the bundles that a model has seen with each of some users.
Seen = Callable[[np.ndarray], Lists]


@dataclass
class HeldOut:
    """One worker's part of the scored users."""

    users: np.ndarray
    bundles: Lists
    # Pairs that an earlier model has seen. They are neither scored nor ranked.
    spoiled: Lists
    # How many users of all the workers hold anything out, and how many of them are scored.
    population: int
    scored: int
    # How many of the split's pairs were spoiled.
    left_out: int = 0

    @classmethod
    def read(cls, dataset: Dataset, split: Split, most: int, team: Team, seen: Sequence[Seen] = ()) -> "HeldOut":
        """About `most` users at most, the same whatever the team's size."""
        own = share(dataset.counts["user"], team.rank, team.size)
        bundles = read_lists(dataset, "user_bundle", own, [split])
        rows = np.flatnonzero(bundles.lengths)
        users, bundles = rows + own.start, bundles.take(rows)
        spoiled, pairs = Lists.empty(len(rows)), int(bundles.lengths.sum())
        for pairs_of in seen:
            spoiled = spoiled.union(pairs_of(users))
            bundles = bundles.without(spoiled)
        population = sum(team.gather(int(np.count_nonzero(bundles.lengths))))
        rows = np.flatnonzero(
            (bundles.lengths > 0) & (uniform(users, salt_for(f"scoring {split.name}")) * population < most)
        )
        return cls(
            users[rows],
            bundles.take(rows).packed(),
            spoiled.take(rows).packed(),
            population,
            sum(team.gather(len(rows))),
            sum(team.gather(pairs - int(bundles.lengths.sum()))),
        )

    def pairs(self) -> np.ndarray:
        """Each pair's user and bundle in one integer."""
        rows, bundles = self.bundles.pairs()
        return self.users[rows] << 32 | bundles

    def within(self, pairs: np.ndarray) -> "HeldOut":
        """Only those of the pairs that are among `pairs`. For a team of one."""
        kept = Lists.from_keys(self.bundles.keys()[among(self.pairs(), np.sort(pairs))], len(self.users))
        rows, spoiled = np.flatnonzero(kept.lengths), self.spoiled.union(self.bundles.without(kept))
        return HeldOut(self.users[rows], kept.take(rows), spoiled.take(rows), self.population, len(rows), self.left_out)

    def audience(self, state: State) -> Audience:
        audience = state.known_users(self.users)
        return replace(audience, hidden=audience.hidden.union(self.spoiled))
