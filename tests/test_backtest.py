"""A split in time foretells what shipping does, and the event logs behind it."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import hclbr_dist as api
from benchmarks.peers import Task
from data_prep import splits
from data_prep.dataset import BACKTEST, SERVING, TESTING, TRAINING, VALIDATING
from hclbr_dist import InputError, Recommender
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.evaluation import windows
from hclbr_dist.ranking import history
from hclbr_dist.ranking.state import State
from hclbr_dist.store.run import Run
from hclbr_dist.text import describe_metrics
from tests.helpers import QUICK, edges, grid_shop, ids, prepared

START, DAY = pd.Timestamp("2024-01-01"), pd.Timedelta(days=1)
VALIDATION, CUT, END = (START + days * DAY for days in (140, 160, 180))
SETTINGS = QUICK | {"rerank": True}


def random_events(seed, kind, count, first_day=0):
    """Users have one of five tastes, buy some things again, and view, return and dislike others."""
    rng = np.random.default_rng(seed)
    users = rng.integers(300, size=count)
    products = (users + (rng.random(count) < 0.2)) % 5 + 5 * (20 * rng.random(count) ** 2).astype(int)
    when = START + pd.to_timedelta(rng.integers(first_day * 86_400, 200 * 86_400, count), "s")
    words = rng.choice(["purchase", "view", "return", "dislike"], count, p=[0.75, 0.1, 0.14, 0.01])
    return pd.DataFrame({"user_id": users, f"{kind}_id": products, "timestamp": when, "event": words})


@pytest.fixture(scope="module")
def tables():
    numbers = np.arange(100)
    withdrawn = pd.Series(START + np.where(numbers < 4, 150, 999) * DAY)
    return {
        "user_bundle": random_events(0, "bundle", 4000),
        "user_item": random_events(1, "item", 2000),
        "bundle_item": pd.DataFrame({"bundle_id": [*numbers] * 2, "item_id": [*numbers, *(numbers + 35) % 100]}),
        "users": pd.DataFrame({"user_id": np.arange(300), "region": np.arange(300) % 3}),
        "bundles": pd.DataFrame(
            {"bundle_id": numbers, "title": [f"kit {n % 5}" for n in numbers], "available_to": withdrawn}
        ),
    }


def backtest(tables, folder):
    dataset = api.prepare(tables, folder / "dataset", api.PrepareOptions(test_from=CUT, horizon="20d"))
    api.train(dataset.location, folder / "run", **SETTINGS)
    return dataset, Run.open(folder / "run")


@pytest.fixture(scope="module")
def original(tables, tmp_path_factory):
    return backtest(tables, tmp_path_factory.mktemp("backtest"))


def before(tables, cut):
    return {name: rows[rows["timestamp"] < cut] if "timestamp" in rows else rows for name, rows in tables.items()}


def scored_users(run):
    numbers = State(run.model_folder, "evaluation", run.config)._snapshot.arrays.whole("users_with_vectors")
    return Recommender(run).catalogue.ids_of("user", numbers).to_pylist()


def scored_lists(run, users):
    return Recommender(run, "evaluation").recommend(users, at=CUT)


def test_nothing_after_the_cut_changes_a_scored_list(tables, original, tmp_path):
    changed = before(tables, CUT)
    for seed, kind in enumerate(("bundle", "item"), 5):
        changed[f"user_{kind}"] = pd.concat([changed[f"user_{kind}"], random_events(seed, kind, 1500, first_day=160)])
    (_, run), (_, other) = original, backtest(changed, tmp_path)
    users = sorted(set(scored_users(run)) & set(scored_users(other)))
    assert len(users) > 100 and run.metrics()["test"] != other.metrics()["test"]
    assert scored_lists(run, users) == scored_lists(other, users)
    assert run.metrics()["earlier_windows"] == 8 and len(run.metrics()["refit"]["tried"]) == 4


def test_the_scored_lists_are_those_that_the_rows_before_the_cut_would_serve(tables, original, tmp_path):
    options = api.PrepareOptions(validation_from=VALIDATION, test_share=0)
    api.train(api.prepare(before(tables, CUT), tmp_path / "dataset", options).location, tmp_path / "run", **SETTINGS)
    users = scored_users(run := original[1])
    assert Recommender.load(tmp_path / "run").recommend(users, at=CUT) == scored_lists(run, users)
    assert Recommender(run).scorer.weights != Recommender(run, "evaluation").scorer.weights


def test_the_report_scores_what_was_on_offer_within_the_horizon_and_repeats_apart(tables, tmp_path):
    sales = tables["user_bundle"].query("event == 'purchase'")
    _, run = backtest(tables | {"user_bundle": sales}, tmp_path)
    sales, report = sales.sort_values("timestamp"), run.metrics()
    for rows, options, stored in (
        (sales.drop_duplicates(["user_id", "bundle_id"]), {}, report["test"]),
        (sales, {"allow_repeats": True}, report["with_repeats"]["allow_repeats"]),
    ):
        window = rows[rows["timestamp"].between(CUT, END, "left") & (rows["bundle_id"] >= 4)]
        truth = window.groupby("user_id")["bundle_id"].agg(set).to_dict()
        lists = Recommender(run, "evaluation").recommend(list(truth), at=CUT, **options).to_pandas()
        found = Task(rows, rows, truth, []).score(lists.groupby("user_id")["bundle_id"].agg(list).to_dict())
        assert (stored["recall@20"], stored["ndcg@20"]) == pytest.approx(found)
    assert report["users"]["test"]["pairs_not_on_offer"] > 0
    assert "Split: time, with validation from 2024-05-20" in describe_metrics(report)


@pytest.mark.parametrize("kind", ["bundle", "item"])
def test_each_state_has_the_graph_that_a_log_ending_there_gives(tables, original, kind, tmp_path):
    for cut, state in ((VALIDATION, TRAINING), (CUT, BACKTEST)):
        shorter = api.prepare(before(tables, cut), tmp_path / str(len(state) + cut.day))
        for relation in (f"user_{kind}", f"{kind}_user"):
            assert edges(original[0], relation, state).keys() == edges(shorter, relation, SERVING).keys()


def test_another_cut_is_what_prepare_would_give(tables, tmp_path):
    sales = {name: rows.query("event == 'purchase'") if "event" in rows else rows for name, rows in tables.items()}
    dataset = api.prepare(sales, tmp_path / "dataset", api.PrepareOptions(test_from=CUT, horizon="20d"))
    _, recut, *_ = windows.earlier_windows(dataset, ProcessGroup())
    start, end = (pd.Timestamp(cut, unit="us") for cut in recut.cuts[:2])
    direct = api.prepare(sales, tmp_path / "direct", api.PrepareOptions(validation_from=start, test_from=end))
    for relation in ("user_bundle", "bundle_user", "user_item", "item_user"):
        for state in (TRAINING, VALIDATING):
            assert edges(recut, relation, state).keys() == edges(direct, relation, state).keys()


def test_trends_and_histories_follow_the_log(tables, tmp_path):
    log = tables["user_item"].query("event in ('purchase', 'view')")
    dataset = api.prepare(tables | {"user_item": log}, tmp_path / "dataset", api.PrepareOptions(partitions=3))
    api.train(dataset.location, tmp_path / "run", model="popularity")
    state, users, items = Recommender.load(tmp_path / "run").state, ids(dataset, "user"), ids(dataset, "item")
    log = log.astype({"user_id": str, "item_id": str}).assign(bought=log["event"] == "purchase")
    log = log.assign(age=(log["timestamp"].max() - log["timestamp"]) / DAY)
    trend = (0.5 ** (log["age"] / 30) * log["bought"]).groupby(log["item_id"]).sum()
    np.testing.assert_allclose(state.trends["item"][:, 2], trend.reindex(items, fill_value=0), rtol=0.03)

    audience = state.known_users(np.arange(300))
    pairs = [(users[user], items[item]) for user, item in zip(*audience.items.pairs(), strict=True)]
    expected = log.groupby(["user_id", "item_id"]).agg({"age": "min", "bought": "sum"}).loc[pairs]
    meanings = history.MEANINGS[audience.marks["item"].packed().values]
    np.testing.assert_allclose(meanings[:, history.MONTHS], 0.5 ** (expected["age"] / 45), atol=0.03)
    np.testing.assert_allclose(np.exp(meanings[:, history.REPEATS]), expected["bought"].clip(lower=1), rtol=1e-5)
    assert meanings[:, history.ONLY_VIEWED].tolist() == (expected["bought"] == 0).tolist()


def test_a_bundle_that_was_viewed_is_recommended_where_views_lead_to_purchases(tables, tmp_path):
    sales = random_events(3, "bundle", 2500).assign(event="purchase")
    looks = pd.DataFrame({"user_id": range(50), "bundle_id": range(99, 49, -1), "timestamp": START + 200 * DAY})
    views = pd.concat([sales.assign(timestamp=sales["timestamp"] - 12 * DAY), looks]).assign(event="view")
    dataset = api.prepare(tables | {"user_bundle": pd.concat([sales, views])}, tmp_path / "dataset")
    api.train(dataset.location, tmp_path / "run", model="popularity", rerank=True)
    rows = Recommender.load(tmp_path / "run").recommend(range(50), k=5, explain=True, ignore_availability=True)
    found = rows.to_pandas().merge(looks)["from_viewed"].to_numpy()
    assert len(found) > 35 and found.min() > 0
    # At random, a held-out purchase could not take its view along.
    options = api.PrepareOptions(split="random")
    shuffled = api.prepare(tables | {"user_bundle": pd.concat([sales, views])}, tmp_path / "shuffled", options)
    assert "views" in dataset.event_facts("user_bundle").keys() - shuffled.event_facts("user_bundle").keys()


@pytest.mark.parametrize("unit", ["s", "D"])
def test_a_days_retraining_finds_where_the_earlier_data_ended(tables, tmp_path, unit):
    sales = tables["user_bundle"].query("event == 'purchase'")
    tables = tables | {"user_bundle": sales.assign(timestamp=sales["timestamp"].dt.floor(unit))}
    end = START + (199 if unit == "D" else 194) * DAY
    api.train(api.prepare(before(tables, end), tmp_path / "old").location, live := tmp_path / "live", **QUICK)
    dataset = api.prepare(tables, tmp_path / "new")
    report = api.train(dataset.location, tmp_path / "run", **QUICK, init_from=live)
    assert end <= pd.Timestamp(report["split"]["validation_from"]) < end + DAY
    assert all(users["users"] and not users["seen_pairs_left_out"] for users in report["users"].values())
    comparison = api.compare([live, tmp_path / "run"], dataset.location)
    assert not comparison.warnings() and comparison.differences[0]
    api.train(dataset.location, tmp_path / "cold", model="popularity")
    assert api.compare([live, tmp_path / "cold"], dataset.location).warnings()


def test_windows_are_as_short_as_enough_users_allow_but_last_a_day(tables, tmp_path, monkeypatch):
    def held_out(enough):
        monkeypatch.setattr(splits, "WINDOW_USERS", enough)
        dataset = api.prepare(tables, tmp_path / str(enough), api.PrepareOptions(split="time"))
        users = Counter(user for user, _ in edges(dataset, "user_bundle", TESTING))
        return len(users), (dataset.cuts[1] - dataset.cuts[0]) / 86_400e6

    assert 60 <= held_out(60)[0] <= 61
    assert held_out(2)[1] == pytest.approx(1, abs=0.5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"horizon": "soon"}, "like 14d"),
        ({"horizon": "14"}, "give a unit"),
        ({"horizon": "2w", "split": "random"}, "go with --split time"),
        ({"horizon": "2w", "test_share": 0.3}, "leave out the shares"),
        ({"horizon": "99w"}, "no train pairs"),
    ],
)
def test_a_horizon_that_cannot_work_says_why(options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        prepared(tmp_path, grid_shop([f"2024-0{month}-01" for month in range(1, 7)]), **options)


def test_the_report_says_when_the_embeddings_add_nothing(original):
    def said(with_them, without):
        scores = {"reranker": with_them, "reranker_without_embeddings": without}
        report = original[1].metrics()
        return "add nothing" in describe_metrics(report | {"choices": report["choices"] | {"embeddings": scores}})

    assert len(original[1].metrics()["choices"]["embeddings"]) == 2
    assert said(0.2, 0.1995) and not said(0.2, 0.19)
