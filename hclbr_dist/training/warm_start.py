"""Starting from an earlier run's tables, matched by ID."""

import numpy as np
import torch

from data_prep.dataset import KINDS, Dataset
from data_prep.errors import InputError
from data_prep.idmap import UNKNOWN
from hclbr_dist.config import Config
from hclbr_dist.ranking.catalogue import Catalogue
from hclbr_dist.sharding.tables import Tables
from hclbr_dist.store.arrays import Arrays
from hclbr_dist.store.run import Run

ROWS_AT_ONCE = 1 << 18


def earlier_runs(config: Config) -> list[Run]:
    """The run that these settings start from, if any, once it is known to suit them."""
    if config.init_from is None:
        return []
    run = Run.open(config.init_from)
    if not (run.model_folder / "tables").exists() or not config.has_embeddings:
        raise InputError(f"init_from={config.init_from} needs embeddings in both runs. Remove the setting.")
    if run.config.embedding_size != config.embedding_size:
        raise InputError(
            f"{run.location} has embedding_size={run.config.embedding_size}. Use that size to start from it."
        )
    return [run]


def copy_rows(run: Run, dataset: Dataset, tables: Tables) -> None:
    """Overwrite the rows of IDs that the run knew. New IDs keep their random start."""
    ids, stored = Catalogue(run.model_folder).ids, Arrays(run.model_folder / "tables")
    for kind in KINDS:
        own, new_ids = tables.ownership.numbers(kind), dataset.id_map(kind)
        for first in range(0, len(own), ROWS_AT_ONCE):
            part = own[first : first + ROWS_AT_ONCE]
            theirs = ids[kind].numbers_from(new_ids, np.arange(part.start, part.stop))
            known = np.flatnonzero(theirs != UNKNOWN)
            rows = torch.from_numpy(stored.take(f"{kind}.values", theirs[known]))
            tables.values[tables.ownership.rows(kind, part)][known] = rows.to(tables.device)
