"""Fitting the reranker: a linear, listwise softmax model, solved by Newton's method."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from hclbr_common.hashing import uniform
from hclbr_common.sets import among
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ranking.features import Candidates

FOLDS = 3
# The prior on each standardised weight, in users' worth of evidence.
RIDGE = 1.0
# The same, when it is centred on the weights of the run that a warm start began from. Features are correlated, so
# a few users could otherwise move the scores a long way.
INHERITED_RIDGE = 1500.0
# For each user, at most. The gradient is exact, so the optimum is too.
ROWS_IN_HESSIAN = 32
MOST_STEPS, TOLERANCE = 25, 1e-4
# The loss, its gradient and its Hessian.
Derivatives = tuple[float, np.ndarray, np.ndarray]


def newton(
    derivatives: Callable[[np.ndarray], Derivatives],
    start: np.ndarray,
    ridge: np.ndarray,
    group: ProcessGroup,
    centre: np.ndarray | float = 0.0,
) -> np.ndarray:
    """Minimise a convex loss, summed over the workers, under a Gaussian prior whose precision matrix is `ridge`."""

    def summed(weights: np.ndarray) -> Derivatives:
        loss, gradient, hessian = derivatives(weights)
        total = group.all_reduce(np.concatenate([[loss], gradient, hessian.ravel()], dtype=np.float64))
        gradient, hessian = total[1 : len(weights) + 1], total[len(weights) + 1 :].reshape(len(weights), -1)
        pull = ridge @ (away := weights - centre)
        return total[0] + pull @ away / 2, gradient + pull, hessian + ridge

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

    # A row for each candidate. The model's input is each gate times each feature.
    features: torch.Tensor
    gates: torch.Tensor
    owners: torch.Tensor
    # The weight of each held-out candidate, and their sum for each user.
    targets: torch.Tensor
    masses: torch.Tensor
    # Decide which rows stand for the rest in the Hessian.
    draws: torch.Tensor

    @classmethod
    def of(cls, candidates: Candidates, held_out: CSR) -> "Examples":
        (users, _), keys = candidates.bundles.pairs(), candidates.bundles.keys()
        # Metrics count users equally and likelihood counts pairs equally; this lies between.
        targets = among(keys, held_out.keys()) / np.sqrt(held_out.lengths)[users]
        masses = np.bincount(users, targets, len(held_out.starts))
        rows = masses[users] > 0
        inputs = candidates.features[rows], candidates.gates[rows], users[rows]
        weights = targets[rows], masses, uniform(keys[rows])
        return cls(*map(torch.from_numpy, inputs), *(torch.from_numpy(own).float() for own in weights))

    def _by_user(self, values: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(len(self.masses), *values.shape[1:]).index_add_(0, owners, values)

    def _deviations(self, shares: torch.Tensor) -> torch.Tensor:
        """A sample of inputs, each centred within its user, whose Gram matrix estimates that of all under `shares`."""
        floor = self.masses[self.owners] / ROWS_IN_HESSIAN
        rows = (shares > floor * self.draws).nonzero()[:, 0]
        weights, owners = torch.maximum(shares, floor)[rows, None], self.owners[rows]
        inputs = (self.gates[rows, :, None] * self.features[rows, None]).flatten(1)
        means = self._by_user(inputs * weights, owners) / self._by_user(weights, owners).clamp(min=1e-9)
        return inputs.sub_(means[owners]).mul_(weights.sqrt())

    def squares(self) -> np.ndarray:
        """Each input's variance among a user's candidates, summed over the users by their mass."""
        evenly = (self.masses / self._by_user(torch.ones(len(self.owners)), self.owners))[self.owners]
        return self._deviations(evenly).square().sum(0).double().numpy()

    def derivatives(self, weights: np.ndarray, with_hessian: bool = True) -> Derivatives:
        matrix = torch.from_numpy(weights).float().view(self.gates.shape[1], -1)
        logits = (self.features @ matrix.T * self.gates).sum(1)
        logits -= torch.zeros(len(self.masses)).scatter_reduce_(0, self.owners, logits, "amax", include_self=False)[
            self.owners
        ]
        logits -= self._by_user(logits.exp(), self.owners).log()[self.owners]
        expected = logits.exp() * self.masses[self.owners]
        gradient = (self.gates * (expected - self.targets)[:, None]).T @ self.features
        hessian = (deviations := self._deviations(expected)).T @ deviations if with_hessian else torch.zeros(())
        return (
            -float(self.targets.double() @ logits.double()),
            gradient.flatten().double().numpy(),
            hessian.double().numpy(),
        )


def _derivatives_on(parts: list[Examples], known: np.ndarray | None = None) -> Callable[[np.ndarray], Derivatives]:
    """Near the weights at which it was taken, a `known` Hessian serves as well as a new one."""

    def derivatives(weights: np.ndarray) -> Derivatives:
        loss, gradient = 0.0, np.zeros(len(weights))
        hessian = np.zeros((len(weights), len(weights))) if known is None else known
        for own in (part.derivatives(weights, known is None) for part in parts):
            loss, gradient, hessian = loss + own[0], gradient + own[1], hessian + own[2]
        return loss, gradient, hessian

    return derivatives


class Posterior(NamedTuple):
    """A weight for each gate and feature, and the precision matrix that says how sure the examples make them."""

    weights: np.ndarray
    precision: np.ndarray

    def fitted(
        self, parts: list[Examples], group: ProcessGroup, near: tuple[np.ndarray, np.ndarray] | None = None
    ) -> np.ndarray:
        """The weights after some more examples. `near` is a good start, and their Hessian there."""
        centre = self.weights.ravel()
        start, hessian = near or (centre, None)
        return newton(_derivatives_on(parts, hessian), start.ravel(), self.precision, group, centre).reshape(
            self.weights.shape
        )


def fit_reranker(
    folds: list[list[Examples]], others: list[Examples], group: ProcessGroup, earlier: np.ndarray, is_frozen: np.ndarray
) -> tuple[Posterior, list[np.ndarray]]:
    """The fit to all folds and the `others`, and for each fold the weights fitted without it.

    `earlier` is NaN where it has none. A gate that `is_frozen` keeps its earlier weights, or none.
    """
    parts = [*others, *(part for fold in folds for part in fold)]
    squares = group.all_reduce(sum((part.squares() for part in parts), np.zeros(earlier.size)))
    mass = sum(group.all_gather(sum(float(part.masses.sum()) for part in parts)))
    # The floor keeps a gate that is hardly ever open from getting huge weights.
    variances = (squares / max(mass, 1)).reshape(earlier.shape)
    ridge = np.where(is_frozen[:, None], 1e12, RIDGE if np.isnan(earlier).all() else INHERITED_RIDGE)
    ridge = ridge * (np.maximum(variances, 0.1 * variances[0]) + 1e-8)
    prior = Posterior(np.nan_to_num(earlier.astype(np.float64)), np.diag(ridge.ravel()))
    whole = prior.fitted(parts, group)
    hessians = [_derivatives_on(own)(whole.ravel())[2] for own in (*folds, others)]
    hessian, apart = np.sum(hessians, 0), []
    for fold, own in zip(folds, hessians, strict=False):
        rest = [*others, *(part for other in folds if other is not fold for part in other)]
        apart.append(prior.fitted(rest, group, (whole, hessian - own)))
    return Posterior(whole, prior.precision + group.all_reduce(hessian)), apart
