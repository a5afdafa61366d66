"""A training batch, and the losses that models share. Each is a mean over the batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from hclbr_dist.ops.similarity import exp_sums, pair_dots

# A larger batch is contrasted in groups, as it would be on several workers, so that its cost stays linear.
MOST_CONTRASTED = 2048


class Members(NamedTuple):
    """Distinct nodes that a loss averages over. Where they are padded to a fixed length, padding weighs 0."""

    rows: Tensor
    weights: Tensor | None = None

    def mean(self, values: Tensor) -> Tensor:
        return values.mean() if self.weights is None else values @ self.weights / self.weights.sum()

    def groups(self, most: int) -> list["Members"]:
        """Dealt out in turn, so that each group has its share of the padding."""
        count = -(-len(self.rows) // most)
        return [Members._make(v if v is None else v[at::count].contiguous() for v in self) for at in range(count)]


class Batch(NamedTuple):
    """Positions among the rows of a view, which are the batch's users and then its bundles."""

    # One entry for each training pair.
    user: Tensor
    positive: Tensor
    negative: Tensor
    # Negatives for the whole batch, and for each of `users`, which of them the user has chosen after all.
    shared_negatives: Tensor
    chosen_negatives: Tensor
    users: Members
    positives: Members


def info_nce(first: Tensor, second: Tensor, nodes: Members, temperature: float, dtype: torch.dtype) -> list[Tensor]:
    """On unit vectors, a node's row in one matrix against its group's in the other: from first, and from second."""
    agreement = nodes.mean(pair_dots(first, nodes.rows, second, nodes.rows)) / temperature
    groups = nodes.groups(MOST_CONTRASTED)
    sums = [exp_sums(first, rows, second, rows, temperature, dtype, weights=weights) for rows, weights in groups]
    if len(groups) == 1:
        return [nodes.mean(one_way.log()) - agreement for one_way in sums[0]]
    weights = [own for _, own in groups if own is not None]
    regrouped = Members(nodes.rows, torch.cat(weights) if weights else None)
    return [regrouped.mean(torch.cat(one_way).log()) - agreement for one_way in zip(*sums, strict=True)]
