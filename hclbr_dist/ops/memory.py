"""Where matrices live, and which form of an operation runs there."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

CACHE_LINE = 64
NUMBA_DEVICES: tuple[str, ...] = ("cpu",)
# Buffers come in sizes that grow by this factor, so that a step's fit those that the last one has freed.
GROWTH = 1.2
_idle_buffers: defaultdict[int, list[np.ndarray]] = defaultdict(list)


def uses_numba(device: torch.device) -> bool:
    """Whether operations on this device run as Numba kernels, rather than as Triton's."""
    return device.type in NUMBA_DEVICES


def gpu_problem() -> str:
    """Why torch cannot use a GPU here, if it cannot. Its count of them comes from NVML, and ignores the driver."""
    if torch.cuda.is_available():
        return ""
    if torch.cuda.device_count():
        return f"the NVIDIA driver cannot run torch's CUDA {torch.version.cuda}, and needs updating"
    return "torch sees no GPU"


def _aligned_bytes(size: int) -> np.ndarray:
    """Zeroed. NumPy asks for huge pages, which halve the cost of reading rows at random."""
    raw = np.zeros(size + 3 * CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % CACHE_LINE :][: (size // CACHE_LINE + 1) * CACHE_LINE]


def _matrix(raw: np.ndarray, rows: int, width: int, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(raw).view(dtype).as_strided((rows, width), (width, 1)).detach()


def zeros(rows: int, width: int, device: torch.device) -> Tensor:
    if not uses_numba(device):
        return torch.zeros(rows, width, device=device)
    return _matrix(_aligned_bytes(4 * rows * width), rows, width, torch.float32)


def scratch(rows: int, width: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """An unfilled matrix for one training step. On a CPU its memory is reused, so no page is faulted in twice."""
    if not uses_numba(device):
        return torch.empty(rows, width, dtype=dtype, device=device)
    size = math.ceil(GROWTH ** math.ceil(math.log(rows * width * dtype.itemsize + 1, GROWTH)))
    try:
        raw = _idle_buffers[size].pop()
    except IndexError:
        raw = _aligned_bytes(size)
    # The view lives exactly as long as some tensor uses its memory.
    weakref.finalize(view := raw[:], _idle_buffers[size].append, raw).atexit = False
    return _matrix(view, rows, width, dtype)


def release_scratch() -> None:
    _idle_buffers.clear()


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Start a copy to the device. From pinned memory, it does not wait for the work that is queued there."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.ascontiguousarray(values))
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    # A new thread's current device is the first, which may be another worker's.
    with torch.cuda.device(device):
        return tensor.pin_memory().to(device, non_blocking=True)


def tensors_in(value: Any) -> list[Tensor]:
    """Those in nested tuples, lists and dicts."""
    found = []
    for part in value.values() if isinstance(value, dict) else value:
        if isinstance(part, tuple | list | dict):
            found += tensors_in(part)
        elif type(part) is Tensor:
            found.append(part)
    return found


def with_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy in which those tensors have been changed, in the same order."""
    if isinstance(value, dict):
        return {key: with_tensors(part, change) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([with_tensors(part, change) for part in value])
    return change(value) if type(value) is Tensor else value


def to_device[T](value: T, device: torch.device) -> T:
    return value if device.type == "cpu" else with_tensors(value, partial(upload, device=device))


def take(matrix: Tensor, rows: Tensor | None) -> Tensor:
    return matrix if rows is None else matrix.index_select(0, rows)
