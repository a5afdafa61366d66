"""Compiling kernels with Numba, and where their machine code is kept."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba

PACKAGE = Path(__file__).parent
PACKAGES = ("hclbr_common", "data_prep", "hclbr_dist")


def _source_digest() -> str:
    """Numba notices an edit only in a kernel's own file, and not in the kernels and constants that it takes in."""
    files = (file for name in PACKAGES for file in sorted((PACKAGE.parent / name).rglob("*.py")))
    sources = (file.read_bytes() for file in files)
    return hashlib.sha256(
        b"".join(source for source in sources if b"numba" in source or b".compiling" in source)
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
