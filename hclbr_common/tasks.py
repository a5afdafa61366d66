"""Running a stage's tasks on this machine. A cluster hands in a `Map` of its own."""

import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hclbr_common.progress import say

RETRY_PAUSES = (1.0, 10.0, 60.0)
_PASSING_FAULT = re.compile(r"AWS Error (?!ACCESS_DENIED|NO_SUCH|INVALID|SIGNATURE)")
# Runs tasks, up to a number at once on each machine, and yields their results in order.
Map = Callable[[Sequence[Callable[[], Any]], int], Iterator[Any]]


_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def thread_lock() -> "threading.Lock":
    """A lock that is free in a forked child, where the thread that held it does not exist."""
    _locks.add(lock := threading.Lock())
    return lock


def _free_locks() -> None:
    for lock in _locks:
        if lock.locked():
            lock.release()


os.register_at_fork(after_in_child=_free_locks)


@contextmanager
def environment(values: dict[str, str], overriding: bool = False) -> Iterator[None]:
    """Set those variables that are unset, or all of them, and then leave the caller's environment as it was."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values if overriding else values | before)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


@dataclass
class MethodCall:
    """A task on an object that is slow to set up. A cluster's process keeps its copy from one task to the next."""

    # It has a `key` that no other has.
    owner: Any
    method: str
    arguments: tuple[Any, ...] = ()

    def __call__(self) -> Any:
        return getattr(self.owner, self.method)(*self.arguments)


@dataclass
class Retried:
    """A task that may safely run twice, tried again when S3 fails it."""

    task: Callable[[], Any]

    def __call__(self) -> Any:
        for pause in RETRY_PAUSES:
            try:
                return self.task()
            except Exception as error:
                # DuckDB passes on only the text of a fault in the rows that it is given.
                if not _PASSING_FAULT.search(str(error)):
                    raise
                say(f"Trying again in {pause:g} seconds, after: {error}")
                time.sleep(pause)
        return self.task()


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads[T](tasks: Sequence[Callable[[], T]], at_once: int) -> Iterator[T]:
    if at_once == 1:
        yield from (task() for task in tasks)
        return
    pool = ThreadPoolExecutor(at_once)
    try:
        yield from pool.map(lambda task: task(), tasks)
    finally:
        pool.shutdown(cancel_futures=True)
