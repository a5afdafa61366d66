"""The training loop: steps, validation, the rate's schedule and checkpoints."""

import math
import time
from collections.abc import Callable

import numpy as np

from hclbr_common.errors import Diverged
from hclbr_common.progress import Progress
from hclbr_dist.evaluation import metrics
from hclbr_dist.evaluation.heldout import HeldOut
from hclbr_dist.evaluation.scoring import joined
from hclbr_dist.graph.inference import Inference
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.topk import top_k
from hclbr_dist.store.checkpoints import Checkpoints, LoopState
from hclbr_dist.tracking.phases import Phases
from hclbr_dist.training.stepper import Stepper

# Workers compare losses and clocks this often.
STEPS_PER_ROUND = 50
RATE_CUT = 0.3
# A checkpoint follows a validation whenever that keeps checkpoints under this share of the time.
CHECKPOINT_SHARE = 0.04
# Hears each round's losses and each validation's metrics.
Listener = Callable[[dict[str, float]], None]


class Validator:
    """Scores the embeddings as they stand."""

    def __init__(self, stepper: Stepper, validation: HeldOut) -> None:
        self._stepper = stepper
        shard, group = stepper.shard, stepper.group
        # Embeddings say nothing of a user with no edges, so such users would only add noise.
        degrees = sum(graph.degrees[validation.users] for graph in shard.graphs.values())
        rows = np.flatnonzero(
            degrees if any(group.all_gather(bool(np.any(degrees)))) else np.ones(len(validation.users))
        )
        self._users, self._truth = validation.users[rows], validation.bundles.take(rows)
        known = shard.graphs["user_bundle"].csr.take(shard.ownership.rows_of(self._users.astype(np.int32))).packed()
        known = CSR(known.starts, known.ends, known.values - shard.ownership.first_node["bundle"])
        self._hidden, self._offered = known.union(validation.leaked.take(rows)), validation.offered

    def __call__(self) -> dict[str, float]:
        inference = Inference(self._stepper.shard, self._stepper.replica)
        users, bundles = inference.vectors("user", self._users), inference.all_bundles()
        ranked, _ = top_k(users, bundles, metrics.DEPTH, self._hidden, self._offered)
        return metrics.means(joined(metrics.per_user(ranked, self._truth), self._stepper.group))


class Loop:
    def __init__(self, stepper: Stepper, validation: HeldOut, checkpoints: Checkpoints, phases: Phases) -> None:
        self.stepper, self.checkpoints, self.phases = stepper, checkpoints, phases
        self.config, self.group, self.replica = stepper.config, stepper.group, stepper.replica
        self._validator = Validator(stepper, validation)

    def validate(self) -> dict[str, float]:
        with self.phases("validation"):
            return self._validator()

    def _last_step(self, state: LoopState) -> int:
        assert self.config.epochs
        pairs_left = self.config.epochs * self.stepper.pair_count - state.pairs_seen
        last = state.step + math.ceil(pairs_left / self.stepper.pairs_per_step)
        return min(last, self.config.max_steps or last)

    def run(self, state: LoopState, listener: Listener) -> None:
        """Train until a limit or the last plateau, leaving `state` pointing at the best tables."""
        config, every, last = self.config, self.config.validate_every, self._last_step(state)
        assert every and config.learning_rate
        saved_step, saved_at, save_seconds = state.step, time.monotonic(), 0.0
        with Progress("Steps", max(last, state.step), state.step, shown=self.group.is_leader) as progress:
            while state.step < last and state.plateaus < config.plateaus:
                stop = min(last, *((state.step // period + 1) * period for period in (STEPS_PER_ROUND, every)))
                progress.advance(stop - state.step)
                row = self._train(state, range(state.step, stop), config.learning_rate * RATE_CUT**state.plateaus)
                if validated := stop % every == 0:
                    row |= self._judge(state)
                waited = time.monotonic() - saved_at
                due = waited >= config.checkpoint_seconds or (validated and waited * CHECKPOINT_SHARE >= save_seconds)
                state.history += [row] if validated else []
                listener(row)
                if self.group.broadcast_object(due):
                    save_seconds = self._save(state)
                    saved_step, saved_at = state.step, time.monotonic()
        if state.step != saved_step:
            self._save(state)
        # After the checkpoint, so that a run that is later extended goes on as an unbroken one would.
        if state.step % every or state.best is None:
            state.history.append(self._position(state) | self._judge(state))
            listener(state.history[-1])

    def _position(self, state: LoopState) -> dict[str, float]:
        return {"step": state.step, "epoch": state.pairs_seen / self.stepper.pair_count}

    def _train(self, state: LoopState, steps: range, rate: float) -> dict[str, float]:
        with self.phases("training"):
            started = time.perf_counter()
            losses = self.stepper.run(steps, state.pairs_seen, rate)
            seconds = time.perf_counter() - started
        if not math.isfinite(losses["total"]):
            raise Diverged(f"The loss stopped being finite between steps {steps.start} and {steps.stop}.")
        pairs = len(steps) * self.stepper.pairs_per_step
        state.step, state.pairs_seen = steps.stop, state.pairs_seen + pairs
        state.train_seconds += seconds
        row = self._position(state) | {"learning_rate": rate, "pairs_per_second": pairs / seconds}
        return row | {f"loss/{name}": value for name, value in losses.items()}

    def _judge(self, state: LoopState) -> dict[str, float]:
        measured = self.validate()
        state.validations_since_best += 1
        if (score := measured.get(metrics.DECIDING, 0.0)) > state.best_score:
            state.best_score, state.best_step, state.best_pairs_seen = score, state.step, state.pairs_seen
            state.validations_since_best = 0
            with self.phases("checkpoints"):
                self.checkpoints.save_best(self.replica, state)
        elif state.validations_since_best % self.config.patience == 0:
            state.plateaus += 1
        return {f"validation/{name}": value for name, value in measured.items()}

    def _save(self, state: LoopState) -> float:
        started = time.monotonic()
        with self.phases("checkpoints"):
            self.checkpoints.save(self.replica, state)
        return time.monotonic() - started
