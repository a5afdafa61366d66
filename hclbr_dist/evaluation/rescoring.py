"""Scoring finished runs again: on their own dataset, or as the live model on newer data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from data_prep.dataset import BACKTEST, KINDS, TESTING, TRAINING, VALIDATING, Dataset, ends
from data_prep.generations import held_dataset
from data_prep.idmap import UNKNOWN
from hclbr_common.errors import InputError
from hclbr_common.progress import say
from hclbr_common.sets import among, marks
from hclbr_common.storage import PathLike
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.evaluation.heldout import HeldOut, Seen
from hclbr_dist.evaluation.scoring import SERVED, Results, evaluate_on, identity, sampling
from hclbr_dist.evaluation.seen import Inherited, SeenPairs
from hclbr_dist.graph.shards import read_csr
from hclbr_dist.models.content import attributes_of
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.topk import NOTHING, hits
from hclbr_dist.ranking.audience import Audience
from hclbr_dist.ranking.scorer import Scorer
from hclbr_dist.ranking.simple import SHORTLIST
from hclbr_dist.ranking.state import CandidatePool, State
from hclbr_dist.ranking.strategy import choose_offer
from hclbr_dist.store.arrays import Arrays
from hclbr_dist.store.run import RESULTS, Run

MOSTLY_NEW = 0.5
BETAS = (0.0, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0)


def stored_results(run: Run) -> Results:
    return Results(run.metrics(), {SERVED: Arrays(run.model_folder / RESULTS).whole(SERVED)})


def evaluate(run: PathLike, dataset: PathLike | None = None, profit_curve: bool = False) -> dict[str, Any]:
    """A run's metrics: those that it stored, or those on a dataset's test pairs that it has never seen."""
    finished = Run.open(run)
    if dataset is None:
        report = finished.metrics()
    else:
        with held_dataset(dataset) as data:
            report = score_together([finished], data)[0].report
    return report | ({"profit_curve": _profit_curve(finished)} if profit_curve else {})


def score_together(runs: Sequence[Run], dataset: Dataset) -> list[Results]:
    """Every run on the same pairs: the dataset's test pairs, less any that one of them has trained on.

    A run of this very dataset is scored in its evaluation state, and any other as it serves.
    """
    own = [run for run in runs if run.fingerprint == dataset.fingerprint]
    seen: list[Seen] = [
        Inherited(run.model_folder, dataset.counts) if run in own else SeenPairs(run, dataset) for run in runs
    ]
    most = min(run.config.test_users or 1 for run in runs)
    test = HeldOut.read(dataset, TESTING, most, ProcessGroup(), seen)
    for run in own:
        # It has vectors only for the users that it scored.
        test = test.within(Arrays(run.model_folder / RESULTS).whole("pairs"))
    if not test.scored:
        raise InputError(f"{dataset.location} has no test pair that these runs have not trained on. Bring newer data.")
    results = []
    for run in runs:
        state = State(run.model_folder, name := "evaluation" if run in own else "serving", run.config)
        state, audience, truth, offered = (
            (state, test.audience(state), test.bundles, test.offered)
            if run in own
            else _translated(run, state, dataset, test)
        )
        result = evaluate_on(state, Scorer.of(run, name), audience, truth, offered, ProcessGroup())
        result.report |= {
            "users": {"test": sampling(test, result.per_user[SERVED])},
            "test_set": identity(dataset.fingerprint, test.pairs()),
        }
        results.append(result)
    return results


def head_start(run: Run, rival: Run, dataset: Dataset) -> float:
    """The share that a run of other data has trained on, of the first pairs that this dataset's `rival` has not."""
    if dataset.cuts:
        pairs = Arrays(rival.model_folder / RESULTS).whole("pairs")
    else:
        pairs = HeldOut.read(dataset, VALIDATING, run.config.validation_users or 1, ProcessGroup()).pairs()
    users, rows = np.unique(pairs >> 32, return_inverse=True)
    is_seen = among(rows << 32 | pairs & 0xFFFFFFFF, SeenPairs(run, dataset)(users).keys())
    return float(is_seen.mean()) if len(pairs) else 0.0


def _translated(
    run: Run, state: State, dataset: Dataset, test: HeldOut
) -> tuple[State, Audience, CSR, np.ndarray | None]:
    """The test in a run's own numbers. What is new to it comes in as it would when serving."""
    catalogue = state.catalogue
    wanted = {"user": test.users} | {kind: np.arange(dataset.counts[kind]) for kind in KINDS[1:]}
    theirs = {kind: catalogue.ids[kind].numbers_from(dataset.id_map(kind), numbers) for kind, numbers in wanted.items()}

    new_shares = {kind: float(np.mean(numbers == UNKNOWN)) for kind, numbers in theirs.items() if len(numbers)}
    if new_shares["bundle"] > MOSTLY_NEW:
        listed = ", ".join(f"{share:.0%} of the {kind}s" for kind, share in new_shares.items())
        say(f"{listed} in {dataset.location} are new to {run.location}. Is it the same catalogue?")

    def training(relation: str, sources: np.ndarray) -> CSR:
        return read_csr(dataset, relation, sources, BACKTEST if dataset.cuts else TRAINING).renumbered(
            theirs[ends(relation)[1]]
        )

    if (theirs["bundle"] == UNKNOWN).any():
        # Only the content encoder can say anything of a new item.
        is_encoded = bool(state.model and state.model.encoder)
        added = {
            kind: np.flatnonzero((theirs[kind] == UNKNOWN) & (is_encoded or kind == "bundle")) for kind in KINDS[1:]
        }
        for kind, numbers in added.items():
            theirs[kind][numbers] = state.count(kind) + np.arange(len(numbers))
        attributes = {kind: attributes_of(dataset, kind, numbers) for kind, numbers in added.items()}
        wider = catalogue.with_unnamed({kind: len(numbers) for kind, numbers in added.items()})
        state = state.with_products(training("bundle_item", added["bundle"]), attributes, wider)
    # A known user is ranked from what the run knew, and a new one from their history here.
    histories = [training(relation, test.users) for relation in ("user_bundle", "user_item")]
    bundles, items = (own.only(theirs["user"] == UNKNOWN) for own in histories)
    audience = state.with_events(state.known_users(theirs["user"]), bundles, items)
    hidden = audience.hidden.union(histories[0]).union(training("disliked_user_bundle", test.users))
    hidden = hidden.union(test.leaked.renumbered(theirs["bundle"]))
    offered = None if test.offered is None else marks(theirs["bundle"][test.offered], state.count("bundle"))
    return state, replace(audience, hidden=hidden), test.bundles.renumbered(theirs["bundle"]), offered


def _profit_curve(run: Run) -> list[dict[str, float]]:
    """As β moves: Recall@20, and the profit that a user's next purchase is expected to bring from the list."""
    state, scorer = State(run.model_folder, "evaluation", run.config), Scorer.of(run, "evaluation")
    profits = state.catalogue.needed("profit", "--profit-curve")
    pairs = (stored := Arrays(run.model_folder / RESULTS)).whole("pairs")
    if not len(pairs):
        raise InputError(f"--profit-curve needs test pairs, and {run.location} had none.")
    users, rows = np.unique(pairs >> 32, return_inverse=True)
    truth = CSR.from_keys(rows << 32 | pairs & 0xFFFFFFFF, len(users))
    test = HeldOut(users, truth, Inherited(run.model_folder, state.catalogue.counts)(users), len(users), len(users))
    audience, pool = (
        test.audience(state),
        CandidatePool(state, stored.whole("offered") > 0 if "offered" in stored else None),
    )
    ranking = scorer.rank(pool, audience, SHORTLIST)
    chances, curve = scorer.probabilities(ranking, pool, audience, filtered=False), []
    for beta in BETAS:
        places = choose_offer(ranking.products, chances, profits, None, 20, beta).places
        offered = np.where(places == NOTHING, NOTHING, np.take_along_axis(ranking.products, places, 1))
        gains = np.nan_to_num(profits[offered]) * (offered != NOTHING)
        bought = hits(offered, truth) / truth.lengths[:, None]
        curve.append(
            {
                "beta": beta,
                "recall@20": float(bought.sum(1).mean()),
                "expected_profit": float((np.take_along_axis(chances, places, 1) * gains).sum(1).mean()),
                "test_profit": float((bought * gains).sum(1).mean()),
            }
        )
    return curve
