"""The code that a GPU runs: on a GPU if there is one, and otherwise on a CPU in Triton's interpreter."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import hclbr_dist as api
from benchmarks.rehearsal import as_a_gpu
from data_prep.dataset import Dataset
from hclbr_dist import InputError, Recommender
from hclbr_dist.cluster.preflight import collectives_work, gradient_error
from hclbr_dist.config import Config
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph import steps
from hclbr_dist.ops import aggregate, memory, torch_topk
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.replay import Replay
from tests.helpers import QUICK
from tests.steps import EXACT, assert_matches_the_equations, one_step, stepper_for

LAYOUTS = [{"plan": "full"}, {"plan": "sampled", "tables": "replicated"}, {"plan": "sampled", "tables": "sharded"}]


def with_kernels(work):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "NUMBA_DEVICES", ("cpu",))
        patch.setattr(steps, "ACCELERATORS", ())
        return work()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("layers", "normalize"), [(0, True), (1, True), (2, True), (3, False)])
def test_scores_losses_and_gradients_match_the_equations(tiny, device, monkeypatch, layout, layers, normalize):
    monkeypatch.setattr(aggregate, "DEVICE_ROWS_AT_ONCE", 20)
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
@pytest.mark.gpu
def test_bfloat16_stays_near_float32(tiny, layout):
    group = ProcessGroup(device=torch.device("cuda"))
    exact, rounded = (one_step(tiny, group, precision=dtype, **layout)[-1] for dtype in ("float32", "bfloat16"))
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.02


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("settings", [{"augmentation": "edge"}, {"augmentation": "message", "layers": 2}])
def test_replayed_steps_train_as_a_cpu_does_through_epochs_and_rates(tiny, device, layout, settings):
    # A GPU takes enough steps to record a graph and replay it.
    count = 20 if device.type == "cuda" else 2

    def trained(group):
        stepper = stepper_for(tiny, group, **layout, **settings, fanouts=[3, 2])
        losses = [stepper.run(range(at, at + count), 48 * at, rate) for at, rate in ((0, 0.003), (count, 0.001))]
        return stepper, losses, stepper.replica.tables.values.cpu()

    stepper, *found = trained(ProcessGroup(device=device))
    _, *expected = with_kernels(lambda: trained(ProcessGroup()))
    assert bool(stepper.replay.graph) == (device.type == "cuda")
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_replay_pads_with_zeros_and_makes_room(device):
    def work(values, more):
        return values.sum() * more["factor"].sum()

    replay, lengths = Replay(device), [5, 3, *[40] * 6, 2, 44, 0, *[90] * 6, 1]
    for call, length in enumerate(lengths):
        assert replay(work, torch.ones(length, 2), {"factor": torch.tensor([call])}).item() == 2 * length * call


@pytest.mark.gpu
def test_top_k_holds_only_a_tile_of_scores_and_is_as_exact_as_float32():
    torch.manual_seed(0)
    users, bundles = torch.randn(9000, 128, device="cuda"), torch.randn(10**6 + 1, 128, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before, some = torch.cuda.memory_allocated(), slice(0, None, 90)
    best, _ = torch_topk.top_rows(users, bundles, 21, CSR.empty(9000))
    found, scores = torch_topk.top_rows(users, bundles, 20, CSR.of(best[:, :1].tolist()))
    assert torch.cuda.max_memory_allocated() - before < 4.5 * torch_topk.SCORES_AT_ONCE
    expected = (users[some].double() @ bundles.double().T).topk(21)
    assert torch.equal(found[some], expected.indices[:, 1:])
    torch.testing.assert_close(scores[some], expected.values[:, 1:].float())


@pytest.mark.parametrize("plan", ["full", "sampled"])
def test_a_run_on_a_device_learns_and_resumes_on_a_cpu(shop, device, tmp_path, plan, capsys):
    count = 80 if device.type == "cuda" else 3
    settings, run = QUICK | {"plan": plan, "rerank": True, "precision": "float32"}, tmp_path / "run"
    settings |= {"max_steps": count, "validate_every": count}
    first = api.train(shop.location, run, **settings, device=device.type, workers=1)
    expected = with_kernels(lambda: api.train(shop.location, tmp_path / "kernels", **settings, device="cpu"))
    assert first["baselines"]["embeddings"] == pytest.approx(expected["baselines"]["embeddings"], rel=0.1)
    users = [f"u{user}" for user in range(50)]
    there = Recommender.load(run).recommend(users, device=device.type)
    here = with_kernels(lambda: Recommender.load(run).recommend(users))
    np.testing.assert_allclose(there["score"], here["score"], atol=1e-3)

    settings |= {"max_steps": 2 * count, "device": "cpu"}
    resumed = with_kernels(lambda: api.train(shop.location, run, **settings))
    assert f"Resuming from step {count}" in capsys.readouterr().err
    expected = with_kernels(lambda: api.train(shop.location, tmp_path / "kernels", **settings))
    assert resumed["history"][-1]["loss/total"] == pytest.approx(expected["history"][-1]["loss/total"], rel=0.01)


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch sees a GPU")
def test_a_missing_gpu_is_named(shop_run):
    with pytest.raises(InputError, match="no GPU"):
        Recommender.load(shop_run).recommend("u1", device="cuda")


def in_process(rank, size, dataset, folder, device_type):
    torch.set_num_threads(1)
    if device_type == "cuda":
        torch.cuda.set_device(rank)
    else:
        as_a_gpu()
    dist.init_process_group(
        "nccl" if device_type == "cuda" else "gloo", f"file://{folder}/meeting", world_size=size, rank=rank
    )
    group = ProcessGroup.joined(torch.device("cuda", rank) if device_type == "cuda" else torch.device("cpu"))
    assert collectives_work(group)
    for layout in LAYOUTS:
        assert gradient_error(Dataset.open(dataset), Config.of(EXACT | layout | {"augmentation": "edge"}), group) < 1e-4
    assert_replays_match_plain_steps(Dataset.open(dataset), group)
    dist.destroy_process_group()


def assert_replays_match_plain_steps(dataset, group):
    count = 30 if group.device.type == "cuda" else 3
    for layout in LAYOUTS[::2]:
        settings = layout | {"fanouts": [3, 2]}
        replayed, plain = (stepper_for(dataset, group, **settings, cuda_graphs=on) for on in (True, False))
        found = [(own.run(range(count), 0, 0.003), own.replica.tables.values) for own in (replayed, plain)]
        assert bool(replayed.replay.graph) == (group.device.type == "cuda")
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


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
    stepper.run(range(5), 0, 0.01)
    assert len(reduced) == 5 and len(swapped) == 2 and all(swapped)
    assert_replays_match_plain_steps(dataset, group)
    exact, rounded = (one_step(dataset, group, **LAYOUTS[2], precision=dtype)[-1] for dtype in ("float32", "bfloat16"))
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.02
    dist.destroy_process_group()


@pytest.mark.gpu
def test_ddp_and_the_row_exchange_go_through_nccl_on_one_card(tiny, tmp_path):
    torch.multiprocessing.spawn(as_its_own_peer, (tiny.location.path, tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("settings", [{"augmentation": "edge"}, {"augmentation": "message", "model": "multicbr"}])
def test_a_cuda_graph_trains_as_plain_steps_do_and_neither_synchronises(shop, layout, settings):
    found, group = [], ProcessGroup(device=torch.device("cuda"))
    for cuda_graphs in (False, True):
        stepper = stepper_for(shop, group, **layout, **settings, cuda_graphs=cuda_graphs)
        # Steps that it has seen need no more room, and so no new recording.
        for _ in range(2):
            stepper.run(range(12), 0, 0.001)
        torch.cuda.set_sync_debug_mode("error")
        try:
            found.append((stepper.take(range(12), 0, 0.001), stepper.replica.tables.values))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(found[0], found[1], rtol=1e-3, atol=1e-3)
