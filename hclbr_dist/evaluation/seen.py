"""Every pair that a run's tables have trained on, through any chain of warm starts. None may be scored again."""

from functools import reduce

import numpy as np

from data_prep.dataset import TRAINING, Dataset, share
from data_prep.idmap import UNKNOWN
from hclbr_common.checksums import read_checked
from hclbr_common.storage import Location
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.shards import read_csr
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ranking.catalogue import Catalogue
from hclbr_dist.ranking.scorer import Scorer
from hclbr_dist.store.arrays import INDEX, Arrays, ArrayWriter
from hclbr_dist.store.run import INHERITED, SCORER, Run
from hclbr_dist.store.snapshot import RETURNED, stored_graph

USERS_AT_ONCE = 1 << 19


class SeenPairs:
    """What a finished run has seen, in another dataset's numbers."""

    def __init__(self, run: Run, dataset: Dataset) -> None:
        folder, self._users, bundles = run.model_folder, dataset.id_map("user"), dataset.id_map("bundle")
        catalogue = Catalogue(folder)
        self._theirs, self._inherited = catalogue.ids, Inherited(folder, catalogue.counts)
        self._our_bundles = bundles.numbers_from(self._theirs["bundle"], np.arange(catalogue.counts["bundle"]))
        # A purchase that was returned after the cut is in the evaluation state alone.
        states = (Arrays(folder / name) for name in ("serving", "evaluation"))
        self._own = [stored_graph(arrays, "user_bundle", catalogue.counts) for arrays in states]
        if f"{RETURNED}.values" in (evaluation := Arrays(folder / "evaluation")):
            self._own.append(stored_graph(evaluation, RETURNED, catalogue.counts))
        absent = self._inherited.absent
        users, products = self._users.numbers_of_keys(absent[:, 0]), bundles.numbers_of_keys(absent[:, 1])
        back = (users != UNKNOWN) & (products != UNKNOWN)
        self._back, self._still_absent = np.sort(users[back].astype(np.int64) << 32 | products[back]), absent[~back]

    def _in_their_numbers(self, users: np.ndarray) -> CSR:
        return reduce(CSR.union, (lists.take(users) for lists in self._own), self._inherited(users))

    def __call__(self, users: np.ndarray) -> CSR:
        theirs = self._theirs["user"].numbers_from(self._users, users)
        lists = self._in_their_numbers(np.maximum(theirs, 0))
        lists = lists.only(theirs != UNKNOWN).renumbered(self._our_bundles)
        starts, ends = (np.searchsorted(self._back, (users.astype(np.int64) + later) << 32) for later in (0, 1))
        return lists.union(CSR(starts, ends, self._back.astype(np.int32))) if len(self._back) else lists

    def absent(self, group: ProcessGroup) -> np.ndarray:
        """One worker's share of the pairs whose user or bundle the dataset lacks, as their IDs' hashes."""
        found = [self._still_absent[group.rank :: group.size]]
        own = share(len(self._theirs["user"]), group.rank, group.size)
        for first in range(own.start, own.stop, USERS_AT_ONCE):
            users = np.arange(first, min(first + USERS_AT_ONCE, own.stop))
            rows, bundles = self._in_their_numbers(users).pairs()
            gone = self._users.numbers_from(self._theirs["user"], users)[rows] == UNKNOWN
            if (gone := gone | (self._our_bundles[bundles] == UNKNOWN)).any():
                keys = self._theirs["user"].keys(users[rows[gone]]), self._theirs["bundle"].keys(bundles[gone])
                found.append(np.column_stack(keys))
        return np.concatenate(found)


class Inherited:
    """The pairs behind a warm start's first tables that are not among its own training pairs."""

    def __init__(self, folder: Location, counts: dict[str, int]) -> None:
        stored = Arrays(folder / INHERITED) if (folder / INHERITED).exists() else None
        self._lists = stored_graph(stored, "user_bundle", counts) if stored else None
        # Those that have no numbers here, kept for the day when their IDs come back.
        self.absent = stored.whole("absent") if stored and "absent" in stored else np.empty((0, 2), np.uint64)
        # The earlier run's, kept so that this one can be resumed without it.
        self.scorer = Scorer.from_json(stored.facts["scorer"]) if stored else None

    @staticmethod
    def is_in(folder: Location) -> bool:
        return (folder / INHERITED / INDEX).exists()

    def __call__(self, users: np.ndarray) -> CSR:
        return self._lists.take(users) if self._lists else CSR.empty(len(users))

    @staticmethod
    def write(folder: Location, earlier: Run, dataset: Dataset, group: ProcessGroup) -> None:
        seen, own, parts = SeenPairs(earlier, dataset), share(dataset.counts["user"], group.rank, group.size), []
        for first in range(0, max(len(own), 1), USERS_AT_ONCE):
            users = own[first : first + USERS_AT_ONCE]
            trained = read_csr(dataset, "user_bundle", users, TRAINING)
            parts.append(seen(np.arange(users.start, users.stop)).without(trained))
        if group.is_leader:
            (folder / INHERITED / INDEX).remove()
        writer = ArrayWriter(folder / INHERITED, group)
        writer.add_csr("user_bundle", CSR.joined(parts))
        writer.add("absent", seen.absent(group))
        writer.finish({"scorer": read_checked(earlier.model_folder / SCORER)})
