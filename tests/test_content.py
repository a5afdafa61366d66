"""The content encoder, and products that have nothing but attributes."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import hclbr_dist as api
from data_prep.dataset import KINDS
from data_prep.reading.attributes import bin_edges
from hclbr_dist import Config, InputError, Recommender
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.models.content import INPUT_SCALE, attribute_bytes
from hclbr_dist.models.vocabulary import Vocabulary
from tests.helpers import QUICK, attributes, ids, prepared, random_tables, write_source
from tests.steps import assert_matches_the_equations

COLOURS = ("red", "green", "blue")
LAYOUTS = [{"plan": "full"}, {"plan": "sampled", "tables": "replicated"}, {"plan": "sampled", "tables": "sharded"}]


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    """Users and items have a category or none. Bundles have a title of two words, and some have a vector."""
    vectors = np.random.default_rng(0).integers(-3, 4, (20, 5))
    tables = random_tables(0) | {
        "users": [["user_id", "team"], *([f"u{n}", "ab"[n % 2]] for n in range(25))],
        "items": [["item_id", "colour"], *([f"i{n}", COLOURS[n % 3]] for n in range(20))],
        "bundles": [["bundle_id", "title", "vector"]],
    }
    tables["bundles"] += [[f"b{n}", f"{COLOURS[n % 3].upper()} kit!", vectors[n] if n % 4 else ""] for n in range(18)]
    return prepared(tmp_path_factory.mktemp("described"), tables)


def encoded_by_hand(dataset):
    def encode(model, dense):
        vocabulary, rows = model.encoder.vocabulary, []
        for kind in KINDS:
            for own in map(attributes(dataset, kind).get, ids(dataset, kind)):
                own = {name: value for name, value in (own or {}).items() if value is not None}
                vector, words = own.pop("vector", None), own.pop("title", "").lower().strip("!").split()
                tokens = [vocabulary.tokens.index(t) for t in (*words, *(f"{kind}.{n}={v}" for n, v in own.items()))]
                rows.append(dense["encoder.tokens"][tokens].sum(0) / max(len(tokens), 1) ** 0.5)
                if vector:
                    fitted = vocabulary.vectors[kind]
                    centred = np.float16((np.array(vector) - fitted["mean"]) / fitted["spread"])
                    rows[-1] = rows[-1] + torch.from_numpy(centred).double() @ dense[f"encoder.vectors.{kind}"]
        return INPUT_SCALE * torch.stack(rows)

    return encode


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model", ["hclbr", "multicbr"])
def test_its_gradients_and_vectors_match_the_equations(described, layout, model):
    assert_matches_the_equations(described, ProcessGroup(), encoded_by_hand(described), **layout, model=model)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_they_do_on_a_device_too(described, device, layout):
    assert_matches_the_equations(described, ProcessGroup(device=device), encoded_by_hand(described), **layout)


def test_the_vocabulary_holds_what_nodes_share_and_nothing_that_singles_out_a_user(tmp_path):
    users = [[f"u{n}", f"ann{n % 15}@mail.example", "north" if n < 12 else f"village {n}", n**3] for n in range(30)]
    items = [[f"i{n}", f"Café-set {n}", "红茶", "Tea|Gift" if n % 2 else "Tea", 0.5 * n, n] for n in range(20)]
    tables = {
        "users": [["user_id", "email", "region", "phone"], *users],
        "items": [["item_id", "title", "name", "tags", "price", "profit"], *items],
    }
    dataset = prepared(tmp_path, random_tables(0) | tables)
    tokens = set((vocabulary := Vocabulary.fit(dataset, Config())).tokens)
    assert {token for token in tokens if token.startswith("user.")} == {"user.region=north"}
    assert not {n**3 for n in range(30)} & set(bin_edges(np.arange(30.0) ** 3, 16)) and bin_edges(np.ones(9), 4) == []
    assert {"café", "set", "tea", "gift", "item.name=红茶"} <= tokens and not any("profit" in t for t in tokens)
    new = pa.record_batch({"title": ["CAFÉ, unheard-of", None], "price": [0.1, None], "colour": ["red", "red"]})
    found = vocabulary.tokens_of("item", new)
    assert [{vocabulary.tokens[at] for at in found.row(row)} for row in (0, 1)] == [{"café", "item.price#0"}, set()]
    assert Vocabulary.fit(dataset, Config(features="off")) is None


@pytest.mark.parametrize("spelt", ["[1.5, -2, 3e-1]", "[ 1.5 -2.\n 0.3]", "1.5,-2,0.3", "1,5;-2;0,3", "{1.5,-2,0.3}"])
def test_a_vector_is_read_however_it_was_saved(tmp_path, spelt):
    items = [["item_id", "Vector"], ["i1", spelt], ["i2", ""], ["i3", "NULL"], ["i4", "[]"], ["i5", "[nan, nan, nan]"]]
    found = attributes(prepared(tmp_path, random_tables(0) | {"items": items}), "item")
    assert found.pop("i1")["vector"] == pytest.approx([1.5, -2, 0.3])
    assert list(found.values()) == [{"vector": None}] * 4


@pytest.mark.parametrize("type_", [pa.list_(pa.float64()), pa.list_(pa.float16(), 2), pa.large_list(pa.int8())])
def test_a_vector_may_be_any_list_of_numbers(tmp_path, type_):
    source = write_source(tmp_path / "source", **random_tables(0))
    vectors = pa.array([[1.0, 2.0], [3.0, 4.0]]).cast(type_)
    pq.write_table(pa.table({"item_id": ["i1", "i2"], "vector": vectors}), source / "items.parquet")
    assert attributes(api.prepare(source, tmp_path / "data"), "item")["i2"] == {"vector": [3, 4]}


@pytest.mark.parametrize(
    ("spelt", "cause"), [("[1, 2, 3]", "2 numbers and 3"), ("[1 ... 2]", "in full"), ("[1, nan]", "has a gap")]
)
def test_a_broken_vector_is_refused(tmp_path, spelt, cause):
    with pytest.raises(InputError, match=cause):
        prepared(tmp_path, random_tables(0) | {"items": [["item_id", "vector"], ["i1", "[1, 2]"], ["i2", spelt]]})


@pytest.mark.parametrize("cells", [["[draft]", "aav"], ["1 2", "5"]])
def test_another_column_of_that_name_stays_text(tmp_path, cells):
    items = [["item_id", "vector"], *zip(("i1", "i2"), cells, strict=True)]
    assert attributes(prepared(tmp_path, random_tables(0) | {"items": items}), "item")["i1"] == {"vector": cells[0]}


def test_new_items_from_the_same_table_are_read_as_training_read_them(tmp_path):
    count, source = 200, write_source(tmp_path / "source", **random_tables(0))
    items = pd.DataFrame(
        {
            "item_id": [f"i{n}" for n in range(count)],
            "weight": np.float32(np.arange(count) % 8 / 10),
            "tags": [["a", "b"]] * count,
            "lasts": pd.to_timedelta(np.arange(count) % 3, "D"),
            "Unnamed: 0": range(count),
        }
    )
    items.to_parquet(source / "items.parquet")
    api.train(
        (dataset := api.prepare(source, tmp_path / "data")).location, tmp_path / "run", **QUICK | {"max_steps": 2}
    )
    (model := Recommender.load(tmp_path / "run")).add_bundles(
        {"kit": ["7.0"]}, items=items.assign(item_id=range(count))
    )
    model = pickle.loads(pickle.dumps(model))
    (stored,), encoder = dataset.attribute_batches("item"), model.state.model.encoder
    trained = encoder.of_rows("item", stored.take(model.catalogue.numbers("item", list(items["item_id"]))))
    assert torch.equal(model.state._fold_in.added["item"], trained) and trained.any()
    assert model.state.links.bundle_item.row(dataset.counts["bundle"]).tolist() == [count + 7]
    tokens = len(encoder.vocabulary.tokens_of("item", stored).values)
    assert attribute_bytes(dataset, Config()) == pytest.approx(4 * (count + tokens), abs=1)


def paint_shop(bundle_count=60):
    """A user buys one colour, which only the items' titles and the bundles' vectors tell."""
    rng, every = np.random.default_rng(0), range(bundle_count)
    bought = [[f"u{n}", f"b{3 * b + n % 3}"] for n in range(90) for b in rng.choice(bundle_count // 3, 8, False)]
    return {
        "user_bundle": [["user_id", "bundle_id"], *bought],
        "user_item": [["user_id", "item_id"], *([f"u{n}", f"i{(n + 21 * k) % 60}"] for n in range(90) for k in (0, 1))],
        "bundle_item": [["bundle_id", "item_id"], *([f"b{n}", f"i{n}"] for n in every)],
        "items": [["item_id", "title"], *([f"i{n}", f"{COLOURS[n % 3]} paint {n}"] for n in every)],
        "bundles": [["bundle_id", "vector"], *([f"b{n}", np.eye(3)[n % 3]] for n in every)],
        "users": [["user_id", "likes"], *([f"u{n}", COLOURS[n % 3]] for n in range(90))],
    }


@pytest.fixture(scope="module")
def paint_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paint")
    api.train(prepared(folder, paint_shop()).location, folder / "run", **QUICK | {"max_steps": 100})
    return folder / "run"


@pytest.mark.parametrize("told_by", ["items", "attributes"])
def test_new_bundles_of_new_items_are_ranked_by_their_attributes(paint_run, told_by):
    model, users = Recommender.load(paint_run), [f"u{n}" for n in range(90)]
    described = {
        "items": {f"tin of {colour}": {"Title": f"A {colour.upper()} gloss"} for colour in COLOURS} | {"i1": {}},
        "attributes": {colour: {"vector": vector} for colour, vector in zip(COLOURS, np.eye(3), strict=True)},
    }
    model.add_bundles({colour: [f"tin of {colour}"] for colour in COLOURS}, **{told_by: described[told_by]})
    best = model.recommend(users, 1, allow=COLOURS)["bundle_id"].to_pylist()
    assert np.mean(np.array(best) == COLOURS * 30) > 0.75
    if told_by == "items":
        assert model.recommend_new(items=["tin of blue"], k=1, allow=COLOURS)["bundle_id"].to_pylist() == ["blue"]


def test_a_new_user_s_attributes_count_beside_their_history(paint_run):
    model = Recommender.load(paint_run)
    for at, colour in enumerate(COLOURS):
        rows = model.recommend_new(bundles=["b0", "b1", "b2"], demographics={"likes": colour}, k=60).to_pandas()
        plain = model.recommend_new(bundles=["b0", "b1", "b2"], k=60).to_pandas()
        gains = rows.set_index("bundle_id")["score"] - plain.set_index("bundle_id")["score"]
        assert gains.groupby(lambda bundle: int(bundle[1:]) % 3).mean().idxmax() == at


def test_newer_data_brings_new_products_in_with_their_attributes(paint_run, tmp_path):
    report = api.evaluate(paint_run, prepared(tmp_path, paint_shop(150)).location)
    assert report["cold_bundles"]["recall@40"] > 0.99 > report["baselines"]["popularity"]["recall@40"]


def test_a_run_without_its_vocabulary_is_refused(paint_run, tmp_path):
    shutil.copytree(paint_run, run := tmp_path / "run")
    next(run.glob("model-*/vocabulary.json")).unlink()
    with pytest.raises(InputError, match=r"vocabulary\.json is missing"):
        Recommender.load(run)


def test_a_few_bundles_without_buyers_teach_the_reranker_nothing_of_launches(shop_run):
    scorer = Recommender.load(shop_run).scorer
    assert np.abs(scorer.weights[scorer.gates.index("no_buyers")]).max() < 1e-4 < np.abs(scorer.weights[0]).max()
