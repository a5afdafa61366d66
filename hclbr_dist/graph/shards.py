"""A worker's part of the three graphs: the neighbours of its own nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from data_prep.dataset import Dataset, Split, ends
from hclbr_common.errors import InputError
from hclbr_dist.distributed.ownership import Ownership
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.ops.csr import CSR

# Each graph's directed relations, in the order of their sources' rows.
GRAPHS = {
    "bundle_view": ("user_bundle", "bundle_user"),
    "item_view": ("user_item", "item_user"),
    "pooling": ("bundle_item",),
}


@dataclass
class Graph:
    """Sorted neighbour nodes for each of this worker's rows, and the degree of every node there is."""

    offsets: np.ndarray
    neighbours: np.ndarray
    degrees: np.ndarray
    # LightGCN weighs an edge by 1/sqrt(degree) at both ends; a mean, by 1/degree at one.
    is_mean: bool

    @property
    def lists(self) -> CSR:
        return CSR.from_offsets(self.offsets, self.neighbours)

    def row_scale(self, nodes: np.ndarray | slice) -> np.ndarray:
        degrees = np.maximum(self.degrees[nodes], 1, dtype=np.float32, casting="unsafe")
        return np.reciprocal(degrees if self.is_mean else np.sqrt(degrees, out=degrees), out=degrees)

    def column_scale(self, nodes: np.ndarray | slice | None) -> np.ndarray:
        """For the given nodes, or for all."""
        if self.is_mean:
            return np.empty(0, np.float32)
        return self._whole_scale if nodes is None else self.row_scale(nodes)

    @cached_property
    def _whole_scale(self) -> np.ndarray:
        return self.row_scale(slice(None))


class Shard:
    """With a group of one, the whole graphs."""

    def __init__(self, dataset: Dataset, splits: Sequence[Split], group: ProcessGroup) -> None:
        self.ownership = Ownership(dataset.counts, group)
        self.graphs = {name: self._load(dataset, relations, splits) for name, relations in GRAPHS.items()}

    @classmethod
    def for_plan(cls, plan: str | None, dataset: Dataset, splits: Sequence[Split], group: ProcessGroup) -> "Shard":
        return cls(dataset, splits, group if plan == "sampled" else group.alone())

    def _load(self, dataset: Dataset, relations: Sequence[str], splits: Sequence[Split]) -> Graph:
        ownership = self.ownership
        degrees, offsets = (
            np.zeros(ownership.node_count, np.int32),
            np.zeros(ownership.row_count + 1, np.int32),
        )
        # Pages that are never written cost nothing.
        neighbours = np.empty(min(sum(dataset.edge_count(r, splits) for r in relations), 2**31 - 1), np.int32)
        filled = 0
        for relation in relations:
            source, target = ends(relation)
            for chunk in dataset.edge_chunks(relation, ownership.numbers(source), splits):
                if not (count := len(chunk["source"])):
                    continue
                if filled + count > len(neighbours):
                    raise InputError(f"One worker cannot hold its share of {relation}. Use more workers.")
                np.add(chunk["target"], ownership.first_node[target], out=neighbours[filled : filled + count])
                filled += count
                counts = np.bincount(chunk["source"] - chunk["source"][0])
                degrees[ownership.first_node[source] + chunk["source"][0] :][: len(counts)] += counts
            offsets[1:][ownership.rows(source)] = degrees[ownership.nodes(source)]
        np.cumsum(offsets, out=offsets)
        return Graph(offsets, neighbours[:filled], ownership.group.all_reduce(degrees), is_mean=len(relations) == 1)

    def history(self, users: range) -> CSR:
        """The bundle nodes of some of this worker's users."""
        return self.graphs["bundle_view"].lists.take(self.ownership.rows("user", users))


def read_lists(dataset: Dataset, relation: str, sources: range, splits: Sequence[Split]) -> CSR:
    """The sorted targets of a run of sources, straight from the dataset."""
    lengths, targets = np.zeros(len(sources), np.int32), [np.empty(0, np.int32)]
    for chunk in dataset.edge_chunks(relation, sources, splits):
        if len(chunk["source"]):
            counts = np.bincount(chunk["source"] - chunk["source"][0])
            lengths[chunk["source"][0] - sources.start :][: len(counts)] += counts
            targets.append(chunk["target"])
    return CSR.from_lengths(lengths, np.concatenate(targets))
