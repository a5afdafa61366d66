"""A RUN's folder and its record, run.json (docs/formats.md)."""

import re
import uuid
from dataclasses import dataclass
from typing import Any

from data_prep.dataset import Dataset, read_description
from hclbr_common.checksums import read_checked, write_checked
from hclbr_common.errors import InputError
from hclbr_common.storage import Location, PathLike
from hclbr_dist.config import Config
from hclbr_dist.store.migrations import with_all_settings

FORMAT = "hclbr-run"
FORMAT_VERSION = 5
RECORD = "run.json"
METRICS = "metrics.json"
SCORER = "scorer.json"
RESULTS = "results"
INHERITED = "inherited"
CHECKPOINTS = "checkpoints"


@dataclass(frozen=True)
class Run:
    location: Location
    record: dict[str, Any]

    @classmethod
    def open(cls, where: PathLike) -> "Run":
        location = Location.of(where)
        otherwise = "a run. Make one with `hclbr train DATASET RUN`"
        return cls(location, read_description(location / RECORD, FORMAT, FORMAT_VERSION, otherwise))

    @classmethod
    def earlier(cls, location: Location, dataset: Dataset, asked: Config) -> "Run | None":
        """The run in `location` if this job may continue it, or None if the place is free."""
        if not location.is_file() and all(
            entry.name.startswith((".lock", f".{RECORD}")) for entry in location.children()
        ):
            return None
        if not (location / RECORD).is_file():
            raise InputError(f"{location} exists and is not a run. Choose a new folder.")
        run = cls.open(location)
        if not (difference := run._difference(dataset, asked)):
            return run
        # One that was refused or killed before its first checkpoint has nothing to lose.
        if "model" in run.record or (location / CHECKPOINTS).files():
            raise InputError(f"{location} {difference}")
        return None

    def _difference(self, dataset: Dataset, asked: Config) -> str:
        same_attributes = self.record["dataset"]["attribute_fingerprint"] == dataset.manifest["attribute_fingerprint"]
        if self.fingerprint != dataset.fingerprint or not same_attributes:
            return (
                f"was trained on other data than {dataset.location}. Choose a new folder; "
                "init_from=RUN starts it from this one."
            )
        before, settled = self.record["asked"], self.record["settings"]
        for key, value in asked.fixed_values().items():
            if key in before and value not in (before[key], settled[key]):
                return (
                    f"was started with {key}={_shown(settled[key])}, not {_shown(value)}. "
                    "Repeat its settings to resume it, or choose a new folder."
                )
        return ""

    @classmethod
    def start(
        cls, location: Location, dataset: Dataset, asked: Config, settled: Config, earlier: "Run | None"
    ) -> "Run":
        first = {"format": FORMAT, "id": uuid.uuid4().hex[:12], "asked": asked.values()}
        source = {name: dataset.manifest[name] for name in ("fingerprint", "attribute_fingerprint", "counts")}
        source["location"] = str(dataset.location)
        record = (earlier.record if earlier else first) | {
            "version": FORMAT_VERSION,
            "dataset": source,
            "settings": settled.values(),
            "limits": _limits(asked),
        }
        write_checked(location / RECORD, record)
        return cls(location, record)

    @property
    def config(self) -> Config:
        return Config.of(with_all_settings(self.record["settings"]))

    @property
    def fingerprint(self) -> str:
        return self.record["dataset"]["fingerprint"]

    @property
    def model_folder(self) -> Location:
        if "model" not in self.record:
            raise InputError(f"{self.location} has not finished training. Run its `hclbr train` command again.")
        return self.location / self.record["model"]

    def is_finished_at(self, asked: Config) -> bool:
        return self.record.get("finished_at") == _limits(asked) and (self.location / METRICS).exists()

    def metrics(self) -> dict[str, Any]:
        return read_checked(self.model_folder / METRICS)

    def publish(self, model: Location, metrics: dict[str, Any]) -> None:
        """Make a finished model the one that this run serves."""
        write_checked(model / METRICS, metrics)
        (self.location / METRICS).write_json(metrics)
        record = self.record | {"model": model.name, "finished_at": self.record["limits"]}
        write_checked(self.location / RECORD, record)
        for folder in self.unpublished_models():
            folder.remove()

    def unpublished_models(self) -> list[Location]:
        # A restarted worker holds the record as it was when the job began.
        served = Run.open(self.location).record.get("model")
        models = (entry for entry in self.location.children() if re.fullmatch("model-[0-9a-f]{12}", entry.name))
        return [folder for folder in models if folder.name != served]


def _limits(asked: Config) -> list[int | None]:
    return [asked.epochs, asked.max_steps]


def _shown(value: Any) -> str:
    return "auto" if value is None else ",".join(map(str, value)) if isinstance(value, list) else str(value)
