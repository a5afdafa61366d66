import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hclbr_dist.ops import topk, torch_topk, updates
from hclbr_dist.ops.aggregate import Finish, aggregate, gather
from hclbr_dist.ops.blocks import Block, Mask
from hclbr_dist.ops.csr import CSR, distinct
from hclbr_dist.ops.memory import scratch
from hclbr_dist.ops.similarity import pair_dots

seeds = st.integers(0, 2**31)


def random_lists(rng, rows, columns, most):
    return CSR.of(
        [np.sort(rng.choice(columns, rng.integers(min(most, columns) + 1), replace=False)) for _ in range(rows)]
    )


@given(seeds, st.sampled_from([5, 64]), st.sampled_from([1, 2]))
def test_aggregation_matches_a_dense_product(seed, width, threads):
    rng, before = np.random.default_rng(seed), torch.get_num_threads()
    lists = random_lists(rng, 150, 90, 60)
    block = Block(lists, rng.random(150, np.float32), rng.random(90, np.float32))
    dense = np.zeros((150, 90), np.float32)
    dense[lists.pairs()] = 1
    dense = torch.from_numpy(dense * block.row_scale[:, None] * block.column_scale)
    source = torch.from_numpy(rng.standard_normal((90, width), np.float32)).requires_grad_()
    upstream = torch.from_numpy(rng.standard_normal((150, width), np.float32))
    torch.set_num_threads(threads)
    try:
        out = aggregate(block, source)
        out.backward(upstream)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(out, dense @ source, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(source.grad, dense.T @ upstream, rtol=1e-4, atol=1e-4)


def test_gradients_do_not_depend_on_the_number_of_threads():
    rng, before, found = np.random.default_rng(0), torch.get_num_threads(), []
    block = Block(CSR.from_lengths(np.full(20_000, 3), rng.integers(500, size=60_000, dtype=np.int32)))
    source, upstream = torch.randn(500, 64, requires_grad=True), torch.randn(20_000, 64)
    for threads in (1, 2, before):
        torch.set_num_threads(threads)
        found += torch.autograd.grad(aggregate(block, source, Finish(normalize=True)), source, upstream)
    assert torch.equal(found[0], found[1])


def test_kernels_and_ordinary_operations_share_tensors_freely():
    def loss(source, pick, dots):
        picked = pick(source)
        mixed = picked.tanh() + picked.T.contiguous().T
        return dots(picked, picked).sum() + dots(mixed, picked).square().sum() + picked[1:, :3].sum() + source.sum()

    torch.manual_seed(0)
    source, rows = torch.randn(9, 64, requires_grad=True), torch.tensor([4, 0, 7], dtype=torch.int32)
    pairs = torch.tensor([[0, 1, 2, 2], [1, 1, 0, 1]], dtype=torch.int32)
    ours = loss(source, lambda s: gather(s, rows), lambda a, b: pair_dots(a, pairs[0], b, pairs[1]))
    plain = loss(source.double(), lambda s: s[rows], lambda a, b: (a[pairs[0]] * b[pairs[1]]).sum(1))
    (expected,) = torch.autograd.grad(plain, source)
    for _ in range(2):
        torch.testing.assert_close(
            torch.autograd.grad(ours, source, retain_graph=True)[0], expected, rtol=1e-4, atol=1e-3
        )


def test_a_scratch_buffer_is_reused_only_once_nothing_refers_to_it():
    first = scratch(777, 64, cpu := torch.device("cpu"))
    address, part = first.data_ptr(), first[5:].numpy()
    del first
    assert (second := scratch(777, 64, cpu)).data_ptr() != address
    del part
    assert scratch(777, 64, cpu).data_ptr() == address != second.data_ptr()


def test_message_dropout_masks_values_independently_at_its_rate():
    block = Block.picking(np.arange(4000))._replace(mask=Mask.of(np.arange(4000), 1, 0.3))
    kept = aggregate(block, torch.ones(4000, 64)).numpy()
    assert np.abs(kept.mean(0) - 0.7).max() < 0.04
    assert np.abs(np.corrcoef(kept.T) - np.eye(64)).max() < 0.08


def assert_adam_matches_torch(device):
    torch.manual_seed(0)
    table, *moments = (torch.randn(50, 64, device=device) * scale for scale in (1, 0, 0))
    expected = torch.nn.Parameter(table.double().cpu())
    optimiser = torch.optim.Adam([expected], 0.01, weight_decay=0.1)
    for step in range(1, 6):
        expected.grad = torch.randn(50, 64, dtype=torch.float64)
        updates.adam(table, expected.grad.float().to(device), moments, step, 0.01, 0.1)
        optimiser.step()
    torch.testing.assert_close(table.cpu(), expected.detach().float())


def test_adam_on_a_device_matches_torch(device):
    assert_adam_matches_torch(device)


def test_adam_matches_torch():
    assert_adam_matches_torch(torch.device("cpu"))


def test_row_updates_follow_their_formula_and_leave_other_rows_alone():
    assert_row_updates_follow_their_formula(torch.device("cpu"))


def test_row_updates_on_a_device_do_too(device):
    assert_row_updates_follow_their_formula(device)


def assert_row_updates_follow_their_formula(device):
    torch.manual_seed(0)
    table, state = torch.randn(6, 64, device=device), torch.zeros(6, 2, device=device)
    expected, squares = table.double().cpu(), {row: [] for row in range(6)}
    for rows, entries in (([1, 4], [[0, 2], [1]]), ([4], [[2]]), ([1, 5], [[1], [0]])):
        gradients = torch.randn(3, 64)
        for row, own in zip(rows, entries, strict=True):
            summed = (gradients[own].double().sum(0) + 0.1 * len(own) * expected[row]) / 2
            squares[row].insert(0, summed.square().mean().item())
            expected[row] -= (
                0.01 * summed / np.average(squares[row], weights=0.99 ** np.arange(len(squares[row]))) ** 0.5
            )
        update = updates.RowUpdate.on(device, np.int32(rows), CSR.of(entries))
        update.apply(table, state, gradients.to(device), 0.01, 0.1, 0.5)
    torch.testing.assert_close(table.double().cpu(), expected, rtol=1e-5, atol=1e-6)


@given(seeds, st.integers(1, 700), st.integers(1, 50))
def test_top_k_matches_a_full_sort_with_ties_and_tiles(seed, bundles, k):
    assert_top_k_matches_a_full_sort(seed, bundles, k, "cpu")


@given(seed=seeds, bundles=st.integers(1, 700), k=st.integers(1, 50))
def test_top_k_on_a_device_does_too(device, seed, bundles, k):
    assert_top_k_matches_a_full_sort(seed, bundles, k, device)


def assert_top_k_matches_a_full_sort(seed, bundles, k, device):
    rng = np.random.default_rng(seed)
    allowed = rng.random(bundles) < rng.choice([0, 0.1, 0.4, 0.8, 1])
    left, right = (torch.from_numpy(rng.integers(-2, 3, (count, 4)).astype(np.float32)) for count in (37, bundles))
    known = random_lists(rng, 37, bundles, 60)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(topk, "USERS_PER_TILE", 16)
        patch.setattr(topk, "SCORES_PER_TILE", 2048)
        patch.setattr(torch_topk, "SCORES_AT_ONCE", 40_000)
        patch.setattr(torch_topk, "GROUP", 8)
        best, found = topk.top_k(left, right.to(device), k, known, allowed)
    for user, row in enumerate((left @ right.T).tolist()):
        scores = {bundle: score for bundle, score in enumerate(row) if allowed[bundle]}
        expected = sorted(scores.keys() - set(known.row(user)), key=lambda b: (-scores[b], b))[:k]
        assert found[user].tolist() == [scores[b] for b in expected] + [-np.inf] * (k - len(expected))
        assert best[user].tolist() == expected + [topk.NOTHING] * (k - len(expected))


@given(st.lists(st.integers(0, 99)), st.sampled_from([100, 1000, 10**6]))
def test_distinct_matches_numpy(numbers, bound):
    found, positions = distinct(np.int32(numbers), bound)
    assert found.tolist() == sorted(set(numbers))
    assert found[positions].tolist() == numbers
