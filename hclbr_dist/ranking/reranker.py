"""Fitting the reranker: a linear, listwise softmax model, solved by Newton's method."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from hclbr_common.sets import among
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ranking.features import Candidates

FOLDS = 3
# The prior on each standardised weight, in users' worth of evidence.
RIDGE = 3.0
# The same, when it is centred on the weights of the run that a warm start began from.
INHERITED_RIDGE = 300.0
MOST_STEPS, TOLERANCE = 25, 1e-5
# The loss, its gradient and its Hessian.
Derivatives = tuple[float, np.ndarray, np.ndarray]


def newton(
    derivatives: Callable[[np.ndarray], Derivatives],
    start: np.ndarray,
    ridge: np.ndarray,
    group: ProcessGroup,
    centre: np.ndarray | float = 0.0,
) -> np.ndarray:
    """Minimise a convex loss, summed over the workers, plus ridge · (weights - centre)² / 2."""

    def summed(weights: np.ndarray) -> Derivatives:
        loss, gradient, hessian = derivatives(weights)
        total = group.all_reduce(np.concatenate([[loss], gradient, hessian.ravel()], dtype=np.float64))
        gradient, hessian = total[1 : len(weights) + 1], total[len(weights) + 1 :].reshape(len(weights), -1)
        away = weights - centre
        return total[0] + ridge @ away**2 / 2, gradient + ridge * away, hessian + np.diag(ridge)

    weights, (loss, gradient, hessian), reach = start, summed(start), 1.0
    for _ in range(MOST_STEPS):
        step = np.linalg.solve(hessian, gradient)
        if step @ gradient <= TOLERANCE * loss:
            return weights - step
        tried = summed(weights - reach * step)
        if tried[0] <= loss:
            weights, (loss, gradient, hessian), reach = weights - reach * step, tried, min(1.0, 2 * reach)
        else:
            reach /= 3
    return weights


@dataclass
class Examples:
    """Some users' candidates, for those who hold out at least one of them."""

    # A row for each candidate, each gate's features side by side, centred within the user.
    design: torch.Tensor
    owners: torch.Tensor
    # The weight of each held-out candidate, and their sum for each user.
    targets: torch.Tensor
    masses: torch.Tensor

    @classmethod
    def of(cls, candidates: Candidates, held_out: CSR) -> "Examples":
        users, _ = candidates.bundles.pairs()
        # Metrics count users equally and likelihood counts pairs equally; this lies between.
        targets = among(candidates.bundles.keys(), held_out.keys()) / np.sqrt(held_out.lengths)[users]
        masses = np.bincount(users, targets, len(held_out.starts))
        rows = masses[users] > 0
        gates, features = torch.from_numpy(candidates.gates[rows]), torch.from_numpy(candidates.features[rows])
        design = (gates[:, :, None] * features[:, None]).flatten(1)
        owners = torch.from_numpy(users[rows])
        sums = torch.zeros(len(masses), design.shape[1]).index_add_(0, owners, design)
        design -= (sums / torch.from_numpy(candidates.bundles.lengths).clamp(min=1)[:, None])[owners]
        return cls(design, owners, torch.from_numpy(targets[rows]).float(), torch.from_numpy(masses).float())

    def derivatives(self, weights: np.ndarray) -> Derivatives:
        logits = self.design @ torch.from_numpy(weights).float()
        peaks = torch.zeros(len(self.masses)).scatter_reduce_(0, self.owners, logits, "amax")
        logits -= peaks[self.owners]
        logits -= torch.zeros(len(self.masses)).index_add_(0, self.owners, logits.exp()).log()[self.owners]
        expected = logits.exp() * self.masses[self.owners]
        weighted = self.design * expected[:, None]
        sums = torch.zeros(len(self.masses), len(weights)).index_add_(0, self.owners, weighted)
        hessian = weighted.T @ self.design - sums.T @ (sums / self.masses.clamp(min=1e-9)[:, None])
        gradient = sums.sum(0) - self.targets @ self.design
        return -float(self.targets @ logits), gradient.double().numpy(), hessian.double().numpy()


def fit_reranker(
    folds: list[list[Examples]], group: ProcessGroup, earlier: np.ndarray, is_frozen: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The weights from all folds, and for each fold those fitted without it.

    `earlier` is NaN where it has none. A gate that `is_frozen` keeps its earlier weights, or none.
    """
    size = folds[0][0].design.shape[1]

    def derivatives_on(parts: list[Examples]) -> Callable[[np.ndarray], Derivatives]:
        def derivatives(weights: np.ndarray) -> Derivatives:
            each = [(0.0, np.zeros(size), np.zeros((size, size))), *(part.derivatives(weights) for part in parts)]
            losses, gradients, hessians = zip(*each, strict=True)
            return sum(losses), np.sum(gradients, 0), np.sum(hessians, 0)

        return derivatives

    parts = [part for fold in folds for part in fold]
    squares = group.all_reduce(sum((part.design.square().sum(0).double().numpy() for part in parts), np.zeros(size)))
    rows = sum(group.all_gather(sum(len(part.design) for part in parts)))
    # The floor keeps a gate that is hardly ever open from getting huge weights.
    variances = (squares / max(rows, 1)).reshape(earlier.shape)
    ridge = np.where(is_frozen[:, None], 1e12, np.where(np.isnan(earlier), RIDGE, INHERITED_RIDGE)).ravel()
    ridge *= np.maximum(variances, 0.1 * variances[0]).ravel() + 1e-8
    centre = np.nan_to_num(earlier.ravel().astype(np.float64))
    whole = newton(derivatives_on(parts), centre, ridge, group, centre)
    rest = ([part for other in folds if other is not fold for part in other] for fold in folds)
    apart = [newton(derivatives_on(others), whole, ridge, group, centre) for others in rest]
    return whole.reshape(variances.shape), [weights.reshape(variances.shape) for weights in apart]
