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


def parts_for(dataset, group, **settings):
    config = Config.of(EXACT | settings)
    return config, *untrained(dataset, config, group)


def one_step(dataset, group=None, drawn=None, **settings):
    """Step 3, in the second epoch, on its own batch or on the nodes `drawn`."""
    config, shard, tables, stepper = parts_for(dataset, group or ProcessGroup(), **settings)
    if drawn:
        step = stepper.planner.plan(stepper.batches.assemble(*drawn), 3, 1)
    else:
        step = next(stepper.planned(range(3, 4), stepper.pair_count))
    terms = {name: float(value) for name, value in stepper.differentiate(step).items()}
    return config, shard, tables, step, terms, tables.dense_gradient(step.ticket).cpu()


def dense_graphs(dataset):
    graphs = {}
    for relation in RELATIONS:
        graphs[relation] = torch.zeros([dataset.counts[kind] for kind in ends(relation)], dtype=torch.float64)
        for chunk in dataset.edge_chunks(relation, range(len(graphs[relation])), [Split.TRAIN]):
            graphs[relation][chunk["source"], chunk["target"]] = 1
    return graphs


def assert_matches_the_equations(dataset, group, **settings):
    config, shard, tables, step, terms, gradient = one_step(dataset, group, **settings)
    graphs, table, counts = dense_graphs(dataset), tables.values.cpu().double().requires_grad_(), dataset.counts
    vectors = reference.views(
        graphs, *table.split([counts[kind] for kind in KINDS]), config.layers, config.normalize_layers
    )
    users, *bundles = (torch.from_numpy(nodes).long() for nodes in step.batch.drawn())
    expected = reference.loss_terms(graphs, vectors, users, *(b - counts["user"] for b in bundles), config.temperature)
    weights = {"bpr": 1, "ucl": 0.3, "scl": 0.2}
    expected["total"] = sum(weights[name[:3]] * term for name, term in expected.items())
    expected["total"].backward()

    assert len(terms) == 8
    assert terms == pytest.approx({name: term.item() for name, term in expected.items()}, rel=2e-5)
    torch.testing.assert_close(gradient.double(), table.grad, rtol=1e-3, atol=2e-6)
    inference = Inference(shard, tables, config)
    scores = inference.users(np.arange(counts["user"])) @ inference.bundles().T
    torch.testing.assert_close(scores.cpu().double(), reference.scores(*vectors).detach(), rtol=1e-4, atol=1e-5)


def assert_passes_are_fair(dataset, group):
    known, first_bundle = dense_graphs(dataset)["user_bundle"].numpy(), dataset.counts["user"]
    *_, stepper = parts_for(dataset, group, batch_size=int(known.sum()))
    negatives, offered, orders = np.zeros_like(known), np.zeros(known.shape[1]), set()
    for step in stepper.planned(range(400), 0):
        users, *bundles = step.batch.drawn()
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
