"""Aggregation, dropout, normalisation and sum in one pass over the rows, forward and backward."""

import numpy as np

from hclbr_dist.ops.compiling import threaded
from hclbr_dist.ops.lanes import load, masked, prefetch, store, total, zeros

# Threads take turns at runs of rows, which evens out their degrees.
RUN = 64
AHEAD = 12
QUEUE = 2048
SMALLEST_NORM = 1e-12
Array = np.ndarray


@threaded
def forward(
    starts: Array,
    ends: Array,
    columns: Array,
    row_scale: Array,
    column_scale: Array,
    first_column: int,
    source: Array,
    mask_keys: Array,
    mask_threshold: int,
    inverse_norms: Array,
    weight: np.float32,
    plus: Array,
    plus_rows: Array,
    out: Array,
    thread: int,
    threads: int,
) -> None:
    for run in range(thread * RUN, len(out), threads * RUN):
        for row in range(run, min(run + RUN, len(out))):
            value = zeros(out)
            for edge in range(starts[row], ends[row]):
                prefetch(source, columns[np.uint64(min(edge + AHEAD, len(columns) - 1))] - first_column)
                column = np.uint64(columns[np.uint64(edge)] - first_column)
                value += load(source, column) * (column_scale[column] if len(column_scale) else np.float32(1))
            if len(row_scale):
                value *= row_scale[row]
            if len(mask_keys):
                value = masked(value, mask_keys[row], mask_threshold)
            if len(inverse_norms):
                norm = np.sqrt(total(value * value))
                inverse_norms[row] = np.float32(1) / norm if norm > SMALLEST_NORM else np.float32(0)
                value *= inverse_norms[row]
            value *= weight
            if len(plus_rows):
                prefetch(plus, plus_rows[min(row + AHEAD, len(out) - 1)])
                value += load(plus, plus_rows[row])
            store(out, row, value)


@threaded
def through_rows(
    gradient: Array,
    row_scale: Array,
    mask_keys: Array,
    mask_threshold: int,
    inverse_norms: Array,
    weight: np.float32,
    out: Array,
    plus_rows: Array,
    plus: Array,
    plus_gradient: Array,
    thread: int,
    threads: int,
) -> None:
    """Turn the output's gradient, in place, into that of each row's plain sum."""
    for row in range(len(out) * thread // threads, len(out) * (thread + 1) // threads):
        value, unit = load(gradient, row), load(out, row)
        if len(plus_rows):
            ahead = plus_rows[min(row + AHEAD, len(out) - 1)]
            prefetch(plus, ahead)
            prefetch(plus_gradient, ahead)
            store(plus_gradient, plus_rows[row], load(plus_gradient, plus_rows[row]) + value)
            unit -= load(plus, plus_rows[row])
        if len(inverse_norms):
            value = (value - unit * (total(unit * value) / (weight * weight))) * inverse_norms[row]
        if len(mask_keys):
            value = masked(value, mask_keys[row], mask_threshold)
        store(gradient, row, value * (weight * row_scale[row] if len(row_scale) else weight))


@threaded
def scatter(
    starts: Array,
    ends: Array,
    columns: Array,
    column_scale: Array,
    gradient: Array,
    source_gradient: Array,
    thread: int,
    threads: int,
) -> None:
    """Each thread adds to its own source rows, in edge order: no locks, and the same sums every time."""
    queued_rows, queued_columns = np.zeros(QUEUE + AHEAD, np.int32), np.zeros(QUEUE + AHEAD, np.int32)
    row, edge = 0, np.int64(starts[0]) if len(starts) else 0
    while row < len(starts):
        count = 0
        while row < len(starts) and count < QUEUE:
            stop = min(ends[row], edge + QUEUE - count)
            for at in range(edge, stop):
                column = columns[np.uint64(at)]
                queued_rows[np.uint64(count)], queued_columns[np.uint64(count)] = row, column
                count += ((column >> 4) * 40503 & 0xFFFF) * threads >> 16 == thread
            edge = stop
            if stop == ends[row]:
                row += 1
                edge = np.int64(starts[min(row, len(starts) - 1)])
        for at in range(count):
            prefetch(source_gradient, queued_columns[at + AHEAD])
            column = np.uint64(queued_columns[at])
            value = load(gradient, queued_rows[at]) * (column_scale[column] if len(column_scale) else np.float32(1))
            store(source_gradient, column, load(source_gradient, column) + value)
