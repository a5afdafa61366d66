"""Running a stage's tasks on this machine. A cluster hands in a `Map` of its own."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
# Runs tasks, up to a number at once on each machine, and yields their results in order.
Map = Callable[[Sequence[Callable[[], Any]], int], Iterator[Any]]


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(tasks: Sequence[Callable[[], T]], at_once: int) -> Iterator[T]:
    if at_once == 1:
        yield from (task() for task in tasks)
        return
    pool = ThreadPoolExecutor(at_once)
    try:
        yield from pool.map(lambda task: task(), tasks)
    finally:
        pool.shutdown(cancel_futures=True)
