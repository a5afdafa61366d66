"""One job at a time in a RUN. A killed job's lock goes away by itself."""

import _thread
import fcntl
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from data_prep.errors import InputError
from data_prep.progress import say
from data_prep.storage import Location

LOCK = ".lock"
HEARTBEAT_SECONDS = 5.0
# An object store has no locks, so the holder keeps rewriting a lease. This many missed beats end it.
BEATS_MISSED = 6


def _taken(folder: Location) -> InputError:
    return InputError(f"Another job is writing {folder}. Wait for it, stop it, or choose another folder.")


@contextmanager
def locked(folder: Location) -> Iterator[None]:
    if not folder.is_local:
        yield from _leased(folder)
        return
    os.makedirs(folder.path, exist_ok=True)
    with open((folder / LOCK).path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise _taken(folder) from error
        yield


def _leased(folder: Location) -> Iterator[None]:
    lease, holder, done = folder / LOCK, uuid.uuid4().hex, threading.Event()

    def read() -> str:
        with suppress(FileNotFoundError), lease.open() as stream:
            return stream.read().decode()
        return ""

    def renew() -> None:
        with lease.create() as stream:
            stream.write(f"{holder} {time.time()}".encode())

    def keep_renewing() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                if not (read() or holder).startswith(holder):
                    say(f"Another job took over {folder} while this one was cut off, so this one stops.")
                    _thread.interrupt_main()
                    return
                renew()

    # Watching for a change, and not comparing times, needs no agreement between clocks.
    if seen := read():
        for _ in range(BEATS_MISSED):
            time.sleep(HEARTBEAT_SECONDS)
            if read() not in (seen, ""):
                raise _taken(folder)
    renew()
    time.sleep(HEARTBEAT_SECONDS / 5)
    if not read().startswith(holder):
        raise _taken(folder)
    heartbeat = threading.Thread(target=keep_renewing, daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        done.set()
        heartbeat.join()
        if read().startswith(holder):
            lease.remove()
