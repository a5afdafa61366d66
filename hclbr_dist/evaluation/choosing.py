"""Everything that validation pairs decide after training: the reranker's weights, and who is served how."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from data_prep.options import ENOUGH_USERS
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.evaluation import metrics
from hclbr_dist.evaluation.heldout import HeldOut
from hclbr_dist.evaluation.teaching import ENOUGH_COLD_USERS, Fit, Window, Windows
from hclbr_dist.ops.topk import Ranked, unranked
from hclbr_dist.ranking.audience import Audience
from hclbr_dist.ranking.calibration import fit_calibration
from hclbr_dist.ranking.scorer import Scorer
from hclbr_dist.ranking.simple import PARTIAL, SHORTLIST, searched_once
from hclbr_dist.ranking.state import State

# In standard errors. Several methods challenge, day after day, so it is wider than one test would need.
CLEAR_GAP = 2.5
WITHOUT = "reranker_without_embeddings"


def baseline_methods(state: State) -> list[str]:
    present = {
        "embeddings": state.config.has_embeddings,
        "popularity": True,
        "recent_popularity": "recent" in state.popularity,
        "item_overlap": True,
        "item_knn": True,
        "cecf": state.catalogue.has_demographics,
    }
    return [method for method, is_present in present.items() if is_present]


class Choice(NamedTuple):
    scorer: Scorer
    # Its cross-fitted validation lists, and the NDCG@20 behind each choice.
    lists: np.ndarray
    scores: dict[str, dict[str, float]]
    fit: Fit | None


class _Trial(Window):
    def __init__(self, state: State, validation: HeldOut, group: ProcessGroup) -> None:
        super().__init__(state, validation, group)
        self.audience = searched_once(self.pool, self.audience)
        self.ranked: dict[str, Ranked] = {}
        self.scores: dict[str, dict[str, float]] = {}

    def best(self, role: str, methods: list[str], users: np.ndarray, scorer: Scorer, incumbent: str) -> str:
        """The method that ranks best for some users. Ties go to the earlier one.

        An `incumbent` stays unless it is beaten by more than chance: a day may bring few validation users.
        """
        rows, column, values = np.flatnonzero(users), metrics.NAMES.index(metrics.DECIDING), {}
        for method in methods:
            own = metrics.per_user(self.rank(method, scorer)[0][rows], self.truth.take(rows))[:, column]
            values[method] = np.concatenate(self.group.all_gather(own))
        means = self.scores[role] = {method: float(v.sum()) / max(len(v), 1) for method, v in values.items()}
        best = max(means, key=means.__getitem__)
        if incumbent not in values:
            return best
        gaps = values[best] - values[incumbent]
        return (
            best if len(gaps) >= ENOUGH_USERS and gaps.mean() > CLEAR_GAP * gaps.std() / len(gaps) ** 0.5 else incumbent
        )

    def rank(self, method: str, scorer: Scorer) -> Ranked:
        if method not in self.ranked:
            alone = replace(scorer, method=method) if method in PARTIAL else scorer.only(method)
            self.ranked[method] = alone.rank(self.pool, self.audience, SHORTLIST)[:2]
        return self.ranked[method]

    def _apart(self, fit: Fit, ranker: str, audience: Audience) -> Ranked:
        """Rank for each user with weights that never saw their pairs."""
        products, scores = unranked(len(audience), SHORTLIST)
        for nth, scorer in enumerate(fit.apart):
            rows = np.flatnonzero(self.fold(nth) & (self.has_history | (ranker != "reranker")))
            products[rows], scores[rows], _ = scorer.only(ranker).rank(self.pool, audience.take(rows), SHORTLIST)
        return products, scores

    def cross_fit(self, fit: Fit) -> None:
        self.ranked |= {ranker: self._apart(fit, ranker, self.audience) for ranker in fit.certainty}

    def weigh_embeddings(self, fit: Fit, scorer: Scorer) -> None:
        """Score the reranker with neither their candidates nor their scores."""
        self.ranked[WITHOUT] = self._apart(fit, "reranker", replace(self.audience, vectors=None, nearest=None))
        self.best("embeddings", ["reranker", WITHOUT], self.has_history, scorer, "")


def choose(state: State, validation: HeldOut, windows: Windows, group: ProcessGroup, earlier: Scorer | None) -> Choice:
    """The reranker also learns from earlier `windows`, until it has enough users.

    A warm start departs from the `earlier` run's scorer only as far as its own validation pairs justify.
    """
    trial, config, earlier = _Trial(state, validation, group), state.config, earlier or Scorer("", "", "")
    own = "embeddings" if config.has_embeddings else config.model
    scorer = Scorer(own, "cecf_cliques" if own == "cecf" else "popularity", "popularity")
    warm, fit = trial.has_history, None
    if config.rerank and trial.count(warm):
        trial.cross_fit(fit := Fit(trial, windows, scorer, earlier))
        scorer = fit.scorer
    # A ranker that several windows have taught is not given up on the word of one small window.
    taught = list(fit.certainty) if fit and fit.earlier_windows else []
    if config.has_embeddings:
        # With too few validation users who lack a history, the cold paths are judged on everyone.
        cold = ~warm if trial.count(~warm) >= ENOUGH_COLD_USERS else np.ones_like(warm)
        trends = ["trend_ranker"] * bool(fit and "trend_ranker" in fit.certainty)
        popular, favoured = [m for m in baseline_methods(state) if "popularity" in m], "".join(taught[1:])
        cold_method = method = trial.best("nothing", popular + trends, cold, scorer, earlier.cold_method or favoured)
        if state.catalogue.has_demographics:
            methods = [cold_method, "cecf_cliques", "clique_popularity"]
            method = trial.best("demographics", methods, cold, scorer, earlier.demographic_method or favoured)
        scorer = replace(scorer, demographic_method=method, cold_method=cold_method)
    if fit:
        # A run without a reranker made no choice.
        incumbent = earlier.method if earlier.weights else "".join(taught[:1])
        methods = [*baseline_methods(state), "reranker"]
        scorer = replace(scorer, method=trial.best("history", methods, warm, scorer, incumbent))
        if config.has_embeddings and scorer.method == "reranker":
            trial.weigh_embeddings(fit, scorer)

    routes, (lists, _), calibrations = scorer.methods_for(state, trial.audience), unranked(len(warm), SHORTLIST), {}
    for method in dict.fromkeys((scorer.method, scorer.demographic_method, scorer.cold_method)):
        ranked, rows = trial.rank(method, scorer), np.flatnonzero(trial.fitted & (warm | (method != "reranker")))
        lists[routes == method] = ranked[0][routes == method]
        sizes = trial.audience.bundles.lengths[rows]
        calibrations[method] = fit_calibration(
            method,
            (ranked[0][rows], ranked[1][rows]),
            trial.truth.take(rows),
            sizes,
            group,
            earlier.calibrations.get(method),
        )
    return Choice(replace(scorer, calibrations=calibrations), lists, trial.scores, fit)
