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
from hclbr_dist.distributed.tables import ReplicatedTables, ShardedTables, Tables
from hclbr_dist.graph.batches import Batches
from hclbr_dist.graph.dgl_import import planning_thread
from hclbr_dist.graph.planner import Planner, Step
from hclbr_dist.graph.resident import ResidentSteps
from hclbr_dist.graph.shards import Shard
from hclbr_dist.models.losses import loss_terms, total_loss
from hclbr_dist.models.views import views
from hclbr_dist.ops.rows import Rows, has_kernels

# Steps are stuck once they have taken this long, and this many times as long as the last ones did.
STUCK_SECONDS, STUCK_SLOWDOWN = 90, 5
# What is allowed for until some have been timed. It covers compiling the kernels.
FIRST_STEP_SECONDS = 30.0


def make_tables(counts: dict[str, int], config: Config, group: ProcessGroup) -> Tables:
    if config.tables == "replicated":
        return ReplicatedTables(counts, config.embedding_size, group)
    return ShardedTables(counts, config.embedding_size, group, getattr(torch, str(config.precision)))


class Stepper:
    def __init__(self, shard: Shard, tables: Tables, config: Config, group: ProcessGroup) -> None:
        self._tables, self._config, self._group = tables, config, group
        self.batches = Batches(shard, config, group)
        self.planner = Planner(shard, tables, config, group.with_own_group() if config.plan == "sampled" else group)
        self._step_seconds = FIRST_STEP_SECONDS
        self.pairs_per_step = config.batch_size * group.size
        self.pair_count = int(shard.graphs["bundle_view"].degrees[: shard.ownership.counts["user"]].sum())
        self._resident = None
        if config.plan == "full" and not has_kernels(group.device):
            self._resident = ResidentSteps(shard, self.batches, config, group)
        self._names: list[str] = []
        self._replay: Any = None

    def _terms(self, rows: Rows, step: Step) -> Tensor:
        """The loss terms, and last their total."""
        terms = loss_terms(views(rows, step.blocks, self._config.normalize_layers), step.batch, self._config)
        self._names = [*terms, "total"]
        return torch.stack([*terms.values(), total_loss(terms, self._config)])

    def _differentiate(self, step: Step) -> Tensor:
        if self._resident and self._config.cuda_graphs and self._group.device.type == "cuda" and not self._replay:
            # Every resident step is this one, refilled, and the table shares its memory with this argument.
            table = self._tables.values.detach().requires_grad_()
            # An earlier graph lies in a reference cycle, and freeing it during a capture would break that.
            gc.collect()
            self._replay = make_graphed_callables(lambda table: self._terms(Rows(table), step), (table,))
        found = []

        def loss_of(rows: Rows) -> Tensor:
            found.append(self._replay(rows.values) if self._replay else self._terms(rows, step))
            return found[0][-1]

        self._tables.differentiate(step.ticket, loss_of)
        # A replay writes over its last result.
        return found[0].detach().clone()

    def differentiate(self, step: Step) -> dict[str, Tensor]:
        """Leave the step's gradient in the tables, and return its loss terms."""
        terms = self._differentiate(step)
        return dict(zip(self._names, terms, strict=True))

    def planned(self, steps: range, pairs_seen: int) -> Iterator[Step]:
        def seen_before(step: int) -> int:
            return pairs_seen + (step - steps.start) * self.pairs_per_step

        def epoch_of(step: int) -> int:
            return seen_before(step) // self.pair_count

        def plan(step: int) -> Step:
            return self.planner.plan(self.batches.draw(step, seen_before(step)), step, epoch_of(step))

        if self._config.plan == "full":
            resident = self._resident
            yield from resident.steps(steps, pairs_seen, [*map(epoch_of, steps)]) if resident else map(plan, steps)
            return
        if self._group.device.type == "cpu" and torch.get_num_threads() == 1:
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
        assert self._config.weight_decay is not None
        history = []
        for number, step in zip(steps, self.planned(steps, pairs_seen), strict=True):
            history.append(self._differentiate(step))
            self._tables.update(step.ticket, number + 1, rate, self._config.weight_decay)
        return torch.stack(history).mean(0)

    def run(self, steps: range, pairs_seen: int, rate: float) -> dict[str, float]:
        """Take some steps, and wait for each loss term's mean over them and over the workers."""
        started = time.monotonic()
        with self._group.deadline(max(STUCK_SECONDS, STUCK_SLOWDOWN * self._step_seconds * len(steps))):
            means = self._group.all_reduce(self.take(steps, pairs_seen, rate).cpu().numpy()) / self._group.size
        self._step_seconds = (time.monotonic() - started) / len(steps)
        return dict(zip(self._names, means.tolist(), strict=True))


def untrained(dataset: Dataset, config: Config, group: ProcessGroup) -> tuple[Shard, Tables, Stepper]:
    """A worker's training graphs and first tables, ready to take steps outside a run."""
    shard, tables = Shard.for_plan(config.plan, dataset, TRAINING, group), make_tables(dataset.counts, config, group)
    tables.initialise(config.seed)
    return shard, tables, Stepper(shard, tables, config, group)
