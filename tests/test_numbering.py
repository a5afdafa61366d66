"""Coding and numbering IDs, and shuffling edges, however the work is divided."""

import hashlib
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hclbr_dist as api
from data_prep import dictionaries, numbering, synth
from data_prep import prepare as preparing
from data_prep.coding import IdCoder
from data_prep.keys import keys_of
from data_prep.scratch import Shuffle
from hclbr_common import tasks
from hclbr_common.hashing import id_keys
from hclbr_common.storage import Location
from tests.helpers import all_edges, attributes, ids, prepared, random_tables


def test_keys_are_md5_s_at_every_length():
    texts = [("é" * length + "x" * 300)[:length] for length in range(140)] + ["y" * n for n in range(1025)]
    assert keys_of(pa.array(["skipped", *texts])[1:]).tolist() == id_keys(texts).tolist()


@given(st.lists(st.lists(st.text("ab\0é", max_size=18), max_size=40), max_size=4), st.sampled_from([0, 2, 32]))
def test_each_distinct_id_gets_the_next_code_even_if_all_hashes_collide(batches, hash_bits):
    coder, expected = IdCoder(), {}
    coder.hash_bits = hash_bits
    for batch in batches:
        found = coder.codes(pa.array(["skipped", *batch], pa.string())[1:])
        assert found.tolist() == [expected.setdefault(text, len(expected)) for text in batch]
    assert coder.ids().to_pylist() == list(expected)


def test_ids_stay_exact_when_their_hashes_and_their_keys_collide(tmp_path, monkeypatch):
    expected = all_edges(prepared(tmp_path / "plain", tables := random_tables(0, dated=True), split="last"))
    monkeypatch.setattr(IdCoder, "hash_bits", 1)
    for module in (dictionaries, numbering):
        monkeypatch.setattr(module, "keys_of", lambda text: keys_of(text) >> np.uint64(62) << np.uint64(62))
    dataset = prepared(tmp_path / "colliding", tables, split="last")
    assert {name: set(pairs) for name, pairs in all_edges(dataset).items()} == {n: set(p) for n, p in expected.items()}
    users = ids(dataset, "user")
    assert users == sorted(users, key=lambda user: (hashlib.md5(user.encode()).digest()[7] >> 6, user))


def test_many_dictionaries_ranges_and_groups_give_the_dataset_that_one_of_each_does(tmp_path, monkeypatch):
    monkeypatch.setattr(synth, "ROWS_PER_FILE", 2000)
    source = api.synth(tmp_path / "source", api.SynthOptions(600, 400, 600))
    whole = api.prepare(source, tmp_path / "whole")
    monkeypatch.setattr(dictionaries, "MOST_DICTIONARY_BYTES", 1)
    monkeypatch.setattr(dictionaries, "IDS_PER_RANGE", 100)
    monkeypatch.setattr(numbering, "ENTRIES_PER_TASK", 500)
    divided = api.prepare(source, tmp_path / "divided", api.PrepareOptions(partitions=19))
    assert divided.fingerprint == whole.fingerprint and divided.manifest["summary"] == whole.manifest["summary"]
    assert all_edges(divided) == all_edges(whole) and attributes(divided, "user") == attributes(whole, "user")


@pytest.mark.parametrize("option", [{}, {"k_core": 2}])
def test_an_attribute_that_is_named_after_another_kind_stays_an_attribute(tmp_path, option):
    bundles = [["bundle_id", "user", "item"], *([f"b{n}", f"curator {n % 2}", "x"] for n in range(20))]
    dataset = prepared(tmp_path, random_tables(0) | {"bundles": bundles}, **option)
    assert attributes(dataset, "bundle")["b3"] == {"user": "curator 1", "item": "x"}


def test_a_shuffle_opens_files_in_proportion_to_its_rows(tmp_path, monkeypatch):
    opened, open_file = Counter(), Location.open
    monkeypatch.setattr(Location, "open", lambda file: (opened.update([size]), open_file(file))[1])
    for size in (16, 64):
        shuffle, sources = Shuffle(Location.of(tmp_path / str(size)), 10 * size, size), np.arange(10 * size)
        for writer in range(size):
            shuffle.write(str(writer), {"source": sources})
        for first in shuffle.groups():
            shuffle.divide(first)
        for part in range(size):
            assert Counter(shuffle.read(part)["source"]) == dict.fromkeys(range(10 * part, 10 * part + 10), size)
    assert opened[64] == 4 * opened[16]


@pytest.mark.parametrize("option", [{}, {"k_core": 3}])
def test_every_task_of_prepare_can_run_twice(shop_source, tmp_path, monkeypatch, option):
    options = api.PrepareOptions(partitions=9, **option)
    once = api.prepare(shop_source, tmp_path / "once", options)
    monkeypatch.setattr(preparing, "Retried", lambda task: lambda: (task(), tasks.Retried(task)())[1])
    twice = api.prepare(shop_source, tmp_path / "twice", options)
    assert (twice.fingerprint, twice.manifest["summary"]) == (once.fingerprint, once.manifest["summary"])
