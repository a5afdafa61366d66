"""Writes format-1.tar.xz: a dataset and three runs of a synthetic catalogue, with what that release answered.

Run it with commit 4512157 first on the path:

    mkdir /tmp/released && git archive 4512157 | tar -x -C /tmp/released
    PYTHONPATH=/tmp/released python -P tests/released/write_format_1.py
"""

import json
import os
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path

import hclbr_dist as api
from data_prep.dataset import FORMAT_VERSION, Dataset
from hclbr_dist.training.job import InProcess, run_job

SETTINGS = {"embedding_size": 8, "batch_size": 128, "max_steps": 40, "validate_every": 10, "scl_negatives": 16}
SETTINGS |= {"precision": "float32", "threads": 1, "checkpoint_seconds": 0, "wandb_mode": "disabled"}
USERS = [f"u{number}" for number in range(20)] + ["nobody"]


def interrupt(row):
    if row["step"] == 30:
        raise KeyboardInterrupt


def anonymous(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


if __name__ == "__main__":
    assert FORMAT_VERSION == 1
    archive = Path(__file__).resolve().with_name("format-1.tar.xz")
    shutil.rmtree(folder := Path("/tmp/format-1"), ignore_errors=True)
    folder.mkdir()
    os.chdir(folder)
    api.prepare(api.synth("source", api.SynthOptions(200, 200, 200, 1600, 1200, 800)), "dataset")
    api.train("dataset", "finished", **SETTINGS)
    with suppress(KeyboardInterrupt):
        run_job(Dataset.open("dataset"), "interrupted", api.Config.of(SETTINGS), InProcess(interrupt))
    api.prepare(api.synth("later-source", api.SynthOptions(200, 200, 200, 1600, 1200, 800, seed=1)), "later")
    api.train("later", "warm", **SETTINGS, init_from="finished")
    answers = {"settings": SETTINGS, "users": USERS}
    for run in ("finished", "warm"):
        model = api.Recommender.load(run)
        assert model.scorer.weights
        new = model.recommend_new(bundles=["b1", "b5"], items=["i3"], demographics={"age": 30}, k=5)
        answers[run] = {"known": model.recommend(USERS, 5).to_pydict(), "new": new.to_pydict()}
    Path("answers.json").write_text(json.dumps(answers))
    with tarfile.open(archive, "w:xz") as tar:
        for name in ("answers.json", "source", "dataset", "later", "finished", "interrupted", "warm"):
            tar.add(name, filter=anonymous)
