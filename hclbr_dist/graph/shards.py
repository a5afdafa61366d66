"""A worker's part of the graphs: the neighbours of its own nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from data_prep.dataset import RELATIONS, Dataset, Split, ends, reverse, undirected
from hclbr_common.errors import InputError
from hclbr_common.sets import marks
from hclbr_dist.config import Config
from hclbr_dist.distributed.ownership import Ownership
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.models.base import Model
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.shared_memory import shared_zeros

# One planner feeds about this many cores that train.
CORES_PER_PLANNER = 6


def planner_count(config: Config, device: torch.device) -> int:
    """A GPU's worker needs one core for itself. Replicated tables cost far more to update than a step does to plan."""
    threads = config.threads or 1
    automatic = threads // CORES_PER_PLANNER if device.type == "cpu" else threads - 1
    return (config.planners or max(1, automatic)) if config.tables == "sharded" else 1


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

    def __init__(
        self, dataset: Dataset, splits: Sequence[Split], group: ProcessGroup, relations: set[str], planners: int = 1
    ) -> None:
        """Only these directed `relations` are loaded, beside the training pairs. Several `planners` share them."""
        self.ownership, self.graphs, self.planners = Ownership(dataset.counts, group), {}, planners
        self.relations = [r for name in RELATIONS for r in (name, reverse(name)) if r in relations | {"user_bundle"}]
        for name, directed in groupby(self.relations, undirected):
            self.graphs[name] = self._load(dataset, list(directed), splits)

    @classmethod
    def for_model(cls, model: Model, dataset: Dataset, splits: Sequence[Split], group: ProcessGroup) -> "Shard":
        planners = min(group.all_gather(planner_count(model.config, group.device)))
        group = group if model.config.plan == "sampled" else group.alone()
        return cls(dataset, splits, group, model.relations, planners)

    def graph(self, relation: str) -> Graph:
        return self.graphs[undirected(relation)]

    def _load(self, dataset: Dataset, relations: Sequence[str], splits: Sequence[Split]) -> Graph:
        ownership, zeros = self.ownership, shared_zeros if self.planners > 1 else np.zeros
        degrees, offsets = zeros(ownership.node_count, np.int32), zeros(ownership.row_count + 1, np.int32)
        # Pages that are never written cost nothing.
        neighbours = zeros(min(sum(dataset.edge_count(r, splits) for r in relations), 2**31 - 1), np.int32)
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


def read_lists(
    dataset: Dataset,
    relation: str,
    sources: range,
    splits: Sequence[Split],
    wanted: np.ndarray | None = None,
    most: int | None = None,
) -> tuple[CSR, np.ndarray]:
    """The first `most` targets of those of some sources that `wanted` marks, and the degrees of them all."""
    degrees, targets = np.zeros(len(sources), np.int32), [np.empty(0, np.int32)]
    for chunk in dataset.edge_chunks(relation, sources, splits):
        if len(chunk["source"]):
            counts = np.bincount(chunk["source"] - chunk["source"][0])
            rows = slice(first := chunk["source"][0] - sources.start, first + len(counts))
            kept = counts if most is None else np.clip(most - degrees[rows], 0, counts)
            starts = CSR.from_lengths(counts, chunk["target"]).starts
            kept = kept if wanted is None else kept * wanted[rows]
            targets.append(CSR(starts, starts + kept.astype(starts.dtype), chunk["target"]).packed().values)
            degrees[rows] += counts
    lengths = degrees if most is None else np.minimum(degrees, most)
    return CSR.from_lengths(lengths if wanted is None else lengths * wanted, np.concatenate(targets)), degrees


def read_csr(dataset: Dataset, relation: str, sources: range | np.ndarray, splits: Sequence[Split]) -> CSR:
    """The sorted targets of a run of sources, or of some sorted ones, straight from the dataset."""
    if isinstance(sources, range):
        return read_lists(dataset, relation, sources, splits)[0]
    run = range(sources[0], sources[-1] + 1) if len(sources) else range(0)
    return read_lists(dataset, relation, run, splits, marks(sources - run.start, len(run)))[0].take(sources - run.start)
