"""What the kernels share: a program works on a tile of whole rows, whose numbers are a column vector."""

from typing import Any

import triton
import triton.language as tl

# A pointer, a number or a tile. Triton allows only its own types in annotations.
from triton.language import tensor as Value

# The values in a program's tile.
TILE = 1024


def tile_for(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    return {"WIDTH": width, "COLUMNS": columns, "ROWS": max(1, TILE // columns)}


def over_rows(kernel: Any, count: int, width: int, *arguments: Any) -> None:
    tile = tile_for(width)
    if count:
        kernel[(triton.cdiv(count, tile["ROWS"]),)](*arguments, count, **tile)


@triton.jit
def own_rows(count: Value, ROWS: tl.constexpr) -> Value:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    return rows, rows < count


@triton.jit
def looked_up(numbers: Value, rows: Value, real: Value) -> Value:
    """numbers[rows], where no numbers at all mean the rows themselves."""
    if numbers is not None:
        rows = tl.load(numbers + rows, real, 0)
    return rows


@triton.jit
def cells(matrix: Value, rows: Value, real: Value, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> Value:
    columns = tl.arange(0, COLUMNS)[None, :]
    return matrix + rows.to(tl.int64) * WIDTH + columns, real & (columns < WIDTH)


@triton.jit
def read(matrix: Value, rows: Value, real: Value, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> Value:
    places, inside = cells(matrix, rows, real, WIDTH, COLUMNS)
    return tl.load(places, inside, 0.0).to(tl.float32)


@triton.jit
def write(matrix: Value, rows: Value, real: Value, values: Value, WIDTH: tl.constexpr) -> None:
    places, inside = cells(matrix, rows, real, WIDTH, values.shape[1])
    tl.store(places, values, inside)


@triton.jit
def add(matrix: Value, rows: Value, real: Value, values: Value, WIDTH: tl.constexpr) -> None:
    places, inside = cells(matrix, rows, real, WIDTH, values.shape[1])
    tl.atomic_add(places, values, inside, sem="relaxed")


@triton.jit
def row_sums(values: Value) -> Value:
    return tl.sum(values, 1)[:, None]
