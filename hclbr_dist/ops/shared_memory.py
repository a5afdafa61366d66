"""Arrays that a worker's child processes map, and pickles that name them in place of copying them.

The memory is a file with no name, so it needs no room in /dev/shm and goes when its last process does.
"""

import ctypes
import io
import mmap
import os
import pickle
import weakref
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from hclbr_dist.ops.memory import CACHE_LINE, upload

HUGE_PAGE, MADV_COLLAPSE, MFD_CLOEXEC = 2 << 20, 25, 1


class SharedFile(mmap.mmap):
    descriptor: int

    @classmethod
    def of(cls, descriptor: int) -> "SharedFile":
        mapped = cls(descriptor, 0)
        mapped.descriptor = descriptor
        return mapped


def nameless_file() -> int:
    """Portable builds of Python, such as uv's, have no `os.memfd_create`."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"hclbr", MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _whole_pages(size: int) -> int:
    return (size // HUGE_PAGE + 1) * HUGE_PAGE


def shared_zeros(shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    """Pages that are never written cost nothing."""
    descriptor, count = nameless_file(), int(np.prod(shape))
    os.ftruncate(descriptor, _whole_pages(count * np.dtype(dtype).itemsize))
    weakref.finalize(mapped := SharedFile.of(descriptor), os.close, descriptor)
    return np.frombuffer(mapped, dtype, count).reshape(shape)


def shared_copy(array: np.ndarray) -> np.ndarray:
    np.copyto(copy := shared_zeros(array.shape, array.dtype), array)
    return copy


def _file_of(array: Any) -> SharedFile | None:
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return array if isinstance(array, SharedFile) else None


_mapped = cache(SharedFile.of)


def _attached(descriptor: int, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    array = np.frombuffer(file := _mapped(descriptor), dtype, int(np.prod(shape)), offset).reshape(shape)
    # Huge pages make reading at random much cheaper. Shared memory gets them only on request, from Linux 6.1.
    with suppress(OSError, ValueError):
        file.madvise(MADV_COLLAPSE, offset - offset % HUGE_PAGE, array.nbytes)
    return array


def dumps_for_child(value: Any) -> tuple[bytes, set[int]]:
    """A pickle, and the file descriptors that the child must inherit to load it."""
    descriptors: set[int] = set()

    class Pickler(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if not isinstance(part, np.ndarray) or not (file := _file_of(part)) or not part.flags.c_contiguous:
                return NotImplemented
            descriptors.add(file.descriptor)
            offset = part.ctypes.data - np.frombuffer(file, np.uint8).ctypes.data
            return _attached, (file.descriptor, offset, part.shape, part.dtype)

    Pickler(stream := io.BytesIO(), 5).dump(value)
    return stream.getvalue(), descriptors


class Slot:
    """Carries one value at a time to another process, whose arrays then lie in it until it is written again."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._memory = descriptor, memoryview(b"")

    def _at_least(self, size: int) -> memoryview:
        if size > len(self._memory):
            if size > os.fstat(self.descriptor).st_size:
                os.ftruncate(self.descriptor, _whole_pages(2 * size))
            self._memory = memoryview(mmap.mmap(self.descriptor, 0))
        return self._memory

    def write(self, value: Any, device: torch.device) -> tuple[bytes, list[tuple[int, int]]]:
        """Returns what `read` needs. The value's tensors will be read onto `device`."""

        class Pickler(pickle.Pickler):
            def reducer_override(self, part: Any) -> Any:
                return (upload, (part.numpy(), device)) if isinstance(part, torch.Tensor) else NotImplemented

        buffers: list[pickle.PickleBuffer] = []
        Pickler(stream := io.BytesIO(), 5, buffer_callback=buffers.append).dump(value)
        places, end = [], 0
        for raw in map(pickle.PickleBuffer.raw, buffers):
            places.append((start := end + -end % CACHE_LINE, end := start + len(raw)))
            self._at_least(end + 1)[start:end] = raw
        return stream.getvalue(), places

    def read(self, pickled: bytes, places: list[tuple[int, int]]) -> Any:
        memory = self._at_least(places[-1][1] + 1)
        return pickle.loads(pickled, buffers=[memory[start:end] for start, end in places])
