import json
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import nullcontext

import numpy as np
import pytest

import hclbr_dist as api
from data_prep.dataset import RELATIONS, Split
from hclbr_common import lock
from hclbr_common.errors import Diverged
from hclbr_common.storage import Location
from hclbr_dist import Config, InputError, Recommender
from hclbr_dist.ranking.state import CandidatePool
from hclbr_dist.store.run import Run
from hclbr_dist.training import loop
from hclbr_dist.training.sizing import check_fits
from hclbr_dist.training.stepper import Stepper
from tests.helpers import QUICK, as_arguments, given_split, served_tables, write_source

PLANS = [{"plan": "full"}, {"plan": "sampled"}]


def test_a_run_beats_popularity_and_stores_its_metrics(shop_run):
    metrics = json.loads((shop_run / "metrics.json").read_text())
    assert metrics["test"]["recall@20"] > 1.3 * metrics["baselines"]["popularity"]["recall@20"]
    assert {"popularity", "recent_popularity", "item_overlap", "embeddings"} <= metrics["baselines"].keys()
    assert metrics["steps"] >= 100 and metrics["train_seconds"] > 0 and metrics["validation"]["ndcg@20"] > 0


def test_test_pairs_change_no_evaluation_state_score(shop, tmp_path):
    def rotated(parts):
        users, bundles = zip(*parts[2], strict=True)
        return [*parts[:2], list(zip(users, bundles[7:] + bundles[:7], strict=True))]

    found = []
    for name, change in (("same", list), ("rotated", rotated)):
        dataset = given_split(shop, tmp_path / name, change)
        metrics = api.train(dataset.location, tmp_path / name / "run", **QUICK | {"rerank": True})
        recommender = Recommender(Run.open(tmp_path / name / "run"), "evaluation")
        users = np.unique(
            np.concatenate([c["source"] for c in dataset.edge_chunks("user_bundle", range(600), [Split.VALIDATION])])
        )
        ranking = recommender.scorer.rank(CandidatePool(recommender.state), recommender.state.known_users(users), 40)
        found.append((metrics, ranking))
    assert found[0][0]["test"] != found[1][0]["test"]
    assert found[0][0]["validation"] == found[1][0]["validation"]
    np.testing.assert_array_equal(found[0][1].scores, found[1][1].scores)
    np.testing.assert_array_equal(found[0][1].products, found[1][1].products)


@pytest.mark.parametrize("plan", PLANS)
def test_runs_killed_at_random_end_as_an_unbroken_one(shop, shop_run, tmp_path, plan):
    settings = QUICK | plan | {"max_steps": 200, "plateaus": 99, "checkpoint_seconds": 0}
    unbroken = api.train(shop.location, tmp_path / "unbroken", **settings)
    rng, run, kills = random.Random(0), tmp_path / "killed", 0
    for _ in range(2):
        before = set(run.glob("checkpoints/step-*"))
        with subprocess.Popen(["hclbr", "train", shop.location.path, run, *as_arguments(settings)]) as job:
            while job.poll() is None and len(set(run.glob("checkpoints/step-*")) - before) < 2:
                time.sleep(0.002)
            time.sleep(rng.random() * 0.05)
            job.kill()
        kills += job.returncode == -9
    assert kills == 2 and not (run / "metrics.json").exists()
    assert api.train(shop.location, run, **settings)["test"] == unbroken["test"]
    np.testing.assert_array_equal(served_tables(run), served_tables(tmp_path / "unbroken"))
    assert len(list(run.glob("checkpoints/step-*"))) <= 2


def test_a_longer_limit_and_a_damaged_checkpoint_both_end_as_an_unbroken_run(shop, tmp_path, capsys):
    settings = QUICK | {"checkpoint_seconds": 0}
    api.train(shop.location, tmp_path / "unbroken", **settings)
    api.train(shop.location, run := tmp_path / "run", **settings | {"max_steps": 25})
    damaged = sorted(run.glob("checkpoints/step-*/user.values*"))[-1]
    damaged.write_bytes(damaged.read_bytes()[:-8] + b"12345678")
    assert api.train(shop.location, run, **settings)["steps"] == 40
    assert "Resuming from step 20" in capsys.readouterr().err
    np.testing.assert_array_equal(served_tables(run), served_tables(tmp_path / "unbroken"))


def test_damaged_indexes_and_served_vectors_are_noticed(shop, tmp_path):
    api.train(shop.location, run := tmp_path / "run", **QUICK)
    for file in run.glob("checkpoints/step-*/index.json"):
        file.write_text("{")
    with pytest.raises(InputError, match="No checkpoint"):
        api.train(shop.location, run, **QUICK | {"max_steps": 50})
    (vectors,) = run.glob("model-*/serving/bundle_vectors*")
    vectors.write_bytes(vectors.read_bytes()[:-512] + bytes(512))
    with pytest.raises(InputError, match=r"bundle_vectors.* damaged"):
        Recommender.load(run)


def test_damaged_best_tables_cost_at_most_the_checkpoint_that_shares_them(shop, tmp_path, capsys):
    api.train(shop.location, run := tmp_path / "run", **QUICK | {"checkpoint_seconds": 0})
    # The last step was the best, so its tables are stored once.
    (file,) = run.glob("checkpoints/*-000000040-*/user.values*")
    file.write_bytes(b"")
    assert api.train(shop.location, run, **QUICK | {"max_steps": 50})["best_step"] == 50
    assert "Resuming from step 30" in capsys.readouterr().err


def test_new_attributes_are_other_data(shop_source, shop_run, tmp_path):
    prices = (
        write_source(tmp_path, bundles=[["bundle_id", "price"], *([f"b{n}", 1] for n in range(400))]) / "bundles.csv"
    )
    for table, outcome in (
        ({}, nullcontext()),
        ({"bundles": str(prices)}, pytest.raises(InputError, match="other data")),
    ):
        dataset = api.prepare(shop_source, tmp_path / "dataset", api.PrepareOptions(table=table))
        with outcome:
            api.train(dataset.location, shop_run, **QUICK | {"max_steps": 150, "rerank": True})


def test_other_data_settings_or_folders_are_refused(shop, tmp_path):
    api.train(shop.location, run := tmp_path / "run", **QUICK)
    stored = (run / "metrics.json").read_text()
    with pytest.raises(InputError, match="layers=1, not 2"):
        api.train(shop.location, run, **QUICK, layers=2)
    with pytest.raises(InputError, match="other data"):
        api.train(given_split(shop, tmp_path).location, run, **QUICK)
    with pytest.raises(InputError, match="not a run"):
        api.train(shop.location, tmp_path / "source", **QUICK)
    with lock.locked(Location.of(run)), pytest.raises(InputError, match="Another job"):
        api.train(shop.location, run, **QUICK)
    assert api.train(shop.location, run, **QUICK) == json.loads(stored)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_best_model(shop, tmp_path, monkeypatch):
    steps = Stepper.run
    monkeypatch.setattr(
        Stepper, "run", lambda self, some, seen, rate: steps(self, some, seen, rate if some.start < 20 else np.inf)
    )
    with pytest.raises(Diverged, match="keeps the best model"):
        api.train(shop.location, tmp_path / "run", **QUICK)
    assert np.isfinite(served_tables(tmp_path / "run")).all()
    assert len(Recommender.load(tmp_path / "run").recommend("u1")) == 20


def test_plateaus_cut_the_rate_and_then_stop(shop, tmp_path, monkeypatch):
    scores = iter([0.1, 0.3, 0.2, 0.2, 0.2, 0.2, 0.9])
    monkeypatch.setattr(loop.Loop, "validate", lambda _: {"ndcg@20": next(scores)})
    metrics = api.train(
        shop.location, tmp_path / "run", **QUICK | {"max_steps": 500}, patience=2, plateaus=2, learning_rate=0.01
    )
    assert (metrics["steps"], metrics["best_step"]) == (60, 20)
    assert [row["learning_rate"] for row in metrics["history"]] == pytest.approx([0.01] * 4 + [0.003] * 2)


@pytest.mark.parametrize("model", ["multicbr", "crosscbr", "lightgcn", "bpr", "cecf", "popularity"])
def test_every_model_trains_evaluates_and_serves(shop, tmp_path, model):
    metrics = api.train(shop.location, tmp_path / "run", **QUICK, model=model)
    own = metrics["baselines"]["embeddings" if Config.of({"model": model}).has_embeddings else model]
    assert metrics["test"]["recall@20"] == pytest.approx(own["recall@20"], abs=0.01)
    assert api.evaluate(tmp_path / "run", shop.location)["test"] == metrics["test"]
    rows = Recommender.load(tmp_path / "run").recommend(["u1", "u2"], 5, beta=0.2, explain=True)
    assert rows["source"].to_pylist() == [model] * 10


def test_a_sampled_metric_says_so_and_covers_the_full_one(shop, shop_run, tmp_path):
    metrics = api.train(shop.location, tmp_path / "run", model="popularity", test_users=200)
    users, everyone = metrics["users"]["test"], api.evaluate(shop_run)["baselines"]["popularity"]
    assert users["sampled"] and 150 < users["users"] < 250 < users["of"]
    assert 0 < abs(metrics["test"]["recall@20"] - everyone["recall@20"]) < users["margin_95"]["recall@20"]


def test_dataset_and_run_on_s3_and_a_copy_that_serves_alone(s3, shop_source, shop, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.1)
    api.prepare(shop_source, s3("dataset"))
    api.train(s3("dataset"), s3("run"), **QUICK | {"max_steps": 10})
    with lock.locked(Location.of(s3("run"))), pytest.raises(InputError, match="Another job"):
        api.train(s3("dataset"), s3("run"), **QUICK)
    # As a killed job leaves it.
    Location.of(s3("run/.lock")).write_json("stale")
    remote = api.train(s3("dataset"), s3("run"), **QUICK | {"max_steps": 20})
    shutil.copytree(shop.location.path, tmp_path / "dataset")
    assert api.train(tmp_path / "dataset", tmp_path / "run", **QUICK | {"max_steps": 20})["test"] == remote["test"]
    shutil.rmtree(tmp_path / "dataset")
    os.rename(tmp_path / "run", tmp_path / "moved")
    assert Recommender.load(tmp_path / "moved").recommend("u1").equals(Recommender.load(s3("run")).recommend("u1"))


def test_a_job_that_cannot_fit_is_told_what_would():
    counts = {"user": 10**8, "bundle": 10**6, "item": 10**7}
    size, config = dict.fromkeys(RELATIONS, 10**9), Config.of({"plan": "sampled", "tables": "sharded"})
    with pytest.raises(InputError, match=r"needs about .* (\d+) such workers would fit") as refusal:
        check_fits(counts | size | {"attributes": 0}, config, 2, 16e9, None)
    enough = int(str(refusal.value).split(" such")[0].split()[-1])
    check_fits(counts | size | {"attributes": 0}, config, enough, 16e9, None)
    with pytest.raises(InputError):
        check_fits(counts | size | {"attributes": 0}, config, enough - 1, 16e9, None)


def test_one_worker_trains_without_ray_wandb_or_duckdb(shop, tmp_path):
    program = f"""
import sys
sys.modules.update(ray=None, wandb=None, duckdb=None, dgl=None)
import hclbr_dist
print(hclbr_dist.train({shop.location.path!r}, {str(tmp_path / "run")!r}, wandb_mode="offline", **{QUICK})["steps"])
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "40\n"
