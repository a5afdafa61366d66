"""Training steps, one after another, on one worker of a group."""

import gc
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.cuda import make_graphed_callables

from data_prep.dataset import TRAINING, Dataset
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.batches import Batches
from hclbr_dist.graph.dgl_import import planning_thread
from hclbr_dist.graph.shards import Shard
from hclbr_dist.graph.steps import Step, steps_for
from hclbr_dist.models.replica import Replica
from hclbr_dist.models.views import through_layers
from hclbr_dist.models.vocabulary import Vocabulary

# Steps are stuck once they have taken this long, and this many times as long as the last ones did.
STUCK_SECONDS, STUCK_SLOWDOWN = 90, 5
# What is allowed for until some have been timed. It covers compiling the kernels.
FIRST_STEP_SECONDS = 30.0


class Stepper:
    def __init__(self, shard: Shard, replica: Replica, config: Config, group: ProcessGroup) -> None:
        self.shard, self.replica, self.config, self.group = shard, replica, config, group
        self.batches = Batches(shard, config, group, replica.model.shared_negatives)
        self.steps = steps_for(shard, replica, config, group)
        self._step_seconds = FIRST_STEP_SECONDS
        self.pairs_per_step = config.batch_size * group.size
        self.pair_count = int(shard.graphs["user_bundle"].degrees[: shard.ownership.counts["user"]].sum())
        self.loss_names: list[str] = []
        self._replay: Any = None

    def _rows(self, step: Step) -> Tensor:
        return self.replica.tables(step.lookup, self.replica.encode(step.content))

    def _losses(self, step: Step, rows: Tensor) -> Tensor:
        """The loss terms, and last their total."""
        model = self.replica.model
        views = {name: through_layers(rows, layers) for name, layers in zip(model.views, step.views, strict=True)}
        terms = model.loss_terms(model(views), step.batch)
        self.loss_names = [*terms, "total"]
        total = torch.stack([weight * term for weight, term in terms.values()]).sum()
        return torch.stack([*(term.detach() for _, term in terms.values()), total])

    def differentiate(self, step: Step) -> Tensor:
        """Leave the step's gradient in the replica, and return its losses."""
        dense = list(self.replica.model.parameters())
        if self.config.cuda_graphs and self.config.plan == "full" and self.group.device.type == "cuda":
            if not self._replay:
                # An earlier graph lies in a reference cycle, and freeing it during a capture would break that.
                gc.collect()
                # Every later step is this one, refilled.
                inputs = self._rows(step).detach().requires_grad_(), *dense
                self._replay = make_graphed_callables(lambda rows, *_: self._losses(step, rows), inputs, 3, True)
            return self.replica.differentiate(lambda: self._replay(self._rows(step), *dense))
        return self.replica.differentiate(lambda: self._losses(step, self._rows(step)))

    def planned(self, steps: range, pairs_seen: int) -> Iterator[Step]:
        def plan(step: int) -> Step:
            seen = pairs_seen + (step - steps.start) * self.pairs_per_step
            return self.steps.of(self.batches.draw(step, seen), step, seen // self.pair_count)

        if self.config.plan == "full":
            yield from map(plan, steps)
            return
        if self.group.device.type == "cpu" and torch.get_num_threads() == 1:
            # With one core there is nothing to overlap, and switching costs.
            yield from (planning_thread().submit(plan, step).result() for step in steps)
            return
        coming = planning_thread().submit(plan, steps.start)
        for step in steps:
            ready = coming.result()
            if step + 1 in steps:
                coming = planning_thread().submit(plan, step + 1)
            yield ready

    def take(self, steps: range, pairs_seen: int, rate: float) -> Tensor:
        """Take some steps, counted from 0, without waiting for the device. Returns their mean loss terms."""
        assert self.config.weight_decay is not None
        self.replica.model.train()
        history = []
        for number, step in zip(steps, self.planned(steps, pairs_seen), strict=True):
            history.append(self.differentiate(step))
            self.replica.update(step.lookup, number + 1, rate, self.config.weight_decay)
        return torch.stack(history).mean(0)

    def run(self, steps: range, pairs_seen: int, rate: float) -> dict[str, float]:
        """Take some steps, and wait for each loss term's mean over them and over the workers."""
        started = time.monotonic()
        with self.group.deadline(max(STUCK_SECONDS, STUCK_SLOWDOWN * self._step_seconds * len(steps))):
            means = self.group.all_reduce(self.take(steps, pairs_seen, rate).cpu().numpy()) / self.group.size
        self._step_seconds = (time.monotonic() - started) / len(steps)
        return dict(zip(self.loss_names, means.tolist(), strict=True))


def untrained(dataset: Dataset, config: Config, group: ProcessGroup) -> Stepper:
    """A worker's training graphs and first parameters, ready to take steps outside a run."""
    replica = Replica(dataset, config, group, Vocabulary.fit(dataset, config))
    replica.tables.initialise(config.seed)
    return Stepper(Shard.for_model(replica.model, dataset, TRAINING, group), replica, config, group)
