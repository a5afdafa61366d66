"""S3, against a loopback server."""

import pickle

import pytest

from hclbr_common import s3 as s3_calls
from hclbr_common import tasks
from hclbr_common.storage import Location
from tests.helpers import s3_server


def test_a_lease_that_is_held_is_not_written(s3):
    lease = Location.of(s3("race/.lock"))
    lease.write_if_unchanged(b"first", b"")
    lease.write_if_unchanged(b"late", b"")
    assert lease.open().read() == b"first"


def test_a_lease_is_not_written_over_one_that_came_after_it_was_read(s3, monkeypatch):
    lease, call = Location.of(s3("late/.lock")), s3_calls._call

    def overtaken(filesystem, method, path, **arguments):
        if method == "put_object":
            call(filesystem, method, path, Body=b"rival" + rounds.pop())
        return call(filesystem, method, path, **arguments)

    monkeypatch.setattr(s3_calls, "_call", overtaken)
    rounds, expected = [b"2", b"1"], b""
    for _ in range(2):
        lease.write_if_unchanged(b"ours", expected)
        expected = lease.open().read()
        assert expected.startswith(b"rival")


def test_an_object_too_large_for_one_copy_is_still_replaced_whole(s3, monkeypatch):
    monkeypatch.setattr(s3_calls, "LARGEST_SINGLE_COPY", 1 << 20)
    file, content = pickle.loads(pickle.dumps(Location.of(s3("large/out.parquet")))), bytes(range(256)) * 40_000
    with file.replace() as stream:
        stream.write(content)
    assert file.open().read() == content and file.parent.files() == [file]
    # The tag of an object that was copied in parts ends in their number.
    assert s3_calls._call(file.filesystem, "head_object", file.path)["ETag"].endswith('-2"')


def test_small_reads_outlast_a_server_that_often_fails():
    with s3_server(failing_one_in=4) as s3:
        (file := pickle.loads(pickle.dumps(Location.of(s3("small"))))).write_json(7)
        assert [file.read_json() for _ in range(30)] == [7] * 30


def test_a_task_is_tried_again_after_a_remote_fault_but_not_a_local_one(monkeypatch):
    monkeypatch.setattr(tasks, "RETRY_PAUSES", (0, 0))

    def task():
        if faults:
            raise faults.pop()
        return "done"

    faults = [OSError("AWS Error SLOW_DOWN")] * 2
    assert tasks.Retried(task)() == "done"
    faults = [OSError(28, "No space left on device")]
    with pytest.raises(OSError, match="No space"):
        tasks.Retried(task)()
