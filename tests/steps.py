"""One training step, and the checks on it that the CPU kernels and devices share."""

import numpy as np
import pytest
import torch

from data_prep.dataset import KINDS, RELATIONS, Split, ends
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.inference import Inference
from hclbr_dist.training.stepper import untrained
from tests import reference

EXACT = {"plan": "full", "tables": "replicated", "precision": "float32", "batch_size": 48, "scl_negatives": 8}
EXACT |= {"ucl_weight": 0.3, "scl_weight": 0.2, "fanouts": [1000], "augmentation": "none", "weight_decay": 1e-4}


def stepper_for(dataset, group, **settings):
    """Dense parameters are drawn at random: at zero, they would hide mistakes."""
    stepper, generator = untrained(dataset, Config.of(EXACT | settings), group), torch.Generator().manual_seed(0)
    for parameter in stepper.replica.model.parameters():
        parameter.detach().copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    return stepper


def one_step(dataset, group=None, **settings):
    """Step 3, in the second epoch."""
    stepper = stepper_for(dataset, group or ProcessGroup(), **settings)
    losses = stepper.differentiate(step := next(stepper.planned(range(3, 4), stepper.pair_count))).tolist()
    terms = dict(zip(stepper.loss_names, losses, strict=True))
    return stepper, step, terms, stepper.replica.tables.gradient(step.lookup).cpu()


def dense_graphs(dataset):
    graphs = {}
    for relation in RELATIONS:
        graphs[relation] = torch.zeros([dataset.counts[kind] for kind in ends(relation)], dtype=torch.float64)
        for chunk in dataset.edge_chunks(relation, range(len(graphs[relation])), [Split.TRAIN]):
            graphs[relation][chunk["source"], chunk["target"]] = 1
    return graphs


def assert_matches_the_equations(dataset, group, encode=None, **settings):
    """`encode` gives every node's encoded attributes, from the dense parameters."""
    stepper, step, terms, gradient = one_step(dataset, group, **settings)
    config, replica, graphs, counts = stepper.config, stepper.replica, dense_graphs(dataset), dataset.counts
    table = replica.tables.values.cpu().double().requires_grad_()
    dense = {name: p.detach().cpu().double().requires_grad_() for name, p in replica.model.named_parameters()}
    rows = (table + encode(replica.model, dense) if encode else table).split([counts[kind] for kind in KINDS])
    users, *bundles = (torch.from_numpy(nodes).long() for nodes in step.drawn.picked_nodes())
    batch = users, *(nodes - counts["user"] for nodes in bundles)
    if config.model == "multicbr":
        fused = reference.multicbr_fused(graphs, *rows, config.layers, config.normalize_layers, config.view_weights)
        expected, exact = reference.multicbr_terms(*fused, *batch[:3], config.temperature), fused[0] @ fused[1].T
    else:
        vectors = reference.views(
            graphs, *rows, config.layers, config.normalize_layers, config.item_view_from == "bundles"
        )
        exact, (user, positive, negative, shared) = reference.scores(*vectors), batch
        negative = reference.hardest(graphs, exact, user, negative, shared, config.hard_negatives or 1)
        expected = reference.loss_terms(graphs, vectors, user, positive, negative, shared, config.temperature)
    weights = {"bpr": 1, "ucl": 0.3, "con": 0.3, "scl": 0.2}
    expected["total"] = sum(weights[name[:3]] * term for name, term in expected.items())
    expected["total"].backward()

    assert terms == pytest.approx({name: term.item() for name, term in expected.items()}, rel=2e-5)
    torch.testing.assert_close(gradient.double(), table.grad, rtol=1e-3, atol=2e-6)
    for name, parameter in replica.model.named_parameters():
        torch.testing.assert_close(parameter.grad.cpu().double(), dense[name].grad, rtol=1e-3, atol=2e-6)
    inference = Inference(stepper.shard, replica)
    scores = inference.vectors("user", np.arange(counts["user"])) @ inference.all_bundles().T
    torch.testing.assert_close(scores.cpu().double(), exact.detach(), rtol=1e-4, atol=1e-5)


def assert_passes_are_fair(dataset, group):
    known, first_bundle = dense_graphs(dataset)["user_bundle"].numpy(), dataset.counts["user"]
    stepper = stepper_for(dataset, group, batch_size=int(known.sum()))
    negatives, offered, orders = np.zeros_like(known), np.zeros(known.shape[1]), set()
    for step in stepper.planned(range(400), 0):
        users, *bundles = step.drawn.picked_nodes()
        positive, negative, shared = (nodes - first_bundle for nodes in bundles)
        assert sorted(zip(users, positive, strict=True)) == list(zip(*known.nonzero(), strict=True))
        np.add.at(negatives, (users, negative), 1)
        offered[shared] += 1
        orders.add(users.tobytes())
    assert len(orders) == 400
    uniform = 400 * known.sum(1, keepdims=True) * (1 - known) / (1 - known).sum(1, keepdims=True)
    assert not (negatives * known).any()
    assert (np.abs(negatives - uniform) <= 5 * np.sqrt(uniform)).all()
    assert offered.sum() == 400 * 8 and np.abs(offered - offered.mean()).max() < 5 * np.sqrt(offered.mean())
