"""Writes a state for ranking. Each worker adds its own nodes."""

from collections.abc import Sequence

import numpy as np

from data_prep.dataset import DISLIKES, Dataset, Split, ends, reverse, share
from hclbr_common.sets import marks
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.fold_in import stored_inputs
from hclbr_dist.graph.inference import Inference
from hclbr_dist.graph.shards import read_csr, read_lists
from hclbr_dist.store.arrays import ArrayWriter
from hclbr_dist.store.snapshot import MOST_USERS_LISTED, Links

USERS_AT_ONCE = 1 << 19
RECENT_SHARE = 0.15
USERS_DATING_RECENT = 100_000


def write_links(
    writer: ArrayWriter,
    dataset: Dataset,
    splits: Sequence[Split],
    group: ProcessGroup,
    ranked: np.ndarray | None = None,
) -> None:
    """A state in which only some users are `ranked` leaves out the lists that their walks never reach."""
    wanted: dict[str, np.ndarray] = {}
    for relation in Links._fields:
        source, target = ends(relation)
        own = share(dataset.counts[source], group.rank, group.size)
        if ranked is not None and relation == "user_item":
            wanted[relation] = marks(ranked - own.start, len(own))
        most = MOST_USERS_LISTED if target == "user" else None
        lists, degrees = read_lists(dataset, relation, own, splits, wanted.get(relation), most)
        writer.add_csr(relation, lists)
        if target == "user":
            writer.add(f"{source}_popularity", degrees.astype(np.float32))
        elif ranked is not None and source == "user":
            owned = marks(lists.take(ranked - own.start).packed().values, dataset.counts[target]).astype(np.int32)
            products = share(dataset.counts[target], group.rank, group.size)
            wanted[reverse(relation)] = group.all_reduce(owned)[products.start : products.stop] > 0
            if relation in wanted:
                writer.add(f"{relation}_degrees", degrees)
    for relation in (name for name in DISLIKES if name in dataset.manifest["edges"]):
        users = share(dataset.counts["user"], group.rank, group.size)
        writer.add_csr(relation, read_csr(dataset, relation, users, splits))
    if dataset.manifest["dated"]:
        writer.add_once("recent_popularity", _recent_popularity(dataset, splits, group))


def _recent_popularity(dataset: Dataset, splits: Sequence[Split], group: ProcessGroup) -> np.ndarray:
    """Each bundle's count among the newest pairs."""
    counts, users = np.zeros(dataset.counts["bundle"], np.float32), dataset.counts["user"]
    sample = dataset.edge_chunks("user_bundle", range(min(users, USERS_DATING_RECENT)), splits, ["timestamp"])
    timestamps = np.concatenate([np.empty(0, "datetime64[us]"), *(chunk["timestamp"] for chunk in sample)])
    if len(timestamps := np.sort(timestamps[~np.isnat(timestamps)])):
        since = timestamps[int(len(timestamps) * (1 - RECENT_SHARE))]
        for chunk in dataset.edge_chunks(
            "user_bundle", share(users, group.rank, group.size), splits, ["target", "timestamp"]
        ):
            np.add.at(counts, chunk["target"][chunk["timestamp"] >= since], np.float32(1))
    return group.all_reduce(counts)


def write_vectors(
    writer: ArrayWriter, inference: Inference, group: ProcessGroup, ranked: np.ndarray | None = None
) -> None:
    """`ranked` are some of this worker's users, in order. Without them, it is a state that serves anyone."""
    for name, hops, kind in stored_inputs(inference.model) if ranked is None else ():
        # In the full plan, every worker has them all.
        add = writer.add if inference.model.config.plan == "sampled" else writer.add_once
        add(name, inference.kept_rows(hops, kind).cpu().numpy())
    writer.add_once("bundle_vectors", inference.all_bundles().cpu().numpy())
    users = ranked if ranked is not None else share(inference.counts["user"], group.rank, group.size)
    # Every worker makes the same number of passes.
    for first in range(0, max(*group.all_gather(len(users)), 1), USERS_AT_ONCE):
        writer.add("user_vectors", inference.vectors("user", users[first : first + USERS_AT_ONCE]).cpu().numpy())
    if ranked is not None:
        writer.add("users_with_vectors", ranked)
