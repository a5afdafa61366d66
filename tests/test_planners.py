"""Several planner processes against one planner on a thread."""

import os
import signal

import psutil
import pytest
import torch

from hclbr_dist import InputError
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph import dgl_import
from hclbr_dist.graph.shards import planner_count
from tests.steps import stepper_for

SAMPLED = {"plan": "sampled", "tables": "sharded", "fanouts": [3, 2], "augmentation": "edge"}


def test_any_number_of_planners_trains_alike_on_one_shared_shard_and_a_dead_one_is_an_error(shop):
    tables, in_dev_shm = {}, set(os.listdir("/dev/shm"))
    for planners in (1, 3):
        stepper = stepper_for(shop, ProcessGroup(), **SAMPLED, planners=planners)
        # The second round follows the first, and the third does not.
        for steps in (range(5), range(5, 20), range(2, 6)):
            stepper.run(steps, steps.start * stepper.pairs_per_step, 0.01)
        tables[planners] = stepper.replica.tables.values
    assert torch.equal(tables[1], tables[3])

    processes = [psutil.Process(planner.process.pid) for planner in stepper.planners.planners]
    assert not any(
        line.path.startswith("/dev/shm") and line.path[9:] not in in_dev_shm for line in processes[0].memory_maps()
    )
    # What the worker writes into its shard, every planner sees.
    stepper.shard.graphs["user_item"].neighbours[:] = 7
    layers = [step.views[1][0].block.csr.values.copy() for step in stepper.planned(range(100, 103), 0)]
    assert [len(set(columns)) for columns in layers] == [1, 1, 1]

    processes[1].send_signal(signal.SIGKILL)
    with pytest.raises(ChildProcessError, match="status -9"):
        stepper.run(range(50), 0, 0.01)
    assert not any(process.is_running() for process in processes)


def test_planners_leave_a_step_s_uploads_to_their_worker(shop):
    with stepper_for(shop, ProcessGroup(device=torch.device("meta")), **SAMPLED, planners=2) as stepper:
        step = next(stepper.planned(range(1), 0))
        assert step.batch.user.is_meta and step.views[0][0].block.sums.columns.is_meta
        assert stepper.take(range(3), 0, 0.01).is_meta


def test_a_missing_dgl_is_named_with_its_remedy(monkeypatch):
    monkeypatch.setattr(dgl_import, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"install\.sh"):
        dgl_import.import_dgl.__wrapped__()


@pytest.mark.parametrize(
    ("device", "threads", "planners"), [("cuda", 8, 7), ("cuda", 1, 1), ("cpu", 2, 1), ("cpu", 24, 4)]
)
def test_a_worker_has_as_many_planners_as_it_has_cores_for(device, threads, planners):
    assert planner_count(Config(tables="sharded", threads=threads), torch.device(device)) == planners
