"""One worker's copy of a model: the module, its rows of the tables, and the attributes of those rows."""

import numpy as np
import torch
from torch import Tensor

from data_prep.dataset import Dataset
from hclbr_dist.config import Config
from hclbr_dist.distributed.parameters import Parameters
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.distributed.tables import ReplicatedTables, ShardedTables
from hclbr_dist.models.base import build_model
from hclbr_dist.models.content import Attributes, Content
from hclbr_dist.models.vocabulary import Vocabulary
from hclbr_dist.ops.memory import take, upload

ROWS_AT_ONCE = 1 << 18


class Replica(Parameters):
    def __init__(self, dataset: Dataset, config: Config, group: ProcessGroup, vocabulary: Vocabulary | None) -> None:
        self.model, shape = build_model(config, vocabulary).to(group.device), (dataset.counts, config.embedding_size)
        sharded = config.tables == "sharded"
        tables = ShardedTables(*shape, group, self.model.precision) if sharded else ReplicatedTables(*shape, group)
        super().__init__(tables, self.model, group)
        # None if there are none, or once they have been added into the tables.
        self.attributes = Attributes.of_tables(vocabulary, dataset, tables.ownership) if vocabulary else None

    def content(self, rows: np.ndarray) -> Content | None:
        return self.attributes.take(rows, self.tables.device) if self.attributes else None

    def encode(self, content: Content | None) -> Tensor | None:
        return self.model.encoder(content) if self.model.encoder and content else None

    @torch.no_grad()
    def inputs(self, kind: str, numbers: range | np.ndarray) -> Tensor:
        """What the views start from: the rows of some of this worker's nodes, plus their encoded attributes."""
        values, shift = self.tables.values, self.tables.ownership.row_offset(kind)
        if isinstance(numbers, range) and not self.attributes:
            return values[numbers.start + shift : numbers.stop + shift]
        rows = shift + (np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers)
        own = take(values, upload(rows, values.device))
        for first in range(0, len(rows), ROWS_AT_ONCE):
            some = slice(first, first + ROWS_AT_ONCE)
            if (encoded := self.encode(self.content(rows[some]))) is not None:
                own[some] += encoded
        return own

    @torch.no_grad()
    def add_content(self, rows: np.ndarray, times: float) -> None:
        """Add their encoded attributes to some rows of the tables, or take them out again."""
        for some in np.split(rows, range(ROWS_AT_ONCE, len(rows), ROWS_AT_ONCE)):
            if (encoded := self.encode(self.content(some))) is not None:
                self.tables.values.index_add_(0, upload(some, encoded.device), encoded, alpha=times)
