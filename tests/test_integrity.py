"""Damaged files are named, and never served."""

import shutil

import numpy as np
import pytest

import hclbr_dist as api
from hclbr_common.checksums import read_checked, write_checked
from hclbr_common.errors import Damaged
from hclbr_common.storage import Location
from hclbr_dist import InputError, Recommender
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.store import array_files
from hclbr_dist.store.arrays import Arrays, ArrayWriter
from tests.helpers import QUICK, flip_bit, random_tables, write_source


def answers(run):
    model = Recommender.load(run)
    model.add_bundles({"new": ["i1", "i2"]})
    known = model.recommend(["u1", "u2", "nobody"], beta=0.2, explain=True)
    return known, model.recommend_new(bundles=["b1"], items=["i1"], demographics={"age": 30}), api.evaluate(run)


def test_a_flipped_bit_in_any_file_gives_the_same_lists_or_names_the_file(shop_run, tmp_path):
    run, rng, named = shutil.copytree(shop_run, tmp_path / "run"), np.random.default_rng(0), set()
    expected = answers(run)
    for file in [file for file in sorted(run.rglob("*")) if file.is_file() and "checkpoints" not in file.parts]:
        # Anywhere, and in the header.
        for bit in rng.integers([8 * file.stat().st_size, 8 * min(file.stat().st_size, 100)]):
            flip_bit(file, bit)
            try:
                assert answers(run) == expected, file
            except InputError as error:
                assert str(file) in str(error)
                named.add(file.name.partition(".")[0])
            flip_bit(file, bit)
    assert named >= {"run", "scorer", "index", "user", "user_vectors", "item_user", "bundle_popularity"}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("bundle_user.values", lambda array: array + 10**6),
        ("user_item.values", lambda array: -array),
        ("user_bundle.offsets", lambda array: array[::-1]),
        ("item_bundle.offsets", lambda array: array[:-1]),
        ("item_popularity", lambda array: array[:5]),
        ("user_vectors", lambda array: array[:, :3]),
    ],
)
def test_an_array_that_matches_its_checksum_is_still_kept_in_bounds(name, change, shop_run, tmp_path):
    folder = Location.of(next(shutil.copytree(shop_run, tmp_path / "run").glob("model-*/serving")))
    index, wrong = read_checked(folder / "index.json"), change(Arrays(folder).whole(name)).copy()
    index["arrays"][name] = [array_files.write_array(folder / "wrong.npy", wrong.dtype, wrong.shape, [wrong])]
    write_checked(folder / "index.json", index)
    with pytest.raises(Damaged, match=r"wrong\.npy"):
        answers(tmp_path / "run")


def test_rows_are_verified_by_the_block(tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "BLOCK_BYTES", 64)
    matrix, folder = np.arange(600, dtype=np.float32).reshape(100, 6), Location.of(tmp_path)
    writer = ArrayWriter(folder, ProcessGroup())
    writer.add("rows", matrix)
    writer.finish()
    flip_bit(tmp_path / "rows.0-0.npy", -8 * 40 * 24)
    # That byte is in the block that holds rows 58 to 61.
    for row in range(100):
        if 58 <= row <= 61:
            with pytest.raises(Damaged):
                Arrays(folder).take("rows", np.array([row]), 6)
        else:
            assert (Arrays(folder).take("rows", np.array([row]), 6) == matrix[row]).all()


def test_a_flipped_bit_in_a_dataset_is_named_and_preparing_again_mends_it(tmp_path):
    users = [["user_id", "age"], *([f"u{n}", n % 3] for n in range(30))]
    source, rng = write_source(tmp_path / "source", **random_tables(0), users=users), np.random.default_rng(0)
    api.prepare(source, place := tmp_path / "dataset")
    for at, file in enumerate(file for file in sorted(place.rglob("*")) if file.is_file()):
        flip_bit(file, bit := rng.integers(8 * file.stat().st_size))
        with pytest.raises(InputError, match=str(file)):
            api.train(place, tmp_path / f"run{at}", model="popularity")
        flip_bit(file, bit)
    flip_bit(place / "manifest.json", 2000)
    api.train(api.prepare(source, place).location, tmp_path / "run", model="popularity")


def test_a_checkpoint_whose_state_is_altered_is_skipped(tiny, tmp_path, capsys):
    api.train(tiny.location, run := tmp_path / "run", **QUICK, checkpoint_seconds=0)
    index = max(run.glob("checkpoints/step-*/index.json"))
    index.write_text(index.read_text().replace('"step": 40', '"step": 41', 1))
    api.train(tiny.location, run, **QUICK | {"max_steps": 50})
    assert "Resuming from step 30" in capsys.readouterr().err
