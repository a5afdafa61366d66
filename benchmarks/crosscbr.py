"""Drives CrossCBR's own classes, unchanged, from a checkout of github.com/mysbupt/CrossCBR."""

import contextlib
import importlib
import io
import itertools
import multiprocessing
import sys
import tempfile
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch.utils.data import DataLoader

from benchmarks.bench import seconds
from data_prep.dataset import Dataset, Split, ends

FILES = {
    "user_bundle_train": ("user_bundle", Split.TRAIN),
    "user_bundle_tune": ("user_bundle", Split.VALIDATION),
    "user_bundle_test": ("user_bundle", Split.TEST),
    "user_item": ("user_item", Split.TRAIN),
    "bundle_item": ("bundle_item", Split.TRAIN),
}


def _write_its_layout(dataset: Dataset, folder: Path) -> None:
    folder.mkdir()
    (folder / f"{folder.name}_data_size.txt").write_text("\t".join(map(str, dataset.counts.values())))
    for name, (relation, split) in FILES.items():
        with open(folder / f"{name}.txt", "w") as file:
            for chunk in dataset.edge_chunks(relation, range(dataset.counts[ends(relation)[0]]), [split]):
                np.savetxt(file, np.column_stack([chunk["source"], chunk["target"]]), "%d", "\t")


class CrossCBR:
    """The peer on one of our datasets, with its authors' settings for the benchmark named `like`."""

    def __init__(self, checkout: Path, dataset: Dataset, like: str, device: str = "cpu") -> None:
        sys.path.insert(0, str(checkout))
        # It was written when loaders forked. Python's present default would make each start far slower.
        multiprocessing.set_start_method("fork", force=True)
        # Its training script imports TensorBoard, which nothing timed here uses.
        unused = types.ModuleType("torch.utils.tensorboard")
        vars(unused)["SummaryWriter"] = None
        sys.modules.setdefault(unused.__name__, unused)
        self._script = importlib.import_module("train")
        listed = yaml.safe_load((checkout / "config.yaml").read_text())[like]
        self.conf = listed | {key[:-1]: value[0] for key, value in listed.items() if isinstance(value, list)}
        self.conf |= {f"num_{kind}s": count for kind, count in dataset.counts.items()}
        self.conf |= {"dataset": like, "device": torch.device(device)}
        warnings.simplefilter("ignore")
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            _write_its_layout(dataset, Path(folder) / like)
            self._data = self._script.Datasets(self.conf | {"data_path": folder})
        self.steps_per_epoch, self._published = len(self._data.train_loader), self.conf
        self.restart()

    def restart(self, **changes: Any) -> None:
        self.conf = self._published | changes
        torch.manual_seed(0)
        np.random.seed(0)
        self.model = self._script.CrossCBR(self.conf, self._data.graphs).to(self.conf["device"])
        self._optimiser = torch.optim.Adam(self.model.parameters(), self.conf["lr"], weight_decay=self.conf["l2_reg"])

    def _steps(self, loader_workers: int) -> Iterator[None]:
        size = self.conf["batch_size_train"]
        self.model.train()
        loader = DataLoader(self._data.bundle_train_data, size, True, num_workers=loader_workers, drop_last=True)
        for step, batch in enumerate(loader, 1):
            self._optimiser.zero_grad()
            batch = [part.to(self.conf["device"]) for part in batch]
            ranking, contrast = self.model(batch, ED_drop=self.conf["aug_type"] == "ED" and step == len(loader))
            (ranking + self.conf["c_lambda"] * contrast).backward()
            self._optimiser.step()
            yield

    def epoch_seconds(self, loader_workers: int = 0, most_steps: int | None = None) -> float:
        """One epoch, or its first steps scaled up. That leaves out its redrawing of the graphs."""
        steps = min(most_steps or self.steps_per_epoch, self.steps_per_epoch)
        taken = seconds(lambda: sum(1 for _ in itertools.islice(self._steps(loader_workers), most_steps)))
        return taken * self.steps_per_epoch / steps

    def evaluate(self, split: Split, loader_workers: int = 0) -> dict[str, float]:
        users = self._data.bundle_val_data if split == Split.VALIDATION else self._data.bundle_test_data
        loader = DataLoader(users, self.conf["batch_size_test"], num_workers=loader_workers)
        results = self._script.test(self.model, loader, self.conf | {"topk": [5, 10, 20, 40]})
        return {f"{name}@{k}": value for name, by_k in results.items() for k, value in by_k.items()}
