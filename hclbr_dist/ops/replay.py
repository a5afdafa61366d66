"""Work on a GPU that is recorded once as a CUDA graph, and replayed on new inputs of about the same lengths."""

import gc
from collections.abc import Callable
from itertools import accumulate, cycle
from typing import Any

import torch
from torch import Tensor

from hclbr_dist.ops.memory import tensors_in, with_tensors

# A tensor that outgrows its room gets this much more than it needs.
HEADROOM = 1.1
ALIGNMENT = 256
# The host may be this many calls ahead of the device.
HOST_BUFFERS = 8
# Kernels compile, and lengths settle, before anything is recorded.
PLAIN_CALLS = 3


class Staging:
    """Room on a device, at fixed addresses, for tensors of up to some lengths. The host's go there in one copy."""

    def __init__(self, tensors: list[Tensor], lengths: list[int], device: torch.device) -> None:
        self.lengths, is_gpu = lengths, device.type == "cuda"
        shapes = [(length, *tensor.shape[1:]) for tensor, length in zip(tensors, lengths, strict=True)]
        sizes = [torch.Size(shape).numel() * t.itemsize * t.is_cpu for t, shape in zip(tensors, shapes, strict=True)]
        *starts, total = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)

        def views(memory: Tensor) -> list[Tensor | None]:
            places = zip(tensors, shapes, starts, sizes, strict=True)
            return [memory[at : at + n].view(t.dtype).view(shape) if t.is_cpu else None for t, shape, at, n in places]

        self._memory = torch.empty(total, dtype=torch.uint8, device=device)
        self.tensors = [
            tensor.new_zeros(shape) if view is None else view
            for tensor, shape, view in zip(tensors, shapes, views(self._memory), strict=True)
        ]
        hosts = [torch.empty(total, dtype=torch.uint8, pin_memory=is_gpu) for _ in range(HOST_BUFFERS)]
        self._hosts = cycle(
            (host, [v if v is None else v.numpy() for v in views(host)], torch.cuda.Event() if is_gpu else None)
            for host in hosts
        )

    def fill(self, tensors: list[Tensor]) -> None:
        """The host's tensors are padded with zeros, and the device's with whatever was there before."""
        host, arrays, copied = next(self._hosts)
        if copied:
            copied.synchronize()
        for tensor, array, place in zip(tensors, arrays, self.tensors, strict=True):
            if array is None:
                place[: tensor.shape[0]] = tensor
            else:
                array[: tensor.shape[0]], array[tensor.shape[0] :] = tensor.numpy(), 0
        self._memory.copy_(host, non_blocking=True)
        if copied:
            copied.record()


class Replay:
    """A tensor whose length varies is padded. All else about the inputs must stay as it is, or go unused.

    Without a GPU, the inputs are padded all the same and nothing is recorded.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device) if device.type == "cuda" else None
        self._staging: Staging | None = None
        self.graph: torch.cuda.CUDAGraph | None = None
        self._outputs: Any = None
        self._calls = 0

    def __call__[T](self, work: Callable[..., T], *inputs: Any) -> T:
        """The same `work` every time. Its result holds until the next call."""
        tensors = tensors_in(inputs)
        lengths = [tensor.shape[0] for tensor in tensors]
        if self._staging:
            rooms = zip(lengths, self._staging.lengths, strict=True)
            lengths = [room if length <= room else int(length * HEADROOM) for length, room in rooms]
        if not self._staging or lengths != self._staging.lengths:
            self.graph, self._outputs, self._calls = None, None, 0
            self._staging = Staging(tensors, lengths, self._device)
        self._staging.fill(tensors)
        if not self.graph:
            staged = iter(self._staging.tensors)
            inputs = with_tensors(inputs, lambda _: next(staged))
            self._calls += 1
            if not self._stream or self._calls <= PLAIN_CALLS:
                return work(*inputs)
            # An earlier graph may lie in a reference cycle, and freeing it during a capture would break that.
            gc.collect()
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self._stream, capture_error_mode="thread_local"):
                self._outputs = work(*inputs)
        self.graph.replay()
        return self._outputs
