"""Where matrices live, and which form of an operation runs there."""

import math
import threading
import weakref
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

CACHE_LINE = 64
KERNEL_DEVICES: tuple[str, ...] = ("cpu",)
# Buffers come in sizes that grow by this factor, so that a step's fit those that the last one has freed.
GROWTH = 1.2
_idle_buffers: defaultdict[int, list[np.ndarray]] = defaultdict(list)
_on_host = threading.Event()


def has_kernels(device: torch.device) -> bool:
    """Whether operations on this device run as Numba kernels, rather than as plain torch."""
    return device.type in KERNEL_DEVICES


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
    if not has_kernels(device):
        return torch.zeros(rows, width, device=device)
    return _matrix(_aligned_bytes(4 * rows * width), rows, width, torch.float32)


def scratch(rows: int, width: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """An unfilled matrix for one training step. On a CPU its memory is reused, so no page is faulted in twice."""
    if not has_kernels(device):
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


def keep_on_host() -> None:
    """For a process that plans steps for another one, which will do the uploading."""
    _on_host.set()


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Start a copy to the device. From pinned memory, it does not wait for the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if _on_host.is_set():
        return tensor
    if device.type != "cuda":
        return tensor.to(device)
    # A new thread's current device is the first, which may be another worker's.
    with torch.cuda.device(device):
        return tensor.pin_memory().to(device, non_blocking=True)


def take(matrix: Tensor, rows: Tensor | None) -> Tensor:
    return matrix if rows is None else matrix.index_select(0, rows)
