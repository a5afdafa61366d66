"""The best score in each run of 32 bundles, without storing the scores."""

import triton
import triton.language as tl
from torch import Tensor

from hclbr_dist.ops.gpu.similarity import product, read_part
from hclbr_dist.ops.gpu.tiles import Value

USERS, RUNS, DEPTH, WARPS, STAGES = 128, 4, 32, 8, 3


def run_maxima(users: Tensor, bundles: Tensor, hidden: Tensor) -> Tensor:
    """`hidden` has an int32 for each user and run, with a bit set for each bundle that does not count."""
    maxima, (user_count, run_count) = users.new_empty(hidden.shape), hidden.shape
    programs = triton.cdiv(user_count, USERS) * triton.cdiv(run_count, RUNS)
    sizes = user_count, len(bundles), run_count, users.shape[1], DEPTH, USERS, RUNS
    _maxima[(programs,)](maxima, users, bundles, hidden, *sizes, num_warps=WARPS, num_stages=STAGES)
    return maxima


@triton.jit(do_not_specialize=["user_count", "bundle_count", "run_count"])
def _maxima(
    maxima: Value,
    users: Value,
    bundles: Value,
    hidden: Value,
    user_count: Value,
    bundle_count: Value,
    run_count: Value,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    USERS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    # Programs that run together share their bundles, which are then read from memory once.
    across = tl.cdiv(user_count, USERS)
    user, first = tl.program_id(0) % across * USERS + tl.arange(0, USERS), tl.program_id(0) // across * RUNS
    bundle, run = first * 32 + tl.arange(0, RUNS * 32), first + tl.arange(0, RUNS)
    scores = tl.zeros((USERS, RUNS * 32), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        theirs = read_part(bundles, bundle, bundle < bundle_count, start, WIDTH, DEPTH)
        scores += product(read_part(users, user, user < user_count, start, WIDTH, DEPTH), tl.trans(theirs), False)
    places, real = user[:, None] * run_count + run[None, :], (user < user_count)[:, None] & (run < run_count)[None, :]
    bits = tl.load(hidden + places, real, 0)[:, :, None] >> tl.arange(0, 32)[None, None, :] & 1
    scores = tl.where(bits == 0, tl.reshape(scores, (USERS, RUNS, 32)), float("-inf"))
    tl.store(maxima + places, tl.max(scores, 2), real)
