import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch

import hclbr_dist as api
from data_prep.dataset import TRAINING, reverse
from hclbr_dist import InputError, Recommender
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.augmentation import EdgeDropout
from hclbr_dist.graph.neighbours import AllNeighbours, Request, SampledNeighbours
from hclbr_dist.graph.shards import Shard
from hclbr_dist.models import multicbr
from hclbr_dist.models.base import build_model
from tests.helpers import QUICK
from tests.steps import assert_matches_the_equations, assert_passes_are_fair, one_step


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("layers", [0, 1, 2, 3])
@pytest.mark.parametrize("model", ["hclbr", "multicbr"])
def test_scores_losses_and_gradients_match_the_equations(tiny, model, layers, normalize):
    assert_matches_the_equations(tiny, ProcessGroup(), model=model, layers=layers, normalize_layers=normalize)


@pytest.mark.parametrize("plan", [{}, {"plan": "sampled", "tables": "sharded"}])
@pytest.mark.parametrize("departure", [{"hard_negatives": 4}, {"item_view_from": "bundles", "layers": 2}])
def test_hard_negatives_and_the_derived_item_view_match_their_equations(tiny, departure, plan):
    assert_matches_the_equations(tiny, ProcessGroup(), **departure, **plan)


@pytest.mark.parametrize("tables", ["replicated", "sharded"])
@pytest.mark.parametrize("augmentation", ["none", "edge", "message"])
@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("model", ["hclbr", "multicbr"])
def test_plans_agree_when_the_fanout_is_unlimited(tiny, model, layers, augmentation, tables):
    settings = {"model": model, "layers": layers, "augmentation": augmentation}
    *_, terms, gradient = one_step(tiny, **settings)
    *_, sampled_terms, sampled = one_step(tiny, **settings, plan="sampled", tables=tables)
    assert sampled_terms == pytest.approx(terms, rel=1e-5)
    torch.testing.assert_close(sampled, gradient, rtol=1e-3, atol=1e-6)
    assert (augmentation == "none") == (terms == one_step(tiny, model=model, layers=layers)[-2])


@pytest.mark.parametrize("settings", [{}, {"plan": "sampled", "tables": "sharded"}])
def test_bfloat16_stays_near_float32(tiny, settings):
    exact, rounded = (one_step(tiny, precision=precision, **settings)[-1] for precision in ("float32", "bfloat16"))
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.02


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("crosscbr", {"bpr", "ucl_user_item_view", "ucl_bundle_item_view"}),
        ("lightgcn", {"bpr"}),
        ("bpr", {"bpr"}),
    ],
)
def test_presets_use_their_own_terms(tiny, model, names):
    preset = {"model": model, "scl_weight": Config.of({"model": model}).scl_weight}
    *_, terms, gradient = one_step(tiny, **preset)
    assert terms.keys() == names | {"total"}
    assert gradient[-tiny.counts["item"] :].any() == (model == "crosscbr")


def test_a_pass_draws_each_pair_once_with_a_negative_that_the_user_lacks(tiny):
    assert_passes_are_fair(tiny, ProcessGroup())


def test_a_sampled_sum_estimates_the_full_one(tiny):
    shard = Shard(tiny, TRAINING, ProcessGroup(), {"bundle_user"})
    nodes = np.arange(shard.ownership.node_count, dtype=np.int32)
    request, sampler = (
        Request("user_bundle", nodes, np.zeros(len(nodes), np.int8)),
        SampledNeighbours(shard, [2], ProcessGroup()),
    )
    weights = np.zeros((len(nodes), len(nodes)))
    for seed in range(500):
        ((lists, scale),) = sampler.find([request], None, seed)
        rows, columns = lists.pairs()
        assert lists.lengths.max() == 2
        np.add.at(weights, (rows, columns), scale[rows] / 500)
    expected = np.zeros_like(weights)
    expected[shard.graphs["user_bundle"].csr.pairs()] = 1
    assert np.abs(weights - expected).max() < 0.4
    assert ((weights > 0) == (expected > 0)).all()


def test_torch_work_on_the_planning_thread_leaves_dgl_one_thread():
    program = """
import torch
from hclbr_dist.graph.dgl_import import import_dgl, planning_thread
torch.set_num_threads(2)
dgl = import_dgl()
planning_thread().submit(torch.zeros(10**6).clone).result()
print(planning_thread().submit(dgl.utils.get_num_threads).result())
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "1\n"


def test_edge_dropout_drops_both_directions_at_its_rate(shop):
    shard = Shard(shop, TRAINING, ProcessGroup(), {"user_item", "item_user"})
    nodes = np.arange(shard.ownership.node_count, dtype=np.int32)
    kept = []
    for key in (1, 2):
        ((lists, _),) = AllNeighbours(shard).find([Request("user_item", nodes, nodes * 0)], EdgeDropout(key, 0.3), 0)
        kept.append(set(zip(*lists.pairs(), strict=True)))
        assert kept[-1] == {(column, row) for row, column in kept[-1]}
        assert len(kept[-1]) / len(shard.graphs["user_item"].neighbours) == pytest.approx(0.7, abs=0.02)
    assert kept[0] != kept[1]


@pytest.mark.parametrize("model", ["hclbr", "multicbr"])
def test_a_new_node_gets_the_vector_that_inference_gives_its_twin(shop, tmp_path, model):
    """With one layer, folding in is exact."""
    api.train(shop.location, run := tmp_path / "run", **QUICK | {"max_steps": 10}, model=model, layers=1)
    state, some = Recommender.load(run).state, np.arange(40)
    links, fold_in = state.links, state._fold_in
    for kind, expected, relations in (
        ("user", state.known_users(some).vectors, ("user_bundle", "user_item")),
        ("bundle", state.bundle_vectors[:40], ("bundle_user", "bundle_item")),
    ):
        own = torch.from_numpy(fold_in.tables.take(f"{kind}.values", some, 64))
        neighbours = {relation: getattr(links, relation).take(some) for relation in relations}
        found = fold_in.vectors(kind, own, neighbours, lambda r, at: getattr(links, reverse(r)).take(at).lengths)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_multicbr_serves_new_users_and_bundles(shop, tmp_path):
    api.train(shop.location, run := tmp_path / "run", **QUICK, model="multicbr", plan="sampled", learning_rate=0.02)
    (model := Recommender.load(run)).add_bundles(
        {f"kit {taste}": [f"i{taste + 4 * n}" for n in range(8)] for taste in range(4)}
    )
    for taste, kind in itertools.product(range(4), ("bundles", "items")):
        history = {kind: [f"{kind[0]}{taste + 4 * n}" for n in range(10, 18)]}
        rows = model.recommend_new(**history, exclude=[f"kit {n}" for n in range(4)]).to_pydict()
        assert np.mean([int(bundle[1:]) % 4 == taste for bundle in rows["bundle_id"]]) > 0.7
        assert set(rows["source"]) == {"new_user:multicbr"}
        (best,) = model.recommend_new(**history, k=1, allow=[f"kit {n}" for n in range(4)])["bundle_id"].to_pylist()
        assert best == f"kit {taste}"


class Projected(multicbr.MultiCbr):
    def __init__(self, config):
        super().__init__(config)
        self.projection = torch.nn.Linear(config.embedding_size, config.embedding_size)

    def fuse(self, views):
        return {"fused": self.projection(super().fuse(views)["fused"])}


@pytest.mark.parametrize("plan", ["full", "sampled"])
def test_a_model_s_own_layer_is_trained_saved_resumed_and_served_without_its_help(tiny, tmp_path, monkeypatch, plan):
    monkeypatch.setattr(multicbr, "MultiCbr", Projected)
    settings = QUICK | {"model": "multicbr", "plan": plan, "batch_size": 32, "max_steps": 20}
    api.train(tiny.location, tmp_path / "unbroken", **settings)
    for steps in (10, 20):
        api.train(tiny.location, tmp_path / "resumed", **settings | {"max_steps": steps})
    unbroken, resumed = (Recommender.load(tmp_path / name) for name in ("unbroken", "resumed"))
    first = build_model(unbroken.run.config).projection
    for name, parameter in unbroken.state.model.projection.named_parameters():
        assert torch.equal(parameter, getattr(resumed.state.model.projection, name))
        assert not torch.equal(parameter, getattr(first, name))
    assert unbroken.recommend_new(items=["i1"]).equals(resumed.recommend_new(items=["i1"]))


def test_view_weights_must_fit_the_model(tiny, tmp_path):
    with pytest.raises(InputError, match="one number for each of bundle_view, item_view"):
        api.train(tiny.location, tmp_path / "run", view_weights=[1, 2, 3])
    assert not (tmp_path / "run").exists()
