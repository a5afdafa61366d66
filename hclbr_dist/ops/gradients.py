"""Gradients that are added up in place.

Autograd would give each use of a large matrix a fresh, mostly zero gradient and then sum those. The CPU kernels
instead add into one buffer, kept on the autograd node that made the matrix, whose backward step picks it up.
"""

from typing import Any

import torch
from torch import Tensor

from hclbr_dist.ops.memory import has_kernels, scratch


class Gradient:
    """The sum of a matrix's gradients so far."""

    def __init__(self, matrix: Tensor, zeroed: Tensor | None = None) -> None:
        self._form, self._sum = (len(matrix), matrix.shape[1], matrix.device, matrix.dtype), zeroed

    @classmethod
    def of(cls, matrix: Tensor) -> "Gradient":
        """`matrix` has been through `accumulating`. If it needs no gradient, this one is thrown away."""
        return getattr(matrix.grad_fn, "gradient", None) or cls(matrix)

    def buffer(self) -> Tensor:
        if self._sum is None:
            self._sum = scratch(*self._form).zero_()
        return self._sum

    def finish(self, from_autograd: Tensor | None) -> Tensor:
        """Hand over everything that was added, with what ordinary torch operations sent back."""
        if from_autograd is not None:
            self._sum = (scratch(*self._form).copy_ if self._sum is None else self._sum.add_)(from_autograd)
        total, self._sum = self.buffer(), None
        return total


class _Accumulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, zeroed: Tensor | None) -> Tensor:
        ctx.gradient = Gradient(matrix, zeroed)
        ctx.set_materialize_grads(False)
        return matrix.view_as(matrix)

    @staticmethod
    def backward(ctx: Any, from_autograd: Tensor | None) -> tuple[Tensor, None]:
        return ctx.gradient.finish(from_autograd), None


def accumulating(matrix: Tensor, zeroed: Tensor | None = None) -> Tensor:
    """The same matrix, ready for many operations to read. Their gradients may be added up in a `zeroed` buffer."""
    if not has_kernels(matrix.device):
        return matrix.float()
    is_ready = hasattr(matrix.grad_fn, "gradient") or not matrix.requires_grad
    return matrix if is_ready else _Accumulate.apply(matrix, zeroed)
