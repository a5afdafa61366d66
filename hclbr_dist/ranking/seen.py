"""Every pair that a run's tables have trained on, through any chain of warm starts. None may be scored again."""

import numpy as np

from data_prep.dataset import Dataset, share
from data_prep.idmap import UNKNOWN
from data_prep.storage import Location
from hclbr_dist.graph.shards import TRAINING, read_lists
from hclbr_dist.ops.lists import Lists
from hclbr_dist.ranking.catalogue import Catalogue
from hclbr_dist.ranking.scorer import Scorer
from hclbr_dist.sharding.team import Team
from hclbr_dist.store.arrays import INDEX, Arrays, ArrayWriter
from hclbr_dist.store.run import INHERITED, SCORER, Run

USERS_AT_ONCE = 1 << 19


class SeenPairs:
    """What a finished run has seen, in another dataset's numbers."""

    def __init__(self, run: Run, dataset: Dataset) -> None:
        folder, self._users = run.model_folder, dataset.id_map("user")
        ids = Catalogue(folder).ids
        self._their_users = ids["user"]
        self._our_bundles = dataset.id_map("bundle").numbers_from(ids["bundle"], np.arange(len(ids["bundle"])))
        self._own, self._inherited = Arrays(folder / "serving").lists("user_bundle"), Inherited(folder)

    def __call__(self, users: np.ndarray) -> Lists:
        theirs = self._their_users.numbers_from(self._users, users)
        lists = self._own.take(np.maximum(theirs, 0)).union(self._inherited(np.maximum(theirs, 0)))
        return lists._replace(ends=np.where(theirs == UNKNOWN, lists.starts, lists.ends)).renumbered(self._our_bundles)


class Inherited:
    """The pairs behind a warm start's first tables that are not among its own training pairs."""

    def __init__(self, folder: Location) -> None:
        stored = Arrays(folder / INHERITED) if self.is_in(folder) else None
        self._lists = stored.lists("user_bundle") if stored else None
        # The earlier run's, kept so that this one can be resumed without it.
        self.scorer = Scorer(**stored.facts["scorer"]) if stored else None

    @staticmethod
    def is_in(folder: Location) -> bool:
        return (folder / INHERITED / INDEX).exists()

    def __call__(self, users: np.ndarray) -> Lists:
        return self._lists.take(users) if self._lists else Lists.empty(len(users))

    @staticmethod
    def write(folder: Location, earlier: Run, dataset: Dataset, team: Team) -> None:
        seen, own, parts = SeenPairs(earlier, dataset), share(dataset.counts["user"], team.rank, team.size), []
        for first in range(0, max(len(own), 1), USERS_AT_ONCE):
            users = own[first : first + USERS_AT_ONCE]
            trained = read_lists(dataset, "user_bundle", users, TRAINING)
            parts.append(seen(np.arange(users.start, users.stop)).without(trained))
        if team.leads:
            (folder / INHERITED / INDEX).remove()
        writer = ArrayWriter(folder / INHERITED, team)
        writer.add_lists("user_bundle", Lists.joined(parts))
        writer.finish({"scorer": (earlier.model_folder / SCORER).read_json()})
