"""The echo guard: what it finds, what it leaves, and that its withholding gives nothing away."""

import numpy as np
import pandas as pd
import pytest

import hclbr_dist as api
from benchmarks.echo import BUNDLES, ITEMS, shop
from data_prep.dataset import TRAINING, Split
from hclbr_dist import PrepareOptions
from tests.helpers import edges, prepared, random_tables


def cover(dataset, splits):
    """The mean share of these pairs' bundles' items that training sees their users have."""
    contents, owned = {}, edges(dataset, "user_item", TRAINING)
    for bundle, item in edges(dataset, "bundle_item"):
        contents.setdefault(bundle, []).append(item)
    return np.mean(
        [(user, item) in owned for user, bundle in edges(dataset, "user_bundle", splits) for item in contents[bundle]]
    )


@pytest.mark.parametrize("dated", [False, True])
@pytest.mark.parametrize("share", [0.1, 0.3, 0.8, 1])
def test_echo_is_measured_at_any_share(share, dated, tmp_path):
    echo = api.prepare(shop(share, dated, users=400)[0], tmp_path).manifest["summary"]["echo"]
    assert echo["found"] and echo["logged_share"] == pytest.approx(share, abs=0.04)


@pytest.mark.parametrize(("tastes", "own_items"), [(12, 25), (12, 150), (60, 25), (30, 50), (1, 600)])
def test_taste_is_no_echo_however_strong(tastes, own_items, tmp_path):
    dataset = api.prepare(shop(0, False, tastes, 600, own_items)[0], tmp_path)
    assert dataset.manifest["summary"]["echo"]["own_bundles"] > 0.05
    assert not edges(dataset, "user_item", [Split.WITHHELD])


@pytest.mark.parametrize(("share", "dated", "split"), [(0.3, False, "auto"), (1, False, "auto"), (0.5, True, "random")])
def test_a_held_out_bundle_is_covered_as_much_as_any_other(share, dated, split, tmp_path):
    tables, _ = shop(share, dated, tastes=1, users=400, own_items=ITEMS // 10)
    dataset = api.prepare(tables, tmp_path / "guarded", PrepareOptions(split=split))
    by_chance = dataset.edge_count("user_item", TRAINING) / 400 / ITEMS
    assert cover(dataset, [Split.VALIDATION, Split.TEST]) == pytest.approx(by_chance, rel=0.08)
    other = api.prepare(tables, tmp_path / "other", PrepareOptions(split=split, partitions=3))
    assert other.fingerprint == dataset.fingerprint
    kept = api.prepare(tables, tmp_path / "kept", PrepareOptions(split=split, keep_echo=True))
    assert cover(kept, [Split.TEST]) >= share and not edges(kept, "user_item", [Split.WITHHELD])


@pytest.mark.parametrize("logged", [[Split.TRAIN], [Split.VALIDATION, Split.TEST]])
def test_a_shop_that_logged_only_some_sales_leaves_neither_echo_nor_hole(logged, tmp_path):
    tables, _ = shop(0, False, tastes=1, users=400, own_items=ITEMS // 10)
    sales = pd.DataFrame(
        edges(api.prepare(tables, tmp_path), "user_bundle", logged).keys(), columns=["user_id", "bundle_id"]
    )
    echoes = sales.astype(int).merge(tables["bundle_item"].to_pandas())[["user_id", "item_id"]]
    dataset = api.prepare(tables | {"user_item": pd.concat([tables["user_item"].to_pandas(), echoes])}, tmp_path)
    by_chance = dataset.edge_count("user_item", TRAINING) / 400 / ITEMS
    assert cover(dataset, [Split.VALIDATION, Split.TEST]) == pytest.approx(by_chance, rel=0.1)


def test_a_taste_in_items_that_bundles_do_not_follow_hides_no_echo(tmp_path):
    tables, rng = shop(0, False, users=600, own_items=150)[0], np.random.default_rng(0)
    contents = pd.DataFrame({"bundle_id": np.arange(6000) // 10, "item_id": rng.integers(ITEMS, size=6000)})
    echoes = tables["user_bundle"].to_pandas().merge(contents).sample(frac=0.3, random_state=0)[["user_id", "item_id"]]
    tables |= {"bundle_item": contents, "user_item": pd.concat([tables["user_item"].to_pandas(), echoes])}
    dataset = api.prepare(tables, tmp_path)
    by_chance = dataset.edge_count("user_item", TRAINING) / 600 / ITEMS
    assert cover(dataset, [Split.VALIDATION, Split.TEST]) == pytest.approx(by_chance, rel=0.15)


def test_with_random_purchases_the_ranker_scores_at_chance(tmp_path):
    dataset = api.prepare(shop(0.8, False, tastes=1, users=1500, own_items=ITEMS // 10)[0], tmp_path / "dataset")
    report = api.train(dataset.location, tmp_path / "run", max_steps=10, threads=1)
    for recall in (report["test"]["recall@20"], report["baselines"]["item_overlap"]["recall@20"]):
        assert recall == pytest.approx(20 / BUNDLES, abs=0.012)


def test_echo_that_is_logged_just_before_its_purchase_is_withheld_too(tmp_path):
    tables = random_tables(6, users=60, bundles=50, items=150, dated=True)
    echoes = [
        (user, bundle, item, timestamp)
        for user, bundle, timestamp in tables["user_bundle"][1:]
        for b, item in tables["bundle_item"]
        if b == bundle
    ]
    tables["user_item"][1:] = [[user, item, timestamp - 60] for user, _, item, timestamp in echoes]
    dataset = prepared(tmp_path, tables, split="last")
    training = edges(dataset, "user_bundle", TRAINING)
    assert set(edges(dataset, "user_item", TRAINING)) == {
        (u, item) for u, bundle, item, _ in echoes if (u, bundle) in training
    }
