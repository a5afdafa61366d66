"""Compiling kernels with Numba, and where their machine code is kept."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch

PACKAGE = Path(__file__).parent.parent
# torch's own OpenMP threads then run the kernels, and do not spin beside a second pool.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
# OpenMP's threads do not survive a fork, and a child would wait for them for ever. With one thread it needs none.
os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def _source_digest() -> str:
    """Numba notices an edit only in a kernel's own file, and not in the kernels and constants that it takes in."""
    sources = (file.read_bytes() for file in sorted(PACKAGE.rglob("*.py")))
    return hashlib.sha256(
        b"".join(source for source in sources if b"numba" in source or b"ops.compiling" in source)
    ).hexdigest()


def _cache_roots() -> Iterator[Path]:
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR)
    yield PACKAGE / "__pycache__"
    yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hclbr")
    (private := Path(tempfile.gettempdir(), f"hclbr-kernels-{os.getuid()}")).mkdir(0o700, exist_ok=True)
    # The cache is code, so nobody else may have written it.
    if private.lstat().st_uid == os.getuid() and not private.lstat().st_mode & 0o022:
        yield private


@cache
def cache_folder() -> Path | None:
    """The first place that can be written. Without one, each process compiles for itself."""
    name = f"kernels-{_source_digest()[:16]}"
    with suppress(OSError, RuntimeError):
        for root in _cache_roots():
            with suppress(OSError):
                (root / name).mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=root / name).close()
                return root / name
    return None


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    if function is None:
        return partial(kernel, **options)
    folder, callers_own = cache_folder(), numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder or "")
    try:
        return numba.njit(function, cache=folder is not None, nogil=True, error_model="numpy", **options)
    finally:
        numba.config.CACHE_DIR = callers_own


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
