"""Exact top-k of dot products on a device, in bounded memory. Ties go to the lower row."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hclbr_common.sets import sorted_set
from hclbr_dist.ops import gpu
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.memory import upload
from hclbr_dist.ops.similarity import pair_dots

SCORES_AT_ONCE, GROUP = 1 << 28, 128
# With this many bundles for each place in a list, it is quicker to find the best runs first and score only those.
RUNS_FROM, RUN = 2048, 32
# Users, and a bundle for each.
Pairs = tuple[Tensor, Tensor]


def _best(scores: Tensor, places: Tensor, k: int) -> Tensor:
    """Where each row's k best are. torch.topk breaks ties as it likes, so the place is put into the key."""
    # Adding zero turns -0.0 into 0.0. Flipping a negative float's other bits makes the integers sort as floats do.
    bits = (scores + 0.0).view(torch.int32).long()
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)) * 2**32 - places
    return keys.topk(min(k, keys.shape[1])).indices


def _top_of_tile(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best k lie in the k groups with the best maxima, so one pass over the scores leaves few to sort."""
    device, (users, count) = scores.device, scores.shape
    grouped = count - count % GROUP
    maxima = scores[:, :grouped].unflatten(1, (grouped // GROUP, GROUP)).amax(2)
    groups = _best(maxima, torch.arange(grouped // GROUP, device=device), k)
    members = (groups[:, :, None] * GROUP + torch.arange(GROUP, device=device)).flatten(1)
    places = torch.cat([members, torch.arange(grouped, count, device=device).expand(users, -1)], 1)
    candidates = scores.gather(1, places)
    best = _best(candidates, places, k)
    return places.gather(1, best), candidates.gather(1, best)


def _top_of_all(users: Tensor, bundles: Tensor, k: int, known: Pairs, barred: Tensor) -> tuple[Tensor, Tensor]:
    scores = users @ bundles.T
    scores.view(-1).index_fill_(0, known[0] * len(bundles) + known[1], -math.inf)
    return _top_of_tile(scores.index_fill_(1, barred, -math.inf), k)


def _top_of_runs(users: Tensor, bundles: Tensor, k: int, known: Pairs, barred: Tensor) -> tuple[Tensor, Tensor]:
    """`barred` has a bit for each bundle, and no bit is both barred and `known`, so adding them sets them."""
    hidden, bits = barred.repeat(len(users), 1), torch.arange(RUN, device=users.device)
    hidden.view(-1).index_add_(0, known[0] * len(barred) + known[1] // RUN, (1 << known[1] % RUN).int())
    runs, _ = _top_of_tile(gpu.maxima.run_maxima(users, bundles, hidden), k)
    places = (runs[:, :, None] * RUN + bits).flatten(1).clamp_(max=len(bundles) - 1)
    owners = torch.arange(len(users), device=users.device).repeat_interleave(places.shape[1])
    scores = pair_dots(users, owners, bundles, places.flatten()).view_as(places)
    scores.masked_fill_((hidden.gather(1, runs)[:, :, None] >> bits & 1).flatten(1).bool(), -math.inf)
    best = _best(scores, places, k)
    return places.gather(1, best), scores.gather(1, best)


@torch.no_grad()
def top_rows(
    users: Tensor, bundles: Tensor, k: int, known: CSR, allowed: np.ndarray | None = None
) -> tuple[Tensor, Tensor]:
    """Each user's best k `allowed` rows outside `known`, and their scores, which are -inf where none is left."""
    device, count, (owners, rows) = bundles.device, len(bundles), known.pairs()
    allowed = np.ones(count, bool) if allowed is None else allowed
    keys = sorted_set((owners << 32 | rows)[allowed[rows]])
    barred: np.ndarray
    # A candidate's place and key take several times a score's room.
    if count >= RUNS_FROM * k:
        top, room = _top_of_runs, 2 * count // RUN + 12 * k * (GROUP + RUN)
        barred = ~np.packbits(np.pad(allowed, (0, -count % RUN)), bitorder="little").view(np.int32)
    else:
        top, room, barred = _top_of_all, count + 12 * min(k * GROUP, count), np.flatnonzero(~allowed)
    users, bundles = users.to(device, non_blocking=True).contiguous(), bundles.contiguous()
    step, hidden, bars, found = max(1, SCORES_AT_ONCE // room), upload(keys, device), upload(barred, device), []
    for first in range(0, len(users), step):
        own = hidden[slice(*np.searchsorted(keys, [first << 32, first + step << 32]))]
        found.append(top(users[first : first + step], bundles, k, ((own >> 32) - first, own & 0xFFFFFFFF), bars))
    best, scores = (torch.cat(parts) for parts in zip(*found, strict=True))
    return F.pad(best, (0, k - best.shape[1])), F.pad(scores, (0, k - best.shape[1]), value=-math.inf)
