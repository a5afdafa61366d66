"""Matrices whose gradient is added up in place, in buffers that last from step to step.

Autograd would give each use of a large matrix a fresh, mostly zero gradient and then sum those. The CPU
kernels instead add into one buffer per matrix, which the matrix's own backward step picks up.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

CACHE_LINE = 64
KERNEL_DEVICES: tuple[str, ...] = ("cpu",)
# Row numbers: an array for the CPU kernels, and a tensor on the device for the plain torch forms.
Indices = Any


def has_kernels(device: torch.device) -> bool:
    """Whether operations on this device run as Numba kernels, rather than as plain torch."""
    return device.type in KERNEL_DEVICES


def allocate(rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A zeroed CPU matrix. NumPy asks for huge pages, which halve the cost of reading rows at random."""
    size = rows * width * dtype.itemsize
    raw = np.zeros(size + 2 * CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return torch.from_numpy(raw[start : start + size + CACHE_LINE]).view(dtype)[: rows * width].view(rows, width)


def zeros(rows: int, width: int, device: torch.device) -> Tensor:
    return allocate(rows, width) if has_kernels(device) else torch.zeros(rows, width, device=device)


class Workspace:
    """Hands a step the same buffers as the last one had, so that no page is faulted in twice."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []
        self._used = 0

    def reset(self) -> None:
        self._used = 0

    def empty(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        size = rows * width * dtype.itemsize
        if self._used == len(self._buffers):
            self._buffers.append(torch.empty(0))
        if self._buffers[self._used].numel() <= size:
            lines = math.ceil(1.15 * size / CACHE_LINE) + 1
            self._buffers[self._used] = allocate(lines, CACHE_LINE, torch.uint8).view(-1)
        self._used += 1
        # `.data` gives the view a version counter of its own, as a fresh tensor would have.
        return self._buffers[self._used - 1][:size].view(dtype).view(rows, width).data


class Gradient:
    """The sum of a matrix's gradients so far."""

    def __init__(self, shape: torch.Size, workspace: Workspace | None, zeroed: Tensor | None = None) -> None:
        self._shape, self.workspace, self._sum = shape, workspace, zeroed

    def buffer(self) -> Tensor:
        if self._sum is None:
            self._sum = empty(self.workspace, *self._shape).zero_()
        return self._sum

    def finish(self, from_autograd: Tensor | None) -> Tensor:
        """Everything that was added, with what ordinary torch operations sent back."""
        return self.buffer() if from_autograd is None else self.buffer().add_(from_autograd)


def empty(workspace: Workspace | None, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return workspace.empty(rows, width, dtype) if workspace else allocate(rows, width, dtype)


class Rows:
    """A matrix of node vectors. `values` is an ordinary tensor, and can be used as one.

    With a `gradient`, operations on it run the CPU kernels; without, their plain torch forms.
    """

    def __init__(self, values: Tensor, gradient: Gradient | None = None) -> None:
        self.values, self.gradient = values, gradient

    @classmethod
    def of(cls, matrix: Tensor, workspace: Workspace | None = None, zeroed: Tensor | None = None) -> "Rows":
        """Start from a tensor, whose gradient may be added up in a given `zeroed` buffer."""
        if not has_kernels(matrix.device):
            return cls(matrix)
        gradient = Gradient(matrix.shape, workspace, zeroed)
        return cls(_Collect.apply(matrix, gradient) if matrix.requires_grad else matrix, gradient)

    def __len__(self) -> int:
        return len(self.values)


class Picked(NamedTuple):
    """Some rows of a matrix. The CPU kernels need them distinct; the torch forms take None for all of them."""

    matrix: Rows
    rows: Indices

    @classmethod
    def whole(cls, matrix: Rows) -> "Picked":
        return cls(matrix, np.arange(len(matrix), dtype=np.int32) if matrix.gradient else None)


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, gradient: Gradient) -> Tensor:
        ctx.gradient = gradient
        ctx.set_materialize_grads(False)
        return matrix.view_as(matrix)

    @staticmethod
    def backward(ctx: Any, from_autograd: Tensor | None) -> tuple[Tensor, None]:
        # Autograd keeps a tensor that nothing else refers to, and copies any other.
        return ctx.gradient.finish(from_autograd).detach(), None


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Start a copy to the device. From pinned memory, it does not wait for the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type != "cuda":
        return tensor.to(device)
    # A new thread's current device is the first, which may be another worker's.
    with torch.cuda.device(device):
        return tensor.pin_memory().to(device, non_blocking=True)


def as_tensor(rows: Indices, device: torch.device) -> Tensor:
    return upload(rows, device) if isinstance(rows, np.ndarray) else rows


def take(values: Tensor, rows: Indices) -> Tensor:
    return values if rows is None else values.index_select(0, as_tensor(rows, values.device))
