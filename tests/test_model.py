import subprocess
import sys

import numpy as np
import pytest
import torch

from data_prep.dataset import TRAINING
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.augmentation import EdgeDropout
from hclbr_dist.graph.neighbours import AllNeighbours, Request, SampledNeighbours
from hclbr_dist.graph.shards import Shard
from tests.steps import assert_matches_the_equations, assert_passes_are_fair, one_step


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("layers", [0, 1, 2, 3])
@pytest.mark.parametrize("model", ["hclbr", "multicbr"])
def test_scores_losses_and_gradients_match_the_equations(tiny, model, layers, normalize):
    assert_matches_the_equations(tiny, ProcessGroup(), model=model, layers=layers, normalize_layers=normalize)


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
