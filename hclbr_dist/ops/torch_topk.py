"""Exact top-k of dot products on a device, in bounded memory. Ties go to the lower row."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hclbr_dist.ops.csr import CSR, offsets_of
from hclbr_dist.ops.memory import upload

SCORES_AT_ONCE, GROUP = 1 << 28, 128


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


def top_rows(
    users: Tensor, bundles: Tensor, k: int, known: CSR, allowed: np.ndarray | None = None
) -> tuple[Tensor, Tensor]:
    """Each user's best k `allowed` rows outside `known`, and their scores, which are -inf where none is left."""
    users, offsets = users.to(bundles.device, non_blocking=True), offsets_of(known.lengths)
    owners, known_rows = known.pairs()
    hidden = upload(owners * len(bundles) + known_rows, bundles.device)
    barred = None if allowed is None else upload(np.flatnonzero(~allowed), bundles.device)
    # A candidate's place and key take several times a score's room.
    step = max(1, SCORES_AT_ONCE // (len(bundles) + 12 * min(k * GROUP, len(bundles))))
    found = []
    for first in range(0, len(users), step):
        scores = users[first : first + step] @ bundles.T
        own = hidden[offsets[first] : offsets[first + len(scores)]]
        scores.view(-1).index_fill_(0, own - first * len(bundles), -math.inf)
        if barred is not None:
            scores.index_fill_(1, barred, -math.inf)
        found.append(_top_of_tile(scores, k))
        del scores
    rows, scores = (torch.cat(parts) for parts in zip(*found, strict=True))
    return F.pad(rows, (0, k - rows.shape[1])), F.pad(scores, (0, k - rows.shape[1]), value=-math.inf)
