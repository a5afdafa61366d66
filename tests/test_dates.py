"""Dates without end, numbers that are no dates, and what a cut in time keeps from evaluation."""

from datetime import UTC, date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hclbr_dist as api
from data_prep.dataset import TRAINING, Split
from hclbr_dist import InputError
from hclbr_dist.cli import main
from tests.helpers import attributes, edges, grid_shop, popularity_model, prepared, write_source

DAYS = ["2024-01-01", "2024-02-01", "2024-03-01", "2025-01-01", "2025-02-01", "2025-03-01"]
FOR_EVER = [
    *(
        "99991231",
        "9999-12-31",
        "12/31/9999",
        "9999-12-31 23:59:59",
        "99991231235959",
        "47121231",
        "31-DEC-99",
        "12/31/99",
        "infinity",
    ),
    *("253402300799", "253402300799000", "2958465", "99999999", "0", "-1", "0000-00-00", "1900-01-01", "1970-01-01"),
]


def ending(tmp_path, values):
    """Ten bundles that ended in 2020, and twenty with these ends."""
    rows = [[f"b{n}", "20200101" if n < 10 else values[n % len(values)]] for n in range(30)]
    return prepared(tmp_path, grid_shop() | {"bundles": [["bundle_id", "available_to"], *rows]})


@pytest.mark.parametrize("value", FOR_EVER)
def test_an_open_end_is_never_in_the_past(value, tmp_path):
    ends = {bundle: row["available_to"] for bundle, row in attributes(ending(tmp_path, [value]), "bundle").items()}
    assert ends["b0"] == datetime(2020, 1, 1, tzinfo=UTC)
    assert ends["b10"] is None or ends["b10"].year > 4000


def test_recommend_says_how_many_bundles_availability_removed(tmp_path, capsys):
    model = popularity_model(ending(tmp_path, ["99991231", "0", "20991231"]), tmp_path)
    assert set(model.recommend("new", 30)["bundle_id"].to_pylist()) == {f"b{n}" for n in range(10, 30)}
    assert [len(model.recommend("new", 30, at=at)) for at in ("2020-01-01 23:59", date(2020, 1, 2), 2019)] == [
        30,
        20,
        30,
    ]
    assert main(["recommend", str(tmp_path / "run"), str(tmp_path / "out.csv")]) == 0
    assert "20 bundles were on offer; availability removed 10" in capsys.readouterr().out


@pytest.mark.parametrize("type_", ["int96", "date32", "infinite"])
def test_a_typed_open_end_does_not_wrap_round(type_, tmp_path):
    end = {"int96": pa.array([datetime(9999, 12, 31)]), "date32": pa.array([date(9999, 12, 31)])}
    table = pa.table({"bundle_id": ["b1"], "available_to": end.get(type_, pa.array([2**31 - 1], pa.date32()))})
    source = write_source(tmp_path / "source", **grid_shop())
    pq.write_table(table, source / "bundles.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert attributes(api.prepare(source, tmp_path / "dataset"), "bundle")["b1"]["available_to"].year == 9999


@pytest.mark.parametrize("value", ["2025", "17", "20240231", "202412"])
def test_a_number_that_is_no_date_is_refused(value, tmp_path):
    with pytest.raises(InputError, match=f"line 12: '{value}' is not a date"):
        ending(tmp_path, [value, "20300101", "20300101", "20300101", "20300101"])
    with pytest.raises(InputError, match=f"'{value}' is not a date"):
        prepared(tmp_path / "events", grid_shop([*(day.replace("-", "") for day in DAYS[:5]), value]))


@pytest.mark.parametrize("clock", ["09", "0930", "093000", "093000123"])
def test_a_date_in_digits_alone_is_a_date(clock, tmp_path):
    dataset = prepared(tmp_path, grid_shop([day.replace("-", "") + clock for day in DAYS]))
    assert dataset.manifest["split"]["test_from"].startswith("2025-03-01 09:")


@pytest.mark.parametrize("value", ["0", "9999-12-31", "1900-01-01"])
def test_a_purchase_with_a_placeholder_for_its_date_is_undated(value, tmp_path):
    dataset = prepared(tmp_path, grid_shop([*DAYS[:5], value]), split="time")
    assert edges(dataset, "user_bundle")["u0", "b15"] == Split.TRAIN
    assert any(note.startswith("60 user-bundle pairs have no date") for note in dataset.manifest["summary"]["notes"])


@pytest.mark.parametrize(("since", "kept"), [("2025", 180), (2025, 180), ("2024-03", 240), ("20240201", 300)])
def test_since_takes_a_year_or_a_month(since, kept, tmp_path):
    assert prepared(tmp_path, grid_shop(DAYS), since=since).edge_count("user_bundle") == kept


def test_small_numbers_order_the_rows_and_are_never_shown_as_dates(tmp_path):
    tables = grid_shop(["0", "5", "9", "100", "200", "300"])
    dataset = prepared(tmp_path, tables, since="5", validation_from="200", test_from=300, where="timestamp <> 9")
    assert dataset.manifest["edges"]["user_bundle"] == {"train": 120, "validation": 60, "test": 60}
    assert dataset.manifest["split"]["test_from"] == "300"
    with pytest.raises(InputError, match="timestamps are small numbers"):
        prepared(tmp_path, tables, since="2024-01-01")
    with pytest.raises(InputError, match="not a clear date"):
        prepared(tmp_path, grid_shop(DAYS), since="17")


@pytest.mark.parametrize("start", ["2025-03-01", "2025-02-28T18:00", date(2025, 3, 1)])
def test_one_days_pairs_are_divided_between_validation_and_test(start, tmp_path):
    dataset = prepared(tmp_path, grid_shop(DAYS), validation_from=start)
    counts = dataset.manifest["edges"]["user_bundle"]
    assert counts["train"] == 300 and min(counts["validation"], counts["test"]) > 20
    assert prepared(tmp_path, grid_shop(DAYS), validation_from=start, partitions=3).fingerprint == dataset.fingerprint


def order_lines(*more):
    shop = grid_shop(DAYS)
    lines = [
        [*row, item] for row in shop["user_bundle"][1:] for bundle, item in shop["bundle_item"] if bundle == row[1]
    ]
    return {"orders": [["user_id", "bundle_id", "timestamp", "item_id"], *lines, *more]}


@pytest.mark.parametrize("split", ["time", "last"])
def test_contents_that_only_a_later_line_shows_are_withheld(split, tmp_path):
    more = ["u15", "b0", DAYS[5], "late"], ["u0", "b0", DAYS[0], "early"], ["u15", "b0", DAYS[5], "early"]
    dataset = prepared(tmp_path, order_lines(*more), split=split)
    assert edges(dataset, "bundle_item", [Split.WITHHELD]).keys() == {("b0", "late")}
    assert ("late", "b0") not in edges(dataset, "item_bundle", TRAINING)
    assert edges(dataset, "bundle_item")["b0", "early"] == Split.TRAIN


def test_dated_contents_are_cut_unless_the_date_is_their_exports(tmp_path):
    tables = grid_shop(DAYS)
    header, *rows = tables["bundle_item"]
    tables["bundle_item"] = [[*header, "added_at"], *([*row, DAYS[0]] for row in rows), ["b0", "late", DAYS[5]]]
    assert edges(prepared(tmp_path, tables), "bundle_item", [Split.WITHHELD]).keys() == {("b0", "late")}
    tables["bundle_item"] = [[*header, "timestamp"], *([*row, "2026-01-01"] for row in rows)]
    assert not edges(prepared(tmp_path, tables), "bundle_item", [Split.WITHHELD])


def test_a_given_split_is_used_beside_an_unsplit_table_that_agrees(tmp_path):
    tables = grid_shop(DAYS)
    header, *rows = tables["user_bundle"]
    tables |= {f"user_bundle_{part}": [header, *rows[at::3]] for at, part in enumerate(("train", "valid", "test"))}
    thirds = {"train": 120, "validation": 120, "test": 120}
    assert prepared(tmp_path, tables).manifest["edges"]["user_bundle"] == thirds
    lines = {name: own for name, own in (tables | order_lines()).items() if name != "user_bundle"}
    assert prepared(tmp_path / "orders", lines).manifest["edges"]["user_bundle"] == thirds

    tables["user_bundle"] = [header, *rows[2:], ["u0", "b1", DAYS[0]]]
    with pytest.raises(InputError, match=r"has 1 pairs that the given split lacks, and lacks 2.*--split given"):
        prepared(tmp_path, tables)
    assert prepared(tmp_path, tables, split="given").manifest["edges"]["user_bundle"] == thirds
    assert prepared(tmp_path, tables, split="time").edge_count("user_bundle") == 359


def test_digits_that_end_with_the_year_are_dates(tmp_path):
    dataset = prepared(tmp_path, grid_shop(["28012024", "05022024", "06032024", "01042024", "02052024", "03062024"]))
    assert dataset.manifest["split"]["test_from"] == "2024-06-03 00:00:00"
