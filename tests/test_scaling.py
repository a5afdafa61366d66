"""Work that must not grow faster than the job, and work that must not be done twice."""

import shutil

import numpy as np
import pytest
import torch

import hclbr_dist as api
from data_prep.dataset import BACKTEST, SERVING
from hclbr_common.storage import Location
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph import inference
from hclbr_dist.graph.shards import read_csr
from hclbr_dist.models import losses
from hclbr_dist.models.vocabulary import Vocabulary
from hclbr_dist.ranking.scorer import Scorer
from hclbr_dist.ranking.state import CandidatePool, State
from hclbr_dist.store.arrays import Arrays, ArrayWriter
from hclbr_dist.store.run import Run
from hclbr_dist.training import pipeline, snapshots
from hclbr_dist.training.defaults import settle
from hclbr_dist.training.loop import Loop
from tests.helpers import QUICK, served_tables
from tests.steps import stepper_for


@pytest.mark.parametrize("layers", [2, 3])
def test_inference_reads_rows_and_edges_in_proportion_to_the_graph(shop, tmp_path, monkeypatch, layers):
    stepper, work = stepper_for(shop, ProcessGroup(), layers=layers, plan="sampled", tables="sharded"), []
    sums, inputs = inference.aggregate_into, stepper.replica.inputs
    monkeypatch.setattr(inference, "aggregate_into", lambda *a: (work.append(a[1].csr.lengths.sum()), sums(*a)))
    monkeypatch.setattr(stepper.replica, "inputs", lambda *a: (work.append(len(a[1])), inputs(*a))[1])
    totals = []
    for chunk in (600, 5):
        monkeypatch.setattr(snapshots, "USERS_AT_ONCE", chunk)
        writer = ArrayWriter(Location.of(tmp_path), ProcessGroup())
        snapshots.write_vectors(writer, inference.Inference(stepper.shard, stepper.replica), ProcessGroup())
        totals.append(sum(work) - sum(totals))
    assert totals[1] < 1.3 * totals[0]


def test_the_evaluation_state_ranks_as_it_would_with_every_list(shop, tmp_path):
    api.train(shop.location, tmp_path / "run", **QUICK | {"rerank": True, "validation_users": 60, "test_users": 20})
    run, group = Run.open(tmp_path / "run"), ProcessGroup()
    stored = Arrays(run.model_folder / "evaluation")
    writer = ArrayWriter(Location.of(tmp_path / "whole"), group)
    snapshots.write_links(
        writer, shop, BACKTEST, group, snapshots.product_tokens(shop, Vocabulary.fit(shop, run.config))
    )
    for name in ("bundle_vectors", "user_vectors", "users_with_vectors"):
        writer.add(name, stored.whole(name))
    writer.finish()
    lean, whole = (State(run.model_folder, "evaluation", run.config, copy) for copy in (None, writer.folder))
    users, scorer = stored.whole("users_with_vectors"), Scorer.of(run).only("reranker")
    ours, theirs = (scorer.rank(CandidatePool(state), state.known_users(users), 40) for state in (lean, whole))
    np.testing.assert_array_equal(ours.scores, theirs.scores)
    assert len(lean.links.user_item.values) < len(whole.links.user_item.values) / 4


def test_some_sources_lists_are_read_without_the_others(shop):
    some, everyone = np.array([3, 4, 250, 599]), read_csr(shop, "user_item", range(600), SERVING)
    assert read_csr(shop, "user_item", some, SERVING).values.tolist() == everyone.take(some).packed().values.tolist()


@pytest.mark.parametrize(("failing", "finished"), [("choose", 1), ("evaluate_on", 2), ("_write_tables", 3)])
def test_a_fault_after_training_repeats_no_finished_phase(shop, shop_run, tmp_path, monkeypatch, failing, finished):
    settings = QUICK | {"max_steps": 150, "rerank": True}
    with monkeypatch.context() as broken, pytest.raises(ZeroDivisionError):
        broken.setattr(pipeline._Pipeline if failing == "_write_tables" else pipeline, failing, lambda *_: 1 / 0)
        api.train(shop.location, tmp_path, **settings)
    for owner, name in [(Loop, "run"), (pipeline, "choose"), (pipeline, "evaluate_on")][:finished]:
        monkeypatch.delattr(owner, name)
    resumed, unbroken = api.train(shop.location, tmp_path, **settings), api.evaluate(shop_run)
    assert [key for key in unbroken if resumed[key] != unbroken[key]] == ["train_seconds", "seconds", "history"]
    np.testing.assert_array_equal(served_tables(tmp_path), served_tables(shop_run))
    assert len(list(tmp_path.glob("model-*"))) == 1


def test_a_fault_after_the_refit_does_not_repeat_it(shop, shop_run, tmp_path, monkeypatch):
    settings, write_vectors = QUICK | {"max_steps": 150, "rerank": True}, pipeline.write_vectors
    with monkeypatch.context() as broken, pytest.raises(ZeroDivisionError):
        broken.setattr(pipeline, "write_vectors", lambda *a: write_vectors(*a) if len(a) > 3 else 1 / 0)
        api.train(shop.location, tmp_path / "run", **settings)
    # Under another limit, what was finished does not count.
    (left,) = shutil.copytree(tmp_path / "run", tmp_path / "longer").glob("model-*")
    api.train(shop.location, tmp_path / "longer", **settings | {"max_steps": 160})
    assert not left.exists()
    monkeypatch.delattr(pipeline, "Stepper")
    api.train(shop.location, tmp_path / "run", **settings)
    ours, theirs = (Arrays(Run.open(run).model_folder / "serving") for run in (tmp_path / "run", shop_run))
    np.testing.assert_array_equal(ours.whole("user_vectors"), theirs.whole("user_vectors"))


def test_a_finished_phase_that_has_lost_its_files_is_done_again(shop, tmp_path, monkeypatch):
    with monkeypatch.context() as broken, pytest.raises(ZeroDivisionError):
        broken.setattr(pipeline, "choose", lambda *_: 1 / 0)
        api.train(shop.location, tmp_path, **QUICK)
    next(tmp_path.glob("model-*/validation/bundle_vectors*")).unlink()
    with pytest.raises(api.InputError, match="Run again"):
        api.train(shop.location, tmp_path, **QUICK)
    assert api.train(shop.location, tmp_path, **QUICK)["steps"] == 40


def test_the_rate_and_the_schedule_follow_the_global_batch(shop):
    sharded = {"plan": "sampled", "tables": "sharded"}
    one, many = (settle(Config.of(sharded), shop, workers) for workers in (1, 32))
    large = settle(Config.of(sharded | {"batch_size": 65536}), shop, 1)
    assert many.learning_rate == large.learning_rate == pytest.approx(2 * one.learning_rate)
    assert many.epochs == large.epochs == pytest.approx(2 * one.epochs, rel=1e-3)
    assert many.weight_decay == one.weight_decay == 32 * large.weight_decay


@pytest.mark.parametrize("padded", [False, True])
def test_a_large_batch_is_contrasted_in_groups(monkeypatch, padded):
    monkeypatch.setattr(losses, "MOST_CONTRASTED", 4)
    first, second = torch.nn.functional.normalize(torch.randn(2, 11, 16, generator=torch.manual_seed(0)), dim=2)
    nodes = losses.Members(torch.arange(11, dtype=torch.int32), (torch.arange(11) < 10).float() if padded else None)
    groups = [torch.arange(at, 11 - padded, 3) for at in range(3)]
    logits = [first[group].double() @ second[group].double().T / 0.5 for group in groups]
    expected = [torch.cat([-own.log_softmax(way).diag() for own in logits]).mean().item() for way in (1, 0)]
    assert [term.item() for term in losses.info_nce(first, second, nodes, 0.5, torch.float32)] == pytest.approx(
        expected, 1e-4
    )
