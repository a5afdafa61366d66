"""From a method's scores to the probability that a bundle is the user's next."""

import numpy as np
from scipy.special import expit, log_expit, logsumexp

from hclbr_dist.ops.lists import Lists
from hclbr_dist.ops.topk import NOTHING, Ranked
from hclbr_dist.ranking.metrics import hits
from hclbr_dist.ranking.reranker import Derivatives, newton
from hclbr_dist.ranking.simple import POOL
from hclbr_dist.sharding.team import Team


def _inputs(method: str, scores: np.ndarray, unfiltered: np.ndarray, history_sizes: np.ndarray) -> np.ndarray:
    """A score counts relative to the user's best, before any filter."""

    def logits(values: np.ndarray) -> np.ndarray:
        return np.maximum(values, -1e4) if method in ("embeddings", "reranker") else np.log(np.maximum(values, 1e-9))

    shares = logits(scores) - logsumexp(logits(unfiltered[:, :POOL]), axis=1, keepdims=True)
    return np.stack(np.broadcast_arrays(1.0, shares + np.log(POOL), np.log1p(history_sizes)[:, None]), -1)


def fit_calibration(
    method: str, ranked: Ranked, held_out: Lists, history_sizes: np.ndarray, team: Team, earlier: list[float] | None
) -> list[float]:
    """Platt scaling on validation lists. Each of a user's held-out bundles is equally likely to be next."""
    filled = ranked[0] != NOTHING
    inputs = _inputs(method, ranked[1], ranked[1], history_sizes)[filled]
    targets = (hits(ranked[0], held_out) / held_out.lengths[:, None])[filled]

    def derivatives(weights: np.ndarray) -> Derivatives:
        logits = inputs @ weights
        chances = expit(logits)
        loss = ((1 - targets) * logits - log_expit(logits)).sum()
        return loss, (chances - targets) @ inputs, inputs.T @ (inputs * (chances * (1 - chances))[:, None])

    if earlier:
        bias, slope, by_history = newton(derivatives, np.array(earlier), np.full(3, 30.0), team, np.array(earlier))
    else:
        bias, slope, by_history = newton(derivatives, np.array([-6.0, 0, 0]), np.array([0.01, 1, 1]), team)
    # Even where validation cannot tell, a higher score stays a higher probability.
    return [float(bias), max(float(slope), 0.01), float(by_history)]


def probabilities(
    method: str, weights: list[float], scores: np.ndarray, unfiltered: np.ndarray, history_sizes: np.ndarray
) -> np.ndarray:
    return expit(_inputs(method, scores, unfiltered, history_sizes) @ weights)
