"""Triton kernels. Each module is imported when it is first used, so a CPU needs no Triton."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hclbr_dist.ops.gpu import aggregate, maxima, selection, similarity, updates

__all__ = ["aggregate", "maxima", "selection", "similarity", "updates"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
