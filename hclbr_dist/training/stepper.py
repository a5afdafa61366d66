"""Training steps, one after another, on one worker of a group."""

from collections.abc import Iterator
from itertools import batched, chain, islice
from typing import Self

import torch
from torch import Tensor

from data_prep.dataset import TRAINING, Dataset
from hclbr_common.watchdog import tick
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.distributed.tables import Lookup
from hclbr_dist.graph import steps as graph_steps
from hclbr_dist.graph.batches import Batches
from hclbr_dist.graph.prefetch import PlannerProcesses, Planning, on_thread
from hclbr_dist.graph.shards import Shard
from hclbr_dist.graph.steps import Step, steps_for
from hclbr_dist.models.replica import Replica
from hclbr_dist.models.views import through_layers
from hclbr_dist.models.vocabulary import Vocabulary
from hclbr_dist.ops.gradients import WithGradient, accumulating
from hclbr_dist.ops.memory import to_device
from hclbr_dist.ops.replay import Replay
from hclbr_dist.ops.updates import pace_of

# A GPU takes a step of the full plan sooner than one core can draw its batch.
DRAWN_AT_ONCE = 8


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
        # Among several workers only the rows' gradient is replayed, which would leave out any other parameter's.
        is_whole = not group.peers or all(name.startswith("encoder.") for name, _ in replica.model.named_parameters())
        replays = config.cuda_graphs and is_whole and group.device.type in graph_steps.ACCELERATORS
        self.replay = Replay(group.device) if replays else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        self.replay = None
        if self.planners:
            self.planners.close(in_order=error is None)

    def _rows(self, step: Step) -> Tensor:
        return self.replica.tables(step.lookup, self.replica.encode(step.content or self.steps.all_content))

    def _losses(self, step: Step, rows: Tensor) -> Tensor:
        """The loss terms, and last their total."""
        model, layers = self.replica.model, self.steps.layers(step.views)
        views = {name: through_layers(rows, own) for name, own in zip(model.views, layers, strict=True)}
        terms = model.loss_terms(model(views), step.batch)
        self.loss_names = [*terms, "total"]
        total = torch.stack([weight * term for weight, term in terms.values()]).sum()
        return torch.stack([*(term.detach() for _, term in terms.values()), total])

    def differentiate(self, step: Step) -> Tensor:
        """Leave the step's gradient in the replica, and return its losses."""
        step = to_device(step, self.group.device)
        return self.replica.differentiate(lambda: self._losses(step, self._rows(step)))

    def _update(self, step: Step, pace: Tensor) -> None:
        assert self.config.weight_decay is not None
        self.replica.update(step.lookup, pace, self.config.weight_decay)

    def _plain_step(self, step: Step, pace: Tensor) -> Tensor:
        losses = self.differentiate(step)
        self._update(step, pace)
        return losses

    def _losses_and_gradient(self, step: Step, rows: Tensor) -> tuple[Tensor, Tensor]:
        losses = self._losses(step, accumulating(rows := rows.detach().requires_grad_()))
        return losses.detach(), torch.autograd.grad(losses[-1], rows)[0]

    def _step_among_peers(self, replay: Replay, step: Step, pace: Tensor) -> Tensor:
        """What the workers do together stays outside the replay: the sizes of their exchanges vary."""
        own = step._replace(lookup=Lookup([]), content=None)
        step, pace = to_device((step._replace(batch=None, views=None), pace), self.group.device)  # type: ignore[arg-type]

        def losses() -> Tensor:
            rows = self._rows(step)
            return WithGradient.apply(rows, *replay(self._losses_and_gradient, own, rows.detach()))

        found = self.replica.differentiate(losses)
        self._update(step, pace)
        return found

    def _step(self, step: Step, pace: Tensor) -> Tensor:
        if not self.replay:
            return self._plain_step(*to_device((step, pace), self.group.device))
        if self.group.peers:
            return self._step_among_peers(self.replay, step, pace)
        return self.replay(self._plain_step, step, pace).clone()

    def planned(self, steps: range, pairs_seen: int) -> Iterator[Step]:
        if self.planners:
            return self.planners.planned(steps, pairs_seen)
        if self.config.plan == "full":
            requests = islice(self._planning.requests(steps.start, pairs_seen), len(steps))
            return chain.from_iterable(map(self._planning.several, batched(requests, DRAWN_AT_ONCE)))
        # With one core there is nothing to overlap, and switching costs.
        ahead = self.group.device.type != "cpu" or torch.get_num_threads() > 1
        return on_thread(self._planning, steps, pairs_seen, ahead)

    def take(self, steps: range, pairs_seen: int, rate: float) -> Tensor:
        """Take some steps, counted from 0, without waiting for the device. Returns their mean loss terms."""
        self.replica.model.train()
        history = []
        for number, step in zip(steps, self.planned(steps, pairs_seen), strict=True):
            history.append(self._step(step, pace_of(number + 1, rate)))
            tick()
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
