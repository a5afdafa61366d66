"""The states that a job scores: each is written into its model's folder, and then opened on every node."""

import numpy as np

from data_prep.dataset import TRAINING, VALIDATING, Dataset, Split
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.evaluation.heldout import HeldOut
from hclbr_dist.evaluation.teaching import MOST_USERS_FITTED, Windows
from hclbr_dist.evaluation.windows import earlier_windows
from hclbr_dist.graph.inference import Inference
from hclbr_dist.models.vocabulary import Vocabulary
from hclbr_dist.ranking.state import State
from hclbr_dist.store.arrays import ArrayWriter
from hclbr_dist.store.node_copy import on_each_node
from hclbr_dist.store.unfinished import UnfinishedModel
from hclbr_dist.tracking.phases import Phases
from hclbr_dist.training.snapshots import product_tokens, write_links, write_vectors

WINDOW = "window"


class States:
    def __init__(
        self,
        dataset: Dataset,
        model: UnfinishedModel,
        vocabulary: Vocabulary | None,
        config: Config,
        group: ProcessGroup,
        phases: Phases,
    ) -> None:
        self._dataset, self._model, self._config, self._group, self._phases = dataset, model, config, group, phases
        self.tokens = product_tokens(dataset, vocabulary if config.rerank else None)

    def write(self, name: str, splits: tuple[Split, ...], ranked: np.ndarray, inference: Inference | None) -> None:
        with self._phases("evaluation"):
            writer = ArrayWriter(self._model.emptied(name), self._group)
            if inference:
                write_vectors(writer, inference, self._group, ranked)
            # That frees its shard, so that the two are never in memory together.
            del inference
            write_links(writer, self._dataset, splits, self._group, self.tokens, ranked)
            writer.finish()

    def _opened(self, name: str) -> State:
        with on_each_node(self._model.folder / name, self._group) as copy:
            return State(self._model.folder, name, self._config, copy, has_vectors=name != WINDOW)

    def open(self, name: str) -> State:
        with self._phases("evaluation"):
            return self._opened(name)

    def of_earlier_windows(self) -> Windows:
        """Each takes the place of the last."""
        for dataset in earlier_windows(self._dataset, self._group):
            window = HeldOut.read(dataset, VALIDATING, MOST_USERS_FITTED, self._group)
            writer = ArrayWriter(self._model.emptied(WINDOW), self._group)
            write_links(writer, dataset, TRAINING, self._group, self.tokens, window.users)
            writer.finish(durable=False)
            yield self._opened(WINDOW), window
            self._group.barrier()
