"""One job at a time writes a folder. A killed job's lock goes away by itself."""

import _thread
import fcntl
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from hclbr_common.errors import InputError
from hclbr_common.progress import say
from hclbr_common.storage import Location

LOCK = ".lock"
HEARTBEAT_SECONDS = 5.0
# An object store has no locks, so the holder keeps rewriting a lease. This many missed beats end it.
BEATS_MISSED = 6


def _taken(folder: Location) -> InputError:
    return InputError(f"Another job is writing {folder}. Wait for it, stop it, or choose another folder.")


@contextmanager
def heartbeat(beat: Callable[[], None]) -> Iterator[None]:
    done = threading.Event()

    def keep_beating() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                beat()

    thread = threading.Thread(target=keep_beating, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def locked(folder: Location) -> Iterator[None]:
    yield from _file_locked(folder) if folder.is_local else _leased(folder)


def _file_locked(folder: Location) -> Iterator[None]:
    lock = folder / LOCK
    os.makedirs(folder.path, exist_ok=True)
    with ExitStack() as stack:
        try:
            file = stack.enter_context(open(lock.path, "a"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file between this one's opening and locking it.
            if not os.path.samestat(os.fstat(file.fileno()), os.stat(lock.path)):
                raise _taken(folder)
        except (BlockingIOError, FileNotFoundError) as error:
            raise _taken(folder) from error
        stack.callback(lock.remove)
        yield


def _leased(folder: Location) -> Iterator[None]:
    lease, holder, lost = folder / LOCK, uuid.uuid4().hex, threading.Event()

    def read() -> str:
        with suppress(FileNotFoundError), lease.open() as stream:
            return stream.read().decode()
        return ""

    def renew(expected: str) -> None:
        lease.write_if_unchanged(f"{holder} {time.time()}".encode(), expected.encode())

    def renew_or_stop() -> None:
        if ((current := read()) or holder).startswith(holder) and not lost.is_set():
            renew(current)
        elif not lost.is_set():
            lost.set()
            say(f"Another job took over {folder} while this one was cut off, so this one stops.")
            _thread.interrupt_main()

    # Watching for a change, and not comparing times, needs no agreement between clocks.
    if seen := read():
        for _ in range(BEATS_MISSED):
            time.sleep(HEARTBEAT_SECONDS)
            if read() not in (seen, ""):
                raise _taken(folder)
    renew(seen)
    # On a store without conditional writes, a rival's write may still land.
    time.sleep(HEARTBEAT_SECONDS / 5)
    if not read().startswith(holder):
        raise _taken(folder)
    try:
        with heartbeat(renew_or_stop):
            yield
    finally:
        if read().startswith(holder):
            lease.remove()
