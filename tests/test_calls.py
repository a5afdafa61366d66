"""`Recommender` as programs call it: with frames, from threads, across processes, and with nothing to go on."""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from hclbr_common import compiling
from hclbr_dist import InputError, Recommender
from hclbr_dist.ranking import search
from tests.helpers import ROOT, edges, pairs

USERS = ["u1", "u2", "u3"]


@pytest.fixture
def model(shop_run):
    return Recommender.load(shop_run)


@pytest.mark.parametrize(
    "users",
    [
        pd.DataFrame({"User ID": USERS, "note": [[1], [2], []]}),
        pd.DataFrame({"age": [1, 2, 3]}, pd.Index(USERS, name="user_id")),
        pd.DataFrame({"customer_id": [*USERS, None]}, [7, 5, 3, 1]),
        pd.Series(USERS, dtype="category"),
        np.array(USERS),
        pa.chunked_array([USERS[:1], USERS[1:]]),
        pa.record_batch({"user_id": USERS}),
        {"user_id": USERS},
    ],
)
def test_users_come_in_any_collection(model, users):
    assert model.recommend(users).equals(model.recommend(USERS))


def test_a_frame_without_users_is_refused(model):
    with pytest.raises(InputError, match="no user_id column"):
        model.recommend(pd.DataFrame({"who": USERS}))


def test_options_take_python_and_numpy_values(model, tmp_path):
    stock = [f"b{n}" for n in range(0, 400, 9)]
    (tmp_path / "stock.txt").write_text("\n".join(stock))
    expected = model.recommend(USERS, 3, allow=stock, at="2024-06-01", beta=0.5)
    for allow in (
        np.array(stock),
        pd.Series(stock),
        pd.DataFrame({"bundle_id": stock}),
        iter(stock),
        tmp_path / "stock.txt",
    ):
        assert model.recommend(USERS, np.int64(3), allow=allow, at=date(2024, 6, 1), beta=np.float32(0.5)).equals(
            expected
        )
    with pytest.raises(InputError, match="whole number"):
        model.recommend(USERS, 2.5)


def test_a_known_users_history_joins_their_new_events(model, shop):
    usual = model.recommend("u1", 400)
    assert model.recommend_new(user_id="u1", k=400).equals(usual)
    top, owned = usual["bundle_id"][0].as_py(), {b for user, b in edges(shop, "user_bundle") if user == "u1"}
    after = model.recommend_new(user_id="u1", bundles=[top, min(owned)], items=["i1"], k=400)
    assert set(after["bundle_id"].to_pylist()) == set(usual["bundle_id"].to_pylist()) - {top}
    assert after["score"][0] != usual["score"][1] and after["source"][0].as_py() == "hclbr"


def test_unknown_ids_and_empty_lists_are_no_errors(model):
    assert model.recommend_new(bundles=["gone"], items=["gone"]).equals(model.recommend_new())
    for exclude in ([], ["gone"], np.array([]), pd.DataFrame({"bundle_id": []})):
        assert model.recommend(USERS, exclude=exclude).equals(model.recommend(USERS))
    everything = [f"b{n}" for n in range(400)]
    for options in ({"allow": []}, {"allow": ["gone"]}, {"exclude": everything}, {"budget": 0}, {"at": "2001"}):
        for more in ({}, {"beta": 0.5, "explain": True}, {"search": "index"}):
            assert len(model.recommend([*USERS, "nobody"], **options, **more)) == 0
    model.add_bundles({"mystery": ["gone"], "empty": []})
    assert set(model.recommend("u1", allow=["mystery", "empty"])["bundle_id"].to_pylist()) == {"mystery", "empty"}


def test_a_refused_addition_changes_nothing(model):
    before = model.recommend(USERS)
    with pytest.raises(InputError, match="price"):
        model.add_bundles({"x": ["i1"], "y": ["i2"]}, {"y": {"price": "dear"}})
    model.add_bundles({"x": ["i1"]}, {"x": {"Price": "$5.50", "available_from": 0}})
    assert model.recommend(USERS, exclude="x")["bundle_id"] == before["bundle_id"]


def varied_call(model, number):
    rng = np.random.default_rng(number)
    listed = [f"b{n}" for n in rng.choice(400, rng.integers(1, 400), replace=False)]
    options = {rng.choice(["allow", "exclude"]): listed} | [{}, {"search": "index"}, {"beta": 0.5}][number % 3]
    if number % 5 == 0:
        return model.recommend_new(items=[f"i{number % 600}"], **options)
    return model.recommend([f"u{number % 700}", "u1"], **options)


def test_threads_get_the_lists_that_one_thread_gets(model, shop_run):
    alone = Recommender.load(shop_run)
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda number: varied_call(model, number), range(600)))
    assert together == [varied_call(alone, number) for number in range(600)]


def test_bundles_are_added_while_others_are_served(model):
    stock = [f"b{n}" for n in range(50)]
    with ThreadPoolExecutor(4) as pool:
        served = [pool.submit(model.recommend, USERS, allow=stock, beta=0.3, explain=True) for _ in range(60)]
        for number in range(20):
            model.add_bundles({f"new{number}": ["i1", f"i{number}"]})
    assert all({bundle for _, bundle in pairs(rows.result())} <= set(stock) for rows in served)


def test_filters_share_one_index(model, monkeypatch):
    built = []
    monkeypatch.setattr(search.Index, "__init__", lambda *a, make=search.Index.__init__: built.append(make(*a)))
    users = [f"u{n}" for n in range(100)]
    for step in (3, 4, 50):
        gone = [f"b{n}" for n in range(0, 400, step)]
        found, exact = (set(pairs(model.recommend(users, exclude=gone, search=way))) for way in ("index", "exact"))
        assert not {bundle for _, bundle in found} & set(gone) and len(found & exact) > 0.93 * len(exact)
    assert len(built) == 1


def test_a_pickle_keeps_added_bundles(model):
    model.add_bundles({"new": ["i1", "i2"]}, {"new": {"price": 3}})
    assert pickle.loads(pickle.dumps(model)).recommend(USERS, budget=4).equals(model.recommend(USERS, budget=4))
    assert "new" in model.recommend(USERS, budget=4)["bundle_id"].to_pylist()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_serves(model):
    def calls():
        many = model.recommend([f"u{n}" for n in range(600)])
        return [pairs(rows) for rows in (many, *(varied_call(model, number) for number in range(6)))]

    expected, context = calls(), multiprocessing.get_context("fork")
    child = context.Process(target=lambda: sys.exit(calls() != expected))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_weights_are_matched_to_features_by_name(model):
    before, stored = model.recommend(USERS), model.scorer
    weights = np.array(stored.weights)[::-1, ::-1].tolist()
    model.scorer = replace(stored, weights=weights, gates=stored.gates[::-1], features=stored.features[::-1])
    assert model.recommend(USERS).equals(before)
    # As if this release had added its first feature and its last gate since the run.
    zeroed = np.array(stored.weights)
    zeroed[:, 0] = zeroed[-1] = 0
    model.scorer = replace(stored, weights=zeroed.tolist())
    without = model.recommend(USERS)
    model.scorer = replace(
        stored, weights=zeroed[:-1, 1:].tolist(), gates=stored.gates[:-1], features=stored.features[1:]
    )
    assert model.recommend(USERS).equals(without) and not without.equals(before)


def test_kernels_compile_without_a_writable_install_or_home_and_never_go_stale(tmp_path):
    for package in ("hclbr_dist", "data_prep", "hclbr_common"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    # Files stand where the folders would be, which stops even root.
    for blocked in ("hclbr_common/__pycache__", "hclbr_dist/ops/__pycache__", "home"):
        (tmp_path / blocked).touch()
    ops = tmp_path / "hclbr_dist" / "ops"
    header = "from hclbr_common.compiling import kernel\n"
    (ops / "outer.py").write_text(f"{header}from .inner import inner\n@kernel\ndef outer(): return inner()")
    environment = {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    for value in (1, 2):
        (ops / "inner.py").write_text(f"{header}@kernel\ndef inner(): return {value}")
        program = "from hclbr_dist.ops.outer import outer; print(outer())"
        assert int(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)) == value
    assert list(tmp_path.glob(f"hclbr-kernels-{os.getuid()}/*/*/*.nbi"))


def test_a_kernel_cache_that_others_can_write_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling.tempfile, "gettempdir", lambda: str(tmp_path))
    (shared := tmp_path / f"hclbr-kernels-{os.getuid()}").mkdir()
    assert shared in list(compiling._cache_roots())
    shared.chmod(0o777)
    assert shared not in list(compiling._cache_roots())


@pytest.mark.parametrize(
    "exclude", ["gone.txt", np.array([["b1", "b2"]]), [["b1"]], np.array([True, False]), [True], [("b1", 2)]]
)
def test_what_is_no_list_of_ids_is_refused(model, exclude):
    with pytest.raises(InputError, match="exclude"):
        model.recommend(USERS, exclude=exclude)


def test_other_collections_and_frames_count_whole(model, tmp_path):
    first, second = model.recommend("u1", 2)["bundle_id"].to_pylist()
    (tmp_path / "gone.txt").write_text(first)
    expected = model.recommend("u1", exclude=[first, second])
    stock = pd.DataFrame({"bundle_id": [first, second], "stock": 0})
    for exclude in ([tmp_path / "gone.txt", second], {first: 2, second: 1}, stock, stock[["bundle_id"]].to_numpy()):
        assert model.recommend("u1", exclude=exclude, beta=None).equals(expected)
    person = {"age": 25, "gender": "f", "region": "north"}
    assert model.recommend_new(demographics=pd.DataFrame([person])).equals(model.recommend_new(demographics=person))
    other = pickle.loads(pickle.dumps(model))
    model.add_bundles({"x": ["i1", "i2"]}, {"x": {"price": 1}})
    other.add_bundles(
        pd.DataFrame({"bundle_id": "x", "sku": ["i1", "i2"]}), pd.DataFrame({"bundle_id": ["x"], "price": 1})
    )
    assert other.recommend("u1", budget=1).equals(model.recommend("u1", budget=1))
