"""Several workers against one, on real Gloo groups."""

import json
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from data_prep.dataset import KINDS, TRAINING, Dataset
from hclbr_common.errors import InputError
from hclbr_common.storage import Location
from hclbr_dist.cluster.launch import require_shared
from hclbr_dist.cluster.preflight import TOLERANCE, gradient_error
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.distributed.tables import ShardedTables
from hclbr_dist.graph import inference
from hclbr_dist.graph.shards import Shard
from hclbr_dist.store.checkpoints import Checkpoints, LoopState
from hclbr_dist.store.run import Run
from hclbr_dist.training import stepper
from hclbr_dist.training.defaults import settle
from hclbr_dist.training.pipeline import run_worker
from hclbr_dist.training.stepper import Stepper, make_tables
from hclbr_dist.training.warm_start import start_from
from tests.helpers import QUICK, without_ids
from tests.steps import parts_for

LAYOUTS = [("full", "replicated"), ("sampled", "replicated"), ("sampled", "sharded")]
SHARDED = QUICK | {"plan": "sampled", "tables": "sharded", "precision": "float32", "rerank": True, "device": "cpu"}


def config_for(dataset, **settings):
    return settle(Config.of(SHARDED | settings), dataset, 1)


def whole(tables, group):
    """Every row's values and optimiser state."""
    matrix = torch.cat([tables.values, *tables.state.values()], 1).numpy()
    return np.concatenate([np.concatenate(group.all_gather(matrix[tables.ownership.rows(kind)])) for kind in KINDS])


def measure(group, dataset, folder):
    found = {}
    for plan, tables in LAYOUTS:
        for layers, augmentation in ((1, "edge"), (2, "message")):
            config = config_for(
                dataset, plan=plan, tables=tables, layers=layers, augmentation=augmentation, fanouts=[10**6]
            )
            found[f"{plan} {tables} {layers}"] = gradient_error(dataset, config, group)

    inference.SLAB_BYTES = 70 * 256
    config, shard = config_for(dataset, layers=2), Shard(dataset, TRAINING, group)
    tables = make_tables(dataset.counts, config, group)
    tables.initialise(0)
    exact = inference.Inference(shard, tables, config)
    users = np.concatenate(group.all_gather(exact.users(np.array(shard.ownership.numbers("user"))).numpy()))
    arrays = {"scores": users @ exact.bundles().numpy().T}

    checkpoints = Checkpoints(Location.of(folder / "checkpoints"), group)
    if not checkpoints.restore(tables):
        Stepper(shard, tables, config, group).run(range(5), 0, 0.01)
        checkpoints.save(tables, LoopState(step=5))
    arrays["checkpoint"] = whole(tables, group)

    for plan, kind in LAYOUTS:
        config = config_for(dataset, plan=plan, tables=kind)
        tables = make_tables(dataset.counts, config, group)
        tables.initialise(0)
        start_from(
            Run.open(folder / "yesterday"), dataset, Shard.for_plan(plan, dataset, TRAINING, group), tables, config
        )
        arrays[f"warm {plan} {kind}"] = whole(tables, tables.ownership.group)[:, :64]

    # The first group trains. The others find the run at its last step, and only evaluate it again.
    config, place = replace(config_for(dataset), workers=group.size), Location.of(folder / "run")
    run = group.broadcast_object(
        Run.start(place, dataset, config, config, Run.earlier(place, dataset, config)) if group.is_leader else None
    )
    found["metrics"] = run_worker(dataset, run, group)
    if group.is_leader:
        np.savez(folder / f"{group.size}.npz", **arrays)
        (folder / f"{group.size}.json").write_text(json.dumps(found))


def in_process(rank, size, dataset, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting-{size}", world_size=size, rank=rank)
    measure(ProcessGroup.joined(torch.device("cpu")), Dataset.open(dataset), folder)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(shop, shop_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    without_ids(shop_run, folder / "yesterday", every=10)
    for size in (2, 3, 1):
        torch.multiprocessing.spawn(in_process, (size, shop.location.path, folder), nprocs=size)
    return {
        size: json.loads((folder / f"{size}.json").read_text()) | dict(np.load(folder / f"{size}.npz"))
        for size in (1, 2, 3)
    }


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize(("plan", "tables"), LAYOUTS)
def test_a_step_equals_one_worker_averaging_the_same_batches(results, workers, plan, tables):
    assert all(results[workers][f"{plan} {tables} {layers}"] < 1e-4 for layers in (1, 2))


@pytest.mark.parametrize("workers", [2, 3])
def test_inference_over_shards_is_exact(results, workers):
    np.testing.assert_allclose(results[workers]["scores"], results[1]["scores"], atol=1e-4)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_checkpoint_from_two_workers_loads_whole_on_other_counts(results, workers):
    assert results[2]["checkpoint"][:, -1].any()
    np.testing.assert_array_equal(results[workers]["checkpoint"], results[2]["checkpoint"])


@pytest.mark.parametrize("workers", [1, 3])
def test_evaluation_is_the_same_at_any_worker_count(results, workers):
    ours, theirs = results[workers]["metrics"], results[2]["metrics"]
    assert (ours["steps"], ours["test_set"]) == (theirs["steps"], theirs["test_set"])
    for name, values in theirs["baselines"].items():
        assert ours["baselines"][name] == pytest.approx(values, abs=1e-9)
    # The reranker's sums are added in another order.
    assert ours["test"] == pytest.approx(theirs["test"], abs=2e-3)


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize(("plan", "tables"), LAYOUTS)
def test_a_warm_start_is_the_same_at_any_worker_count(results, workers, plan, tables):
    np.testing.assert_allclose(results[workers][f"warm {plan} {tables}"], results[1]["warm full replicated"], atol=1e-4)


def stuck_in_a_step(rank, dataset, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)
    group, dataset = ProcessGroup.joined(torch.device("cpu")), Dataset.open(dataset)
    *_, steps = parts_for(dataset, group)
    steps.run(range(1), 0, 0.01)
    steps.run(range(1, 3), 0, 0.01)
    stepper.STUCK_SECONDS = 1
    if group.is_leader:
        steps.run(range(3, 5), 0, 0.01)
    time.sleep(60)


def test_a_worker_whose_peer_is_stuck_ends_so_that_ray_restarts_them(tiny, tmp_path, capfd):
    with pytest.raises(torch.multiprocessing.ProcessExitedException, match="process 0 terminated with exit code 1"):
        torch.multiprocessing.spawn(stuck_in_a_step, (tiny.location.path, tmp_path), nprocs=2)
    assert "Timeout" in capfd.readouterr().err


def test_the_preflight_fails_gradients_that_are_not_numbers(tiny, monkeypatch):
    monkeypatch.setattr(ShardedTables, "dense_gradient", lambda self, _: torch.full_like(self.values, torch.nan))
    assert not gradient_error(tiny, config_for(tiny), ProcessGroup()) < TOLERANCE


def test_a_path_that_one_node_cannot_see_is_refused(tmp_path):
    other_node_lacks_it = SimpleNamespace(all_gather=lambda seen: [seen, False])
    require_shared([Location.of(tmp_path)], ProcessGroup())
    with pytest.raises(InputError, match="shared storage"):
        require_shared([Location.of(tmp_path)], other_node_lacks_it)
