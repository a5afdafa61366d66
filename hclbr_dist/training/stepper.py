"""Training steps, one after another, on one worker of a group."""

import gc
from collections.abc import Iterator
from itertools import islice, starmap
from typing import Any, Self

import torch
from torch import Tensor
from torch.cuda import make_graphed_callables

from data_prep.dataset import TRAINING, Dataset
from hclbr_common.watchdog import tick
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.batches import Batches
from hclbr_dist.graph.prefetch import PlannerProcesses, Planning, on_thread
from hclbr_dist.graph.shards import Shard
from hclbr_dist.graph.steps import Step, steps_for
from hclbr_dist.models.replica import Replica
from hclbr_dist.models.views import through_layers
from hclbr_dist.models.vocabulary import Vocabulary


class Stepper:
    def __init__(self, shard: Shard, replica: Replica, config: Config, group: ProcessGroup) -> None:
        self.shard, self.replica, self.config, self.group = shard, replica, config, group
        self.batches = Batches(shard, config, group, replica.model.shared_negatives)
        if shard.planners > 1 and replica.attributes:
            replica.attributes.share()
        self.steps = steps_for(shard, replica, config, group)
        self.pairs_per_step = config.batch_size * group.size
        self.pair_count = int(shard.graphs["user_bundle"].degrees[: shard.ownership.counts["user"]].sum())
        self._planning = Planning(self.batches, self.steps, self.pairs_per_step, self.pair_count)
        self.planners = PlannerProcesses(self._planning, shard.planners, group) if shard.planners > 1 else None
        self.loss_names: list[str] = []
        self._replay: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if self.planners:
            self.planners.close(in_order=error is None)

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
        if self.planners:
            return self.planners.planned(steps, pairs_seen)
        if self.config.plan == "full":
            return starmap(self._planning, islice(self._planning.requests(steps.start, pairs_seen), len(steps)))
        # With one core there is nothing to overlap, and switching costs.
        ahead = self.group.device.type != "cpu" or torch.get_num_threads() > 1
        return on_thread(self._planning, steps, pairs_seen, ahead)

    def take(self, steps: range, pairs_seen: int, rate: float) -> Tensor:
        """Take some steps, counted from 0, without waiting for the device. Returns their mean loss terms."""
        assert self.config.weight_decay is not None
        self.replica.model.train()
        history = []
        for number, step in zip(steps, self.planned(steps, pairs_seen), strict=True):
            history.append(self.differentiate(step))
            tick()
            self.replica.update(step.lookup, number + 1, rate, self.config.weight_decay)
        return torch.stack(history).mean(0)

    def run(self, steps: range, pairs_seen: int, rate: float) -> dict[str, float]:
        """Take some steps, and wait for each loss term's mean over them and over the workers."""
        means = self.group.all_reduce(self.take(steps, pairs_seen, rate).cpu().numpy()) / self.group.size
        return dict(zip(self.loss_names, means.tolist(), strict=True))


def untrained(dataset: Dataset, config: Config, group: ProcessGroup) -> Stepper:
    """A worker's training graphs and first parameters, ready to take steps outside a run."""
    replica = Replica(dataset, config, group, Vocabulary.fit(dataset, config))
    replica.tables.initialise(config.seed)
    return Stepper(Shard.for_model(replica.model, dataset, TRAINING, group), replica, config, group)
