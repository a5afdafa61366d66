"""What the first release stored opens, serves, resumes and warm-starts. See released/write_format_1.py."""

import json
import tarfile

import numpy as np
import pytest

import hclbr_dist as api
from data_prep.dataset import Dataset
from hclbr_dist import InputError, Recommender
from hclbr_dist.store.run import Run
from tests.helpers import ROOT, all_edges, flip_bit, served_tables


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(ROOT / "tests" / "released" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def answers(stored):
    return json.loads((stored / "answers.json").read_text())


def test_a_dataset_opens_whole_and_is_what_its_source_gives_today(stored):
    old = Dataset.open(stored / "dataset")
    new = api.prepare(stored / "source", stored / "new", api.PrepareOptions(validation_share=0.1, test_share=0.2))
    assert (old.manifest["version"], new.manifest["version"]) == (1, 3)
    # Its time split was no backtest, so only user-bundle is split as it would be today.
    assert all_edges(old)["user_bundle"] == all_edges(new)["user_bundle"]
    assert all(edges.keys() == all_edges(new)[name].keys() for name, edges in all_edges(old).items())
    assert api.prepare(stored / "source", stored / "dataset").folder.exists() and not old.folder.exists()


@pytest.mark.parametrize("name", ["finished", "warm"])
def test_a_finished_run_gives_the_lists_and_metrics_that_it_gave(stored, answers, name):
    model, dataset = Recommender.load(stored / name), stored / {"finished": "dataset", "warm": "later"}[name]
    assert model.run.record["version"] == 1 and model.scorer.method == "reranker"
    new = model.recommend_new(bundles=["b1", "b5"], items=["i3"], demographics={"age": 30}, k=5)
    for rows, before in ((model.recommend(answers["users"], 5), answers[name]["known"]), (new, answers[name]["new"])):
        assert rows.to_pydict() == before | {"score": pytest.approx(before["score"], abs=1e-3)}
    assert api.evaluate(stored / name, dataset)["test"] == pytest.approx(api.evaluate(stored / name)["test"], abs=2e-3)


def test_an_interrupted_run_ends_as_the_unbroken_one_did(stored, answers, capsys):
    assert api.train(stored / "dataset", stored / "interrupted", **answers["settings"])["steps"] == 40
    assert "Resuming from step 20" in capsys.readouterr().err
    np.testing.assert_allclose(served_tables(stored / "interrupted"), served_tables(stored / "finished"), atol=2e-3)
    assert Run.open(stored / "interrupted").record["version"] == 5


def test_a_finished_run_is_continued(stored, answers):
    assert api.train(stored / "dataset", stored / "finished", **answers["settings"] | {"max_steps": 50})["steps"] == 50
    assert len(Recommender.load(stored / "finished").recommend("u1")) == 20


def test_a_warm_start_from_it_is_the_one_that_the_release_made(stored, answers):
    settings = answers["settings"] | {"init_from": stored / "finished"}
    again = api.train(stored / "later", stored / "again", **settings, features="off")
    encoded = api.train(stored / "later", stored / "encoded", **settings)
    assert encoded["baselines"]["embeddings"]["ndcg@20"] > again["baselines"]["embeddings"]["ndcg@20"] - 0.02
    before = api.evaluate(stored / "warm")
    assert again["test_set"] == before["test_set"]
    assert again["baselines"]["embeddings"] == pytest.approx(before["baselines"]["embeddings"], abs=0.01)
    # The weights of the features that it had stay near, beside those that have been added since.
    old, new = (Recommender.load(stored / name).scorer for name in ("finished", "again"))
    kept = np.array(new.weights)[
        np.ix_(list(map(new.gates.index, old.gates)), list(map(new.features.index, old.features)))
    ]
    assert np.linalg.norm(kept - old.weights) < 0.1 * np.linalg.norm(old.weights)


def test_its_arrays_are_verified_too(stored):
    flip_bit(file := next(stored.glob("finished/model-*/serving/bundle_user.values*")), -40)
    with pytest.raises(InputError, match=file.name):
        Recommender.load(stored / "finished")
