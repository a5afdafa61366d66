"""Starting from an earlier run's tables, matched by ID."""

from functools import partial

import numpy as np
import torch

from data_prep.dataset import KINDS, Dataset, ends, reverse
from data_prep.idmap import UNKNOWN
from hclbr_common.errors import InputError
from hclbr_common.hashing import uniform
from hclbr_dist.config import Config
from hclbr_dist.graph.inference import Inference
from hclbr_dist.graph.shards import Shard
from hclbr_dist.models.base import stored_model
from hclbr_dist.models.replica import Replica
from hclbr_dist.models.views import light_gcn, mean
from hclbr_dist.ops.aggregate import unit_rows
from hclbr_dist.ranking.catalogue import Catalogue
from hclbr_dist.store.arrays import Arrays
from hclbr_dist.store.run import Run

ROWS_AT_ONCE = 1 << 18
ROWS_FITTED, RIDGE = 50_000, 3.0


def earlier_run(config: Config) -> Run | None:
    """The run that these settings start from, if any, once it is known to suit them."""
    if config.init_from is None:
        return None
    run = Run.open(config.init_from)
    if not (run.model_folder / "tables").exists() or not config.has_embeddings:
        raise InputError(f"init_from={config.init_from} needs embeddings in both runs. Remove the setting.")
    if run.config.embedding_size != config.embedding_size:
        raise InputError(
            f"{run.location} has embedding_size={run.config.embedding_size}. Use that size to start from it."
        )
    return run


def start_from(run: Run, dataset: Dataset, shard: Shard, replica: Replica) -> None:
    """Copy the rows of IDs that the run knew, and predict the others from their neighbours."""
    ids, stored = Catalogue(run.model_folder).ids, Arrays(run.model_folder / "tables")
    tables, config, is_new = replica.tables, replica.model.config, {}
    replica.model.inherit(stored_model(run.model_folder, run.config))
    for kind in KINDS:
        own, new_ids = tables.ownership.numbers(kind), dataset.id_map(kind)
        is_new[kind] = np.empty(len(own), bool)
        for first in range(0, len(own), ROWS_AT_ONCE):
            part = own[first : first + ROWS_AT_ONCE]
            theirs = ids[kind].numbers_from(new_ids, np.arange(part.start, part.stop))
            is_new[kind][first : first + len(part)] = theirs == UNKNOWN
            known = np.flatnonzero(theirs != UNKNOWN)
            rows = torch.from_numpy(stored.take(f"{kind}.values", theirs[known], config.embedding_size))
            tables.values[tables.ownership.rows(kind, part)][known] = rows.to(tables.device)
    # A stored row includes its encoded attributes, so a known node starts where it was even if they have changed.
    replica.add_content(np.flatnonzero(~np.concatenate(list(is_new.values()))), -1)
    for kind in KINDS:
        if relations := [relation for relation in shard.relations if ends(relation)[0] == kind]:
            _predict_new_rows(relations, is_new[kind], shard, replica)


def _predict_new_rows(relations: list[str], is_new: np.ndarray, shard: Shard, replica: Replica) -> None:
    """A trained row is nearly a linear function of its neighbours' rows, so fit that on known IDs and apply it.

    The prediction is added to the random start, which keeps IDs with the same neighbours apart.
    """
    kind, tables, inference = ends(relations[0])[0], replica.tables, Inference(shard, replica)
    group, held, own = shard.ownership.group, tables.ownership.numbers(kind), shard.ownership.numbers(kind)
    # Replicated tables hold more rows than a sampled plan's worker has neighbours for.
    values, is_new = tables.values[tables.ownership.rows(kind)], is_new[own.start - held.start :][: len(own)]

    def features(places: np.ndarray) -> np.ndarray:
        columns = [np.ones((len(places), 1), np.float32)]
        for relation in relations:
            hop = light_gcn(relation, (), True) if reverse(relation) in shard.relations else mean(relation)
            sums = inference.sums(hop, relation, places + own.start, partial(replica.inputs, ends(relation)[1]))
            size = np.log1p(shard.graph(relation).degrees[shard.ownership.nodes(kind)][places], dtype=np.float32)[
                :, None
            ]
            columns += [direction := unit_rows(sums).cpu().numpy(), direction * size, size, size**2]
        return np.hstack(columns)

    new, known = np.flatnonzero(is_new), np.flatnonzero(~is_new)
    if not (most_new := max(group.all_gather(len(new)))):
        return
    # Well-connected rows are few and long, and matter most, so they are all among the examples.
    degrees = shard.graph(relations[0]).degrees[shard.ownership.nodes(kind)][known]
    chances = np.sqrt(1.0 + degrees)
    known = known[uniform(known + own.start) * sum(group.all_gather(chances.sum())) < ROWS_FITTED * chances]
    inputs, targets = features(known).astype(np.float64), values[known + own.start - held.start].cpu().numpy()
    normal = group.all_reduce(inputs.T @ inputs) + RIDGE * np.eye(inputs.shape[1])
    weights = np.linalg.solve(normal, group.all_reduce(inputs.T @ targets)).astype(np.float32)
    for first in range(0, most_new, ROWS_AT_ONCE):
        part = new[first : first + ROWS_AT_ONCE]
        predicted = [(part + own.start, features(part) @ weights)]
        for numbers, rows in group.all_gather(predicted[0]) if tables.ownership.group.size < group.size else predicted:
            values[numbers - held.start] += torch.from_numpy(rows).to(tables.device)
