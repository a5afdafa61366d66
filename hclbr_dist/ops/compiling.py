"""Kernels that run on torch's threads."""

import os
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch

from hclbr_common.compiling import kernel

# torch's own OpenMP threads then run the kernels, and do not spin beside a second pool.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
# OpenMP's threads do not survive a fork, and a child would wait for them for ever. With one thread it needs none.
os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def thread_count() -> int:
    """Make Numba use as many threads as torch does, and return that number."""
    wanted = torch.get_num_threads()
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:
        # Numba's start-up resets the OpenMP thread count that the two share.
        torch.set_num_threads(wanted)
    return threads


def _on_threads(arguments: tuple, threads: int) -> None:
    for thread in numba.prange(threads):
        BODY(*arguments, np.int64(thread), threads)  # type: ignore[name-defined]  # noqa: F821


def threaded(function: Callable[..., None]) -> Callable[..., None]:
    """A kernel that runs once on each thread. Its last two parameters are filled in: the thread, and their count."""
    # Numba cannot cache a closure, so this is a copy of the loop with a global and a name of its own.
    loop = FunctionType(_on_threads.__code__, globals() | {"BODY": (body := kernel(function))})
    loop.__qualname__ = f"{function.__module__}.{function.__name__}"
    parallel = kernel(loop, parallel=True)

    def run(*arguments: Any, most_threads: int = 1 << 30) -> None:
        threads = min(thread_count(), most_threads)
        # One thread runs without OpenMP, so that a forked process can serve.
        return parallel(arguments, threads) if threads > 1 else body(*arguments, 0, 1)

    return run
