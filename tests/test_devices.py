"""The code that a GPU runs: on a CPU with its kernels off, on torch's meta device, and on a GPU if there is one."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hclbr_dist as api
from data_prep.dataset import Dataset
from hclbr_dist import InputError, Recommender
from hclbr_dist.cluster.preflight import collectives_work, gradient_error
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph import steps
from hclbr_dist.ops import aggregate, blocks, memory, torch_topk
from hclbr_dist.ops.csr import CSR
from tests.helpers import QUICK
from tests.steps import EXACT, assert_matches_the_equations, one_step, stepper_for

LAYOUTS = [{"plan": "full"}, {"plan": "sampled", "tables": "replicated"}, {"plan": "sampled", "tables": "sharded"}]
META = ProcessGroup(device=torch.device("meta"))


def with_kernels(work):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "KERNEL_DEVICES", ("cpu",))
        patch.setattr(steps, "WHOLE_GRAPH_DEVICES", ())
        return work()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("layers", "normalize"), [(0, True), (1, True), (2, True), (3, False)])
def test_scores_losses_and_gradients_match_the_equations(tiny, device, monkeypatch, layout, layers, normalize):
    # So short that most lists have segments, and some have segments of segments.
    monkeypatch.setattr(blocks, "SEGMENT", 2)
    monkeypatch.setattr(aggregate, "TORCH_ROWS_AT_ONCE", 7)
    assert_matches_the_equations(tiny, ProcessGroup(device=device), **layout, layers=layers, normalize_layers=normalize)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "settings",
    [
        {"augmentation": "edge"},
        {"augmentation": "message"},
        {"augmentation": "edge", "item_view": False},
        {"augmentation": "edge", "model": "multicbr"},
    ],
)
def test_a_device_draws_and_drops_what_the_kernels_do(tiny, device, layout, settings):
    *_, step, terms, gradient = one_step(tiny, ProcessGroup(device=device), **layout, **settings, layers=2)
    _, own, expected_terms, expected = with_kernels(lambda: one_step(tiny, **settings, layers=2))
    np.testing.assert_equal(step.drawn, own.drawn)
    assert terms == pytest.approx(expected_terms, rel=1e-5)
    torch.testing.assert_close(gradient, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bfloat16_stays_near_float32(tiny, device, layout):
    group = ProcessGroup(device=device)
    exact, rounded = (one_step(tiny, group, precision=dtype, **layout)[-1] for dtype in ("float32", "bfloat16"))
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.02


@pytest.mark.parametrize("augmentation", ["edge", "message"])
def test_whole_graph_steps_follow_the_epochs_as_planned_ones_do(tiny, device, augmentation):
    def trained(group):
        stepper = stepper_for(tiny, group, augmentation=augmentation)
        return stepper.run(range(8), 0, 0.01), type(stepper.steps)

    (ours, whole), (expected, planned) = (
        trained(ProcessGroup(device=device)),
        with_kernels(lambda: trained(ProcessGroup())),
    )
    assert whole is not planned and ours == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("augmentation", ["edge", "message"])
def test_steps_never_read_a_value_back_from_the_device(tiny, layout, augmentation):
    # The meta device holds no values, so reading one, or a shape that depends on one, raises.
    stepper = stepper_for(tiny, META, **layout, augmentation=augmentation, layers=2, precision="bfloat16")
    assert stepper.take(range(5), 0, 0.01).shape == (8,)
    with pytest.raises(NotImplementedError, match="meta"):
        stepper.run(range(1), 0, 0.01)


def test_top_k_reads_nothing_back_and_holds_only_a_tile_of_scores():
    users, bundles = torch.empty(3000, 128, device="meta"), torch.empty(10**6, 128, device="meta")
    with Recorder() as recorder:
        found, _ = torch_topk.top_rows(users, bundles, 20, CSR.of([[user] for user in range(3000)]))
    assert found.shape == (3000, 20)
    assert max(np.prod(shape) for _, *tensors in recorder.calls for _, shape in tensors) <= torch_topk.SCORES_AT_ONCE


class Recorder(TorchDispatchMode):
    """Each operation, with its tensors' devices and shapes."""

    def __init__(self):
        super().__init__()
        self.calls, self.scalars = [], []

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        leaves = tree_leaves((args, kwargs, result))
        self.calls.append((operation, *((t.device.type, t.shape) for t in leaves if isinstance(t, torch.Tensor))))
        self.scalars.append([leaf for leaf in leaves if isinstance(leaf, int | float)])
        return result


@pytest.mark.parametrize("augmentation", ["edge", "message"])
def test_every_full_step_is_the_same_operations_on_the_device_alone(tiny, augmentation):
    """That is what a CUDA graph needs."""
    stepper, recorders, batches = stepper_for(tiny, META, augmentation=augmentation, layers=2), [], []
    for step in stepper.planned(range(6), 0):
        with Recorder() as recorder:
            stepper.differentiate(step)
        stepper.replica.update(step.lookup, 1, 0.01, 0.0)
        recorders.append(recorder)
        batches.append(tree_leaves(step.batch))
    assert all(own is first for batch in batches for own, first in zip(batch, batches[0], strict=True))
    assert all((r.calls, r.scalars) == (recorders[0].calls, recorders[0].scalars) for r in recorders)
    assert {device for _, *tensors in recorders[0].calls for device, _ in tensors} == {"meta"}


@pytest.mark.parametrize("plan", ["full", "sampled"])
def test_a_run_on_a_device_learns_and_resumes_on_a_cpu(shop, device, tmp_path, plan, capsys):
    settings, run = QUICK | {"plan": plan, "rerank": True, "max_steps": 80}, tmp_path / "run"
    first = api.train(shop.location, run, **settings, device=device.type, workers=1)
    expected = with_kernels(lambda: api.train(shop.location, tmp_path / "kernels", **settings, device="cpu"))
    assert first["baselines"]["embeddings"] == pytest.approx(expected["baselines"]["embeddings"], rel=0.1)
    users = [f"u{user}" for user in range(50)]
    there = Recommender.load(run).recommend(users, device=device.type)
    here = with_kernels(lambda: Recommender.load(run).recommend(users))
    np.testing.assert_allclose(there["score"], here["score"], atol=1e-3)

    resumed = with_kernels(lambda: api.train(shop.location, run, **settings | {"max_steps": 90}, device="cpu"))
    assert "Resuming from step 80" in capsys.readouterr().err
    assert resumed["history"][-1]["loss/total"] == pytest.approx(first["history"][-1]["loss/total"], rel=0.2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch sees a GPU")
def test_a_missing_gpu_is_named(shop_run):
    with pytest.raises(InputError, match="no GPU"):
        Recommender.load(shop_run).recommend("u1", device="cuda")


def in_process(rank, size, dataset, folder, device_type):
    torch.set_num_threads(1)
    if device_type == "cuda":
        torch.cuda.set_device(rank)
    else:
        memory.KERNEL_DEVICES, steps.WHOLE_GRAPH_DEVICES = (), ("cpu",)
    dist.init_process_group(
        "nccl" if device_type == "cuda" else "gloo", f"file://{folder}/meeting", world_size=size, rank=rank
    )
    group = ProcessGroup.joined(torch.device("cuda", rank) if device_type == "cuda" else torch.device("cpu"))
    assert collectives_work(group)
    for layout in LAYOUTS:
        assert gradient_error(Dataset.open(dataset), Config.of(EXACT | layout | {"augmentation": "edge"}), group) < 1e-4
    dist.destroy_process_group()


def test_workers_on_devices_equal_one_worker(tiny, device, tmp_path):
    """Under NCCL with one rank for each card, or under Gloo."""
    size = torch.cuda.device_count() if device.type == "cuda" else 2
    torch.multiprocessing.spawn(in_process, (size, tiny.location.path, tmp_path, device.type), nprocs=size)


def as_its_own_peer(_, dataset, folder):
    """A lone worker skips DDP and the row exchange, unless it is told that it has a peer: itself."""
    swap, swapped, reduced = ProcessGroup.swap, [], []

    def through_nccl(group, outgoing, incoming, of_rows):
        # Its own rows are already in place, so they are wiped, and only NCCL can bring them back.
        sent = {0: outgoing[0].clone()}
        swapped.append(incoming[0].fill_(torch.nan).numel())
        swap(group, sent, incoming, of_rows)

    def counted(group, bucket):
        reduced.append(bucket.index())
        return allreduce_hook(group, bucket)

    ProcessGroup.peers = property(lambda group: [0] if group.device.type == "cuda" else [])
    ProcessGroup.swap = lambda group, *args, **kwargs: group.peers and through_nccl(group, *args, **kwargs)
    dist.init_process_group("nccl", f"file://{folder}/meeting", world_size=1, rank=0)
    group, dataset = ProcessGroup.joined(torch.device("cuda", 0)), Dataset.open(dataset)
    for layout in LAYOUTS:
        assert gradient_error(dataset, Config.of(EXACT | layout | {"augmentation": "edge"}), group) < 1e-4
    stepper = stepper_for(dataset, group)
    stepper.replica.module.register_comm_hook(None, counted)
    assert stepper.run(range(5), 0, 0.01) == pytest.approx(
        stepper_for(dataset, ProcessGroup()).run(range(5), 0, 0.01), 1e-3
    )
    assert len(reduced) == 5 and len(swapped) == 2 and all(swapped)
    dist.destroy_process_group()


@pytest.mark.gpu
def test_ddp_and_the_row_exchange_go_through_nccl_on_one_card(tiny, tmp_path):
    torch.multiprocessing.spawn(as_its_own_peer, (tiny.location.path, tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("augmentation", ["edge", "message"])
def test_a_cuda_graph_trains_as_plain_steps_do_and_neither_synchronises(tiny, augmentation):
    found = []
    for cuda_graphs in (False, True):
        group = ProcessGroup(device=torch.device("cuda"))
        stepper = stepper_for(tiny, group, augmentation=augmentation, cuda_graphs=cuda_graphs)
        stepper.run(range(1), 0, 0.01)
        torch.cuda.set_sync_debug_mode("error")
        try:
            found.append((stepper.take(range(1, 12), 48, 0.01), stepper.replica.tables.values))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(found[0], found[1], rtol=1e-3, atol=1e-3)
