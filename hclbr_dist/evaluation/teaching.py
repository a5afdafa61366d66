"""Fitting the rankers' weights: on validation, on earlier windows where that is small, and last on a backtest."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from hclbr_common.hashing import salt_for, uniform
from hclbr_common.sets import sorted_set
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.evaluation.heldout import HeldOut
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ranking.audience import Audience
from hclbr_dist.ranking.features import RANKERS
from hclbr_dist.ranking.reranker import FOLDS, Examples, Posterior, fit_reranker
from hclbr_dist.ranking.scorer import Scorer, in_parts
from hclbr_dist.ranking.simple import SHORTLIST, searched_once
from hclbr_dist.ranking.state import CandidatePool, State

MOST_USERS_FITTED = 6000
UNDESCRIBED_SHARE = 0.25
# Weights for bundles with no buyer, fitted on fewer of them than this, learn those few and can invert a ranking.
ENOUGH_LAUNCHES = 30
# Fewer users without a history than this cannot teach the trend ranker.
ENOUGH_COLD_USERS = 100
# States without embeddings, since those have trained on the pairs that are held out.
Windows = Iterator[tuple[State, HeldOut]]


class Window:
    """Held-out pairs, beside the state that ranks for them."""

    def __init__(self, state: State, held_out: HeldOut, group: ProcessGroup) -> None:
        self.pool, self.group = CandidatePool(state, held_out.offered, device=group.device), group
        self.audience: Audience = held_out.audience(state)
        self.truth: CSR = held_out.bundles
        self.users, self.is_sampled = held_out.scored, held_out.scored < held_out.population
        self.fitted = uniform(held_out.users, salt_for("fitting")) * held_out.scored < MOST_USERS_FITTED
        self.has_history = (self.audience.bundles.lengths > 0) | (self.audience.items.lengths > 0)

    def count(self, users: np.ndarray) -> int:
        return sum(self.group.all_gather(int(users.sum())))

    def fold(self, nth: int) -> np.ndarray:
        return self.audience.numbers % FOLDS == nth

    def examples(self, ranker: str, names: list[str], among: np.ndarray | bool = True) -> list[Examples]:
        rows = np.flatnonzero(self.fitted & among & (self.has_history == (ranker == "reranker")))
        audience, truth = self.audience.take(rows), self.truth.take(rows)
        # Some users' demographics are hidden, so that it also learns to rank for new users who give none.
        hide = uniform(audience.numbers, salt_for("hiding demographics")) < UNDESCRIBED_SHARE
        audience.cliques = np.where(hide, self.pool.state.no_clique, audience.cliques)
        audience = searched_once(self.pool, audience) if ranker == "reranker" else audience

        def of_part(part: np.ndarray) -> Examples:
            candidates = RANKERS[ranker](self.pool, audience.take(part), SHORTLIST)
            return Examples.of(candidates.with_features(names), truth.take(part))

        return in_parts(of_part, len(rows))

    def launches(self) -> set[int]:
        """The held-out bundles that nobody had."""
        bundles = self.truth.packed().values
        unsold = sorted_set(bundles[self.pool.state.popularity["bundle"][bundles] == 0])
        return set().union(*self.group.all_gather(unsold.tolist()))


class Fit:
    """The weights from all the windows, and for each fold of validation's users, those that never saw its pairs."""

    def __init__(self, validation: Window, windows: Windows, scorer: Scorer, earlier: Scorer) -> None:
        pool, group, nobody = validation.pool, validation.group, validation.audience.take(np.arange(0))
        layouts = {name: candidates(pool, nobody, SHORTLIST) for name, candidates in RANKERS.items()}
        names = layouts["reranker"].feature_names
        rankers = list(RANKERS) if pool.state.trends else ["reranker"]
        others: dict[str, list[Examples]] = {ranker: [] for ranker in rankers}
        launched, users, cold_users = validation.launches(), validation.users, validation.count(~validation.has_history)
        self.earlier_windows = 0
        while users < MOST_USERS_FITTED and not validation.is_sampled and (found := next(windows, None)):
            window = Window(*found, group)
            for ranker in rankers:
                others[ranker] += window.examples(ranker, names)
            launched, users = launched | window.launches(), users + window.users
            cold_users, self.earlier_windows = cold_users + window.count(~window.has_history), self.earlier_windows + 1

        self.scorer = replace(scorer, features=names)
        self.apart = [self.scorer] * FOLDS
        # For each ranker, its gates and the precision matrix of their weights.
        self.certainty: dict[str, dict[str, Any]] = {}
        for ranker in rankers[: 2 if cold_users >= ENOUGH_COLD_USERS or "no_history" in earlier.gates else 1]:
            layout = layouts[ranker].with_features(names)
            is_frozen = (np.array(gates := layout.gate_names) == "no_buyers") & (len(launched) < ENOUGH_LAUNCHES)
            folds = [validation.examples(ranker, names, validation.fold(nth)) for nth in range(FOLDS)]
            inherited = earlier.weights_for(layout, missing=np.nan)
            whole, apart = fit_reranker(folds, others.pop(ranker), group, inherited, is_frozen)
            self.scorer = self.scorer.with_weights(gates, whole.weights)
            self.apart = [own.with_weights(gates, weights) for own, weights in zip(self.apart, apart, strict=True)]
            self.certainty[ranker] = {"gates": gates, "precision": whole.precision.tolist()}


def with_newest(scorer: Scorer, certainty: dict[str, dict[str, Any]], test: Window) -> Scorer:
    """The scorer once it has also learnt from a test window, whose metrics are final."""
    for ranker, fitted in certainty.items():
        if ranker in (scorer.method, scorer.demographic_method, scorer.cold_method):
            weights = np.array([scorer.weights[scorer.gates.index(gate)] for gate in fitted["gates"]])
            prior, examples = Posterior(weights, np.array(fitted["precision"])), test.examples(ranker, scorer.features)
            scorer = scorer.with_weights(fitted["gates"], prior.fitted(examples, test.group))
    return scorer
