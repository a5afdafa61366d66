"""One W&B run for each training run. It gets settings and numbers, and never an ID or an interaction."""

import os
import queue
import shlex
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal

from hclbr_common.progress import say
from hclbr_common.storage import Location
from hclbr_common.tasks import environment
from hclbr_dist.evaluation.metrics import DECIDING
from hclbr_dist.store.run import Run

CONNECT_SECONDS, FINISH_SECONDS = 20, 60
ARTIFACT_SECONDS = 3600
NO_ERROR_REPORTS = {"WANDB_ERROR_REPORTING": "false"}
TABLE_METRICS = ("recall@20", "ndcg@20")


def _has_credentials() -> bool:
    """Asks W&B, which knows its own host, settings files and netrc entries."""
    import wandb
    from wandb.sdk import wandb_setup
    from wandb.sdk.lib.wbauth import authenticate_session

    try:
        host = wandb_setup.singleton().settings.base_url
        return authenticate_session(host=host, source="hclbr", prompt=False, update_session=False) is not None
    except wandb.errors.AuthenticationError as error:
        say(f"W&B's credentials cannot be used ({error}).")
        return False


def _asked_mode(setting: str | None) -> str:
    return setting or os.environ.get("WANDB_MODE", "online")


def chosen_mode(setting: str | None) -> Literal["online", "offline", "disabled"]:
    if (mode := _asked_mode(setting)) == "disabled":
        return "disabled"
    return "online" if mode == "online" and _has_credentials() else "offline"


def check_login(setting: str | None) -> tuple[bool, str]:
    """Whether runs will be logged as `wandb_mode` asks, and how."""
    with environment(NO_ERROR_REPORTS):
        mode = chosen_mode(setting)
    if mode != "online":
        asked = setting or os.environ.get("WANDB_MODE")
        return asked != "online", f"runs will be {mode}; set WANDB_API_KEY on the nodes to go online"
    import wandb

    try:
        return True, f"logged in as {wandb.Api(timeout=CONNECT_SECONDS).viewer.username}"
    except Exception as error:
        return False, f"the credentials do not work ({error})"


def _how_to_upload(run: Location) -> str:
    place = f"cd {shlex.quote(run.path)}" if run.is_local else f"download {run / 'wandb'} when the job has ended"
    return f"W&B is offline. To upload, {place}, and run: wandb sync wandb/offline-run-*"


class Tracker:
    """W&B runs on a thread of its own, so that neither its start-up nor an outage holds training up."""

    def __init__(self, run: Run, active: bool = True) -> None:
        self._run, self._config, self._best_score = run, run.config, -1.0
        self._calls: queue.SimpleQueue[Callable[[Any], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="wandb", daemon=True)
        self._mode: Literal["online", "offline", "disabled"] = "disabled"
        self._finish_seconds = ARTIFACT_SECONDS if self._config.wandb_artifact else FINISH_SECONDS
        if active and _asked_mode(self._config.wandb_mode) != "disabled":
            self._thread.start()

    def log(self, row: dict[str, float]) -> None:
        self._calls.put(lambda run: run.log(row))
        self._note_if_best(row)

    def resume(self, history: list[dict[str, float]]) -> None:
        """Offline files reach a remote RUN only when a job ends, so a killed job's validations are sent again."""

        def send(run: Any) -> None:
            for row in rows if self._mode == "offline" and not self._run.location.is_local else ():
                run.log(row)

        rows = list(history)
        self._calls.put(send)
        for row in rows:
            self._note_if_best(row)

    def _note_if_best(self, row: dict[str, float]) -> None:
        """So that a run which is pruned or stopped has a summary too."""
        if (score := row.get(f"validation/{DECIDING}", -1.0)) > self._best_score:
            self._best_score = score
            best = {name.replace("validation/", "best/"): row[name] for name in row if name.startswith("validation/")}
            best |= {"best_step": row["step"], "best_epoch": row["epoch"]}
            self._calls.put(lambda run: run.summary.update(best))

    def summarise(self, metrics: dict[str, Any], shareable: list[Location]) -> None:
        """Final figures, under the same names for every model."""

        def send(run: Any) -> None:
            import wandb

            parts = {"served/validation": metrics["validation"], "test": metrics["test"], "seconds": metrics["seconds"]}
            # `best` is the peak of the curve, and a model that is not trained has none.
            parts |= {} if metrics["history"] else {"best": metrics["validation"]}
            parts |= {f"baselines/{name}": values for name, values in metrics["baselines"].items()}
            flat = {f"{part}/{name}": value for part, values in parts.items() for name, value in values.items()}
            flat |= {key: metrics[key] for key in ("steps", "best_step", "best_epoch", "train_seconds", "coverage@20")}
            run.summary.update(
                flat | {"served_by": metrics["served_by"]["a history"], "split": metrics["split"]["method"]}
            )
            scored = {self._config.model: metrics["test"]} | metrics["baselines"]
            rows = [[name, *map(values.get, TABLE_METRICS)] for name, values in scored.items()]
            run.log({"baselines": wandb.Table(columns=["method", *TABLE_METRICS], data=rows)})
            if self._config.wandb_artifact:
                self._log_artifact(run, shareable)

        self._calls.put(send)

    def _log_artifact(self, run: Any, files: list[Location]) -> None:
        """Its files lie in the W&B run's folder, and not in the home folder, so that they can be synced later."""
        import wandb

        artifact = wandb.Artifact(f"model-{self._run.record['id']}", "model")
        for file in files:
            file.copy_to(copy := Location.of(run.dir).parent / "artifact" / file.name)
            entry = artifact.add_file(copy.path, skip_cache=True, policy="immutable")
            if self._mode == "offline":
                # The folder may be moved before it is synced.
                entry.local_path = os.path.relpath(copy.path, run.settings.root_dir)
        run.log_artifact(artifact)

    def finish(self, succeeded: bool) -> None:
        self._calls.put(lambda run: run.finish(exit_code=int(not succeeded)))
        self._calls.put(None)
        if self._thread.is_alive():
            self._thread.join(self._finish_seconds + 2 * CONNECT_SECONDS)

    def _start(self, folder: str) -> Any:
        import wandb

        config, dataset = self._config, self._run.record["dataset"]
        settings = {key: value for key, value in config.values().items() if not key.startswith("wandb_")}
        settings |= {"dataset_fingerprint": dataset["fingerprint"]} | {f"{k}s": n for k, n in dataset["counts"].items()}
        run = wandb.init(
            id=self._run.record["id"],
            name=self._run.location.name,
            project=config.wandb_project or os.environ.get("WANDB_PROJECT", "hclbr"),
            entity=config.wandb_entity,
            group=config.wandb_group,
            tags=config.wandb_tags or None,
            config=settings,
            allow_val_change=True,
            dir=folder,
            mode=self._mode,
            resume="allow",
            reinit="create_new",
            # The console may show IDs, and the command line, code and Git state are not ours to send.
            settings=wandb.Settings(
                console="off",
                silent=True,
                symlink=False,
                disable_git=True,
                disable_code=True,
                x_disable_meta=True,
                x_save_requirements=False,
                init_timeout=CONNECT_SECONDS,
                finish_timeout=self._finish_seconds,
            ),
        )
        # W&B drops rows below its own step, which a resumed run would send.
        run.define_metric("*", step_metric="step")
        return run

    def _forget_failed_start(self) -> None:
        """W&B's service would refuse the run's ID as still in use."""
        import wandb

        wandb.setup().ensure_service().inform_finish(self._run.record["id"])

    def _serve(self) -> None:
        place = self._run.location
        with ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="hclbr-"))
            folder, defaults = place.path if place.is_local else scratch, dict(NO_ERROR_REPORTS)
            if not os.access(os.path.expanduser("~"), os.W_OK):
                # W&B stages tables and keeps its logs in the home folder.
                defaults |= {f"WANDB_{kind}_DIR": f"{folder}/wandb/{kind.lower()}" for kind in ("DATA", "CACHE")}
            stack.enter_context(environment(defaults))
            try:
                self._mode = chosen_mode(self._config.wandb_mode)
                try:
                    run = self._start(folder)
                except Exception as error:
                    if self._mode != "online":
                        raise
                    say(f"W&B cannot be reached ({error}), so this run is kept offline.")
                    self._mode = "offline"
                    self._forget_failed_start()
                    run = self._start(folder)
                say(_how_to_upload(place) if self._mode == "offline" else f"W&B: {run.url}")
                while call := self._calls.get():
                    call(run)
                for file in Location.of(scratch).files():
                    file.copy_to(place / os.path.relpath(file.path, scratch))
            except Exception as error:
                say(f"W&B failed ({error}). Training goes on without it.")
