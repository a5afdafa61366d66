"""Training steps, one after another, on one worker of a team."""

import time
from collections.abc import Iterator

import torch
from torch import Tensor

from hclbr_dist.config import Config
from hclbr_dist.graph.batches import Batches
from hclbr_dist.graph.dgl_import import planning_thread
from hclbr_dist.graph.planner import Planner, Step
from hclbr_dist.graph.shards import Shard
from hclbr_dist.model.losses import loss_terms, total_loss
from hclbr_dist.model.views import views
from hclbr_dist.ops.rows import Rows
from hclbr_dist.sharding.tables import ReplicatedTables, ShardedTables, Tables
from hclbr_dist.sharding.team import Team

# Steps are stuck once they have taken this long, and this many times as long as the last ones did.
STUCK_SECONDS, STUCK_SLOWDOWN = 90, 5
# What is allowed for until some have been timed. It covers compiling the kernels.
FIRST_STEP_SECONDS = 30.0


def make_tables(counts: dict[str, int], config: Config, team: Team) -> Tables:
    if config.tables == "replicated":
        return ReplicatedTables(counts, config.embedding_size, team)
    return ShardedTables(counts, config.embedding_size, team, getattr(torch, str(config.precision)))


class Stepper:
    def __init__(self, shard: Shard, tables: Tables, config: Config, team: Team) -> None:
        self._tables, self._config, self._team = tables, config, team
        self.batches = Batches(shard, config, team)
        self.planner = Planner(shard, tables, config, team.with_own_group() if config.plan == "sampled" else team)
        self._step_seconds = FIRST_STEP_SECONDS
        self.pairs_per_step = config.batch_size * team.size
        self.pair_count = int(shard.graphs["bundle_view"].degrees[: shard.ownership.counts["user"]].sum())

    def differentiate(self, step: Step) -> dict[str, Tensor]:
        """Leave the step's gradient in the tables, and return its loss terms."""
        terms: dict[str, Tensor] = {}

        def loss_of(rows: Rows) -> Tensor:
            terms.update(loss_terms(views(rows, step.blocks, self._config.normalize_layers), step.batch, self._config))
            terms["total"] = total_loss(terms, self._config)
            return terms["total"]

        self._tables.differentiate(step.ticket, loss_of)
        return {name: term.detach() for name, term in terms.items()}

    def _planned(self, steps: range, pairs_seen: int) -> Iterator[Step]:
        def plan(step: int) -> Step:
            seen = pairs_seen + (step - steps.start) * self.pairs_per_step
            return self.planner.plan(self.batches.draw(step, seen), step, seen // self.pair_count)

        if self._config.plan == "full" and self._team.device.type == "cpu":
            yield from map(plan, steps)
            return
        if self._team.device.type == "cpu" and torch.get_num_threads() == 1:
            # With one core there is nothing to overlap, and switching costs.
            yield from (planning_thread().submit(plan, step).result() for step in steps)
            return
        coming = planning_thread().submit(plan, steps.start)
        for step in steps:
            ready = coming.result()
            if step + 1 in steps:
                coming = planning_thread().submit(plan, step + 1)
            yield ready

    def run(self, steps: range, pairs_seen: int, rate: float) -> dict[str, float]:
        """Take some steps, counted from 0. Returns each loss term's mean over them and over the workers."""
        assert self._config.weight_decay is not None
        history, started = [], time.monotonic()
        with self._team.deadline(max(STUCK_SECONDS, STUCK_SLOWDOWN * self._step_seconds * len(steps))):
            for number, step in zip(steps, self._planned(steps, pairs_seen), strict=True):
                terms = self.differentiate(step)
                self._tables.update(step.ticket, number + 1, rate, self._config.weight_decay)
                history.append(torch.stack(list(terms.values())))
            means = self._team.sum(torch.stack(history).mean(0).cpu().numpy()) / self._team.size
        self._step_seconds = (time.monotonic() - started) / len(steps)
        return dict(zip(terms, means.tolist(), strict=True))
