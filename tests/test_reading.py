"""Files as people really save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hclbr_dist as api
from data_prep.dataset import Split, attribute_file
from hclbr_dist import InputError, PrepareOptions
from tests.helpers import all_edges, edges, ids, random_tables, write_source

TABLES = random_tables(1, dated=True)
HEADER, *ROWS = TABLES["user_bundle"]


def text(rows, separator=",", ending="\n", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator=ending, **options).writerows(rows)
    return out.getvalue().encode()


def dated(spelling):
    return text([HEADER, *([u, b, datetime.fromtimestamp(t, UTC).strftime(spelling)] for u, b, t in ROWS)])


def zipped(content):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("export.csv", content)
    return out.getvalue()


def parquet(rows=ROWS, header=HEADER):
    out = io.BytesIO()
    pq.write_table(pa.table(dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))), out)
    return out.getvalue()


CLEAN = text([HEADER, *ROWS])
SAME = {
    "semicolons.csv": text([HEADER, *ROWS], ";"),
    "tabs.csv": text([HEADER, *ROWS], "\t"),
    "pipes.txt": text([HEADER, *ROWS], "|"),
    "crlf.csv": text([HEADER, *ROWS], ending="\r\n"),
    "cr.csv": text([HEADER, *ROWS], ending="\r"),
    "bom.csv": b"\xef\xbb\xbf" + CLEAN,
    "quoted.csv": text([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "case.csv": text([[" User ID", "BUNDLE-ID ", "Time Stamp"], *ROWS]),
    "spaces.csv": CLEAN.replace(b",", b" , "),
    "empty_rows.csv": b"\n\n" + CLEAN.replace(b"\n", b"\n\n,,\n  \n", 5),
    "title.csv": b"Title,\nExported in May, by sales,\n\n" + CLEAN,
    "sep_line.csv": b"sep=;\n" + text([HEADER, *ROWS], ";"),
    "no_header.csv": text(ROWS),
    "no_header_words.csv": dated("%d %b %Y %H:%M:%S").partition(b"\n")[2],
    "prose.csv": text([[*HEADER, "note"], *([*row, "Soft\nred, blue, green, grey\nnew"] for row in ROWS)]),
    "joined_files.csv": CLEAN + CLEAN,
    "more_columns.csv": text([["note", *HEADER[::-1]], *(['a,"b"\nc', *row[::-1]] for row in ROWS)]),
    "bad_bytes_in_unused_column.csv": text([[*HEADER, "note"], *([*r, "?"] for r in ROWS)]).replace(b"?", b"\xe9"),
    "trailing_separator.csv": text([HEADER, *([*row, ""] for row in ROWS)]),
    "milliseconds.csv": text([HEADER, *([u, b, t * 1000] for u, b, t in ROWS)]),
    "iso.csv": dated("%Y-%m-%dT%H:%M:%SZ"),
    "offset.csv": text(
        [
            HEADER,
            *([u, b, datetime.fromtimestamp(t + 7200, UTC).strftime("%Y-%m-%d %H:%M:%S+02:00")] for u, b, t in ROWS),
        ]
    ),
    "day_first.csv": dated("%d/%m/%Y %H:%M:%S"),
    "month_first.csv": dated("%m/%d/%y %I:%M:%S %p"),
    "dots.csv": dated("%d.%m.%Y %H:%M:%S"),
    "words.csv": dated("%b %d, %Y %H:%M:%S"),
    "compact.csv": dated("%Y%m%d%H%M%S"),
    "spreadsheet_days.csv": text([HEADER, *([u, b, t / 86400 + 25569] for u, b, t in ROWS)]),
    "a.csv.gz": gzip.compress(CLEAN),
    "a.csv.bz2": bz2.compress(CLEAN),
    "a.csv.xz": lzma.compress(CLEAN),
    "a.csv.zst": pa.compress(CLEAN, "zstd", asbytes=True),
    "a.zip": zipped(CLEAN),
    "a.jsonl": "\n\n".join(json.dumps(dict(zip(HEADER, row, strict=True)) | {"x": [1]}) for row in ROWS).encode(),
    "a.parquet": parquet(),
}
REFUSED = {
    "empty.csv": (b"", "is empty"),
    "only_header.csv": (text([HEADER]), "has no rows"),
    "short_row.csv": (CLEAN.replace(b"\n", b"\n\nu1\n", 1), "line 3: 1 fields where 3"),
    "long_row.csv": (b"Title\n" + CLEAN + b"u1,b1,5,6\n", f"line {len(ROWS) + 3}: 4 fields"),
    "na_line.csv": (CLEAN + b"#N/A\n", "#N/A"),
    "bad_date.csv": (CLEAN.replace(b"\n", b"\n \nu1,b1,soon\n", 1), "line 3: 'soon' is not a date"),
    "either_order.csv": (text([HEADER, *([u, b, "01/02/2024"] for u, b, _ in ROWS)]), "line 2: '01/02/2024' may have"),
    "both_orders.csv": (text([HEADER, ["u1", "b1", "13/02/2024"], ["u1", "b2", "02/13/2024"]]), "has the month first"),
    "year_either_end.csv": (dated("%y-%m-%d"), "year first or last"),
    "numbered_columns.csv": (text([[0, 1, 2], *ROWS]), "--no-header"),
    "totals.csv": (CLEAN + b"Total,,5\n", "row of totals"),
    "emptied.csv": (b",,\n,,\n", "is empty"),
    "other_names.csv": (text([["who", "what", "when"], *ROWS]), "--column user_id=NAME"),
    "names_or_pair.csv": (b"alice,red\nbob,blue\n", "--no-header"),
    "twice.csv": (text([["user_id", "bundle_id", "User ID"], *ROWS]), "two columns"),
    "open_quote.csv": (text([[*HEADER, "n"], *([*r, "x"] for r in ROWS)]).replace(b",x", b',"x', 1), "line 2: .*quote"),
    "utf16.csv": (CLEAN.decode().encode("utf-16"), "--encoding"),
    "latin.csv": (CLEAN + b"caf\xe9,b1,5\n", "--encoding"),
    "rounded.csv": (CLEAN + b"1.23457E+18,b1,5\n", "spreadsheet has rounded"),
    "long_id.csv": (CLEAN + b"u" * 2000 + b",b1,5\n", "limit of 1024 bytes"),
    "long_line.csv": (CLEAN + b"u" * (13 << 20), "limit of 4 MiB"),
    "cut.csv.gz": (gzip.compress(CLEAN)[:-20], "truncated"),
    "cut.zip": (zipped(CLEAN)[:-30], "truncated"),
    "cut.parquet": (parquet()[:-20], "truncated"),
    "floats.parquet": (parquet([[1e17, "b1", 5]]), "cannot hold an ID exactly"),
    "broken.jsonl": (b'{"user_id": 1, "bundle_id": 2}\n{"user_id": \n', "line 2: .* not a JSON object"),
    "swapped.csv": (text([HEADER, *([b, u, t] for u, b, t in ROWS)]), "columns swapped"),
    "strangers.csv": (text([HEADER, *([u, f"x{b}", t] for u, b, t in ROWS)]), "share 0 bundle IDs"),
}


def prepare_with(folder, name, content, **options):
    source = write_source(folder / "source", **{table: TABLES[table] for table in ("user_item", "bundle_item")})
    (source / f"user_bundle.{name.partition('.')[2]}").write_bytes(content)
    return api.prepare(source, folder / "dataset", PrepareOptions(**{"split": "time"} | options))


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return prepare_with(tmp_path_factory.mktemp("clean"), "a.csv", CLEAN)


def test_the_clean_file_gives_its_own_pairs(clean):
    assert {name: set(pairs) for name, pairs in all_edges(clean).items()} == {
        name: {tuple(row[:2]) for row in rows[1:]} for name, rows in TABLES.items()
    }


@pytest.mark.parametrize("name", SAME)
def test_another_way_of_saving_gives_the_same_dataset(name, clean, tmp_path):
    dataset = prepare_with(tmp_path, name, SAME[name])
    assert dataset.fingerprint == clean.fingerprint
    summary = dataset.manifest["summary"]
    assert summary["rows_read"]["user_bundle"] - sum(summary["dropped"].get("user_bundle", {}).values()) == len(ROWS)


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_or_ambiguous_file_is_refused_by_name(name, tmp_path):
    content, cause = REFUSED[name]
    with pytest.raises(InputError, match=cause) as refusal:
        prepare_with(tmp_path, name, content)
    assert "user_bundle." in str(refusal.value)
    assert not (tmp_path / "dataset").exists()


def test_options_name_other_columns_and_spellings(clean, tmp_path):
    names = {"user_id": "who", "user_bundle.bundle_id": "what", "timestamp": "when"}
    assert prepare_with(tmp_path, "a.csv", REFUSED["other_names.csv"][0], column=names).fingerprint == clean.fingerprint
    assert (
        prepare_with(tmp_path, "a.csv", dated("%y-%m-%d %H:%M:%S"), date_order="ymd").fingerprint == clean.fingerprint
    )
    with pytest.raises(InputError, match="user_id=acount"):
        prepare_with(tmp_path, "a.csv", CLEAN, column={"user_id": "acount"})


def test_swapped_columns_are_noticed_among_dense_integer_ids(tmp_path):
    swapped = [["user_id", "bundle_id"], *([user % 10, user] for user in range(300))]
    source = write_source(tmp_path, user_bundle=swapped, bundle_item=[["bundle_id", "item_id"], *enumerate(range(10))])
    with pytest.raises(InputError, match="columns swapped"):
        api.prepare(source, tmp_path / "dataset")


@pytest.mark.parametrize(("order", "test_from"), [("dmy", "2024-01-09"), ("mdy", "2024-09-01")])
def test_date_order_settles_ambiguous_dates(order, test_from, tmp_path):
    rows = [[u, b, f"{1 + 10 * at // len(ROWS):02d}/01/2024"] for at, (u, b, _) in enumerate(ROWS)]
    dataset = prepare_with(tmp_path, "a.csv", text([HEADER, *rows]), date_order=order, test_share=0.15)
    assert dataset.manifest["split"]["test_from"].startswith(test_from)


def test_hive_partitions_give_their_columns(clean, tmp_path):
    source = write_source(tmp_path / "source", **{table: TABLES[table] for table in ("user_item", "bundle_item")})
    for bundle in {row[1] for row in ROWS}:
        (folder := source / "user_bundle" / f"bundle_id={bundle}").mkdir(parents=True)
        (folder / "000000_0").write_bytes(
            parquet([[u, t] for u, b, t in ROWS if b == bundle], ["user_id", "timestamp"])
        )
    (source / "user_bundle" / "_SUCCESS").touch()
    assert api.prepare(source, tmp_path / "dataset", PrepareOptions(split="time")).fingerprint == clean.fingerprint


def test_ids_come_back_exactly_and_join_across_types(tmp_path):
    users = [
        "007",
        "7",
        "1e3",
        "1000",
        "9223372036854775807",
        "9223372036854775806",
        "用户",
        "a b",
        "Nan",
        "1.0",
    ]
    source = write_source(
        tmp_path / "source",
        user_bundle=[["user_id", "bundle_id"], *([user, f"{bundle}.0"] for user in users for bundle in range(5))],
    )
    pq.write_table(
        pa.table({"bundle_id": range(5), "item_id": [1.0, 2.0, 3.0, 4.0, 5.0]}), source / "bundle_item.parquet"
    )
    (source / "user_item.jsonl").write_text(
        '{"user_id": 9223372036854775807, "item_id": "1"}\n{"user_id": "007", "item_id": 2}'
    )
    dataset = api.prepare(source, tmp_path / "dataset")
    assert sorted(ids(dataset, "user")) == sorted(users)
    assert dataset.counts == {"user": len(users), "bundle": 5, "item": 5}
    assert set(edges(dataset, "user_item")) == {("9223372036854775807", "1"), ("007", "2")}
    assert dataset.id_map("user").numbers([*ids(dataset, "user"), "07"]).tolist() == [*range(len(users)), -1]


@pytest.mark.parametrize("prices", [["1234.5", "2"], ["1.234,50", "2,00"], ["$1,234.50", "$2"], ["1 234,5 €", "2 €"]])
def test_attributes_are_kept_and_amounts_read(prices, tmp_path):
    bundles = [
        ["Bundle ID", "Price", "Main Genre"],
        ["b1", prices[0], "jazz"],
        ["new", prices[1], ""],
        ["b1", prices[0], "jazz"],
    ]
    dataset = api.prepare(write_source(tmp_path / "source", **TABLES, bundles=bundles), tmp_path / "dataset")
    rows = pq.read_table(attribute_file(dataset.folder, "bundle").path).to_pylist()
    found = {ids(dataset, "bundle")[row.pop("number")]: row for row in rows}
    assert found == {"b1": {"price": 1234.5, "main_genre": "jazz"}, "new": {"price": 2.0, "main_genre": None}}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [([["b1", "1,234"]], "decimals or thousands"), ([["b1", "1"], ["b1", "2"]], "two rows that differ")],
)
def test_unclear_attributes_are_refused(rows, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        api.prepare(
            write_source(tmp_path / "source", **TABLES, bundles=[["bundle_id", "price"], *rows]), tmp_path / "dataset"
        )


@pytest.mark.parametrize("day", ["2024-03-20", "45371", "20/03/2024"])
def test_availability_is_read_like_any_date(day, tmp_path):
    source = write_source(tmp_path / "source", **TABLES, bundles=[["bundle_id", "Available To"], ["b1", day]])
    table = pq.read_table(attribute_file(api.prepare(source, tmp_path / "dataset").folder, "bundle").path)
    assert table["available_to"].to_pylist() == [datetime(2024, 3, 20, tzinfo=UTC)]


def test_order_lines_need_no_reshaping(tmp_path):
    lines = [
        [f"u{user}", f"i{bundle}{part}", f"b{bundle}", 1] for user in range(9) for bundle in range(4) for part in "xy"
    ]
    lines += [
        ["u0", "i9", "", 2],
        ["u1", "i9", "NULL", 1],
        ["u2", "i9", "", -1],
        ["u0", "i5x", "b5", -1],
        ["", "i9", "", 1],
    ]
    source = write_source(tmp_path / "source", orders=[["Customer ID", "SKU", "Bundle", "Qty"], *lines])
    dataset = api.prepare(source / "orders.csv", tmp_path / "dataset")
    assert set(edges(dataset, "user_bundle")) == {
        (f"u{user}", f"b{bundle}") for user in range(9) for bundle in range(4)
    }
    assert edges(dataset, "user_item") == {("u0", "i9"): Split.TRAIN, ("u1", "i9"): Split.TRAIN}
    assert dataset.manifest["summary"]["repeat_share"] == 0
    assert dataset.manifest["summary"]["dropped"]["orders"] == {"return": 2, "no user_id": 1}
    assert {item for bundle, item in edges(dataset, "bundle_item") if bundle == "b0"} == {"i0x", "i0y"}

    write_source(source, bundle_item=[["bundle_id", "item_id"], ["b0", "i9"]])
    contents = edges(api.prepare(source, tmp_path / "dataset"), "bundle_item")
    assert {pair for pair in contents if pair[0] in ("b0", "b1")} == {("b0", "i9"), ("b1", "i1x"), ("b1", "i1y")}
