"""Everything that validation pairs decide after training: the reranker's weights, and who is served how."""

from dataclasses import replace

import numpy as np

from data_prep.options import ENOUGH_USERS
from hclbr_common.hashing import salt_for, uniform
from hclbr_common.sets import sorted_set
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.evaluation import metrics
from hclbr_dist.evaluation.heldout import HeldOut
from hclbr_dist.ops.topk import Ranked, unranked
from hclbr_dist.ranking.calibration import fit_calibration
from hclbr_dist.ranking.features import candidates_for
from hclbr_dist.ranking.reranker import FOLDS, Examples, fit_reranker
from hclbr_dist.ranking.scorer import Scorer
from hclbr_dist.ranking.simple import SHORTLIST, searched_once
from hclbr_dist.ranking.state import CandidatePool, State

MOST_USERS_FITTED, USERS_PER_PART = 6000, 256
UNDESCRIBED_SHARE = 0.25
# With fewer validation users who lack a history, the cold paths are judged on everyone.
ENOUGH_COLD_USERS = 100
# Weights for bundles with no buyer, fitted on fewer of them than this, learn those few and can invert a ranking.
ENOUGH_LAUNCHES = 30
# In standard errors. Several methods challenge, day after day, so it is wider than one test would need.
CLEAR_GAP = 2.5


def baseline_methods(state: State) -> list[str]:
    present = {
        "embeddings": state.config.has_embeddings,
        "popularity": True,
        "recent_popularity": "recent" in state.popularity,
        "item_overlap": True,
        "cecf": state.catalogue.has_demographics,
    }
    return [method for method, is_present in present.items() if is_present]


class _Trial:
    def __init__(self, state: State, validation: HeldOut, group: ProcessGroup) -> None:
        self.pool, self.group = CandidatePool(state, device=group.device), group
        self.audience, self.truth = searched_once(self.pool, validation.audience(state)), validation.bundles
        self.fitted = uniform(validation.users, salt_for("fitting")) * validation.scored < MOST_USERS_FITTED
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
            alone = replace(scorer, method=method) if method == "item_overlap" else scorer.only(method)
            self.ranked[method] = alone.rank(self.pool, self.audience, SHORTLIST)[:2]
        return self.ranked[method]

    def cross_fit(self, warm: np.ndarray, scorer: Scorer, earlier: Scorer) -> Scorer:
        """Fit the reranker, and rank for each user with weights that never saw their pairs."""
        folds = [np.flatnonzero(warm & (self.audience.numbers % FOLDS == fold)) for fold in range(FOLDS)]
        layout = candidates_for(self.pool, self.audience.take(np.arange(0)), SHORTLIST)
        scorer = replace(scorer, gates=layout.gate_names, features=layout.feature_names)
        # Some users' demographics are hidden, so that it also learns to rank for new users who give none.
        hide = uniform(self.audience.numbers, salt_for("hiding demographics")) < UNDESCRIBED_SHARE
        taught = replace(self.audience, cliques=np.where(hide, self.pool.state.no_clique, self.audience.cliques))
        examples = []
        for fold in folds:
            rows = fold[self.fitted[fold]]
            parts = np.split(rows, range(USERS_PER_PART, len(rows), USERS_PER_PART))
            examples.append(
                [
                    Examples.of(candidates_for(self.pool, taught.take(part), SHORTLIST), self.truth.take(part))
                    for part in parts
                ]
            )
        held_out = self.truth.packed().values
        launched = self.group.all_gather(sorted_set(held_out[self.pool.state.popularity["bundle"][held_out] == 0]))
        is_frozen = (np.array(layout.gate_names) == "no_buyers") & (len(set().union(*launched)) < ENOUGH_LAUNCHES)
        whole, apart = fit_reranker(examples, self.group, earlier.weights_for(layout, missing=np.nan), is_frozen)
        del examples
        products, scores = self.ranked["reranker"] = unranked(len(self.audience), SHORTLIST)
        for rows, weights in zip(folds, apart, strict=True):
            held_apart = replace(scorer.only("reranker"), weights=weights.tolist())
            products[rows], scores[rows], _ = held_apart.rank(self.pool, self.audience.take(rows), SHORTLIST)
        return replace(scorer, weights=whole.tolist())


def choose(
    state: State, validation: HeldOut, group: ProcessGroup, earlier: Scorer | None = None
) -> tuple[Scorer, np.ndarray, dict[str, dict[str, float]]]:
    """The scorer, its cross-fitted validation lists, and the NDCG@20 behind each choice.

    A warm start departs from the `earlier` run's scorer only as far as its own validation pairs justify.
    """
    trial, config, earlier = _Trial(state, validation, group), state.config, earlier or Scorer("", "", "")
    own = "embeddings" if config.has_embeddings else config.model
    scorer = Scorer(own, "cecf_cliques" if own == "cecf" else "popularity", "popularity")
    warm = (trial.audience.bundles.lengths > 0) | (trial.audience.items.lengths > 0)
    if config.has_embeddings:
        cold = ~warm if sum(group.all_gather(int((~warm).sum()))) >= ENOUGH_COLD_USERS else np.ones_like(warm)
        popular = [method for method in baseline_methods(state) if "popularity" in method]
        cold_method = demographic_method = trial.best("nothing", popular, cold, scorer, earlier.cold_method)
        if state.catalogue.has_demographics:
            demographic_method = trial.best(
                "demographics",
                [cold_method, "cecf_cliques", "clique_popularity"],
                cold,
                scorer,
                earlier.demographic_method,
            )
        scorer = Scorer(own, demographic_method, cold_method)
    if config.rerank and any(group.all_gather(bool(warm.any()))):
        scorer = trial.cross_fit(warm, scorer, earlier)
        # A run without a reranker made no choice.
        incumbent = earlier.method if earlier.weights else ""
        scorer = replace(
            scorer, method=trial.best("history", [*baseline_methods(state), "reranker"], warm, scorer, incumbent)
        )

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
    return replace(scorer, calibrations=calibrations), lists, trial.scores
