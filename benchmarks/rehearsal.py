"""A CPU that runs a GPU's code, with the kernels in Triton's interpreter."""

import os
from collections.abc import Callable

from hclbr_dist.graph import steps
from hclbr_dist.ops import gpu, memory


def as_a_gpu(assign: Callable[[object, str, object], None] = setattr) -> None:
    """Triton chooses once, on import, between compiling and interpreting."""
    os.environ["TRITON_INTERPRET"] = "1"
    from hclbr_dist.ops.gpu import tiles

    assign(memory, "NUMBA_DEVICES", ())
    assign(steps, "ACCELERATORS", ("cpu",))
    # The interpreter's time goes by programs, so there are few and large ones.
    assign(tiles, "TILE", 1 << 15)
    assign(gpu.aggregate, "WALK", 2)
    assign(gpu.selection, "EDGES", 1 << 14)
    assign(gpu.similarity, "SIDE", 256)
