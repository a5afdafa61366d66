"""Warm starts, and scoring a live model on newer data."""

import shutil

import numpy as np
import pytest

import hclbr_dist as api
from data_prep.dataset import KINDS, Split
from hclbr_dist import InputError
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.store.run import SCORER, Run
from hclbr_dist.training.warm_start import start_from
from tests.helpers import QUICK, edges, given_split, grid_shop, ids, prepared, served_tables, without_ids
from tests.steps import stepper_for

BRIEF = QUICK | {"max_steps": 1}


def test_daily_retraining_never_scores_what_the_earlier_model_saw(shop, tmp_path):
    def yesterday(parts):
        return [[pair for pair in parts[0] if pair[0] != "u5" and pair[1] != "b3"], parts[1][::2], parts[2][::2]]

    def today(parts):
        return [[*parts[0], ("newcomer", "b1"), ("u1", "launch")], parts[1], [*parts[2], ("newcomer", "launch")]]

    old, new = given_split(shop, tmp_path / "old", yesterday), given_split(shop, tmp_path / "new", today)
    api.train(old.location, live := tmp_path / "live", **QUICK | {"max_steps": 100})
    unseen = edges(new, "user_bundle", [Split.TEST]).keys() - edges(old, "user_bundle").keys()
    brief = QUICK | {"max_steps": 1}
    warm = api.train(new.location, tmp_path / "warm", **brief, init_from=str(live))
    cold = api.train(new.location, tmp_path / "cold", **brief)
    for report in (warm, api.evaluate(live, new.location)):
        assert report["users"]["test"]["users"] == len({user for user, _ in unseen})
        assert sum(band["pairs"] for band in report["by_bundle_popularity"].values()) == len(unseen)
    assert api.compare([tmp_path / "warm", tmp_path / "cold"]).warnings() and cold["test_set"] != warm["test_set"]
    assert "cold" in api.compare([live, tmp_path / "cold"], new.location).worse()
    assert api.compare([tmp_path / "warm", tmp_path / "cold"], new.location).worse() == ["cold"]
    with pytest.raises(InputError, match="has seen every validation pair"):
        api.train(old.location, tmp_path / "again", **brief, init_from=str(live))


def test_a_chain_of_warm_starts_scores_nothing_that_an_ancestor_saw(shop, tmp_path):
    def day(name, change):
        return given_split(shop, tmp_path / name, change).location

    # Monday trains on half of Wednesday's test pairs. Tuesday's data has none of them.
    monday = day("monday", lambda parts: [parts[0] + parts[2][::2], parts[1][::3], []])
    tuesday = day("tuesday", lambda parts: [parts[0], parts[1][1::3], []])
    wednesday = day("wednesday", lambda parts: [parts[0], parts[1][2::3], parts[2]])
    api.train(monday, tmp_path / "1", **QUICK)
    api.train(tuesday, tmp_path / "2", **BRIEF, init_from=str(tmp_path / "1"))
    stored = api.train(wednesday, tmp_path / "3", **BRIEF, init_from=str(tmp_path / "2"))

    held_out = len(edges(shop, "user_bundle", [Split.TEST]))
    for report in (stored, api.evaluate(tmp_path / "2", wednesday)):
        assert sum(band["pairs"] for band in report["by_bundle_popularity"].values()) == held_out // 2
        assert report["users"]["test"]["seen_pairs_left_out"] == held_out - held_out // 2
    assert api.evaluate(tmp_path / "3", wednesday)["test"] == stored["test"]

    shutil.rmtree(tmp_path / "2")
    resumed = api.train(wednesday, tmp_path / "3", **QUICK, init_from=str(tmp_path / "2"))
    assert (resumed["steps"], resumed["test_set"]) == (40, stored["test_set"])


def test_a_day_with_few_validation_users_keeps_the_earlier_scorer(shop, tmp_path):
    old = given_split(shop, tmp_path / "old", lambda parts: [*parts[:2], []])
    new = given_split(shop, tmp_path / "new", lambda parts: [parts[0] + parts[1], parts[2][:12], parts[2][12:]])
    settings = QUICK | {"rerank": True}
    live = api.train(old.location, tmp_path / "live", **settings | {"max_steps": 100})
    warm = api.train(new.location, tmp_path / "warm", **settings, init_from=str(tmp_path / "live"))
    assert warm["served_by"] == live["served_by"] and warm["users"]["validation"]["users"] <= 12
    before, after = (
        np.ravel((Run.open(tmp_path / name).model_folder / SCORER).read_json()["weights"]) for name in ("live", "warm")
    )
    assert 0 < np.linalg.norm(after - before) < 0.25 * np.linalg.norm(before)
    comparison = api.compare([tmp_path / "live", tmp_path / "warm"], new.location)
    assert not comparison.worse() and not comparison.warnings()


def test_a_gate_says_when_the_live_model_has_had_more_data(shop, tmp_path):
    old = given_split(shop, tmp_path / "old", lambda parts: [*parts[:2], []])
    api.train(old.location, tmp_path / "live", model="popularity")
    api.train(new := given_split(shop, tmp_path / "today").location, tmp_path / "new", model="popularity")
    (warning,) = api.compare([tmp_path / "live", tmp_path / "new"], new).warnings()
    assert "live has trained on 100% of the pairs" in warning


@pytest.mark.parametrize("features", ["auto", "off"])
def test_known_ids_keep_their_rows_and_new_ones_start_near_their_trained_ones(shop, shop_run, tmp_path, features):
    fewer = without_ids(shop_run, tmp_path / "fewer", every=10)
    stepper = stepper_for(shop, ProcessGroup(), features=features)
    start_from(fewer, shop, stepper.shard, stepper.replica)
    started = np.concatenate([stepper.replica.inputs(kind, range(shop.counts[kind])) for kind in KINDS])
    trained = served_tables(shop_run)
    is_new = np.concatenate([np.arange(len(ids(shop, kind))) % 10 == 0 for kind in KINDS])
    np.testing.assert_allclose(started[~is_new], trained[~is_new], atol=1e-6)
    cosines = (started * trained).sum(1) / np.linalg.norm(started, axis=1) / np.linalg.norm(trained, axis=1)
    assert 0.3 < cosines[is_new].mean() < 0.99


def test_a_refused_warm_start_leaves_its_folder_free(shop, shop_run, tmp_path):
    with pytest.raises(InputError, match="has seen every validation pair"):
        api.train(shop.location, tmp_path / "run", **BRIEF, init_from=str(shop_run))
    assert api.train(shop.location, tmp_path / "run", **BRIEF)["steps"] == 1
    with pytest.raises(InputError, match="holds a password") as refusal:
        api.train(shop.location, tmp_path / "other", init_from="s3://key:secret@bucket/run")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("days_away", [1, 2])
def test_a_trained_pair_is_not_scored_after_its_user_or_bundle_was_away(side, days_away, tmp_path):
    tables = grid_shop()
    header, *rows = tables["user_bundle"]
    away = ("u0", "b0")[side]

    def day(number, train, test, contents):
        valid = [[f"u{user}", f"b{(user + 1 + 3 * number) % 30}"] for user in range(1, 60)]
        parts = {"train": train, "valid": [row for row in valid if away not in row], "test": test}
        given = {f"user_bundle_{name}": [header, *own] for name, own in parts.items() if own}
        dataset = prepared(tmp_path / f"day{number}", given | {"bundle_item": contents})
        earlier = {"init_from": tmp_path / f"run{number - 1}"} if number else {}
        return api.train(dataset.location, tmp_path / f"run{number}", **BRIEF, **earlier)

    day(0, rows, [], tables["bundle_item"])
    others = [row for row in rows if away not in row]
    for number in range(1, days_away + 1):
        day(number, others, [], [row for row in tables["bundle_item"] if away not in row])
    back = [row for row in rows if away in row]
    scored = day(days_away + 1, others, [*back, ["u7", "b9"]], tables["bundle_item"])["users"]["test"]
    assert (scored["users"], scored["seen_pairs_left_out"]) == (1, len(back))
