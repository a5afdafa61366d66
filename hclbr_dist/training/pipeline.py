"""One worker's whole job: train, evaluate, rerank, refit, publish."""

import math
import uuid
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from data_prep.dataset import SERVING, TRAINING, Dataset, Split
from data_prep.options import ENOUGH_USERS
from hclbr_common.checksums import write_checked
from hclbr_common.errors import Diverged, InputError, Pruned
from hclbr_common.progress import Progress
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.evaluation import metrics
from hclbr_dist.evaluation.choosing import choose
from hclbr_dist.evaluation.heldout import HeldOut
from hclbr_dist.evaluation.scoring import evaluate_on, identity, joined, sampling
from hclbr_dist.evaluation.seen import Inherited
from hclbr_dist.graph.inference import Inference
from hclbr_dist.graph.shards import Shard
from hclbr_dist.models.replica import Replica
from hclbr_dist.models.vocabulary import Vocabulary
from hclbr_dist.ops.memory import release_scratch
from hclbr_dist.ops.similarity import has_fast_bfloat16
from hclbr_dist.ranking.catalogue import write_catalogue
from hclbr_dist.ranking.scorer import Scorer
from hclbr_dist.ranking.state import State
from hclbr_dist.store.arrays import ArrayWriter
from hclbr_dist.store.checkpoints import Checkpoints, LoopState, read_parameters, write_parameters
from hclbr_dist.store.run import CHECKPOINTS, INHERITED, RESULTS, SCORER, Run
from hclbr_dist.tracking.phases import Phases
from hclbr_dist.tracking.wandb_run import Tracker
from hclbr_dist.training.loop import RATE_CUT, STEPS_PER_ROUND, Listener, Loop
from hclbr_dist.training.snapshots import write_snapshot
from hclbr_dist.training.stepper import Stepper
from hclbr_dist.training.warm_start import earlier_run, start_from

# The refit sees this share of the pairs that the best tables saw, and a whole pass if that is short.
REFIT_SHARE, SHORT_PASS_STEPS = 0.25, 500


def run_worker(dataset: Dataset, run: Run, group: ProcessGroup, listener: Listener | None = None) -> dict[str, Any]:
    """Returns the run's metrics. `listener` hears the training's progress, from its start if it is resumed."""
    tracker, succeeded = Tracker(run, active=group.is_leader), False
    try:
        report = _Pipeline(dataset, run, group, tracker, listener).run()
        succeeded = "failure" not in report
        return report
    except Pruned:
        succeeded = True
        raise
    finally:
        release_scratch()
        tracker.finish(succeeded)


class _Pipeline:
    def __init__(
        self, dataset: Dataset, run: Run, group: ProcessGroup, tracker: Tracker, listener: Listener | None
    ) -> None:
        self.dataset, self.job, self.group, self.tracker, self.listener = dataset, run, group, tracker, listener
        config, self.phases = run.config, Phases()
        fast = has_fast_bfloat16(group.device)
        self.config = replace(
            config, precision=config.precision or ("bfloat16" if all(group.all_gather(fast)) else "float32")
        )
        self.checkpoints = Checkpoints(run.location / CHECKPOINTS, group)
        resuming = bool(self.checkpoints.written()) and group.broadcast_object(Inherited.is_in(run.location))
        self.earlier = None if resuming else earlier_run(config)
        self.model = run.location / group.broadcast_object(f"model-{uuid.uuid4().hex[:12]}")
        self.state, self.failure = LoopState(), ""
        self.earlier_scorer: Scorer | None = None

    def run(self) -> dict[str, Any]:
        dataset, config, group = self.dataset, self.config, self.group
        assert config.validation_users and config.test_users
        with self.phases("loading"):
            seen = [self._inherit()] if config.init_from else []
            validation = HeldOut.read(dataset, Split.VALIDATION, config.validation_users, group, seen)
            test = HeldOut.read(dataset, Split.TEST, config.test_users, group, seen)
        if seen and not validation.population:
            raise InputError(
                f"init_from's run has seen every validation pair of {dataset.location}. Prepare it with "
                "--validation-from set to where that run's data ends."
            )
        if not validation.scored:
            raise InputError(f"No validation user of {dataset.location} was drawn. Raise validation_users.")
        if validation.scored < ENOUGH_USERS and not seen:
            self.group.say(
                f"Only {validation.scored} users have validation pairs, so what they choose is partly chance."
            )
        with self.phases("loading"):
            folders = [self.job.location, self.model]
            vocabulary = Vocabulary.kept_in(folders, bool(self.checkpoints.written()), dataset, config, group.is_leader)
            replica = Replica(dataset, config, group, vocabulary) if config.has_embeddings else None
        inference = self._train(replica, validation) if replica else None
        with self.phases("evaluation"):
            write_catalogue(self.model, dataset, config, group)
            scored_users = np.union1d(validation.users, test.users)
            write_snapshot(self.model / "evaluation", dataset, TRAINING, group, inference, scored_users)
        del inference
        report = self._evaluate(validation, test)
        self._serve(replica)

        state, pairs = self.state, dataset.edge_count("user_bundle", TRAINING)
        report |= {
            "steps": state.step,
            "train_seconds": state.train_seconds,
            "best_step": state.best_step,
            "best_epoch": state.best_pairs_seen / pairs,
            "precision": config.precision,
            "seconds": dict(self.phases.seconds) | {"training": state.train_seconds},
            "history": state.history,
        } | ({"failure": self.failure} if self.failure else {})
        if group.is_leader:
            self.job.publish(self.model, report)
            vectors = [file for file in (self.model / "serving").files() if file.name.startswith("bundle_vectors")]
            self.tracker.summarise(report, [self.model / SCORER, *vectors])
        group.barrier()
        return report

    def _inherit(self) -> Inherited:
        """The RUN keeps these pairs for resuming, and the model for whoever scores it or starts from it."""
        place = self.job.location
        if self.earlier:
            Inherited.write(place, self.earlier, self.dataset, self.group)
        for file in (place / INHERITED).files() if self.group.is_leader else ():
            file.copy_to(copy := self.model / INHERITED / file.name)
            copy.sync()
        inherited = Inherited(place, self.dataset.counts)
        self.earlier_scorer = inherited.scorer
        return inherited

    def _shard(self, replica: Replica, splits: tuple[Split, ...]) -> Shard:
        with self.phases("loading"):
            return Shard.for_model(replica.model, self.dataset, splits, self.group)

    def _hear(self, row: dict[str, float]) -> None:
        self.tracker.log(row)
        if (score := row.get(f"validation/{metrics.DECIDING}")) is not None:
            self.group.say(f"Step {row['step']:,}, epoch {row['epoch']:.2f}: validation {metrics.DECIDING} {score:.4f}")
        if self.listener:
            self.listener(row)

    def _train(self, replica: Replica, validation: HeldOut) -> Inference:
        """Leave the best tables loaded."""
        shard, checkpoints = self._shard(replica, TRAINING), self.checkpoints
        with self.phases("loading"):
            if restored := checkpoints.restore(replica):
                self.state = restored
                self.group.say(f"Resuming from step {restored.step:,}")
                self.tracker.resume(restored.history)
                if self.listener:
                    for row in restored.history:
                        self.listener(row)
            else:
                replica.tables.initialise(self.config.seed)
                if self.earlier:
                    start_from(self.earlier, self.dataset, shard, replica)
        try:
            stepper = Stepper(shard, replica, self.config, self.group)
            Loop(stepper, validation, checkpoints, self.phases).run(self.state, self._hear)
        except Diverged as error:
            self.failure = f"{error} Train into a new RUN with a lower learning_rate."
            if self.state.best is None:
                raise Diverged(self.failure) from None
        assert self.state.best
        with self.phases("checkpoints"):
            read_parameters(checkpoints.folder / self.state.best, replica)
        release_scratch()
        return Inference(shard, replica)

    def _evaluate(self, validation: HeldOut, test: HeldOut) -> dict[str, Any]:
        group, state = self.group, State(self.model, "evaluation", self.config)
        self.group.say("Fitting the reranker and scoring" if self.config.rerank else "Scoring")
        with self.phases("reranker" if self.config.rerank else "evaluation"):
            scorer, lists, choices = choose(state, validation, group, self.earlier_scorer)
        with self.phases("evaluation"):
            on_validation = joined(metrics.per_user(lists, validation.bundles), group)
            results = evaluate_on(state, scorer, test.audience(state), test.bundles, group)
            writer = ArrayWriter(self.model / RESULTS, group)
            for method, values in results.per_user.items():
                writer.add_once(method, values)
            writer.add_once("pairs", pairs := joined(test.pairs(), group))
            writer.finish()
        if group.is_leader:
            write_checked(self.model / SCORER, asdict(scorer))
        return (
            {"validation": metrics.means(on_validation)}
            | results.report
            | {
                "users": {
                    "validation": sampling(validation, on_validation),
                    "test": sampling(test, results.per_user["served"]),
                },
                "test_set": identity(self.dataset.fingerprint, pairs),
                "served_by": {
                    "a history": scorer.method,
                    "demographics": scorer.demographic_method,
                    "nothing": scorer.cold_method,
                },
                "choices": choices,
            }
        )

    def _serve(self, replica: Replica | None) -> None:
        inference = None
        if replica:
            shard = self._shard(replica, SERVING)
            if self.config.refit and not self.failure:
                with self.phases("refit"):
                    self._refit(shard, replica)
                release_scratch()
            inference = Inference(shard, replica)
        with self.phases("serving state"):
            write_snapshot(self.model / "serving", self.dataset, SERVING, self.group, inference)
            if replica:
                # Stored with their content, rows serve and warm-start without anyone's attributes.
                replica.add_content(np.arange(len(replica.tables.values)), 1)
                write_parameters(self.model / "tables", replica, self.group)

    def _refit(self, shard: Shard, replica: Replica) -> None:
        assert self.config.learning_rate and self.state.best
        stepper = Stepper(shard, replica, self.config, self.group)
        per_step = stepper.pairs_per_step
        short_pass = min(stepper.pair_count / per_step, SHORT_PASS_STEPS, self.state.best_step)
        steps = math.ceil(max(REFIT_SHARE * self.state.best_pairs_seen / per_step, short_pass))
        replica.reset_optimiser()
        with Progress("Refit", steps, shown=self.group.is_leader) as progress:
            for first in range(0, steps, STEPS_PER_ROUND):
                some = range(first, min(first + STEPS_PER_ROUND, steps))
                losses = stepper.run(some, first * per_step, self.config.learning_rate * RATE_CUT)
                progress.advance(len(some))
                if not math.isfinite(losses["total"]):
                    self.failure = "The loss stopped being finite in the refit. Use refit=false in a new RUN."
                    read_parameters(self.checkpoints.folder / self.state.best, replica)
                    return
