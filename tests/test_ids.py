"""IDs: words for a missing one, several in a cell, every type, and frames."""

import json
import subprocess
import sys
from datetime import date, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hclbr_dist as api
from hclbr_dist import InputError, PrepareOptions
from tests.helpers import all_edges, attributes, edges, grid_shop, ids, popularity_model, prepared, write_source

SHOP = grid_shop()
CONTENTS = {f"b{bundle}": [f"i{bundle + nth}" for nth in range(3)] for bundle in range(30)}


def frame(rows):
    return pd.DataFrame(rows[1:], columns=rows[0])


def with_rows(**more):
    return SHOP | {name: SHOP.get(name, []) + rows for name, rows in more.items()}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("clean"), SHOP)


@pytest.mark.parametrize("word", ["NULL", "null", "None", "nan", "<NA>", "#N/A", "undefined", "(blank)", "#DIV/0!"])
def test_a_null_word_is_dropped_and_counted_in_every_table(word, clean, tmp_path):
    tables = with_rows(
        user_bundle=[[f"u{user}", word] for user in range(40)] + [[word, "b1"]],
        bundle_item=[["b1", word], [word, "i1"]],
        bundles=[["bundle_id", "price"], ["b1", 2], [word, word]],
    )
    dataset = prepared(tmp_path, tables)
    assert dataset.fingerprint == clean.fingerprint
    assert dataset.manifest["summary"]["dropped"] == {
        "user_bundle": {"no bundle_id": 40, "no user_id": 1},
        "bundle_item": {"no item_id": 1, "no bundle_id": 1},
        "bundles": {"empty row": 1},
    }


def test_a_listed_or_literal_id_is_neither_dropped_nor_split(tmp_path):
    tables = with_rows(user_bundle=[["NA", "b1"], ["NULL", "b1"]], bundle_item=[["b1", "i1|i2"]])
    listed = {"users": [["user_id", "age"], ["NA", 30], ["u1", 31]], "items": [["item_id"], ["i1|i2"], ["i1"]]}
    dataset = prepared(tmp_path / "listed", tables | listed)
    assert {"NA", "NULL"} & set(ids(dataset, "user")) == {"NA"} and "i1|i2" in ids(dataset, "item")
    dataset = prepared(tmp_path / "literal", tables, literal_ids=True)
    assert {"NA", "NULL"} <= set(ids(dataset, "user")) and "i1|i2" in ids(dataset, "item")
    assert "i1|i2" not in ids(prepared(tmp_path / "neither", tables), "item")


CELLS = {
    "pipes": "|".join,
    "semicolons": "; ".join,
    "commas": ",".join,
    "spaces": " ".join,
    "lines": "\n".join,
    "pluses": " + ".join,
    "json": json.dumps,
    "python": str,
    "numpy": lambda items: str(np.array(items)),
    "numpy scalars": lambda items: str(list(np.array(items))),
    "spark": lambda items: f"[{', '.join(items)}]",
    "postgres": lambda items: f"{{{','.join(items)}}}",
    "with gaps": lambda items: "|".join([*items, "", "NULL"]),
    "long": lambda items: "|".join(items * 200),
}


@pytest.mark.parametrize("spelling", CELLS)
def test_items_in_one_cell_are_split(spelling, clean, tmp_path):
    rows = [["bundle_id", "item_id"], *([bundle, CELLS[spelling](items)] for bundle, items in CONTENTS.items())]
    assert prepared(tmp_path, SHOP | {"bundle_item": rows}).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    "type_", [pa.list_(pa.string()), pa.large_list(pa.large_string()), pa.list_(pa.string(), 3), None]
)
def test_typed_lists_are_expanded(type_, clean, tmp_path):
    source = write_source(tmp_path / "source", user_bundle=SHOP["user_bundle"])
    table = pa.table({"bundle_id": list(CONTENTS), "item_ids": pa.array(CONTENTS.values(), type_)})
    if type_:
        pq.write_table(table, source / "bundle_item.parquet")
    else:
        (source / "bundle_item.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    assert api.prepare(source, tmp_path / "dataset").fingerprint == clean.fingerprint


def test_a_users_bundles_in_one_cell_are_split_and_parallel_lists_go_along(tmp_path):
    dated = grid_shop([1_700_000_000 + 86_400 * day for day in range(6)])
    grouped = frame(dated["user_bundle"]).groupby("user_id").agg(list)
    found = api.prepare({"user_bundle": grouped, "bundle_item": frame(SHOP["bundle_item"])}, tmp_path / "typed")
    assert found.fingerprint == prepared(tmp_path, dated).fingerprint
    rows = [["user_id", "bundle_id"], *([user, ";".join(own)] for user, own in grouped["bundle_id"].items())]
    assert (
        edges(prepared(tmp_path, SHOP | {"user_bundle": rows}), "user_bundle").keys()
        == edges(found, "user_bundle").keys()
    )


@pytest.mark.parametrize(
    "spelling", ["SKU{}|RED", "auth0|{}", "Artist {}, The", "[A{}]", "{{GUID-{}}}", "Toy Story {}", "gid://shop/{}"]
)
def test_an_id_that_only_holds_a_mark_stays_whole(spelling, tmp_path):
    header, *rows = SHOP["bundle_item"]
    rows = [[bundle, spelling.format(item[1:])] for bundle, item in rows]
    assert edges(prepared(tmp_path, SHOP | {"bundle_item": [header, *rows]}), "bundle_item").keys() == set(
        map(tuple, rows)
    )


def test_an_unclear_cell_is_refused_with_remedies_that_work(tmp_path):
    tables = SHOP | {"bundle_item": [["bundle_id", "item_id"], *([f"b{n}", f"x{n}|y{n}"] for n in range(30))]}
    with pytest.raises(InputError, match=r"one ID or several.*--list-separator '\|'.*--literal-ids"):
        prepared(tmp_path, tables)
    assert prepared(tmp_path, tables, list_separator="|").counts["item"] == 60
    assert prepared(tmp_path, tables, literal_ids=True).counts["item"] == 30


@pytest.mark.parametrize("cell", ["[1 2 ... 9]", '[{"sku": 1, "n": 2}]'])
def test_a_list_that_does_not_hold_ids_is_refused(cell, tmp_path):
    with pytest.raises(InputError, match="stands in a list of IDs"):
        prepared(tmp_path, SHOP | {"bundle_item": [["bundle_id", "item_id"], *([f"b{n}", cell] for n in range(30))]})


NUMBERED = {name: frame(rows).map(lambda one: int(one[1:])) for name, rows in SHOP.items()}
TYPES = [pa.decimal128(38, 9), pa.decimal128(20, 0), pa.decimal256(50, 2), pa.uint64(), pa.float32(), pa.float16()]


@pytest.mark.parametrize("type_", TYPES, ids=str)
def test_ids_of_any_numeric_type_are_the_same_ids(type_, tmp_path):
    def typed(numbers):
        return pa.array(map(Decimal, numbers), type_) if pa.types.is_decimal(type_) else pa.array(numbers).cast(type_)

    source = write_source(tmp_path / "source")
    NUMBERED["bundle_item"].to_parquet(source / "bundle_item.parquet")
    columns = {name: typed(column.tolist()) for name, column in NUMBERED["user_bundle"].items()}
    pq.write_table(pa.table(columns), source / "user_bundle.parquet")
    dataset = api.prepare(source, tmp_path / "dataset")
    assert dataset.fingerprint == api.prepare(NUMBERED, tmp_path / "plain").fingerprint
    pq.write_table(pa.table({"user_id": typed([0, 10])}), tmp_path / "users.parquet")
    expected = popularity_model(dataset, tmp_path).recommend([0, 10])
    api.recommend(tmp_path / "run", tmp_path / "out.parquet", users_file=tmp_path / "users.parquet")
    assert pq.read_table(tmp_path / "out.parquet").equals(expected) and set(expected["source"].to_pylist()) == {
        "popularity"
    }


@pytest.mark.parametrize("saving", ["shuffled index", "named range", "named index", "reset index", "csv"])
def test_a_saved_index_is_the_id_or_nothing(saving, tmp_path):
    users = pd.DataFrame({"user_id": range(60), "age": [20, 30, 40] * 20})
    (source := tmp_path / "source").mkdir()
    shuffled = users.sample(frac=1, random_state=0)
    if saving == "csv":
        shuffled.to_csv(source / "users.csv")
        pd.read_csv(source / "users.csv").to_csv(source / "users.csv")
    else:
        ranged = users[["age"]].rename_axis("user_id")
        frames = {
            "named range": ranged,
            "named index": shuffled.set_index("user_id"),
            "reset index": shuffled.reset_index(),
        }
        frames.get(saving, shuffled).to_parquet(source / "users.parquet")
    found = attributes(api.prepare(source, tmp_path / "dataset", PrepareOptions(table=NUMBERED)), "user")
    assert {user: {name: int(value) for name, value in row.items()} for user, row in found.items()} == {
        str(user): {"age": 20 + 10 * (user % 3)} for user in range(60)
    }


def test_attributes_of_any_type_train_and_serve(tmp_path):
    values = {
        "half": pa.array([1.5, 2.5]).cast(pa.float16()),
        "exact": pa.array([Decimal("1.5"), None], pa.decimal256(60, 3)),
        "wait": [timedelta(1), timedelta(2)],
        "clock": [time(1), time(2)],
        "born": pa.array([date(1980, 1, 1), date(1990, 1, 1)], pa.date64()),
        "seen": pa.array([1, 2], pa.timestamp("ns", "Europe/Paris")),
        "raw": pa.array([b"\xff", b"a"], pa.large_binary()),
        "tags": [["a"], []],
        "counts": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
        "address": [{"city": "x"}, None],
        "nothing": pa.nulls(2),
        "tier": pa.array(["gold", "none"]).dictionary_encode(),
    }
    described = pa.concat_tables([pa.table(values)] * 15)
    tables = {f"{kind}s": described.append_column(f"{kind}_id", [range(30)]) for kind in ("user", "bundle")}
    dataset = api.prepare(NUMBERED | tables, tmp_path / "dataset")
    assert "left out: address, counts, raw, tags" in dataset.manifest["summary"]["notes"][0]
    assert (
        attributes(dataset, "user")["0"].items() >= {"half": 1.5, "exact": 1.5, "wait": 86400, "tier": "gold"}.items()
    )
    api.train(dataset.location, tmp_path / "run", model="cecf")
    new = described.slice(0, 2).append_column("user_id", [[900, 901]])
    assert (
        api.Recommender.load(tmp_path / "run").recommend(new, 1)["source"].to_pylist() == ["new_user:cecf_cliques"] * 2
    )


def test_empty_parts_change_nothing(clean, tmp_path):
    source = write_source(tmp_path / "source", bundle_item=SHOP["bundle_item"])
    parts = write_source(source / "user_bundle", part0=SHOP["user_bundle"], part1=SHOP["user_bundle"][:1], part2=[])
    (parts / "part3.parquet").touch()
    (parts / "000004_0").touch()
    (parts / "part5.csv.gz").write_bytes(pa.compress(b"", "gzip", asbytes=True))
    assert api.prepare(source, tmp_path / "dataset").fingerprint == clean.fingerprint


def test_frames_and_python_values_work_as_tables_and_options(tmp_path):
    dated = grid_shop([f"2024-05-{day}" for day in range(10, 16)])
    expected = prepared(tmp_path, dated, validation_from="2024-05-14", since="2024-05-11", seed=3)
    bought = frame(dated["user_bundle"]).astype({"timestamp": "datetime64[ns]", "bundle_id": "category"})
    contents = tmp_path / "source" / "bundle_item.csv"
    values = {"validation_from": date(2024, 5, 14), "since": np.datetime64("2024-05-11"), "seed": np.int64(3)}
    for source, table in (
        ({"user_bundle": bought, "bundle_item": contents}, {}),
        (tmp_path / "source", {"user_bundle": bought.set_index("user_id"), "bundle_item": contents}),
        ({"user_bundle": pa.Table.from_pandas(bought), "bundle_item": frame(SHOP["bundle_item"]).to_dict("list")}, {}),
    ):
        found = api.prepare(source, tmp_path / "other", PrepareOptions(table=table, **values))
        assert found.fingerprint == expected.fingerprint
    lines = bought.merge(frame(SHOP["bundle_item"]))
    assert (
        all_edges(api.prepare(lines, tmp_path / "lines"))["bundle_item"].keys() == edges(expected, "bundle_item").keys()
    )
    mixed = NUMBERED["user_bundle"].astype(object)
    mixed.loc[::2, "user_id"] = mixed["user_id"].astype(str)
    assert api.prepare(NUMBERED | {"user_bundle": mixed}, tmp_path / "mixed").counts["user"] == 60
    assert api.Config.of({"fanouts": np.array([4, 2]), "dropout": np.float64(0.1)}).fanouts == (4, 2)


@pytest.mark.parametrize("spelling", ["SKU-{}", "item_{}", "{}.5"])
@pytest.mark.parametrize("table", ["bundle_item", "user_item"])
def test_ids_in_two_spellings_are_told_that_they_do_not_meet(spelling, table, tmp_path):
    tables = NUMBERED | {
        "user_item": NUMBERED["user_bundle"].query("user_id < 30").set_axis(["user_id", "item_id"], axis=1)
    }
    tables[table] = tables[table].assign(item_id=tables[table]["item_id"].map(spelling.format))
    with pytest.raises(InputError, match="share 0 item IDs"):
        api.prepare(tables, tmp_path / "dataset")


def test_an_encoding_is_given_for_one_table(tmp_path):
    source = write_source(tmp_path / "source", **with_rows(user_bundle=[["u1", "café"]]))
    (source / "bundles.csv").write_bytes("bundle_id,title\ncafé,Crème\nb1,x\n".encode("cp1252"))
    with pytest.raises(InputError, match="--encoding bundles=cp1252"):
        api.prepare(source, tmp_path / "dataset")
    dataset = api.prepare(source, tmp_path / "dataset", PrepareOptions(encoding={"bundles": "cp1252"}))
    assert attributes(dataset, "bundle")["café"] == {"title": "Crème"} and dataset.counts["bundle"] == 31
    with pytest.raises(InputError, match="Did you mean bundles"):
        api.prepare(source, tmp_path / "dataset", PrepareOptions(encoding={"bundels": "cp1252"}))


@pytest.mark.parametrize("prices", [["1.200", "950"], ["1,200", "950"], ["€ 1.200", "12.500"]])
def test_a_price_that_could_be_a_thousand_times_another_needs_its_mark(prices, tmp_path):
    tables = SHOP | {"bundles": [["bundle_id", "price"], *zip(("b1", "b2"), prices, strict=True)]}
    with pytest.raises(InputError, match="--decimal-mark"):
        prepared(tmp_path, tables)
    found = {attributes(prepared(tmp_path, tables, decimal_mark=mark), "bundle")["b1"]["price"] for mark in ".,"}
    assert found == {1.2, 1200}


@pytest.mark.parametrize(
    "content", [b"user_id,bundle_id\n", b"user_id,bundle_id\nu1\n", b"user_id,bundle_id\n\xff,b\n"]
)
def test_arrow_holds_nothing_of_pythons_once_a_file_is_refused(content, tmp_path):
    """Were one of its threads to let go of the row handler while Python exits, the process would abort."""
    (write_source(tmp_path, bundle_item=SHOP["bundle_item"]) / "user_bundle.csv").write_bytes(content)
    program = f"""if True:
        import gc, sys
        from hclbr_dist.cli import main
        gc.disable()
        for _ in range(30):
            assert main(["prepare", {str(tmp_path)!r}, {str(tmp_path / "dataset")!r}]) == 2
            assert not [f for f in gc.get_objects() if type(f) is type(main) and f.__name__ == "on_uneven_row"]
        sys.exit(2)"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 2


def test_a_bundle_that_is_named_after_its_items_stays_whole(tmp_path):
    names = {bundle: "|".join(items[: 2 + at % 2]) for at, (bundle, items) in enumerate(CONTENTS.items())}
    lines = [[user, names[bundle], item] for user, bundle in SHOP["user_bundle"][1:] for item in CONTENTS[bundle]]
    dataset = prepared(tmp_path, {"orders": [["user_id", "bundle_id", "item_id"], *lines]})
    assert set(ids(dataset, "bundle")) == set(names.values())


def test_padded_null_words_and_lists_of_floats_are_read_as_clean_ones(tmp_path):
    clean = api.prepare(NUMBERED, tmp_path / "clean")
    padded = pd.DataFrame({"user_id": ["1", "2"], "bundle_id": ["NULL  ", " "]})
    cells = NUMBERED["bundle_item"].groupby("bundle_id")["item_id"].agg(lambda own: str(np.array([*own, np.nan])))
    tables = {"user_bundle": pd.concat([NUMBERED["user_bundle"], padded]), "bundle_item": cells}
    assert (
        api.prepare(tables, tmp_path / "other", PrepareOptions(seed=None, column=None)).fingerprint == clean.fingerprint
    )
