"""Scoring a scorer and its baselines on held-out pairs."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hclbr_common.sets import sorted_set
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.evaluation import metrics
from hclbr_dist.evaluation.choosing import baseline_methods
from hclbr_dist.evaluation.heldout import HeldOut
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.topk import hits
from hclbr_dist.ranking.audience import Audience
from hclbr_dist.ranking.scorer import Scorer
from hclbr_dist.ranking.simple import searched_once
from hclbr_dist.ranking.state import CandidatePool, State

SERVED = "served"
# Where each band starts: of a user's training bundles, and of a bundle's training users.
BANDS = (0, 1, 3, 10, 30, 100)
BAND_NAMES = ("0", "1-2", "3-9", "10-29", "30-99", "100+")


@dataclass
class Results:
    report: dict[str, Any]
    # For each method, a row for each scored user and a column for each metric.
    per_user: dict[str, np.ndarray]


def joined(values: np.ndarray, group: ProcessGroup) -> np.ndarray:
    return np.concatenate(group.all_gather(values))


def sampling(held_out: HeldOut, values: np.ndarray) -> dict[str, Any]:
    facts = {
        "users": held_out.scored,
        "of": held_out.population,
        "sampled": held_out.scored < held_out.population,
        "seen_pairs_left_out": held_out.left_out,
        "pairs_not_on_offer": held_out.not_offered,
    }
    return facts | ({"margin_95": metrics.margins(values)} if len(values) else {})


def _band(counts: np.ndarray) -> np.ndarray:
    return np.searchsorted(BANDS, counts, "right") - 1


def evaluate_on(
    state: State, scorer: Scorer, audience: Audience, truth: CSR, offered: np.ndarray | None, group: ProcessGroup
) -> Results:
    pool = CandidatePool(state, offered, device=group.device)
    searched = searched_once(pool, audience)
    ranked = {m: scorer.only(m).rank(pool, searched, metrics.DEPTH).products for m in baseline_methods(state)}
    served = ranked[SERVED] = scorer.rank(pool, searched, metrics.DEPTH).products
    per_user = {method: joined(metrics.per_user(lists, truth), group) for method, lists in ranked.items()}

    def among(users: np.ndarray) -> dict[str, Any]:
        means = {method: metrics.means(values[users]) for method, values in per_user.items()}
        return {"users": int(users.sum()), "test": means.pop(SERVED), "baselines": means}

    bundles, items = joined(audience.bundles.lengths, group), joined(audience.items.lengths, group)
    groups = {"with_bundles": bundles > 0, "items_only": (bundles == 0) & (items > 0), "nothing": bundles + items == 0}
    everyone = among(np.ones(len(bundles), bool))
    report = {
        "test": everyone["test"],
        "baselines": everyone["baselines"],
        "groups": {name: among(users) for name, users in groups.items() if users.any()},
        "by_user_activity": {
            BAND_NAMES[band]: {"users": int((users := _band(bundles) == band).sum())}
            | metrics.means(per_user[SERVED][users])
            for band in np.unique(_band(bundles))
        },
        "by_bundle_popularity": _by_popularity(state, served[:, :20], truth, group),
        "coverage@20": np.count_nonzero(sorted_set(joined(sorted_set(served[:, :20].ravel()), group)) >= 0)
        / state.count("bundle"),
        "cold_bundles": _among_cold_bundles(pool, scorer, audience, truth, group),
    }
    return Results(report, per_user)


def _by_popularity(state: State, top: np.ndarray, truth: CSR, group: ProcessGroup) -> dict[str, dict[str, float]]:
    """The share of held-out pairs that are in the top 20, by how many users the bundle had."""
    held, found = (
        group.all_reduce(np.bincount(_band(state.popularity["bundle"][bundles]), minlength=len(BANDS)))
        for bundles in (truth.packed().values, top[hits(top, truth)])
    )
    return {
        BAND_NAMES[band]: {"pairs": int(held[band]), "found@20": found[band] / held[band]}
        for band in np.flatnonzero(held)
    }


def _among_cold_bundles(
    pool: CandidatePool, scorer: Scorer, audience: Audience, truth: CSR, group: ProcessGroup
) -> dict[str, float]:
    """Metrics when only bundles with no training pair are ranked, and only they count."""
    state = pool.state
    truth = truth.among(cold := pool.allowed & (state.popularity["bundle"] == 0))
    rows = np.flatnonzero(truth.lengths)
    ranked = scorer.rank(CandidatePool(state, cold, device=group.device), audience.take(rows), metrics.DEPTH).products
    return metrics.means(joined(metrics.per_user(ranked, truth.take(rows)), group))


def with_repeats(state: State, scorer: Scorer, purchases: HeldOut, group: ProcessGroup) -> dict[str, Any]:
    """Against all of a window's purchases, first or not: the usual lists, and those of `allow_repeats`."""
    pool, audience = CandidatePool(state, purchases.offered, device=group.device), purchases.audience(state)
    truth, allowing = purchases.bundles, replace(audience, hidden=state.hidden(audience, allow_repeats=True))
    usual, repeating = (scorer.rank(pool, own, metrics.DEPTH).products for own in (audience, allowing))
    repeats = truth.without(truth.without(audience.bundles))
    rows, counts = np.flatnonzero(repeats.lengths), np.array([len(repeats.values), len(truth.values)])
    again, bought = group.all_reduce(counts)
    return {
        "users": purchases.scored,
        "repeat_share": float(again / max(bought, 1)),
        "default": metrics.means(joined(metrics.per_user(usual, truth), group)),
        "allow_repeats": metrics.means(joined(metrics.per_user(repeating, truth), group)),
        "repeats_alone": metrics.means(joined(metrics.per_user(repeating[rows], repeats.take(rows)), group)),
    }


def identity(fingerprint: str, pairs: np.ndarray) -> str:
    """Equal for two runs exactly when they were scored on the same pairs."""
    return hashlib.sha256(fingerprint.encode() + pairs.tobytes()).hexdigest()[:16]
