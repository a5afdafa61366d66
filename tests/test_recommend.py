import csv
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hclbr_dist as api
from hclbr_dist import InputError, Recommender, RecommendOptions
from hclbr_dist.serving import bulk
from tests.helpers import QUICK, edges, pairs, random_tables, write_source

USERS = [f"u{number}" for number in range(60)]
# The catalogue has four tastes, and a product's is its index modulo that.
TASTES = 4


@pytest.fixture
def recommender(shop_run):
    return Recommender.load(shop_run)


@pytest.fixture(scope="module")
def bundles(shop_source):
    return pq.read_table(shop_source / "bundles").to_pandas().set_index("bundle_id")


def main_taste(table):
    return Counter(int(bundle[1:]) % TASTES for bundle in table["bundle_id"].to_pylist()).most_common(1)[0][0]


def test_every_known_pair_is_filtered_unless_repeats_are_allowed(shop, recommender):
    rows, known = recommender.recommend(USERS), edges(shop, "user_bundle").keys()
    assert rows.column_names == ["user_id", "bundle_id", "rank", "score", "source"]
    assert rows["rank"].to_pylist() == list(range(1, 21)) * len(USERS)
    assert (np.diff(rows["score"].to_numpy().reshape(-1, 20)) <= 0).all()
    assert not known & set(pairs(rows)) and len(set(pairs(rows))) == len(rows)
    assert known & set(pairs(recommender.recommend(USERS, allow_repeats=True)))
    assert pairs(recommender.recommend("u7")) == pairs(rows)[140:160]
    assert len(recommender.recommend("u7", 1000)) == 400 - sum(user == "u7" for user, _ in known)
    assert len(recommender.recommend([])) == 0


def test_filters_act_before_the_top_k(recommender, bundles):
    stock = ["b399", "b398", "b397", "b396"]
    rows = recommender.recommend(USERS, 3, allow=stock, exclude=["b396"], allow_repeats=True)
    assert Counter(rows["bundle_id"].to_pylist()) == dict.fromkeys(stock[:3], len(USERS))
    early = recommender.recommend(USERS, at="2024-02-01")
    assert len(early) == 20 * len(USERS)
    assert bundles.loc[early["bundle_id"].to_pylist(), "available_from"].max().timestamp() <= 1_706_745_600
    with pytest.raises(InputError, match="Check their format"):
        recommender.recommend(USERS, allow=["399"])


def test_beta_trades_probability_for_profit(shop_run, recommender, bundles):
    lists = [recommender.recommend(USERS, 5, beta=beta, min_probability=1e-9) for beta in (0, 0.5, 1)]
    profits = [bundles.loc[rows["bundle_id"].to_pylist(), "profit"].mean() for rows in lists]
    chances = [rows["probability"].to_numpy().mean() for rows in lists]
    assert profits == sorted(set(profits)) and chances == sorted(set(chances), reverse=True)
    assert pairs(lists[0]) == pairs(recommender.recommend(USERS, 5))
    floor = recommender.recommend(USERS, beta=1, min_probability=0.01)
    assert len(floor) and floor["probability"].to_numpy().min() >= 0.01
    best_service = api.evaluate(shop_run, profit_curve=True)["profit_curve"][0]
    # Tastes drift between validation and the test, so over several seeds the forecast is 17% to 25% high.
    assert best_service["expected_profit"] == pytest.approx(best_service["test_profit"], rel=0.3)


def test_a_budget_is_never_exceeded(recommender, bundles):
    rows = recommender.recommend(USERS, budget=120).to_pandas()
    spent = rows["bundle_id"].map(bundles["price"]).groupby(rows["user_id"]).sum()
    assert len(spent) == len(USERS) and spent.min() > 60 and spent.max() <= 120 + 1e-9


def test_new_users_are_ranked_from_what_is_known_of_them(recommender, shop_run):
    # After so short a training, the reranker puts bestsellers of every taste first.
    by_vectors = Recommender.load(shop_run)
    by_vectors.scorer = by_vectors.scorer.only("embeddings")
    for taste in range(TASTES):
        own = [taste + TASTES * rank for rank in range(4, 12)]
        by_bundles = by_vectors.recommend_new(bundles=[f"b{index}" for index in own], user_id="x")
        assert main_taste(by_bundles) == taste
        for model in (recommender, by_vectors):
            assert main_taste(model.recommend_new(items=[f"i{index}" for index in own])) == taste
        assert not {("x", f"b{index}") for index in own} & set(pairs(by_bundles))
        typical = {"Age": 20 + 45 * taste // TASTES, "gender": "fm"[taste % 2], "region": ["north", "east"][taste // 2]}
        assert main_taste(recommender.recommend_new(demographics=typical)) == taste
    rows = recommender.recommend(["u1", "nobody"], 1)
    assert rows["source"][0].as_py() == "hclbr" and rows["source"][1].as_py().endswith("popularity")
    assert rows["source"][1].as_py().startswith("new_user:")
    assert recommender.recommend_new(k=1)["bundle_id"][0] == rows["bundle_id"][1]
    with pytest.raises(InputError, match="format of the IDs"):
        recommender.recommend(range(10))


def test_a_bundle_added_after_training_can_be_recommended(recommender):
    taste = main_taste(recommender.recommend("u3"))
    items, others = ([f"i{own % TASTES + TASTES * rank}" for rank in range(8)] for own in (taste, taste + 2))
    recommender.add_bundles(
        {"for u3": items, "other": others}, {"for u3": {"price": "9.5", "available_from": "2024-05-01"}}
    )
    assert recommender.recommend("u3", allow=["for u3", "other"])["bundle_id"].to_pylist() == ["for u3", "other"]
    assert "for u3" in recommender.recommend("u3", 100)["bundle_id"].to_pylist()
    assert recommender.recommend("u3", allow=["for u3", "other"], budget=10)["bundle_id"].to_pylist() == ["for u3"]
    assert recommender.recommend("u3", allow=["for u3", "other"], at="2024-04-01")["bundle_id"].to_pylist() == ["other"]
    with pytest.raises(InputError, match="exists already"):
        recommender.add_bundles({"b1": items})


def test_explanations_add_up_and_cite_the_users_own_history(shop, recommender):
    assert recommender.scorer.method == "reranker"
    rows = recommender.recommend([*USERS[:9], "nobody"], explain=True).to_pylist()
    owned, bought, contents = (edges(shop, relation) for relation in ("user_item", "user_bundle", "bundle_item"))
    for row in rows:
        assert sum(value for name, value in row.items() if name.startswith("from_")) == pytest.approx(
            row["score"], abs=1e-3
        )
        assert row["title"] == f"Bundle {row['bundle_id'][1:]}"
        for item in (f"i{title.split()[1]}" for title in row["because_items"]):
            assert (row["user_id"], item) in owned and (row["bundle_id"], item) in contents
        assert all((row["user_id"], f"b{title.split()[1]}") in bought for title in row["because_bundles"])
    assert any(row["because_items"] for row in rows) and any(row["because_bundles"] for row in rows)


def test_items_are_recommended_by_cecf(shop, recommender):
    rows = recommender.recommend("u1", products="item")
    assert (
        len(rows) == 20 and not {("u1", item) for item in rows["item_id"].to_pylist()} & edges(shop, "user_item").keys()
    )


def test_parts_resume_and_match_a_single_file(shop_run, tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "ROWS_PER_PART", 4000)
    api.recommend(shop_run, tmp_path / "all.parquet")
    api.recommend(shop_run, out := tmp_path / "parts")
    kept = (out / "part-00000.parquet").stat().st_mtime_ns
    (out / "_SUCCESS").unlink()
    (out / "part-00001.parquet").unlink()
    api.recommend(shop_run, out)
    assert (out / "part-00000.parquet").stat().st_mtime_ns == kept and (out / "_SUCCESS").exists()
    assert pq.read_table(out).equals(pq.read_table(tmp_path / "all.parquet"))
    api.recommend(shop_run, out, options=RecommendOptions(k=2))
    assert len(pq.read_table(out)) == 1200
    with pytest.raises(InputError, match="other files"):
        api.recommend(shop_run, tmp_path)


def test_an_index_reports_its_recall(shop_run, tmp_path):
    api.recommend(shop_run, tmp_path / "index", options=RecommendOptions(search="index"))
    api.recommend(shop_run, tmp_path / "exact")
    assert json.loads((tmp_path / "index" / "_summary.json").read_text())["recall@20_of_exact"] > 0.93
    found, exact = (set(pairs(pq.read_table(tmp_path / name))) for name in ("index", "exact"))
    assert len(found & exact) > 0.93 * len(exact)


@pytest.mark.parametrize("content", ["u1\nu2\n\nu1\n", "\ufeffAge;User ID\r\n30;u1\r\n31;u2\r\n"])
def test_a_file_lists_users(shop_run, recommender, tmp_path, content):
    (tmp_path / "users.csv").write_text(content)
    api.recommend(shop_run, tmp_path / "out.parquet", users_file=tmp_path / "users.csv")
    assert pq.read_table(tmp_path / "out.parquet").equals(recommender.recommend(["u1", "u2"]))


def test_ids_keep_their_type_and_text_stays_text_in_a_csv(tmp_path):
    tables = random_tables(0)
    names = {"u0": "=HYPERLINK(1)", "u1": "-42", "u2": 'a,"b"', "u3": "007"}
    source = write_source(tmp_path / "source")
    rows = [(names.get(user, user), 2**62 + int(bundle[1:])) for user, bundle in tables["user_bundle"][1:]]
    numbers = sorted({bundle for _, bundle in rows})
    for name, columns in {
        "user_bundle": dict(zip(("user_id", "bundle_id"), zip(*rows, strict=True), strict=True)),
        "bundle_item": {"bundle_id": numbers, "item_id": numbers},
        "bundles": {"bundle_id": numbers, "title": ["+cmd"] * len(numbers)},
    }.items():
        pq.write_table(pa.table(columns), source / f"{name}.parquet")
    api.train(api.prepare(source, tmp_path / "dataset").location, run := tmp_path / "run", **QUICK)
    for name in ("out.parquet", "out.csv"):
        api.recommend(run, tmp_path / name, names.values(), options=RecommendOptions(k=1, explain=True))
    exact = pq.read_table(tmp_path / "out.parquet")
    assert exact["user_id"].to_pylist() == list(names.values()) and set(exact["bundle_id"].to_pylist()) <= set(numbers)
    with open(tmp_path / "out.csv", newline="") as file:
        written = list(csv.DictReader(file))
    assert [row["user_id"] for row in written] == ["'=HYPERLINK(1)", "-42", 'a,"b"', "007"]
    assert {row["title"] for row in written} == {"'+cmd"}


def test_exported_vectors_give_the_embeddings_score(shop, tmp_path):
    api.train(shop.location, tmp_path / "run", **QUICK)
    api.export(tmp_path / "run", tmp_path / "vectors")
    users, bundles = (
        dict(zip(*pq.read_table(tmp_path / "vectors" / f"{kind}s.parquet").to_pydict().values(), strict=True))
        for kind in ("user", "bundle")
    )
    rows = Recommender.load(tmp_path / "run").recommend(USERS)
    assert [np.dot(users[user], bundles[bundle]) for user, bundle in pairs(rows)] == pytest.approx(
        rows["score"].to_pylist(), abs=1e-4
    )


@pytest.mark.parametrize("stored", ["{}", "{}.0"])
def test_a_whole_number_is_known_with_or_without_its_decimal_zero(tmp_path, capsys, stored):
    tables = {
        name: [rows[0], *([stored.format(cell[1:]) for cell in row] for row in rows[1:])]
        for name, rows in random_tables(0).items()
    }
    api.prepare(write_source(tmp_path / "source", **tables), tmp_path / "dataset")
    api.train(tmp_path / "dataset", tmp_path / "run", model="popularity")
    first = Recommender.load(tmp_path / "run").recommend("3", 2)["bundle_id"].to_pylist()
    options = RecommendOptions(k=1, exclude=[first[0].removesuffix(".0") + ".00", first[0].removesuffix(".0"), "x"])
    summary = api.recommend(tmp_path / "run", tmp_path / "out.parquet", ["3", "3.0", "3.5"], options=options)
    rows = pq.read_table(tmp_path / "out.parquet")
    assert rows["source"].to_pylist() == ["popularity", "popularity", "new_user:popularity"]
    assert rows["bundle_id"].to_pylist()[:2] == [first[1]] * 2 and summary["rows"] == 3
    said = capsys.readouterr().err
    assert "1 of the 3 user IDs are unknown" in said and "bundle IDs in --exclude are unknown" in said
