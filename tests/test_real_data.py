"""The public datasets. These tests are skipped unless HCLBR_DATASETS names their folder."""

import csv

import pytest

import hclbr_dist as api
from data_prep.dataset import Split
from tests.helpers import edges

NAMES = [
    "Amazon-electronic",
    "MealRec-H",
    "MovieLens-100k",
    "NetEase-subset",
    "Steam-no-items",
    "Youshu",
    "Youshu-cold",
]


@pytest.mark.parametrize("name", NAMES)
def test_each_prepares_trains_and_recommends(real_data, tmp_path, name):
    dataset = api.prepare(real_data / name, tmp_path / "dataset")
    metrics = api.train(dataset.location, tmp_path / "run", max_steps=20, validation_users=500, test_users=500)
    assert metrics["test"]["recall@20"] > 0.9 * metrics["baselines"]["popularity"]["recall@20"]
    assert len(api.Recommender.load(tmp_path / "run").recommend("1")) == 20


def test_youshu_is_untouched_and_its_popularity_is_the_published_one(real_data, tmp_path):
    dataset = api.prepare(real_data / "Youshu", tmp_path / "dataset")
    for relation, file in (
        ("user_item", "user_item"),
        ("bundle_item", "bundle_item"),
        ("user_bundle", "user_bundle_train"),
    ):
        lines = (real_data / "Youshu" / f"{file}.txt").read_text().splitlines()
        assert edges(dataset, relation, [Split.TRAIN]).keys() == {tuple(line.split()) for line in lines}
    test = api.train(dataset.location, tmp_path / "run", model="popularity")["test"]
    assert (test["recall@20"], test["ndcg@20"]) == pytest.approx((0.2032, 0.1140), abs=1e-4)


@pytest.mark.parametrize(("keep_echo", "low", "high"), [(False, 0, 0.5), (True, 0.95, 1)])
def test_the_echo_guard_stops_mealrec_giving_its_answers_away(real_data, tmp_path, keep_echo, low, high):
    dataset = api.prepare(real_data / "MealRec-H", tmp_path / "dataset", api.PrepareOptions(keep_echo=keep_echo))
    assert (
        low
        < api.train(dataset.location, tmp_path / "run", model="popularity")["baselines"]["item_overlap"]["recall@20"]
        < high
    )


@pytest.mark.parametrize("name", ["Youshu", "NetEase-subset", "Journey-coupons"])
def test_taste_is_not_taken_for_echo(real_data, tmp_path, name):
    echo = api.prepare(real_data / name, tmp_path).manifest["summary"]["echo"]
    assert echo["own_bundles"] > 2 * echo["other_bundles"] and not echo["found"]


def test_a_budget_holds_at_steams_prices(real_data, tmp_path):
    api.train(api.prepare(real_data / "Steam-no-items", tmp_path / "dataset").location, tmp_path / "run", model="cecf")
    with open(real_data / "Steam-no-items" / "bundles.csv") as file:
        cents = {row["bundle_id"]: round(100 * float(row["price"])) for row in csv.DictReader(file)}
    rows = api.Recommender.load(tmp_path / "run").recommend(range(100), budget=49.99).to_pandas()
    spent = rows["bundle_id"].map(cents).groupby(rows["user_id"]).sum()
    assert len(spent) == 100 and spent.min() > 0 and spent.max() <= 4999
