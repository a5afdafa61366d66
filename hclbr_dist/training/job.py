"""What happens before and after the workers run: checks, the RUN's record and its lock."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from data_prep.dataset import Dataset
from hclbr_common.errors import Diverged, InputError
from hclbr_common.lock import locked
from hclbr_common.progress import say
from hclbr_common.storage import Location, PathLike
from hclbr_dist.config import Config
from hclbr_dist.store.run import Run
from hclbr_dist.training.defaults import settle
from hclbr_dist.training.machine import Placement, place_on_this_machine
from hclbr_dist.training.sizing import check_fits, sizes_of


class Launcher(Protocol):
    """Somewhere to run workers."""

    def place(self, config: Config) -> Placement: ...

    def launch(self, dataset: Dataset, run: Run) -> dict[str, Any]: ...


class InProcess:
    """One worker, in the calling process."""

    def __init__(self, listener: Callable[[dict[str, float]], None] | None = None, is_watched: bool = False) -> None:
        self._listener, self._is_watched = listener, is_watched

    def place(self, config: Config) -> Placement:
        return place_on_this_machine(config)

    def launch(self, dataset: Dataset, run: Run) -> dict[str, Any]:
        import torch

        from hclbr_dist.distributed.process_group import ProcessGroup
        from hclbr_dist.training.pipeline import run_worker

        threads = torch.get_num_threads()
        torch.set_num_threads(run.config.threads or threads)
        try:
            group = ProcessGroup(device=torch.device(str(run.config.device)))
            return run_worker(dataset, run, group, self._listener, self._is_watched)
        finally:
            torch.set_num_threads(threads)


def run_job(dataset: Dataset, where: PathLike, asked: Config, launcher: Launcher) -> dict[str, Any]:
    from hclbr_dist.ranking.catalogue import check_cecf_columns
    from hclbr_dist.training.warm_start import earlier_run

    location = Location.of(where)
    if asked.init_from and "://" not in asked.init_from:
        asked = replace(asked, init_from=str(Location.of(asked.init_from)))
    if re.match(r"\w+://[^/]*:.*@", asked.init_from or ""):
        raise InputError("init_from holds a password, and settings are stored and logged. Put it in the environment.")
    check_cecf_columns(dataset, asked)
    # Once a warm start is under way, it no longer needs the run that it started from.
    if not (earlier := Run.earlier(location, dataset, asked)):
        earlier_run(asked)
    config = _continuing(asked, earlier)
    placement = launcher.place(config)
    config = placement.applied_to(settle(config, dataset, placement.workers))
    check_fits(sizes_of(dataset, config), config, placement.workers, placement.host_bytes, placement.device_bytes)
    with locked(location):
        earlier = Run.earlier(location, dataset, asked)
        if earlier and earlier.is_finished_at(asked):
            say(f"{location} has finished already.")
            report = earlier.metrics()
        else:
            run = Run.start(location, dataset, asked, config, earlier)
            layout = " ".join(f"{key}={getattr(config, key)}" for key in ("plan", "tables", "workers", "device"))
            say(f"Training {config.model}: {layout}")
            report = launcher.launch(dataset, run)
    if "failure" in report:
        raise Diverged(f"{report['failure']} {location} keeps the best model so far.")
    return report


def _continuing(asked: Config, earlier: Run | None) -> Config:
    """A resumed run keeps what `auto` meant when it started."""
    return Config.of(asked.values() | earlier.config.fixed_values()) if earlier else asked
