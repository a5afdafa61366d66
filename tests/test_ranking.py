"""Metrics, CECF, the reranker's parts and the budget, each against brute force or a worked example."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import LinearConstraint, linprog, milp, minimize
from scipy.special import logsumexp

import hclbr_dist as api
from data_prep.dataset import Split
from hclbr_dist import Config, Recommender
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.evaluation import metrics
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.knapsack import within_budget
from hclbr_dist.ranking import simple, walks, words
from hclbr_dist.ranking.attributes import Grouping
from hclbr_dist.ranking.cecf import Cecf, purchases_by_group
from hclbr_dist.ranking.features import Candidates
from hclbr_dist.ranking.reranker import Examples, newton
from hclbr_dist.ranking.state import CandidatePool
from hclbr_dist.store.run import Run
from tests.helpers import edges, ids


def by_the_definition(ranked, held, k):
    gains = [1 / math.log2(place + 2) for place in range(k)]
    found = [bundle in held for bundle in ranked[:k]]
    return sum(found) / len(held), np.dot(found, gains) / sum(gains[: len(held)])


@given(st.permutations(range(60)), st.sets(st.integers(0, 59), min_size=1))
def test_metrics_follow_their_definitions(ranked, held):
    values = metrics.means(metrics.per_user(np.array([ranked], np.int32), CSR.of([sorted(held)])))
    for k in metrics.CUTOFFS:
        assert (values[f"recall@{k}"], values[f"ndcg@{k}"]) == pytest.approx(by_the_definition(ranked, held, k))


def test_baselines_match_brute_force(shop_source, tmp_path):
    shop = api.prepare(shop_source, tmp_path / "dataset", api.PrepareOptions(split="random"))
    api.train(shop.location, shop_run := tmp_path / "run", model="popularity")
    training, test, owned, contents = (
        {
            key: {b for _, b in group}
            for key, group in itertools.groupby(sorted(edges(shop, name, [split])), lambda pair: pair[0])
        }
        for name, split in (
            ("user_bundle", Split.TRAIN),
            ("user_bundle", Split.TEST),
            ("user_item", Split.TRAIN),
            ("bundle_item", Split.TRAIN),
        )
    )
    bundles = ids(shop, "bundle")
    buyers = {bundle: sum(bundle in own for own in training.values()) for bundle in bundles}
    scorers = {
        "popularity": lambda user, bundle: buyers[bundle] + 1,
        "item_overlap": lambda user, bundle: len(contents[bundle] & owned.get(user, set())) / len(contents[bundle]),
    }
    for name, score in scorers.items():
        results = []
        for user, held in test.items():
            ranked = sorted(
                (b for b in bundles if b not in training.get(user, ()) and score(user, b)),
                key=lambda b: -score(user, b),
            )
            results.append(by_the_definition(ranked + [None] * 20, held, 20))
        stored = api.evaluate(shop_run)["baselines"][name]
        assert (stored["recall@20"], stored["ndcg@20"]) == pytest.approx(np.mean(results, 0))


def worked_example(**settings):
    """Users 0-2 are one clique, 3 another and 4 a third. Products 0 and 1 are one group, 2 and 3 another."""
    baskets = CSR.of([[0], [0, 1], [0, 1, 2], [2, 3], [0, 3]])
    cliques, groups = np.array([0, 0, 0, 1, 2]), np.array([0, 0, 1, 1])
    purchases = purchases_by_group(baskets, cliques, groups, (3, 2))
    model = Cecf(baskets, cliques, groups, np.array([4.0, 2, 2, 2]), purchases, Config.of(settings))

    def probabilities(number, basket, clique):
        inside = model.inside(np.array([number]), CSR.of([basket]), np.array([clique]))
        return model.probability(inside, np.array([clique]), np.zeros(4, int), np.arange(4))

    return probabilities


def test_cecf_matches_a_worked_example():
    # Priorities are (5/6, 1/6), (0, 1) and (1/2, 1/2), so clique 0's cosines are 1/√26 and 6/√52.
    near, far = 6 / math.sqrt(52), 1 / math.sqrt(26)
    first_group = near / 2 / (near + far)
    outside = np.array([first_group * 2 / 3, first_group / 3, (1 - first_group) / 2, (1 - first_group) / 2])
    # User 0 shares one product with each of users 1 and 2, out of two and three.
    votes = np.array([1 / 2 + 1 / 3, 1 / 2 + 1 / 3, 1 / 3, 0])
    assert worked_example()(0, [0], 0) == pytest.approx(0.7 * votes / votes.sum() + 0.3 * outside)
    assert worked_example(cecf_theta=1, cecf_neighbours=1)(0, [0], 0) == pytest.approx([0.5, 0.5, 0, 0])
    # They agree on three and two of the four products.
    votes = np.array([3 / 4 + 2 / 4, 3 / 4 + 2 / 4, 2 / 4, 0])
    assert worked_example(cecf_theta=1, cecf_similarity="agreement")(0, [0], 0) == pytest.approx(votes / votes.sum())
    assert worked_example()(-1, [], 0) == pytest.approx(outside)
    assert worked_example()(-1, [3], 0) == pytest.approx(outside)


@pytest.mark.parametrize("kind", ["bundle", "item"])
def test_cecf_top_k_is_that_of_all_its_probabilities(shop_run, kind):
    state = Recommender.load(shop_run).state
    audience, model, count = state.known_users(np.arange(20)), state.cecf(kind), state.count(kind)
    audience.hidden = audience.bundles if kind == "bundle" else audience.items
    inside = model.inside(audience.numbers, audience.hidden, audience.cliques)
    every = model.probability(
        inside, audience.cliques, np.repeat(np.arange(20), count), np.tile(np.arange(count), 20)
    ).reshape(20, -1)
    assert every.sum(1) == pytest.approx(1, abs=1e-4)
    every[audience.hidden.pairs()] = -1
    np.testing.assert_allclose(simple.cecf(CandidatePool(state, kind=kind), audience, 30)[1], -np.sort(-every)[:, :30])


def test_groups_come_from_binned_columns_with_few_values():
    ages = [str(20 + number % 40) for number in range(199)] + ["unknown"]
    table = pa.table(
        {"number": range(200), "age": ages, "gender": ["F", "m"] * 100, "email": [f"{n}@x" for n in range(200)]}
    )
    grouping = Grouping.fit(SimpleNamespace(attribute_batches=lambda _: iter(table.to_batches())), "user", None)
    assert sorted(bins.column for bins in grouping.bins) == ["age", "gender"]
    groups = grouping.assign(pa.record_batch({"age": [21, 22, 59, None, None], "gender": ["f", "F", "f", "f", "x"]}))
    assert groups[0] == groups[1] != groups[2] and groups[3] < len(grouping) - 1 == groups[4]


def test_walk_signals_match_dense_products(shop_source, tmp_path):
    dataset = api.prepare(shop_source, tmp_path / "dataset", api.PrepareOptions(split="random"))
    api.train(dataset.location, tmp_path / "run", model="popularity")
    state = Recommender(Run.open(tmp_path / "run"), "evaluation").state
    bought, owned, contents = (
        np.zeros((len(lists.starts), state.count(kind)))
        for lists, kind in (
            (state.links.user_bundle, "bundle"),
            (state.links.user_item, "item"),
            (state.links.bundle_item, "item"),
        )
    )
    for matrix, lists in (
        (bought, state.links.user_bundle),
        (owned, state.links.user_item),
        (contents, state.links.bundle_item),
    ):
        matrix[lists.pairs()] = 1
    shared = (bought / np.log2(2 + bought.sum(0).clip(1))) @ bought.T
    np.fill_diagonal(shared, 0)
    users = np.flatnonzero(
        ((shared > 0).sum(1) < walks.NEIGHBOURS)
        & (shared[:, bought.sum(1) > 3 * walks.HOP_BUDGET / walks.NEIGHBOURS].sum(1) == 0)
        & shared.any(1)
        & owned.any(1)
    )[:25]
    sizes = bought.sum(1).clip(1)
    rarity = np.log((1 + len(contents)) / (1 + contents.sum(0))) + 1
    profile = owned * rarity / np.linalg.norm(owned * rarity, axis=1, keepdims=True).clip(1e-9)
    expected = {
        walks.BUNDLE_VOTES: (shared**2 / np.outer(sizes, sizes) / np.sqrt(sizes)) @ bought,
        walks.WALK: ((bought / sizes[:, None] / bought.sum(0).clip(1)) @ bought.T * (shared > 0) / sizes) @ bought,
        walks.KNN: (bought / np.sqrt(bought.sum(0).clip(1)))
        @ bought.T
        * (shared > 0)
        @ bought
        / np.sqrt(bought.sum(0).clip(1)),
        walks.SIGNALS.index("item_share"): owned @ contents.T / contents.sum(1),
        walks.SIGNALS.index("contents_share"): (bought @ contents > 0) @ contents.T / contents.sum(1),
        walks.OVERLAP: profile @ (contents * rarity).T / np.sqrt(contents.sum(1)),
    }
    everyone = np.tile(np.arange(len(contents), dtype=np.int32), (len(users), 1))
    audience = state.known_users(users)
    found, signals, _ = walks.walk(audience, state.links, state.popularity, np.ones(len(contents), bool), everyone)
    rows, places = np.nonzero(found >= 0)
    assert len(users) == 25 and len(rows) == (1 - bought[users]).sum()
    for signal, matrix in expected.items():
        np.testing.assert_allclose(
            signals[rows, places, signal], matrix[users[rows], found[rows, places]], rtol=1e-3, atol=1e-7
        )


def test_a_bundles_words_are_matched_by_their_cosine():
    rng = np.random.default_rng(0)
    own, contents, of_items, history = (rng.random(shape) < 0.3 for shape in ((9, 12), (9, 7), (7, 12), (4, 7)))
    tokens, parts, item_words, histories = (
        CSR.of(list(map(np.flatnonzero, m))) for m in (own, contents, of_items, history)
    )
    described = words.bundle_words(tokens, parts, item_words, weights := words.weights_of(tokens, item_words))
    found = words.matches(histories, item_words, CSR.of([range(9)] * 4), described, weights)
    rarity = np.log(17 / (1 + own.sum(0) + of_items.sum(0)))
    left, right = np.sqrt(history.astype(int) @ of_items) * rarity, (own | contents @ of_items) * rarity
    cosines = left @ right.T / np.outer(*(np.linalg.norm(side, axis=1) for side in (left, right))).clip(1e-9)
    np.testing.assert_allclose(found, cosines.ravel(), atol=1e-5)


def test_the_reranker_reaches_the_optimum_of_its_loss():
    rng = np.random.default_rng(0)
    features, gates = rng.standard_normal((600, 3)).astype(np.float32), rng.random((600, 3)).astype(np.float32)
    held = (features[:, 0] + rng.standard_normal(600)).reshape(60, 10).argmax(1)
    examples = Examples.of(Candidates(CSR.of([range(10)] * 60), features, [], gates, []), CSR.of(held[:, None]))

    def loss(weights):
        logits = np.einsum("ng,gf,nf->n", gates, weights.reshape(3, 3), features).reshape(60, 10)
        return (logsumexp(logits, 1) - logits[np.arange(60), held]).sum() + weights @ weights / 2

    assert newton(examples.derivatives, np.zeros(9), np.eye(9), ProcessGroup()) == pytest.approx(
        minimize(loss, np.zeros(9)).x, abs=2e-3
    )


@given(
    st.lists(st.tuples(st.integers(0, 100), st.integers(0, 3000)), max_size=11), st.integers(0, 6000), st.integers(1, 6)
)
def test_a_budget_picks_the_best_set_that_it_can_pay_for(candidates, budget, k):
    values, cents = np.array(candidates, float).reshape(-1, 2).T
    chosen = within_budget(values / 100, cents / 100, budget / 100, k)
    sets = (list(some) for size in range(k + 1) for some in itertools.combinations(range(len(values)), size))
    assert len(set(chosen)) == len(chosen) <= k and cents[chosen].sum() <= budget
    assert values[chosen].sum() == max(values[some].sum() for some in sets if cents[some].sum() <= budget)


@pytest.mark.parametrize(("k", "budget"), [(20, 500), (20, 1000), (60, 2500), (100, 2500)])
@pytest.mark.parametrize("surcharge", [-1, 0, 5])
def test_a_budget_is_within_a_hundredth_of_the_best_when_profit_follows_price(k, budget, surcharge):
    prices = np.round(40 * np.random.default_rng(k).lognormal(0, 0.5, 5 * k), 2)
    profits = 0.3 * prices + surcharge
    chosen = within_budget(profits, prices, budget, k)
    bound = -linprog(-profits, [prices, np.ones(len(prices))], [budget, k], bounds=(0, 1)).fun
    assert len(set(chosen)) == len(chosen) <= k and prices[chosen].sum() <= budget + 1e-9
    assert profits[chosen].sum() >= 0.99 * bound


def test_a_budget_that_a_few_dear_bundles_take_is_spent_as_well_with_room_for_many():
    prices = np.round(np.random.default_rng(2).lognormal(3, 1, 300), 2)
    limits = LinearConstraint([prices, np.ones(300)], ub=[500, 60])
    best = -milp(-(prices**1.5), constraints=limits, integrality=1, bounds=(0, 1)).fun
    assert (prices[within_budget(prices**1.5, prices, 500, 60)] ** 1.5).sum() >= 0.99 * best
