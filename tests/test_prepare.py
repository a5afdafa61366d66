import errno
import hashlib
import http.server
import random
import subprocess
import threading
import time
from collections import Counter
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hclbr_dist as api
from data_prep import download, numbering
from data_prep.dataset import RELATIONS, Dataset, Split, reverse
from hclbr_common.storage import Location
from hclbr_dist import InputError, PrepareOptions, SynthOptions
from tests.helpers import all_edges, edges, ids, prepared, random_tables, write_source

TRAIN, VALIDATION, TEST, WITHHELD, RETURNED = list(Split)[:5]


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(1, 4), st.integers(2, 40), st.sampled_from(["time", "last", "random"]))
def test_row_order_files_and_partitions_change_nothing(tmp_path_factory, seed, files, partitions, split):
    folder, tables = tmp_path_factory.mktemp("any"), random_tables(seed, dated=True)
    plain = prepared(folder, tables, split=split)
    for name, (header, *rows) in tables.items():
        rows += rows[:9]
        random.Random(seed).shuffle(rows)
        write_source(folder / "parts" / name, **{f"part{at}": [header, *rows[at::files]] for at in range(files)})
    other = api.prepare(folder / "parts", folder / "other", PrepareOptions(split=split, partitions=partitions))
    assert all_edges(other) == all_edges(plain)
    assert other.fingerprint == plain.fingerprint
    for relation in RELATIONS:
        assert {pair[::-1]: s for pair, s in edges(other, reverse(relation)).items()} == edges(plain, relation)


def test_a_time_split_cuts_both_graphs_at_first_purchase(tmp_path):
    tables = random_tables(2, users=300, dated=True)
    first = {name: {(a, b): timestamp for a, b, timestamp in tables[name][1:]} for name in ("user_bundle", "user_item")}
    tables["user_bundle"] += [[user, bundle, 1_800_000_000] for user, bundle, _ in tables["user_bundle"][1:99]]
    dataset = prepared(tmp_path, tables)
    assert dataset.manifest["split"]["method"] == "time"
    pairs = edges(dataset, "user_bundle")
    timestamps = {
        split: [first["user_bundle"][pair] for pair in pairs if pairs[pair] == split]
        for split in (TRAIN, VALIDATION, TEST)
    }
    assert (
        max(timestamps[TRAIN])
        < (cut := min(timestamps[VALIDATION]))
        <= max(timestamps[VALIDATION])
        < min(timestamps[TEST])
    )
    assert len(timestamps[TEST]) / len(pairs) == pytest.approx(0.1, abs=0.03)
    assert edges(dataset, "user_item") == {
        pair: WITHHELD if t >= min(timestamps[TEST]) else VALIDATION if t >= cut else TRAIN
        for pair, t in first["user_item"].items()
    }
    assert dataset.manifest["summary"]["dropped"]["user_bundle"] == {"repeat": 98}


def test_too_few_users_for_a_time_split_says_so(tmp_path):
    split = prepared(tmp_path, random_tables(2, dated=True)).manifest["split"]
    assert split["method"] == "random"
    assert "validation users with a history" in split["reason"]


def test_last_holds_out_each_users_latest(tmp_path):
    tables = random_tables(3, dated=True)
    pairs = edges(prepared(tmp_path, tables, split="last"), "user_bundle")
    for user in {user for user, _ in pairs}:
        own = sorted((timestamp, pairs[u, b]) for u, b, timestamp in tables["user_bundle"][1:] if u == user)
        assert [split for _, split in own] == [TRAIN] * max(1, len(own) - 2) + [VALIDATION, TEST][
            max(0, 3 - len(own)) :
        ]


def test_a_random_split_keeps_its_shares_and_a_history_for_everyone(tmp_path):
    tables = random_tables(4, users=800, bundles=60)
    pairs = edges(prepared(tmp_path, tables), "user_bundle")
    shares = [Counter(pairs.values())[split] / len(pairs) for split in (TRAIN, VALIDATION, TEST)]
    assert shares == pytest.approx([0.7, 0.1, 0.2], abs=0.015)
    assert {user for user, _ in pairs} == {user for (user, _), split in pairs.items() if split == TRAIN}
    assert edges(prepared(tmp_path, tables, seed=1), "user_bundle") != pairs


def test_a_given_split_is_kept_and_a_pair_is_never_on_both_sides(tmp_path):
    tables = random_tables(5)
    header, *rows = tables.pop("user_bundle")
    given = {"user_bundle_train": [header, *rows[:100]], "user_bundle_tune": [header, *rows[98:120]]}
    pairs = edges(prepared(tmp_path, tables | given), "user_bundle")
    assert pairs == {tuple(row): TRAIN if at < 100 else VALIDATION for at, row in enumerate(rows[:120])}


def test_where_since_and_sampling_cut_rows_and_count_them(tmp_path):
    tables = random_tables(7, users=100, dated=True)
    header, *rows = tables["user_bundle"]
    tables["user_bundle"] = [
        [*header, "Country", "amount"],
        *([*row, ["DE", "FR"][at % 2], at] for at, row in enumerate(rows)),
    ]
    dataset = prepared(tmp_path, tables, where="country = 'DE' AND amount >= 9", since="2023-11-20")
    late = [(at, row) for at, row in enumerate(rows) if row[2] >= 1_700_438_400]
    assert set(edges(dataset, "user_bundle")) == {(u, b) for at, (u, b, _) in late if at % 2 == 0 and at >= 9}
    assert sum(dataset.manifest["summary"]["dropped"]["user_bundle"].values()) + dataset.edge_count(
        "user_bundle"
    ) == len(rows)

    dataset = prepared(tmp_path, tables, sample_users=25)
    assert len(users := set(ids(dataset, "user"))) == 25
    for name, own in tables.items():
        assert set(edges(dataset, name)) == {
            tuple(row[:2]) for row in own[1:] if row[0] in users or name == "bundle_item"
        }


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("colour = 1", "No table"),
        ("1); DROP TABLE batch; SELECT (1", "not one SQL"),
        ("(FROM read_text('x') SELECT true)", "--where fails"),
    ],
)
def test_a_bad_condition_is_refused(tmp_path, condition, cause):
    with pytest.raises(InputError, match=cause):
        prepared(tmp_path, random_tables(7), where=condition)


def test_k_core_matches_brute_force(tmp_path):
    tables = random_tables(8, users=60, bundles=60)
    pairs = {tuple(row) for row in tables["user_bundle"][1:]}
    for _ in range(50):
        degrees = Counter(node for pair in pairs for node in pair)
        pairs = {pair for pair in pairs if min(map(degrees.get, pair)) >= 4}
    assert set(edges(prepared(tmp_path, tables, k_core=4), "user_bundle")) == pairs


def test_the_summary_names_an_id_that_dominates(tmp_path):
    tables = random_tables(9, users=200, bundles=400)
    tables["user_bundle"] += [["guest", f"b{bundle}"] for bundle in range(400)]
    (hub,) = prepared(tmp_path, tables).manifest["summary"]["dominant"]
    assert (hub["kind"], hub["id"]) == ("user", "guest")


def test_id_maps_span_row_groups_and_have_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(numbering, "IDS_PER_ROW_GROUP", 7)
    dataset = prepared(tmp_path, random_tables(9))
    numbers = np.random.default_rng(0).permutation(dataset.counts["user"])
    assert dataset.id_map("user").numbers(dataset.id_map("user").ids(numbers).to_pylist()).tolist() == numbers.tolist()
    monkeypatch.setattr(numbering, "MAX_NODES", 10)
    with pytest.raises(InputError, match="the limit"):
        prepared(tmp_path, random_tables(9))


def test_a_folder_that_is_not_a_dataset_is_left_alone(tmp_path):
    write_source(tmp_path / "dataset", precious=[["x"]])
    with pytest.raises(InputError, match="not a dataset"):
        prepared(tmp_path, random_tables(0))
    assert [file.name for file in (tmp_path / "dataset").iterdir()] == ["precious.csv"]


def test_a_full_disk_or_sigkill_leaves_the_earlier_dataset(tmp_path, shop_source, monkeypatch):
    before, place = all_edges(prepared(tmp_path, random_tables(0))), tmp_path / "dataset"

    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(pq.ParquetWriter, "write_table", full_disk)
        api.prepare(shop_source, place)
    assert all_edges(Dataset.open(place)) == before
    assert len(list(place.iterdir())) == 2

    with subprocess.Popen(["hclbr", "prepare", shop_source, place, "--partitions", "200"]) as job:
        while job.poll() is None and len(list(place.glob("data-*/edges"))) < 2:
            time.sleep(0.005)
        job.kill()
    assert job.returncode == -9
    assert all_edges(Dataset.open(place)) == before
    api.prepare(shop_source, place)
    assert len(list(place.iterdir())) == 2


def test_prepare_from_and_to_s3(s3, shop_source, shop):
    for file in shop_source.rglob("*.parquet"):
        Location.of(file).copy_to(Location.of(s3(f"source/{file.relative_to(shop_source)}")))
    api.prepare(s3("source"), s3("prepared"))
    assert all_edges(Dataset.open(s3("prepared"))) == all_edges(shop)


def test_a_newer_format_is_refused(tmp_path):
    dataset = prepared(tmp_path, random_tables(0))
    (dataset.location / "manifest.json").write_json(dataset.manifest | {"version": 99})
    with pytest.raises(InputError, match="Upgrade"):
        Dataset.open(dataset.location)


def test_synth_is_seeded_exact_in_size_and_free_of_echo(tmp_path, shop_source, shop):
    size = {"users": 600, "bundles": 400, "items": 600}
    again, other = (
        api.prepare(api.synth(tmp_path / "s", SynthOptions(**size, seed=seed)), tmp_path / f"d{seed}")
        for seed in (0, 1)
    )
    assert again.fingerprint == shop.fingerprint != other.fingerprint
    assert [shop.edge_count(relation) for relation in RELATIONS] == [7200, 12000, 3200]
    assert not shop.manifest["summary"]["echo"]["found"]
    launches = pq.read_table(shop_source / "bundles").to_pandas().set_index("bundle_id")["available_from"]
    sales = pq.read_table(shop_source / "user_bundle").to_pandas()
    assert (sales["timestamp"] >= sales["bundle_id"].map(launches)).all() and launches.nunique() > 40
    with pytest.raises(InputError, match="other files"):
        api.synth(write_source(tmp_path / "mine", users=[["user_id"]]))


@pytest.fixture
def mirror(tmp_path):
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield tmp_path / "served", f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download_checks_each_hash(mirror, tmp_path, monkeypatch):
    served, address = mirror
    hashes = {"a.csv": hashlib.sha1(b"blob 3\0x\r\n").hexdigest()}
    monkeypatch.setitem(download.BENCHMARKS, "Youshu", download.Benchmark("repo", hashes))
    with pytest.raises(InputError, match="cannot be fetched"):
        api.download("youshu", tmp_path / "out", address)
    write_source(served / "repo", a=[["y"]])
    with pytest.raises(InputError, match="pinned hash"):
        api.download("youshu", tmp_path / "out", address)
    assert not (tmp_path / "out" / "a.csv").exists()
    write_source(served / "repo", a=[["x"]])
    api.download("youshu", tmp_path / "out", address)
    assert (tmp_path / "out" / "a.csv").read_bytes() == b"x\r\n"


def test_the_pinned_youshu_is_the_published_one(mirror, tmp_path, real_data):
    served, address = mirror
    (place := served / download.BENCHMARKS["Youshu"].address).parent.mkdir(parents=True)
    place.symlink_to(real_data / "Youshu")
    dataset = api.prepare(api.download("Youshu", tmp_path / "source", address), tmp_path / "dataset")
    assert dataset.counts == {"user": 8039, "bundle": 4771, "item": 32770}


@pytest.mark.parametrize(("column", "is_read"), [("InvoiceDate", True), ("purchased_at", True), ("boughtOn", False)])
def test_a_date_column_is_read_or_named_in_a_note(tmp_path, column, is_read):
    tables = random_tables(0, dated=True)
    tables["user_bundle"][0][2] = column
    manifest = prepared(tmp_path, tables).manifest
    assert manifest["dated"] == is_read
    assert any(note.startswith(f"{column} was not read") for note in manifest["summary"]["notes"]) != is_read


def test_a_cut_off_outside_the_data_is_told_the_datas_span(tmp_path):
    with pytest.raises(InputError, match=r"run from about 2023-11-14 .* to 2024-01-12"):
        prepared(tmp_path, random_tables(0, dated=True), validation_from="2025-01-01")
