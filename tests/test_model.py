import numpy as np
import pytest
import torch

import hclbr_dist as api
from data_prep.dataset import KINDS, RELATIONS, Split, ends
from hclbr_dist.config import Config
from hclbr_dist.graph.inference import Inference
from hclbr_dist.graph.neighbours import AllNeighbours, EdgeDropout, Request, SampledNeighbours
from hclbr_dist.graph.shards import TRAINING, Shard
from hclbr_dist.model.losses import loss_terms, total_loss
from hclbr_dist.model.views import views
from hclbr_dist.ops.rows import Rows
from hclbr_dist.sharding.team import Team
from hclbr_dist.training.stepper import Stepper, make_tables
from tests import reference
from tests.helpers import random_tables, write_source

EXACT = {"plan": "full", "tables": "replicated", "precision": "float32", "batch_size": 48, "scl_negatives": 8}
EXACT |= {"ucl_weight": 0.3, "scl_weight": 0.2, "fanouts": [1000], "augmentation": "none"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return api.prepare(write_source(folder / "source", **random_tables(0)), folder / "dataset")


def one_step(dataset, **settings):
    config = Config.of(EXACT | settings)
    shard, tables = Shard(dataset, TRAINING, Team()), make_tables(dataset.counts, config, Team())
    tables.initialise(0)
    stepper = Stepper(shard, tables, config, Team())
    step = stepper.planner.plan(stepper.batches.draw(3, 0), 3, 1)
    terms = {name: float(value) for name, value in stepper.differentiate(step).items()}
    return config, shard, tables, step, terms, tables.dense_gradient(step.ticket)


def dense_graphs(dataset):
    graphs = {}
    for relation in RELATIONS:
        graphs[relation] = torch.zeros([dataset.counts[kind] for kind in ends(relation)], dtype=torch.float64)
        for chunk in dataset.edge_chunks(relation, range(len(graphs[relation])), [Split.TRAIN]):
            graphs[relation][chunk["source"], chunk["target"]] = 1
    return graphs


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("layers", [0, 1, 2, 3])
def test_scores_losses_and_gradients_match_the_equations(tiny, layers, normalize):
    config, shard, tables, step, terms, gradient = one_step(tiny, layers=layers, normalize_layers=normalize)
    graphs, table = dense_graphs(tiny), tables.values.double().requires_grad_()
    vectors = reference.views(graphs, *table.split([tiny.counts[kind] for kind in KINDS]), layers, normalize)
    batch, nodes = step.batch, torch.from_numpy(step.batch.nodes).long()
    bundles = (nodes[at] - tiny.counts["user"] for at in (batch.positive, batch.negative, batch.shared_negatives))
    expected = reference.loss_terms(graphs, vectors, nodes[batch.user], *bundles, config.temperature)
    weights = {"bpr": 1, "ucl": 0.3, "scl": 0.2}
    expected["total"] = sum(weights[name[:3]] * term for name, term in expected.items())
    expected["total"].backward()

    assert len(terms) == 8
    assert terms == pytest.approx({name: term.item() for name, term in expected.items()}, rel=2e-5)
    torch.testing.assert_close(gradient.double(), table.grad, rtol=1e-3, atol=2e-6)
    inference = Inference(shard, tables, config)
    scores = inference.users(np.arange(tiny.counts["user"])) @ inference.bundles().T
    torch.testing.assert_close(scores.double(), reference.scores(*vectors).detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("tables", ["replicated", "sharded"])
@pytest.mark.parametrize("augmentation", ["none", "edge", "message"])
@pytest.mark.parametrize("layers", [1, 2, 3])
def test_plans_agree_when_the_fanout_is_unlimited(tiny, layers, augmentation, tables):
    *_, terms, gradient = one_step(tiny, layers=layers, augmentation=augmentation)
    *_, sampled_terms, sampled = one_step(tiny, layers=layers, augmentation=augmentation, plan="sampled", tables=tables)
    assert sampled_terms == pytest.approx(terms, rel=1e-5)
    torch.testing.assert_close(sampled, gradient, rtol=1e-3, atol=1e-6)
    assert (augmentation == "none") == (terms == one_step(tiny, layers=layers)[-2])


@pytest.mark.parametrize("augmentation", ["edge", "message"])
def test_the_plain_torch_forms_that_other_devices_run_match_the_kernels(tiny, augmentation):
    config, _, tables, step, terms, gradient = one_step(tiny, layers=2, augmentation=augmentation)
    table = tables.values.clone().requires_grad_()
    plain = loss_terms(views(Rows(table), step.blocks, True), step.batch, config)
    total_loss(plain, config).backward()
    assert {name: term.item() for name, term in plain.items()} == pytest.approx({n: terms[n] for n in plain}, rel=1e-5)
    torch.testing.assert_close(table.grad, gradient, rtol=1e-3, atol=1e-6)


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
    known, first_bundle = dense_graphs(tiny)["user_bundle"].numpy(), tiny.counts["user"]
    config = Config.of(EXACT | {"batch_size": int(known.sum())})
    batches = Stepper(Shard(tiny, TRAINING, Team()), make_tables(tiny.counts, config, Team()), config, Team()).batches
    negatives, orders = np.zeros_like(known), set()
    for step in range(400):
        batch = batches.draw(step, step * config.batch_size)
        users, positives = batch.nodes[batch.user], batch.nodes[batch.positive] - first_bundle
        assert sorted(zip(users, positives, strict=True)) == list(zip(*known.nonzero(), strict=True))
        np.add.at(negatives, (users, batch.nodes[batch.negative] - first_bundle), 1)
        orders.add(users.tobytes())
    assert len(orders) == 400
    uniform = 400 * known.sum(1, keepdims=True) * (1 - known) / (1 - known).sum(1, keepdims=True)
    assert not (negatives * known).any()
    assert (np.abs(negatives - uniform) <= 5 * np.sqrt(uniform)).all()


def test_a_sampled_sum_estimates_the_full_one(tiny):
    shard = Shard(tiny, TRAINING, Team())
    nodes = np.arange(shard.ownership.node_count, dtype=np.int32)
    request, sampler = (
        Request("bundle_view", nodes, np.zeros(len(nodes), np.int8)),
        SampledNeighbours(shard, [2], Team()),
    )
    weights = np.zeros((len(nodes), len(nodes)))
    for seed in range(500):
        ((lists, scale),) = sampler.find([request], None, seed)
        rows, columns = lists.pairs()
        assert lists.lengths.max() == 2
        np.add.at(weights, (rows, columns), scale[rows] / 500)
    expected = np.zeros_like(weights)
    expected[shard.graphs["bundle_view"].lists.pairs()] = 1
    assert np.abs(weights - expected).max() < 0.4
    assert ((weights > 0) == (expected > 0)).all()


def test_edge_dropout_drops_both_directions_at_its_rate(shop):
    shard = Shard(shop, TRAINING, Team())
    nodes = np.arange(shard.ownership.node_count, dtype=np.int32)
    kept = []
    for key in (1, 2):
        ((lists, _),) = AllNeighbours(shard).find([Request("item_view", nodes, nodes * 0)], EdgeDropout(key, 0.3), 0)
        kept.append(set(zip(*lists.pairs(), strict=True)))
        assert kept[-1] == {(column, row) for row, column in kept[-1]}
        assert len(kept[-1]) / len(shard.graphs["item_view"].neighbours) == pytest.approx(0.7, abs=0.02)
    assert kept[0] != kept[1]
