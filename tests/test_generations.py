"""Jobs that share a DATASET."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import hclbr_dist as api
from data_prep import generations
from data_prep.dataset import Dataset
from data_prep.generations import held_dataset
from hclbr_common import lock
from hclbr_common.storage import Location
from hclbr_dist import Config, InputError, Recommender
from hclbr_dist.cluster import launch
from hclbr_dist.training.job import InProcess
from tests.helpers import QUICK, all_edges, random_tables, write_source


@pytest.fixture
def sources(tmp_path):
    return [write_source(tmp_path / f"source{seed}", **random_tables(seed)) for seed in (0, 1)]


def names(dataset):
    return [entry.name for entry in Location.of(dataset).children()]


def test_of_overlapping_prepares_one_is_refused_and_the_dataset_stays_whole(sources, tmp_path):
    wholes = [all_edges(api.prepare(source, tmp_path / "alone")) for source in sources]

    def attempt(source):
        try:
            return api.prepare(source, tmp_path / "dataset")
        except InputError as error:
            assert "Another job is writing" in str(error)

    refusals = 0
    with ThreadPoolExecutor(2) as pool:
        for _ in range(5):
            refusals += list(pool.map(attempt, sources)).count(None)
            assert all_edges(Dataset.open(tmp_path / "dataset")) in wholes and len(names(tmp_path / "dataset")) == 2
    assert refusals


def test_training_finishes_on_the_data_that_it_opened(sources, tmp_path, monkeypatch):
    first = api.prepare(sources[0], place := tmp_path / "dataset")
    monkeypatch.setattr(launch, "InProcess", lambda: InProcess(lambda row: api.prepare(sources[1], place)))
    api.train(place, tmp_path / "run", **QUICK)
    monkeypatch.undo()
    assert Recommender.load(tmp_path / "run").run.fingerprint == first.fingerprint and len(names(place)) == 3
    api.train(place, tmp_path / "next", **Config.of(QUICK).values() | {"init_from": tmp_path / "run"})
    api.prepare(sources[1], place)
    assert len(names(place)) == 2


def test_a_killed_reader_holds_nothing(sources, tmp_path):
    old = api.prepare(sources[0], place := tmp_path / "dataset")
    program = f"from data_prep.generations import held_dataset\nwith held_dataset({str(place)!r}): input('held\\n')"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        api.prepare(sources[1], place)
        assert old.folder.exists()
        reader.kill()
    api.prepare(sources[1], place)
    assert not old.folder.exists()


def test_on_s3_a_lease_keeps_a_generation_until_it_ends_or_lapses(s3, sources, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.1)
    before = all_edges(api.prepare(sources[0], place := s3("generations")))
    with held_dataset(place) as held:
        api.prepare(sources[1], place)
        assert all_edges(held) == before
        with lock.locked(Location.of(place)), pytest.raises(InputError, match="Another job"):
            api.prepare(sources[1], place)
    (Location.of(place) / f".lease-{held.folder.name}-abc").create().close()
    generations.prune(Location.of(place))
    assert held.folder.files()
    monkeypatch.setattr(generations, "LEASE_SECONDS", -60)
    api.prepare(sources[1], place)
    assert len(names(place)) == 2
