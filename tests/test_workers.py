"""Several workers against one, on real Gloo groups."""

import itertools
import json
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from data_prep.dataset import KINDS, Dataset
from hclbr_common.errors import InputError
from hclbr_common.storage import Location
from hclbr_dist.cluster.launch import require_shared
from hclbr_dist.cluster.preflight import TOLERANCE, gradient_error
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.distributed.tables import ShardedTables
from hclbr_dist.graph import inference
from hclbr_dist.store.checkpoints import Checkpoints, LoopState
from hclbr_dist.store.run import Run
from hclbr_dist.training.defaults import settle
from hclbr_dist.training.pipeline import run_worker
from hclbr_dist.training.stepper import untrained
from hclbr_dist.training.warm_start import start_from
from tests.helpers import QUICK, without_ids
from tests.steps import stepper_for

LAYOUTS = [("full", "replicated"), ("sampled", "replicated"), ("sampled", "sharded")]
SHARDED = QUICK | {"plan": "sampled", "tables": "sharded", "precision": "float32", "rerank": True, "device": "cpu"}
MODELS = {
    "encoded": {},
    "deep": {"layers": 2, "augmentation": "message", "features": "off"},
    "multicbr": {"model": "multicbr"},
}


def config_for(dataset, **settings):
    return settle(Config.of(SHARDED | settings), dataset, 1)


def whole(replica, with_optimiser=True):
    """Every row's values and optimiser state, and then the dense parameters'."""
    tables, group = replica.tables, replica.tables.ownership.group
    matrix = torch.cat([tables.values, *(tables.state.values() if with_optimiser else ())], 1).numpy()
    rows = [np.concatenate(group.all_gather(matrix[tables.ownership.rows(kind)])) for kind in KINDS]
    return np.concatenate([np.ravel(part) for part in (*rows, *replica.dense_state(with_optimiser).values())])


def measure(group, dataset, folder):
    found, arrays = {}, {}
    for (plan, tables), (name, settings) in itertools.product(LAYOUTS, MODELS.items()):
        config = config_for(dataset, plan=plan, tables=tables, fanouts=[10**6], **settings)
        found[f"{plan} {tables} {name}"] = gradient_error(dataset, config, group)

    inference.SLAB_BYTES = 70 * 256
    for model in ("hclbr", "multicbr"):
        steps = stepper_for(dataset, group, model=model, layers=2, plan="sampled", tables="sharded")
        exact = inference.Inference(steps.shard, steps.replica)
        # So few users have their rows fetched, where all of them have every row broadcast.
        few = np.array([user for user in (0, 1, 599) if user in steps.shard.ownership.numbers("user")], int)
        arrays[f"few {model}"] = np.concatenate(group.all_gather(exact.vectors("user", few).numpy()))
        arrays[f"all {model}"] = np.concatenate(group.all_gather(exact.vectors("user").numpy()))
        arrays[model] = np.concatenate(group.all_gather(exact.vectors("user").numpy())) @ exact.all_bundles().numpy().T

    steps, checkpoints = (
        untrained(dataset, config_for(dataset), group),
        Checkpoints(Location.of(folder / "kept"), group),
    )
    found["module"] = type(steps.replica.module).__name__
    if not checkpoints.restore(steps.replica):
        steps.run(range(5), 0, 0.01)
        checkpoints.save(steps.replica, LoopState(step=5))
    arrays["checkpoint"] = whole(steps.replica)
    steps.run(range(5, 8), 5 * steps.pairs_per_step, 0.01)
    (own := Checkpoints(Location.of(folder / f"own-{group.size}"), group)).save(steps.replica, LoopState(step=8))
    own.restore((resumed := untrained(dataset, config_for(dataset), group)).replica)
    for name, going_on in (("unbroken", steps), ("resumed", resumed)):
        going_on.run(range(8, 12), 8 * steps.pairs_per_step, 0.01)
        arrays[name] = whole(going_on.replica)
    found["dense agree"] = len(set(group.all_gather(steps.replica.model.encoder.tokens.detach().numpy().tobytes())))

    for planners in (1, 2) if group.size == 2 else ():
        with untrained(dataset, config_for(dataset, planners=planners, fanouts=[3, 2]), group) as steps:
            steps.run(range(7), 0, 0.01)
            arrays[f"{planners} planners"] = whole(steps.replica)

    for plan, kind in LAYOUTS:
        steps = untrained(dataset, config_for(dataset, plan=plan, tables=kind), group)
        start_from(Run.open(folder / "yesterday"), dataset, steps.shard, steps.replica)
        arrays[f"warm {plan} {kind}"] = whole(steps.replica, with_optimiser=False)

    # The first group trains. The others find the run at its last step, and with no refit only evaluate it again.
    config, place = replace(config_for(dataset, refit=False), workers=group.size), Location.of(folder / "run")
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


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize(("plan", "tables"), LAYOUTS)
def test_a_step_equals_one_worker_averaging_the_same_batches(results, workers, plan, tables):
    """The loss, the tables' gradient and the encoder's."""
    assert all(results[workers][f"{plan} {tables} {name}"] < 1e-4 for name in MODELS)


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_samples_sharded_tables_and_ddp_together_resume_exactly(results, workers):
    found = results[workers]
    assert (found["module"] == "DistributedDataParallel") == (workers > 1) and found["dense agree"] == 1
    assert (found["unbroken"][-1000:] != found["checkpoint"][-1000:]).any()
    np.testing.assert_array_equal(found["resumed"], found["unbroken"])


@pytest.mark.parametrize("workers", [2, 3])
def test_inference_over_shards_is_exact(results, workers):
    for model in ("hclbr", "multicbr"):
        np.testing.assert_allclose(results[workers][model], results[1][model], atol=1e-4)
        for count in (1, workers):
            np.testing.assert_allclose(
                results[count][f"few {model}"], results[1][f"all {model}"][[0, 1, 599]], atol=1e-5
            )


def test_two_workers_train_alike_with_one_planner_each_and_with_two(results):
    np.testing.assert_array_equal(results[2]["1 planners"], results[2]["2 planners"])


@pytest.mark.parametrize("workers", [1, 3])
def test_a_checkpoint_from_two_workers_loads_whole_on_other_counts(results, workers):
    assert results[2]["checkpoint"][-1000:].any()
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


def stalling(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)
    group = ProcessGroup.joined(torch.device("cpu"))
    with group.watchdog(2):
        # One waits for twice the limit while the other works, and then for one that is stuck.
        until = time.monotonic() + 4 * rank
        while time.monotonic() < until:
            time.sleep(0.001)
        group.barrier()
        (folder / f"waited-{rank}").touch()
        time.sleep(60 * rank)
        group.barrier()


def test_workers_wait_for_a_slow_peer_but_end_when_it_is_stuck(tmp_path, capfd):
    with pytest.raises(torch.multiprocessing.ProcessExitedException, match="exit code 1"):
        torch.multiprocessing.spawn(stalling, (tmp_path,), nprocs=2)
    assert len(list(tmp_path.glob("waited-*"))) == 2 and "Timeout" in capfd.readouterr().err


def test_the_preflight_fails_gradients_that_are_not_numbers(tiny, monkeypatch):
    monkeypatch.setattr(ShardedTables, "gradient", lambda self, _: torch.full_like(self.values, torch.nan))
    assert not gradient_error(tiny, config_for(tiny), ProcessGroup()) < TOLERANCE


def test_a_path_that_one_node_cannot_see_is_refused(tmp_path):
    other_node_lacks_it = SimpleNamespace(all_gather=lambda seen: [seen, False])
    require_shared([Location.of(tmp_path)], ProcessGroup())
    with pytest.raises(InputError, match="shared storage"):
        require_shared([Location.of(tmp_path)], other_node_lacks_it)
