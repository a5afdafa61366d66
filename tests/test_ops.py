import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hclbr_dist.ops import topk, updates
from hclbr_dist.ops.aggregate import Block, Mask
from hclbr_dist.ops.lists import Lists, distinct
from hclbr_dist.ops.rows import Rows

seeds = st.integers(0, 2**31)


def random_lists(rng, rows, columns, most):
    return Lists.of(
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
    slopes = torch.from_numpy(rng.standard_normal((150, width), np.float32))
    torch.set_num_threads(threads)
    try:
        out = block.aggregate(Rows.of(source)).values
        out.backward(slopes)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(out, dense @ source, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(source.grad, dense.T @ slopes, rtol=1e-4, atol=1e-4)


def test_gradients_do_not_depend_on_the_number_of_threads():
    rng, before, found = np.random.default_rng(0), torch.get_num_threads(), []
    block = Block(Lists.from_lengths(np.full(20_000, 3), rng.integers(500, size=60_000, dtype=np.int32)))
    source, slopes = torch.randn(500, 64, requires_grad=True), torch.randn(20_000, 64)
    for threads in (1, 2, before):
        torch.set_num_threads(threads)
        found += torch.autograd.grad(block.aggregate(Rows.of(source), normalize=True).values, source, slopes)
    assert torch.equal(found[0], found[1])


def test_message_dropout_masks_values_independently_at_its_rate():
    block = Block.picking(np.arange(4000))
    block.mask = Mask.of(np.arange(4000), 1, 0.3)
    kept = block.aggregate(Rows.of(torch.ones(4000, 64))).values.numpy()
    assert np.abs(kept.mean(0) - 0.7).max() < 0.04
    assert np.abs(np.corrcoef(kept.T) - np.eye(64)).max() < 0.08


def test_adam_matches_torch():
    torch.manual_seed(0)
    table, moments = torch.randn(50, 64), (torch.zeros(50, 64), torch.zeros(50, 64))
    plain, plain_moments = table.clone(), (torch.zeros(50, 64), torch.zeros(50, 64))
    expected = torch.nn.Parameter(table.clone())
    optimiser = torch.optim.Adam([expected], 0.01, weight_decay=0.1)
    for step in range(1, 6):
        expected.grad = torch.randn(50, 64)
        gradient, size = expected.grad.clone(), 0.01 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
        updates.adam_with_torch(plain, gradient.clone(), plain_moments, size, 1e-9, 0.1)
        updates.adam(table, gradient, moments, step, 0.01, 0.1)
        optimiser.step()
        assert not gradient.any()
    torch.testing.assert_close(table, expected.detach())
    torch.testing.assert_close(plain, expected.detach())


@pytest.mark.parametrize("update", [updates.update_rows, updates.update_rows_with_torch])
def test_row_updates_follow_their_formula_and_leave_other_rows_alone(update):
    torch.manual_seed(0)
    table, state = torch.randn(6, 64), torch.zeros(6, 2)
    expected, squares = table.double(), {row: [] for row in range(6)}
    for rows, entries in (([1, 4], [[0, 2], [1]]), ([4], [[2]]), ([1, 5], [[1], [0]])):
        gradients = torch.randn(3, 64)
        for row, own in zip(rows, entries, strict=True):
            slope = gradients[own].double().sum(0) + 0.1 * len(own) * expected[row]
            squares[row].insert(0, slope.square().mean().item())
            expected[row] -= (
                0.01 * slope / np.average(squares[row], weights=0.99 ** np.arange(len(squares[row]))) ** 0.5
            )
        update(table, state, np.int32(rows), Lists.of(entries), gradients, 0.01, 0.1)
    torch.testing.assert_close(table.double(), expected, rtol=1e-5, atol=1e-6)


@given(seeds, st.integers(1, 700), st.integers(1, 50))
def test_top_k_matches_a_full_sort_with_ties_and_tiles(seed, bundles, k):
    rng = np.random.default_rng(seed)
    left, right = (torch.from_numpy(rng.integers(-2, 3, (count, 4)).astype(np.float32)) for count in (37, bundles))
    known = random_lists(rng, 37, bundles, 30)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(topk, "USERS_PER_TILE", 16)
        patch.setattr(topk, "SCORES_PER_TILE", 2048)
        best, _ = topk.top_k(left, right, k, known)
    for user, scores in enumerate((left @ right.T).tolist()):
        expected = sorted(set(range(bundles)) - set(known.row(user)), key=lambda b: (-scores[b], b))[:k]
        assert best[user].tolist() == expected + [topk.NOTHING] * (k - len(expected))


@given(st.lists(st.integers(0, 99)), st.sampled_from([100, 10**6]))
def test_distinct_matches_numpy(numbers, bound):
    found, positions = distinct(np.int32(numbers), bound)
    assert found.tolist() == sorted(set(numbers))
    assert found[positions].tolist() == numbers
