"""Planning on the device: which edges of a whole graph a step needs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hclbr_common.hashing import MIXER
from hclbr_dist.ops.edges import Edges
from hclbr_dist.ops.gpu.tiles import Value

EDGES = 2048
(SHIFT_1, FACTOR_1), (SHIFT_2, FACTOR_2) = (map(tl.constexpr, pair) for pair in MIXER)


def needed_edges(edges: Edges, live: Tensor, read: Tensor | None, dropout: Tensor | None) -> Edges:
    """Those of the `live` rows that the dropout, a key and a threshold, keeps. Their columns are marked in `read`."""
    needed = Edges._make([*map(torch.empty_like, edges[:3]), torch.zeros_like(edges.length)])
    if len(edges.rows):
        _select[(triton.cdiv(len(edges.rows), EDGES),)](*edges, *needed, live, read, dropout, EDGES, num_warps=8)
    return needed


@triton.jit
def _select(
    rows: Value,
    columns: Value,
    weights: Value,
    count: Value,
    out_rows: Value,
    out_columns: Value,
    out_weights: Value,
    out_count: Value,
    live: Value,
    read: Value,
    dropout: Value,
    EDGES: tl.constexpr,
) -> None:
    edge = tl.program_id(0) * EDGES + tl.arange(0, EDGES)
    real = edge < tl.load(count)
    row = tl.load(rows + edge, real, 0)
    kept = tl.load(live + row, real, 0) != 0
    column = tl.load(columns + edge, kept, 0)
    if dropout is not None:
        # The same hash as `CSR.kept_edges`.
        bits = tl.minimum(row, column).to(tl.uint64) << 32 | tl.maximum(row, column).to(tl.uint64)
        bits ^= tl.load(dropout).to(tl.uint64)
        bits = (bits ^ bits >> SHIFT_1) * FACTOR_1
        bits = (bits ^ bits >> SHIFT_2) * FACTOR_2
        kept &= (((bits ^ bits >> 31) >> 32).to(tl.int64) >= tl.load(dropout + 1)) | (row == column)
    ones = kept.to(tl.int32)
    place = tl.atomic_add(out_count, tl.sum(ones), sem="relaxed") + tl.cumsum(ones, 0) - 1
    tl.store(out_rows + place, row, kept)
    tl.store(out_columns + place, column, kept)
    tl.store(out_weights + place, tl.load(weights + edge, kept, 0.0), kept)
    if read is not None:
        tl.store(read + column, 1, kept)
