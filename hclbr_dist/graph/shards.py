"""A worker's part of the graphs: the neighbours of its own nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from data_prep.dataset import RELATIONS, Dataset, Split, ends, reverse, undirected
from hclbr_common.errors import InputError
from hclbr_dist.distributed.ownership import Ownership
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.models.base import Model
from hclbr_dist.ops.csr import CSR


@dataclass
class Graph:
    """Sorted neighbour nodes for each of this worker's rows, and the degree of every node there is."""

    offsets: np.ndarray
    neighbours: np.ndarray
    degrees: np.ndarray

    @property
    def csr(self) -> CSR:
        return CSR.from_offsets(self.offsets, self.neighbours)


class Shard:
    """With a group of one, the whole graphs."""

    def __init__(self, dataset: Dataset, splits: Sequence[Split], group: ProcessGroup, relations: set[str]) -> None:
        """Only these directed `relations` are loaded, beside the training pairs."""
        self.ownership, self.graphs = Ownership(dataset.counts, group), {}
        self.relations = [r for name in RELATIONS for r in (name, reverse(name)) if r in relations | {"user_bundle"}]
        for name, directed in groupby(self.relations, undirected):
            self.graphs[name] = self._load(dataset, list(directed), splits)

    @classmethod
    def for_model(cls, model: Model, dataset: Dataset, splits: Sequence[Split], group: ProcessGroup) -> "Shard":
        return cls(dataset, splits, group if model.config.plan == "sampled" else group.alone(), model.relations)

    def graph(self, relation: str) -> Graph:
        return self.graphs[undirected(relation)]

    def _load(self, dataset: Dataset, relations: Sequence[str], splits: Sequence[Split]) -> Graph:
        ownership = self.ownership
        degrees, offsets = np.zeros(ownership.node_count, np.int32), np.zeros(ownership.row_count + 1, np.int32)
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
        return Graph(offsets, neighbours[:filled], ownership.group.all_reduce(degrees))

    def history(self, users: range) -> CSR:
        """The bundle nodes of some of this worker's users."""
        return self.graphs["user_bundle"].csr.take(self.ownership.rows("user", users))


def read_csr(dataset: Dataset, relation: str, sources: range, splits: Sequence[Split]) -> CSR:
    """The sorted targets of a run of sources, straight from the dataset."""
    lengths, targets = np.zeros(len(sources), np.int32), [np.empty(0, np.int32)]
    for chunk in dataset.edge_chunks(relation, sources, splits):
        if len(chunk["source"]):
            counts = np.bincount(chunk["source"] - chunk["source"][0])
            lengths[chunk["source"][0] - sources.start :][: len(counts)] += counts
            targets.append(chunk["target"])
    return CSR.from_lengths(lengths, np.concatenate(targets))
