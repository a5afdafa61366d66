"""One worker's whole job: train, evaluate, rerank, refit, publish."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from data_prep.dataset import BACKTEST, SERVING, TESTING, TRAINING, VALIDATING, Dataset, Split
from data_prep.options import ENOUGH_USERS
from data_prep.timeline import described_split
from hclbr_common.checksums import write_checked
from hclbr_common.errors import Damaged, Diverged, InputError, Pruned
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.evaluation import metrics
from hclbr_dist.evaluation.choosing import choose
from hclbr_dist.evaluation.heldout import HeldOut, Seen
from hclbr_dist.evaluation.scoring import evaluate_on, identity, joined, sampling, with_repeats
from hclbr_dist.evaluation.seen import Inherited
from hclbr_dist.evaluation.teaching import Window, with_newest
from hclbr_dist.evaluation.windows import after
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
from hclbr_dist.store.unfinished import PHASES, UnfinishedModel
from hclbr_dist.tracking.phases import Phases
from hclbr_dist.tracking.wandb_run import Tracker
from hclbr_dist.training.loop import Listener, Loop
from hclbr_dist.training.refit import longest_refit, refit, try_lengths
from hclbr_dist.training.snapshots import write_links, write_vectors
from hclbr_dist.training.states import WINDOW, States
from hclbr_dist.training.stepper import Stepper
from hclbr_dist.training.warm_start import earlier_run, start_from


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
        self.seen: list[Seen] = []
        self.is_backtest = False

    def run(self) -> dict[str, Any]:
        resumes = bool(self.done)
        try:
            return self._run()
        except Damaged as error:
            if not resumes:
                raise
            (self.model / PHASES).remove()
            raise InputError(f"{error.args[0]} is missing or damaged. Run again to go on from a checkpoint.") from error

    def _held_out(self, dataset: Dataset, splits: tuple[Split, ...], with_repeats: bool = False) -> HeldOut:
        most = self.config.test_users if splits == TESTING else self.config.validation_users
        assert most
        with self.phases("loading"):
            return HeldOut.read(dataset, splits, most, self.group, self.seen, with_repeats)

    def _validation(self) -> HeldOut:
        validation, place = self._held_out(self.dataset, VALIDATING), self.dataset.location
        if self.seen and not validation.population:
            raise InputError(f"init_from's run has seen every validation pair of {place}. Prepare newer data.")
        if not validation.scored:
            raise InputError(f"No validation user of {place} was drawn. Raise validation_users.")
        if validation.scored < ENOUGH_USERS and not self.seen:
            self.group.say(
                f"Only {validation.scored} users have validation pairs, so what they choose is partly chance."
            )
        return validation

    def _run(self) -> dict[str, Any]:
        config, group, pairs = self.config, self.group, self.dataset.edge_count("user_bundle", TRAINING)
        with self.phases("loading"):
            if config.init_from:
                self.seen = [self._inherit()]
                self.dataset = after(self.seen[0], self.dataset, group) if self.dataset.cuts else self.dataset
            dataset, folders = self.dataset, [self.job.location, self.model]
        validation, test = self._validation(), self._held_out(dataset, TESTING)
        self.is_backtest = bool(dataset.cuts and test.population)
        with self.phases("loading"):
            vocabulary = Vocabulary.kept_in(folders, bool(self.checkpoints.written()), dataset, config, group.is_leader)
            replica = Replica(dataset, config, group, vocabulary) if config.has_embeddings else None
            self.states = States(dataset, self.unfinished, vocabulary, config, group, self.phases)
        first_state = "validation" if self.is_backtest else "evaluation"
        if "first state" not in self.done:
            ranked = validation.users if self.is_backtest else np.union1d(validation.users, test.users)
            self._write_first_state(first_state, replica, validation, ranked)
        if "choices" not in self.done:
            self._choose(self.states.open(first_state), validation)
        if replica and "refit length" not in self.done:
            self._choose_refit(replica)
        if "test" not in self.done:
            self._test(replica, test)
        self._serve(replica)

        state, report = self.state, self._report()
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

    def _trained(self, replica: Replica, validation: HeldOut) -> Inference:
        shard = self._shard(replica, TRAINING)
        if "training" not in self.done:
            self._train(shard, replica, validation)
        self._load_best(replica)
        return Inference(shard, replica)

    def _write_first_state(self, name: str, replica: Replica | None, validation: HeldOut, ranked: np.ndarray) -> None:
        self.states.write(name, TRAINING, ranked, self._trained(replica, validation) if replica else None)
        with self.phases("evaluation"):
            write_catalogue(self.model, self.dataset, self.config, self.group)
        self._finish("first state")

    def _choose(self, state: State, validation: HeldOut) -> None:
        self.group.say("Fitting the reranker and scoring" if self.config.rerank else "Scoring")
        with self.phases("reranker" if self.config.rerank else "evaluation"):
            # A warm start has the earlier run's weights in place of earlier windows.
            windows = iter(()) if self.seen else self.states.of_earlier_windows()
            choice = choose(state, validation, windows, self.group, self.earlier_scorer)
        values = joined(metrics.per_user(choice.lists, validation.bundles), self.group)
        self.unfinished.emptied(WINDOW)
        found: dict[str, Any] = {
            "metrics": metrics.means(values),
            "users": sampling(validation, values),
            "choices": choice.scores,
        }
        found |= {"scorer": asdict(choice.scorer), "earlier_windows": choice.fit.earlier_windows if choice.fit else 0}
        self._finish("choices", found | {"certainty": choice.fit.certainty if choice.fit and self.is_backtest else {}})

    def _choose_refit(self, replica: Replica) -> None:
        config, scores = self.config, dict[int, float]()
        pairs = self.dataset.edge_count("user_bundle", BACKTEST if self.dataset.cuts else SERVING)
        refits = config.refit and not self.failure
        steps = longest_refit(self.state, pairs, config.batch_size * self.group.size) if refits else 0
        if steps and self.dataset.cuts:
            self._load_best(replica)
            with self.phases("refit"), suppress(Diverged):
                scores = try_lengths(self.dataset, self.seen, replica, steps, config, self.group)
            release_scratch()
        found = {"steps": max(scores, key=scores.__getitem__, default=steps)}
        self._finish("refit length", found | {"tried": {str(length): score for length, score in scores.items()}})

    def _refitted(self, replica: Replica, splits: tuple[Split, ...], load: Callable[[Replica], None]) -> Shard:
        """The same steps make the model that a backtest scores and the one that serves."""
        shard, steps = self._shard(replica, splits), self.done["refit length"]["report"]["steps"]
        load(replica)
        try:
            if steps and not self.failure:
                with self.phases("refit"), Stepper(shard, replica, self.config, self.group) as stepper:
                    refit(stepper, range(steps))
        except Diverged as error:
            self.failure = str(error)
            load(replica)
        release_scratch()
        return shard

    def _backtest_model(self, replica: Replica) -> Inference:
        shard = self._refitted(replica, BACKTEST, self._load_best)
        with self.phases("checkpoints"):
            write_parameters(self.unfinished.emptied("backtest"), replica, self.group)
        return Inference(shard, replica)

    def _load_tested(self, replica: Replica) -> None:
        if not self.is_backtest:
            return self._load_best(replica)
        with self.phases("checkpoints"):
            read_parameters(self.model / "backtest", replica)

    def _test(self, replica: Replica | None, test: HeldOut) -> None:
        chosen, group, found = self.done["choices"]["report"], self.group, {}
        has_repeats = self.is_backtest and "repeats" in self.dataset.event_facts("user_bundle")
        purchases = self._held_out(self.dataset, TESTING, with_repeats=True) if has_repeats else test
        if self.is_backtest and "backtest" not in self.done:
            self.unfinished.emptied("validation")
            ranked = np.union1d(test.users, purchases.users)
            self.states.write("evaluation", BACKTEST, ranked, self._backtest_model(replica) if replica else None)
            self._finish("backtest")
        state, scorer = self.states.open("evaluation"), Scorer.from_json(chosen["scorer"])
        with self.phases("evaluation"):
            results = evaluate_on(state, scorer, test.audience(state), test.bundles, test.offered, group)
            if has_repeats:
                found["with_repeats"] = with_repeats(state, scorer, purchases, group)
            writer = ArrayWriter(self.model / RESULTS, group)
            for method, values in results.per_user.items():
                writer.add_once(method, values)
            writer.add_once("pairs", pairs := joined(test.pairs(), group))
            if test.offered is not None:
                writer.add_once("offered", test.offered.view(np.int8))
            writer.finish()
        served = scorer
        if chosen["certainty"]:
            with self.phases("reranker"):
                served = with_newest(scorer, chosen["certainty"], Window(state, test, group))
        if group.is_leader:
            write_checked(self.model / SCORER, asdict(served))
            if self.is_backtest:
                write_checked(self.model / "evaluation" / SCORER, asdict(scorer))
        found |= {"users": sampling(test, results.per_user["served"])}
        self._finish("test", results.report | found | {"test_set": identity(self.dataset.fingerprint, pairs)})

    def _report(self) -> dict[str, Any]:
        chosen, tested = (self.done[phase]["report"] for phase in ("choices", "test"))
        scorer = Scorer.from_json(chosen["scorer"])
        served_by = {
            "a history": scorer.method,
            "demographics": scorer.demographic_method,
            "nothing": scorer.cold_method,
        }
        return (
            {"validation": chosen["metrics"]}
            | tested
            | {
                "users": {"validation": chosen["users"], "test": tested["users"]},
                "split": described_split(self.dataset.manifest["split"]) | {"is_backtest": self.is_backtest},
                "served_by": served_by,
                "choices": chosen["choices"],
                "earlier_windows": chosen["earlier_windows"],
                "refit": self.done.get("refit length", {}).get("report"),
            }
        )

    def _serve(self, replica: Replica | None) -> None:
        writer = ArrayWriter(self.unfinished.emptied("serving"), self.group)
        with self.phases("serving state"):
            # Before the shard is loaded, so that the two are never in memory together.
            write_links(writer, self.dataset, SERVING, self.group, self.states.tokens)
        if replica:
            if "refit" in self.done:
                shard = self._shard(replica, SERVING)
                read_parameters(self.model / "tables", replica)
            else:
                shard = self._refitted(replica, SERVING, self._load_tested)
                self._write_tables(replica)
            replica.attributes = None
            with self.phases("serving state"):
                write_vectors(writer, Inference(shard, replica), self.group)
        with self.phases("serving state"):
            writer.finish()

    def _write_tables(self, replica: Replica) -> None:
        with self.phases("serving state"):
            # Stored with their content, rows serve and warm-start without anyone's attributes.
            replica.add_content(np.arange(len(replica.tables.values), dtype=np.int32), 1)
            write_parameters(self.unfinished.emptied("tables"), replica, self.group)
        self._finish("refit")
        self.unfinished.emptied("backtest")
