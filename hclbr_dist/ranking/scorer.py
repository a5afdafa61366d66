"""The one `rank`, for evaluation, bulk jobs and `Recommender`."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from hclbr_common.checksums import read_checked
from hclbr_common.errors import Damaged
from hclbr_common.tasks import in_threads
from hclbr_dist.ops.topk import NOTHING, Ranked, listed, top_k_of_lists, unranked
from hclbr_dist.ranking.audience import Audience
from hclbr_dist.ranking.calibration import probabilities
from hclbr_dist.ranking.features import RANKERS, Candidates, signal_of
from hclbr_dist.ranking.simple import METHODS, PARTIAL, SHORTLIST, searched_once
from hclbr_dist.ranking.state import CandidatePool, State
from hclbr_dist.store.migrations import with_named_weights
from hclbr_dist.store.run import SCORER, Run

USERS_AT_ONCE, USERS_PER_THREAD = 8192, 512


def in_parts[T](work: Callable[[np.ndarray], T], count: int) -> list[T]:
    """The work's result for each run of some users' rows, on as many threads as torch has."""
    parts = np.split(np.arange(count), range(USERS_PER_THREAD, count, USERS_PER_THREAD))
    return list(in_threads([partial(work, part) for part in parts], min(torch.get_num_threads(), len(parts))))


class Ranking(NamedTuple):
    products: np.ndarray
    scores: np.ndarray
    # The method that ranked for each user.
    methods: np.ndarray


@dataclass(frozen=True)
class Scorer:
    """What validation chose: a method for users with a history, with demographics alone, and with nothing."""

    method: str
    demographic_method: str
    cold_method: str
    # A row for each of the gates, and a column for each of the features.
    weights: list[list[float]] = field(default_factory=list)
    gates: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    calibrations: dict[str, list[float]] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Scorer":
        stored = with_named_weights(stored)
        return cls(**{entry.name: stored[entry.name] for entry in fields(cls)})

    @classmethod
    def of(cls, run: Run, state_name: str = "serving") -> "Scorer":
        """After a backtest, the one that serves has also learnt from the test window."""
        is_apart = state_name == "evaluation" and run.metrics().get("split", {}).get("is_backtest")
        file = (run.model_folder / state_name if is_apart else run.model_folder) / SCORER
        try:
            return cls.from_json(read_checked(file))
        except KeyError as error:
            raise Damaged(file) from error

    def weights_for(self, candidates: Candidates, missing: float = 0.0) -> np.ndarray:
        """The weights in the order of these candidates' gates and features, which another release may have changed."""
        padded = np.full((len(self.gates) + 1, len(self.features) + 1), missing, np.float32)
        padded[:-1, :-1] = self.weights or missing
        rows, columns = (
            [own.index(name) if name in own else -1 for name in wanted]
            for own, wanted in ((self.gates, candidates.gate_names), (self.features, candidates.feature_names))
        )
        return padded[np.ix_(rows, columns)]

    def with_weights(self, gates: list[str], weights: np.ndarray) -> "Scorer":
        rows = dict(zip(self.gates, self.weights, strict=True)) | dict(zip(gates, weights.tolist(), strict=True))
        return replace(self, gates=list(rows), weights=list(rows.values()))

    @property
    def signal_names(self) -> list[str]:
        """Everything that can add to a score."""
        with_history = map(signal_of, self.features) if self.method == "reranker" else [self.method]
        return list(dict.fromkeys([*with_history, self.demographic_method, self.cold_method]))

    def only(self, method: str) -> "Scorer":
        """One method for everyone: a baseline."""
        return replace(self, method=method, demographic_method=method, cold_method=method)

    def methods_for(self, state: State, audience: Audience) -> np.ndarray:
        uses_items = self.method != "embeddings" or bool(state.model and "user_item" in state.model.relations)
        has_history = (audience.bundles.lengths > 0) | (uses_items & (audience.items.lengths > 0))
        return np.select(
            [has_history, state.in_clique(audience)], [self.method, self.demographic_method], self.cold_method
        )

    def rank(self, pool: CandidatePool, audience: Audience, k: int) -> Ranking:
        (products, scores), methods = unranked(len(audience), k), self.methods_for(pool.state, audience)
        for method in set(methods.tolist()):
            users = np.flatnonzero(methods == method)
            for rows in np.split(users, range(USERS_AT_ONCE, len(users), USERS_AT_ONCE)):
                products[rows], scores[rows] = self._rank_by(method, pool, audience.take(rows), k)
        if self.method in PARTIAL and self.method != self.cold_method:
            self._fill(products, scores, pool, audience)
        return Ranking(products, scores, methods)

    def _rank_by(self, method: str, pool: CandidatePool, audience: Audience, k: int) -> Ranked:
        if method == "reranker":
            # The search has threads of its own.
            audience = searched_once(pool, audience, max(k, SHORTLIST))
        elif method == "embeddings":
            return METHODS[method](pool, audience, k)

        def ranked(rows: np.ndarray) -> Ranked:
            some = audience.take(rows)
            if method not in RANKERS:
                return METHODS[method](pool, some, k)
            candidates = RANKERS[method](pool, some, k)
            return top_k_of_lists(candidates.bundles, candidates.scores(self.weights_for(candidates)), k, some.hidden)

        products, scores = zip(*in_parts(ranked, len(audience)), strict=True)
        return np.concatenate(products), np.concatenate(scores)

    def _fill(self, products: np.ndarray, scores: np.ndarray, pool: CandidatePool, audience: Audience) -> None:
        """The cold method's bundles follow those that a partial method ranked, scored 0."""
        rest = replace(audience, hidden=audience.hidden.union(listed(products)))
        more, gaps = self._rank_by(self.cold_method, pool, rest, products.shape[1])[0], products == NOTHING
        products[gaps], scores[gaps] = more[gaps[:, ::-1]], 0

    def probabilities(
        self, ranking: Ranking, everything: CandidatePool, audience: Audience, filtered: bool
    ) -> np.ndarray:
        """Calibrated, and the same whatever was `filtered` out."""
        plain = replace(audience, hidden=everything.state.hidden(audience))
        unfiltered = self.rank(everything, plain, SHORTLIST).scores if filtered else ranking.scores
        chances = np.zeros(ranking.scores.shape)
        for method in set(ranking.methods.tolist()):
            rows = ranking.methods == method
            sizes = audience.bundles.lengths[rows]
            chances[rows] = probabilities(
                method, self.calibrations[method], ranking.scores[rows], unfiltered[rows], sizes
            )
        return np.where(ranking.products == NOTHING, 0, chances)
