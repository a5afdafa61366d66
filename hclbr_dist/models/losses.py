"""A training batch, and the losses that models share. Each is a mean over the batch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hclbr_dist.ops.similarity import exp_sums, pair_dots


class Members(NamedTuple):
    """Distinct nodes that a loss averages over. Where they are padded to a fixed length, padding weighs 0."""

    rows: Tensor
    weights: Tensor | None = None

    def mean(self, values: Tensor) -> Tensor:
        return values.mean() if self.weights is None else values @ self.weights / self.weights.sum()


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


def bpr(positive_scores: Tensor, negative_scores: Tensor) -> Tensor:
    return F.softplus(negative_scores - positive_scores).mean()


def info_nce(first: Tensor, second: Tensor, nodes: Members, temperature: float, dtype: torch.dtype) -> list[Tensor]:
    """On unit vectors, a node's row in one matrix against the nodes' rows in the other: from first, and from second."""
    agreement = nodes.mean(pair_dots(first, nodes.rows, second, nodes.rows)) / temperature
    sums = exp_sums(first, nodes.rows, second, nodes.rows, temperature, dtype, weights=nodes.weights)
    return [nodes.mean(one_way.log()) - agreement for one_way in sums]
