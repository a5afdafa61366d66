"""Recall and NDCG under full ranking, user by user."""

import numpy as np

from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.topk import hits

CUTOFFS = (5, 10, 20, 40)
DEPTH = max(CUTOFFS)
NAMES = tuple(f"{metric}@{k}" for metric in ("recall", "ndcg") for k in CUTOFFS)
DECIDING = "ndcg@20"
_DISCOUNTS = 1 / np.log2(np.arange(DEPTH) + 2)


def per_user(ranked: np.ndarray, held_out: CSR) -> np.ndarray:
    """A row for each user, who must have something held out, and a column for each of NAMES."""
    found, sizes, last = hits(ranked[:, :DEPTH], held_out), held_out.lengths[:, None], np.array(CUTOFFS) - 1
    ideal = _DISCOUNTS.cumsum()[np.minimum(last, sizes - 1)]
    return np.hstack([found.cumsum(1)[:, last] / sizes, (found * _DISCOUNTS).cumsum(1)[:, last] / ideal])


def means(values: np.ndarray) -> dict[str, float]:
    return dict(zip(NAMES, values.mean(0).tolist(), strict=True)) if len(values) else {}


def margins(values: np.ndarray) -> dict[str, float]:
    """Half the width of each mean's 95% confidence interval."""
    return dict(zip(NAMES, (1.96 * values.std(0) / np.sqrt(max(len(values) - 1, 1))).tolist(), strict=True))


def paired_interval(differences: np.ndarray, draws: int = 1000) -> tuple[float, float]:
    """The 95% bootstrap interval for the mean of per-user differences."""
    rng = np.random.default_rng(0)
    resampled = [differences[rng.integers(len(differences), size=len(differences))].mean() for _ in range(draws)]
    low, high = np.quantile(resampled, [0.025, 0.975])
    return float(low), float(high)
