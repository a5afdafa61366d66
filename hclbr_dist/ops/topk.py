"""Exact top-k of dot products, a tile at a time. Ties go to the lower number."""

import numpy as np
import torch
from torch import Tensor

from hclbr_common.compiling import kernel
from hclbr_common.sets import among
from hclbr_dist.ops.compiling import threaded
from hclbr_dist.ops.csr import CSR, contains
from hclbr_dist.ops.lanes import largest, load, records
from hclbr_dist.ops.memory import has_kernels
from hclbr_dist.ops.torch_topk import top_rows

NOTHING = -1
USERS_PER_TILE, SCORES_PER_TILE, LANES = 512, 1 << 20, 32
Ranked = tuple[np.ndarray, np.ndarray]


def unranked(users: int, k: int) -> Ranked:
    return np.full((users, k), NOTHING, np.int32), np.full((users, k), -np.inf, np.float32)


def listed(ranked: np.ndarray) -> CSR:
    filled = ranked != NOTHING
    return CSR.from_lengths(filled.sum(1), ranked[filled])


def hits(ranked: np.ndarray, held_out: CSR) -> np.ndarray:
    """Which of each user's ranked bundles are among their sorted held-out ones."""
    return among(np.arange(len(ranked))[:, None] << 32 | ranked, held_out.keys())


def top_k(users: Tensor, bundles: Tensor, k: int, known: CSR, allowed: np.ndarray | None = None) -> Ranked:
    """Each user's best k `allowed` bundles outside their sorted `known` list, and the scores.

    Places that cannot be filled hold NOTHING. The work is done on the device that holds `bundles`.
    """
    if not has_kernels(bundles.device) and len(users) and len(bundles):
        rows, scores = (found.cpu().numpy() for found in top_rows(users, bundles, k, known, allowed))
        return np.where(scores > -np.inf, rows, NOTHING).astype(np.int32), scores
    numbers = np.arange(len(bundles), dtype=np.int32)
    # Where most are allowed, all are scored and the rest passed over. Where few are, a tile gathers its own.
    if gathers := allowed is not None and 2 * np.count_nonzero(allowed) < len(allowed):
        numbers = numbers[allowed]
    elif allowed is not None:
        numbers[~allowed] = NOTHING
    best, scores = unranked(len(users), k)
    buffer = torch.zeros(min(SCORES_PER_TILE, len(users) * len(numbers)) // LANES * LANES + 2 * LANES)
    for first in range(0, len(users), USERS_PER_TILE):
        some = slice(first, first + USERS_PER_TILE)
        count = len(best[some])
        width = SCORES_PER_TILE // (USERS_PER_TILE if gathers else count) // LANES * LANES
        for start in range(0, len(numbers), width):
            own = numbers[start : start + width]
            part = bundles.index_select(0, torch.from_numpy(own)) if gathers else bundles[start : start + width]
            torch.mm(users[some], part.T, out=buffer[: count * len(part)].view(count, len(part)))
            arguments = (buffer.numpy(), records(buffer, LANES), own, *known.take(some))
            _merge(*arguments, best[some], scores[some], most_threads=count)
    return best, scores


def top_k_of_lists(candidates: CSR, values: np.ndarray, k: int, known: CSR) -> Ranked:
    """The same among each user's distinct candidates, whose scores are `values`."""
    best, scores = unranked(len(candidates.starts), k)
    _merge_lists(candidates, values.astype(np.float32, copy=False), known, best, scores)
    return best, scores


def top_k_of_order(order: np.ndarray, values: np.ndarray, k: int, known: CSR) -> Ranked:
    """The same from one order, best first, that all the users share."""
    best, scores = unranked(len(known.starts), k)
    _walk_order(order, values, known, best, scores)
    return best, scores


@kernel
def offer(best: np.ndarray, scores: np.ndarray, number: int, score: np.float32) -> None:
    """Put an entry into its place in a sorted top list, if it has one."""
    place = len(best)
    while place and (scores[place - 1] < score or (scores[place - 1] == score and best[place - 1] > number)):
        place -= 1
        if place + 1 < len(best):
            best[place + 1], scores[place + 1] = best[place], scores[place]
    if place < len(best):
        best[place], scores[place] = number, score


@threaded
def _merge(
    tile: np.ndarray,
    tile_lanes: np.ndarray,
    numbers: np.ndarray,
    known_starts: np.ndarray,
    known_ends: np.ndarray,
    known: np.ndarray,
    best: np.ndarray,
    scores: np.ndarray,
    thread: int,
    threads: int,
) -> None:
    width = len(numbers)
    for user in range(len(best) * thread // threads, len(best) * (thread + 1) // threads):
        first, own_best, own_scores = user * width, best[user], scores[user]
        for group in range(first // LANES, (first + width - 1) // LANES + 1):
            if largest(load(tile_lanes, group)) > own_scores[-1]:
                for at in range(max(first, group * LANES), min(first + width, (group + 1) * LANES)):
                    if tile[at] > own_scores[-1]:
                        number = numbers[at - first]
                        if number != NOTHING and not contains(known, known_starts[user], known_ends[user], number):
                            offer(own_best, own_scores, number, tile[at])


@kernel
def _merge_lists(candidates: CSR, values: np.ndarray, known: CSR, best: np.ndarray, scores: np.ndarray) -> None:
    for user in range(len(best)):
        own_best, own_scores = best[user], scores[user]
        for at in range(candidates.starts[user], candidates.ends[user]):
            number = candidates.values[at]
            if values[at] >= own_scores[-1] and values[at] > -np.inf:  # noqa: SIM102
                if not contains(known.values, known.starts[user], known.ends[user], number):
                    offer(own_best, own_scores, number, values[at])


@kernel
def _walk_order(order: np.ndarray, values: np.ndarray, known: CSR, best: np.ndarray, scores: np.ndarray) -> None:
    for user in range(len(best)):
        filled = 0
        for at in range(len(order)):
            if filled == best.shape[1]:
                break
            if not contains(known.values, known.starts[user], known.ends[user], order[at]):
                best[user, filled], scores[user, filled] = order[at], values[at]
                filled += 1
