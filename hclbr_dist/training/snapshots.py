"""Writes a state for ranking. Each worker adds its own nodes."""

from collections.abc import Sequence

import numpy as np

from data_prep.dataset import DISLIKES, Dataset, Split, ends, share
from hclbr_common.storage import Location
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.fold_in import stored_inputs
from hclbr_dist.graph.inference import Inference
from hclbr_dist.graph.shards import read_csr
from hclbr_dist.store.arrays import ArrayWriter
from hclbr_dist.store.snapshot import MOST_USERS_LISTED, Links

USERS_AT_ONCE = 1 << 19
RECENT_SHARE = 0.15
USERS_DATING_RECENT = 100_000


def write_links(writer: ArrayWriter, dataset: Dataset, splits: Sequence[Split], group: ProcessGroup) -> None:
    for relation in Links._fields:
        source, target = ends(relation)
        own = share(dataset.counts[source], group.rank, group.size)
        lists = read_csr(dataset, relation, own, splits)
        if target == "user":
            writer.add(f"{source}_popularity", lists.lengths.astype(np.float32))
            lists = lists._replace(ends=np.minimum(lists.ends, lists.starts + MOST_USERS_LISTED))
        writer.add_csr(relation, lists)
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


def write_vectors(writer: ArrayWriter, inference: Inference, group: ProcessGroup, users: np.ndarray) -> None:
    """`users` are this worker's, in order. Every worker makes the same number of passes."""
    writer.add_once("bundle_vectors", inference.all_bundles().cpu().numpy())
    most = max(group.all_gather(len(users)))
    for first in range(0, max(most, 1), USERS_AT_ONCE):
        writer.add("user_vectors", inference.vectors("user", users[first : first + USERS_AT_ONCE]).cpu().numpy())


def write_snapshot(
    folder: Location,
    dataset: Dataset,
    splits: Sequence[Split],
    group: ProcessGroup,
    inference: Inference | None,
    only_users: np.ndarray | None = None,
) -> None:
    writer = ArrayWriter(folder, group)
    write_links(writer, dataset, splits, group)
    if inference:
        own = share(dataset.counts["user"], group.rank, group.size)
        write_vectors(writer, inference, group, np.arange(own.start, own.stop) if only_users is None else only_users)
        if only_users is not None:
            writer.add("users_with_vectors", only_users)
        for name, hops, kind in stored_inputs(inference.model) if only_users is None else ():
            rows = inference.rows(hops, kind)
            # In the full plan, every worker has them all.
            (writer.add if inference.model.config.plan == "sampled" else writer.add_once)(name, rows.cpu().numpy())
    writer.finish()
