"""Real Ray, on the loopback interface: a head that takes submitted jobs, and a private one."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import yaml

import hclbr_dist as api
from data_prep.dataset import Dataset
from hclbr_dist import Recommender
from hclbr_dist.cluster.connection import private_environment
from tests.helpers import QUICK, all_edges, as_arguments, served_tables, wandb_runs
from tests.ray_head import started_head, wait_for

UPLOADED = ("--working-dir", ".", "--")


@pytest.fixture(scope="module")
def head(shop_run):
    with started_head() as head:
        yield head


def test_the_bare_job_is_the_demo_and_its_run_outlives_it(head):
    output = head.run("jobs/train.py", "workers=2", "epochs=2", "validation_users=600", "test_users=600")
    metrics = api.evaluate(re.search(r"This is the demo.* RUN is (\S+)", output)[1])
    assert metrics["test"]["recall@20"] > 2 * metrics["baselines"]["popularity"]["recall@20"]


def test_a_job_survives_a_killed_worker_and_ends_as_an_unbroken_one(head, shop, tmp_path):
    settings = as_arguments(
        QUICK | {"plan": "sampled", "workers": 2, "max_steps": 80, "plateaus": 99, "checkpoint_seconds": 0}
    )
    job = head.submit("--", "jobs/train.py", shop.location, run := tmp_path / "run", *settings)
    wait_for(lambda: list(run.glob("checkpoints/step-*/index.json")))
    head.workers()[-1].kill()
    output = job.communicate(timeout=400)[0]
    assert job.returncode == 0 and "Resuming from step" in output, output

    # The unbroken run is on a private Ray, and is interrupted once, which must leave no process behind.
    command = ["hclbr", "train", shop.location.path, other := tmp_path / "other", *settings]
    with psutil.Popen(command) as private:
        wait_for(lambda: list(other.glob("checkpoints/step-*/index.json")))
        started = private.children(recursive=True)
        addresses = [c.laddr.ip for process in started for c in process.net_connections()]
        private.send_signal(signal.SIGINT)
    assert private.returncode == 130
    assert set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    wait_for(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in started), 20)
    subprocess.run(command, check=True, timeout=400)
    np.testing.assert_array_equal(served_tables(run), served_tables(other))


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["run"], "would vanish"), (["/tmp/never", "workers=3"], "Use workers=2")]
)
def test_a_job_that_could_not_work_is_refused(head, shop, arguments, cause):
    assert cause in head.run(*UPLOADED, "jobs/train.py", shop.location, *arguments, succeeds=False)


def test_a_mistake_that_one_worker_meets_stops_them_all(head, shop_source, tmp_path):
    dataset = api.prepare(shop_source, tmp_path / "dataset", api.PrepareOptions(partitions=2))
    (dataset.folder / "edges" / "user_bundle" / "part-00001.parquet").remove()
    output = head.run(
        *UPLOADED, "jobs/train.py", dataset.location, tmp_path / "run", "workers=2", "max_failures=0", succeeds=False
    )
    assert re.search(r"^hclbr: .*part-00001.parquet is missing", output, re.MULTILINE)


def test_prepare_and_recommend_as_ray_tasks_match_local_ones(head, shop_source, shop, shop_run, tmp_path):
    head.run("--", "jobs/prepare.py", shop_source, tmp_path / "dataset", "--partitions", 3)
    assert all_edges(Dataset.open(tmp_path / "dataset")) == all_edges(shop)
    head.run("--", "jobs/recommend.py", shop_run, tmp_path / "out", "--user", "u1", "u2")
    assert (
        pq.read_table(tmp_path / "out")["bundle_id"] == Recommender.load(shop_run).recommend(["u1", "u2"])["bundle_id"]
    )
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["dataset", "out"]


OWNER_PROGRAM = """
import ray
from hclbr_common.tasks import MethodCall
from hclbr_dist.cluster.tasks import on_ray

class Owner:
    key, calls = "one", 0
    def call(self):
        self.calls += 1
        return self.calls

ray.init()
owner, run_tasks = Owner(), on_ray([])
print("most calls", max(run_tasks([MethodCall(owner, "call")] * 6, 1)))
"""


def test_a_process_keeps_a_bulk_job_s_model_from_task_to_task(head):
    assert int(re.search(r"most calls (\d)", head.run("--", "python", "-c", OWNER_PROGRAM))[1]) > 1


def test_the_preflight_passes(head, tmp_path):
    output = head.run("--", "jobs/check.py", tmp_path, "workers=2")
    assert len(re.findall(r"^ok ", output, re.MULTILINE)) == 5 and not list(tmp_path.iterdir())


def test_a_sweep_prunes_logs_each_trial_to_one_wandb_group_and_saves_the_winner(head, shop, tmp_path):
    (tmp_path / "grid.yaml").write_text("learning_rate: [0.01, 0.00001, 1e30]")
    # With two threads each, the trials run one after another.
    settings = as_arguments(QUICK | {"max_steps": 60, "wandb_mode": "offline", "threads": 2})
    output = head.run(
        "--", "jobs/sweep.py", shop.location, out := tmp_path / "sweep", "--grid", tmp_path / "grid.yaml", *settings
    )
    assert "Traceback" not in output
    best = yaml.safe_load((out / "best.yaml").read_text())
    assert (best["learning_rate"], best["batch_size"]) == (0.01, 256) and not {"max_steps", "threads"} & best.keys()
    trials = json.loads((out / "trials.json").read_text())
    assert [trial["outcome"] for trial in trials] == ["finished", "pruned", "diverged"]
    runs = {run["config"]["learning_rate"]: run for run in wandb_runs(out)}
    assert len(runs) == 3 and {run["group"] for run in runs.values()} == {"sweep"}
    for trial, validations in zip(trials, (6, 4), strict=False):
        run = runs[trial["settings"]["learning_rate"]]
        steps = [row["step"] for row in run["history"] if "validation/ndcg@20" in row]
        assert steps == [10, 20, 30, 40, 50, 60][:validations]
        assert run["summary"].get("served/validation/ndcg@20", run["summary"]["best/ndcg@20"]) == trial["ndcg@20"]


def test_a_stopped_job_leaves_no_worker_and_a_run_that_resumes(head, shop, tmp_path):
    settings = QUICK | {"max_steps": 10**6, "plateaus": 10**6, "checkpoint_seconds": 0}
    arguments = ["--", "jobs/train.py", shop.location, run := tmp_path / "run", *as_arguments(settings)]
    job = head.submit("--submission-id", "stopped", *arguments)
    wait_for(lambda: list(run.glob("checkpoints/step-*/index.json")))
    assert head.workers()
    subprocess.run(["ray", "job", "stop", "stopped"], env=head.environment, check=True, capture_output=True)
    job.communicate(timeout=60)
    wait_for(lambda: not head.workers(), 30)
    step = max(int(file.parent.name.split("-")[1]) for file in run.glob("checkpoints/step-*/index.json"))
    metrics = api.train(shop.location, run, **settings | {"max_steps": step + 10})
    assert [row["step"] for row in metrics["history"]] == list(range(10, step + 11, 10))


CALLERS_PROGRAM = """
import functools, json, os, sys
import ray, ray.train
import hclbr_dist as api

dataset, folder, shop_run = sys.argv[1:]
own = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 10**8, "_temp_dir": os.environ["HOME"]}

class Reports(ray.train.UserCallback):
    def after_report(self, run_context, metrics, checkpoint):
        with open(f"{folder}/reports", "a") as file:
            print(json.dumps(metrics), file=file)

ray.train.RunConfig.__init__ = functools.partialmethod(ray.train.RunConfig.__init__, callbacks=[Reports()])

def train(name):
    before = dict(os.environ)
    assert api.train(dataset, f"{folder}/{name}", workers=2, threads=1, max_steps=2, plan="sampled")["steps"] == 2
    assert dict(os.environ) == before

ray.init(**own)
ray.shutdown()
train("between")
ray.init(**own)
model = api.Recommender.load(shop_run)
served = ray.get(ray.remote(lambda given: given.recommend("u1")).remote(model))
assert served["bundle_id"] == model.recommend("u1")["bundle_id"]
train("within")
assert ray.is_initialized()
ray.shutdown()
"""


def test_a_callers_own_ray_works_around_training_and_hears_its_progress(tiny, shop_run, tmp_path):
    with tempfile.TemporaryDirectory(prefix="own-", dir="/tmp") as home:
        quiet = {name: value for name, value in private_environment(Path(home)).items() if "AUTH" not in name}
        command = [sys.executable, "-c", CALLERS_PROGRAM, tiny.location.path, tmp_path, shop_run]
        subprocess.run(command, env=os.environ | quiet, check=True, timeout=400)
    first, *_, last = map(json.loads, (tmp_path / "reports").read_text().splitlines())
    assert [row["step"] for row in first] == [2, 2] and first[0]["loss/total"] > 0
    assert last[0]["test/ndcg@20"] == api.evaluate(tmp_path / "within")["test"]["ndcg@20"]
