"""One worker's whole job: train, evaluate, rerank, refit, publish."""

import math
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from data_prep.dataset import SERVING, TRAINING, Dataset, Split
from data_prep.options import ENOUGH_USERS
from hclbr_common.checksums import write_checked
from hclbr_common.errors import Damaged, Diverged, InputError, Pruned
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
from hclbr_dist.store.node_copy import on_each_node
from hclbr_dist.store.run import CHECKPOINTS, INHERITED, RESULTS, SCORER, Run
from hclbr_dist.store.unfinished import PHASES, UnfinishedModel
from hclbr_dist.tracking.phases import Phases
from hclbr_dist.tracking.wandb_run import Tracker
from hclbr_dist.training.loop import RATE_CUT, STEPS_PER_ROUND, Listener, Loop
from hclbr_dist.training.snapshots import write_links, write_vectors
from hclbr_dist.training.stepper import Stepper
from hclbr_dist.training.warm_start import earlier_run, start_from

# The refit sees this share of the pairs that the best tables saw, and a whole pass if that is short.
REFIT_SHARE, SHORT_PASS_STEPS = 0.25, 500


def run_worker(
    dataset: Dataset, run: Run, group: ProcessGroup, listener: Listener | None = None, is_watched: bool = False
) -> dict[str, Any]:
    """Returns the run's metrics. `listener` hears the training's progress, from its start if it is resumed.

    A process that `is_watched` ends if the job stalls, which suits only one that Ray will start again.
    """
    tracker, succeeded = Tracker(run, active=group.is_leader), False
    try:
        with group.watchdog(run.config.stall_seconds) if is_watched else nullcontext():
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
        self.unfinished = UnfinishedModel(run, group)
        self.model, self.done = self.unfinished.folder, self.unfinished.phases
        self.state, self.failure = LoopState(), ""
        if self.done:
            group.say(f"Resuming after these phases: {', '.join(self.done)}")
            last = list(self.done.values())[-1]
            self.state, self.failure = LoopState(**last["state"]), last["failure"]
            self.phases.seconds.update(last["seconds"])
            self._hear_again(self.state.history)
        self.earlier_scorer: Scorer | None = None

    def run(self) -> dict[str, Any]:
        resumes = bool(self.done)
        try:
            return self._run()
        except Damaged as error:
            if not resumes:
                raise
            (self.model / PHASES).remove()
            raise InputError(f"{error.args[0]} is missing or damaged. Run again to go on from a checkpoint.") from error

    def _run(self) -> dict[str, Any]:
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
        if "evaluation state" not in self.done:
            self._write_evaluation_state(replica, validation, np.union1d(validation.users, test.users))
        elif replica and "refit" not in self.done:
            self._load_best(replica)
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
            (self.model / PHASES).remove()
            vectors = [file for file in (self.model / "serving").files() if file.name.startswith("bundle_vectors")]
            self.tracker.summarise(report, [self.model / SCORER, *vectors])
        group.barrier()
        return report

    def _finish(self, phase: str, report: dict[str, Any] | None = None) -> None:
        so_far = {"state": asdict(self.state), "failure": self.failure, "seconds": dict(self.phases.seconds)}
        self.unfinished.finish(phase, so_far | {"report": report})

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

    def _hear_again(self, history: list[dict[str, float]]) -> None:
        self.tracker.resume(history)
        if self.listener:
            for row in history:
                self.listener(row)

    def _load_best(self, replica: Replica) -> None:
        assert self.state.best
        with self.phases("checkpoints"):
            read_parameters(self.checkpoints.folder / self.state.best, replica)

    def _train(self, shard: Shard, replica: Replica, validation: HeldOut) -> None:
        checkpoints = self.checkpoints
        with self.phases("loading"):
            if restored := checkpoints.restore(replica):
                self.state = restored
                self.group.say(f"Resuming from step {restored.step:,}")
                self._hear_again(restored.history)
            else:
                replica.tables.initialise(self.config.seed)
                if self.earlier:
                    start_from(self.earlier, self.dataset, shard, replica)
        try:
            with Stepper(shard, replica, self.config, self.group) as stepper:
                Loop(stepper, validation, checkpoints, self.phases).run(self.state, self._hear)
        except Diverged as error:
            self.failure = f"{error} Train into a new RUN with a lower learning_rate."
            if self.state.best is None:
                raise Diverged(self.failure) from None
        release_scratch()
        checkpoints.sync_best(self.state)
        self._finish("training")

    def _write_evaluation_state(self, replica: Replica | None, validation: HeldOut, ranked: np.ndarray) -> None:
        """Train first, and leave the best tables loaded."""
        writer = ArrayWriter(self.unfinished.emptied("evaluation"), self.group)
        if replica:
            shard = self._shard(replica, TRAINING)
            if "training" not in self.done:
                self._train(shard, replica, validation)
            self._load_best(replica)
            with self.phases("evaluation"):
                write_vectors(writer, Inference(shard, replica), self.group, ranked)
            del shard
        with self.phases("evaluation"):
            write_catalogue(self.model, self.dataset, self.config, self.group)
            write_links(writer, self.dataset, TRAINING, self.group, ranked)
            writer.finish()
        self._finish("evaluation state")

    def _evaluate(self, validation: HeldOut, test: HeldOut) -> dict[str, Any]:
        if "test" not in self.done:
            with self.phases("evaluation"), on_each_node(self.model / "evaluation", self.group) as copy:
                state = State(self.model, "evaluation", self.config, copy)
            if "choices" not in self.done:
                self._choose(state, validation)
            self._test(state, Scorer.from_json(self.done["choices"]["report"]["scorer"]), test)
        chosen, tested = (self.done[phase]["report"] for phase in ("choices", "test"))
        scorer = Scorer.from_json(chosen["scorer"])
        served_by = {
            "a history": scorer.method,
            "demographics": scorer.demographic_method,
            "nothing": scorer.cold_method,
        }
        users = {"validation": chosen["users"], "test": tested["users"]}
        return (
            {"validation": chosen["metrics"]}
            | tested
            | {"users": users, "served_by": served_by, "choices": chosen["choices"]}
        )

    def _choose(self, state: State, validation: HeldOut) -> None:
        self.group.say("Fitting the reranker and scoring" if self.config.rerank else "Scoring")
        with self.phases("reranker" if self.config.rerank else "evaluation"):
            scorer, lists, choices = choose(state, validation, self.group, self.earlier_scorer)
        values = joined(metrics.per_user(lists, validation.bundles), self.group)
        if self.group.is_leader:
            write_checked(self.model / SCORER, asdict(scorer))
        found = {"metrics": metrics.means(values), "users": sampling(validation, values)}
        self._finish("choices", found | {"scorer": asdict(scorer), "choices": choices})

    def _test(self, state: State, scorer: Scorer, test: HeldOut) -> None:
        with self.phases("evaluation"):
            results = evaluate_on(state, scorer, test.audience(state), test.bundles, self.group)
            writer = ArrayWriter(self.model / RESULTS, self.group)
            for method, values in results.per_user.items():
                writer.add_once(method, values)
            writer.add_once("pairs", pairs := joined(test.pairs(), self.group))
            writer.finish()
        found = {
            "users": sampling(test, results.per_user["served"]),
            "test_set": identity(self.dataset.fingerprint, pairs),
        }
        self._finish("test", results.report | found)

    def _serve(self, replica: Replica | None) -> None:
        writer = ArrayWriter(self.unfinished.emptied("serving"), self.group)
        with self.phases("serving state"):
            # Before the shard is loaded, so that the two are never in memory together.
            write_links(writer, self.dataset, SERVING, self.group)
        if replica:
            shard = self._shard(replica, SERVING)
            if "refit" in self.done:
                read_parameters(self.model / "tables", replica)
            else:
                self._write_tables(shard, replica)
            replica.attributes = None
            with self.phases("serving state"):
                write_vectors(writer, Inference(shard, replica), self.group)
        with self.phases("serving state"):
            writer.finish()

    def _write_tables(self, shard: Shard, replica: Replica) -> None:
        if self.config.refit and not self.failure:
            with self.phases("refit"), Stepper(shard, replica, self.config, self.group) as stepper:
                self._refit(stepper, replica)
            release_scratch()
        with self.phases("serving state"):
            # Stored with their content, rows serve and warm-start without anyone's attributes.
            replica.add_content(np.arange(len(replica.tables.values), dtype=np.int32), 1)
            write_parameters(self.unfinished.emptied("tables"), replica, self.group)
        self._finish("refit")

    def _refit(self, stepper: Stepper, replica: Replica) -> None:
        assert self.config.learning_rate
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
                    self._load_best(replica)
                    return
