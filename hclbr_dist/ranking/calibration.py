"""From a method's scores to the probability that a bundle is the user's next."""

import numpy as np
from scipy.special import expit, log_expit, logsumexp

from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.topk import NOTHING, Ranked, hits
from hclbr_dist.ranking.features import RANKERS
from hclbr_dist.ranking.reranker import Derivatives, newton
from hclbr_dist.ranking.simple import SHORTLIST


def _inputs(method: str, scores: np.ndarray, unfiltered: np.ndarray, history_sizes: np.ndarray) -> np.ndarray:
    """A score counts relative to the user's best, before any filter."""

    def logits(values: np.ndarray) -> np.ndarray:
        return np.maximum(values, -1e4) if method in ("embeddings", *RANKERS) else np.log(np.maximum(values, 1e-9))

    shares = logits(scores) - logsumexp(logits(unfiltered[:, :SHORTLIST]), axis=1, keepdims=True)
    return np.stack(np.broadcast_arrays(1.0, shares + np.log(SHORTLIST), np.log1p(history_sizes)[:, None]), -1)


def fit_calibration(
    method: str,
    ranked: Ranked,
    held_out: CSR,
    history_sizes: np.ndarray,
    group: ProcessGroup,
    earlier: list[float] | None,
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
        bias, gain, by_history = newton(derivatives, np.array(earlier), 30 * np.eye(3), group, np.array(earlier))
    else:
        bias, gain, by_history = newton(derivatives, np.array([-6.0, 0, 0]), np.diag([0.01, 1, 1]), group)
    # Even where validation cannot tell, a higher score stays a higher probability.
    return [float(bias), max(float(gain), 0.01), float(by_history)]


def probabilities(
    method: str, weights: list[float], scores: np.ndarray, unfiltered: np.ndarray, history_sizes: np.ndarray
) -> np.ndarray:
    return expit(_inputs(method, scores, unfiltered, history_sizes) @ weights)
