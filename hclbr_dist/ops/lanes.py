"""A whole embedding row as one value in Numba kernels, held in vector registers.

Numba's own loops keep a row of unknown width in memory. Here a matrix is passed as an array of records,
so that its width is part of its type, and arithmetic on rows becomes LLVM vector arithmetic.
"""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_FLOAT, _INT16, _INT32 = ir.FloatType(), ir.IntType(16), ir.IntType(32)
# No reordering of sums: it may differ between two compilations, and a resumed run must repeat exactly.
_FAST = ("contract", "nsz")


@cache
def _record(width: int, element: str) -> np.dtype:
    return np.dtype([("row", element, (width,))])


def records(matrix: torch.Tensor, width: int | None = None) -> np.ndarray:
    """A contiguous float32 or bfloat16 matrix as kernels take it, without a copy."""
    values = (matrix.view(torch.uint16) if matrix.dtype == torch.bfloat16 else matrix).numpy(force=True)
    return values.reshape(-1).view(_record(width or matrix.shape[1], values.dtype.str))


class Lanes(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Lanes({width})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(_FLOAT, lanes.width))


def _layout(matrix: Any) -> tuple[int, bool]:
    """A matrix type's width, and whether it holds bfloat16."""
    row = matrix.dtype.typeof("row")
    return row.shape[0], row.dtype == types.uint16


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    width, short = _layout(signature.args[0])
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    row = context.cast(builder, arguments[1], signature.args[1], types.intp)
    element = _INT16 if short else _FLOAT
    start = builder.gep(builder.bitcast(data, element.as_pointer()), [builder.mul(row, row.type(width))])
    return builder.bitcast(start, ir.VectorType(element, width).as_pointer())


def _spread(builder: Any, scalar: Any, width: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, width)(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, width)(None))


def _integers(value: int, width: int) -> Any:
    return ir.VectorType(_INT32, width)([value] * width)


@intrinsic
def zeros(_: Any, matrix: Any) -> Any:
    lanes = Lanes(_layout(matrix)[0])
    return lanes(matrix), lambda context, *_: context.get_value_type(lanes)(None)


@intrinsic
def load(_: Any, matrix: Any, row: Any) -> Any:
    width, short = _layout(matrix)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.load(_pointer(context, builder, signature, arguments), align=2)
        if short:
            bits = builder.shl(builder.zext(values, ir.VectorType(_INT32, width)), _integers(16, width))
            values = builder.bitcast(bits, ir.VectorType(_FLOAT, width))
        return values

    return Lanes(width)(matrix, row), emit


@intrinsic
def store(_: Any, matrix: Any, row: Any, lanes: Any) -> Any:
    width, short = _layout(matrix)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = arguments[2]
        if short:
            rounded = builder.add(builder.bitcast(values, ir.VectorType(_INT32, width)), _integers(0x8000, width))
            values = builder.trunc(builder.lshr(rounded, _integers(16, width)), ir.VectorType(_INT16, width))
        builder.store(values, _pointer(context, builder, signature, arguments), align=2)

    return types.void(matrix, row, lanes), emit


@intrinsic
def prefetch(_: Any, matrix: Any, row: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(matrix)(context, builder, arguments[0]).data
        start = builder.gep(data, [context.cast(builder, arguments[1], row, types.intp)])
        start = builder.bitcast(start, cgutils.voidptr_t)
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        for line in range(0, getattr(matrix.dtype, "size", 1), 64):
            builder.call(function, [builder.gep(start, [_INT32(line)]), _INT32(0), _INT32(3), _INT32(1)])

    return types.void(matrix, row), emit


def _call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    shape = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, shape, f"llvm.{name}.v{arguments[-1].type.count}f32")
    return builder.call(function, arguments, fastmath=_FAST)


@intrinsic
def total(_: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = arguments[0]
        while (width := values.type.count) > 1:
            # Add the two halves. An index past the end picks a zero.
            half = -(-width // 2)
            picks = (ir.VectorType(_INT32, half)(list(range(first, first + half))) for first in (0, half))
            values = builder.fadd(*(builder.shuffle_vector(values, values.type(None), pick) for pick in picks))
        return builder.extract_element(values, _INT32(0))

    return types.float32(lanes), emit


@intrinsic
def largest(_: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "vector.reduce.fmax", _FLOAT, [arguments[0]])

    return types.float32(lanes), emit


@intrinsic
def root(_: Any, lanes: Any) -> Any:
    return lanes(lanes), lambda context, builder, _, values: _call(builder, "sqrt", values[0].type, [values[0]])


@intrinsic
def power_of_two(_: Any, lanes: Any) -> Any:
    """2 ** lanes for exponents within ±126, to a relative error of 2e-7."""
    terms = (1.8775767e-3, 8.9893397e-3, 5.5826318e-2, 2.4015361e-1, 6.9315308e-1, 9.9999994e-1)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        floats, integers = arguments[0].type, ir.VectorType(_INT32, lanes.width)
        whole = _call(builder, "floor", floats, [arguments[0]])
        fraction = builder.fsub(arguments[0], whole)
        value = floats([terms[0]] * lanes.width)
        for term in terms[1:]:
            value = builder.fadd(builder.fmul(value, fraction, flags=_FAST), floats([term] * lanes.width), flags=_FAST)
        exponent = builder.shl(builder.fptosi(whole, integers), _integers(23, lanes.width))
        return builder.bitcast(builder.add(builder.bitcast(value, integers), exponent), floats)

    return lanes(lanes), emit


# The multipliers and shifts of a 32-bit mixer, shared with the torch form of message dropout.
LANE_MIXER = ((16, 0x21F0AAAD), (15, 0x735A2D97))
LANE_STEP = 0x3C6EF35F


@intrinsic
def masked(_: Any, lanes: Any, key: Any, threshold: Any) -> Any:
    """Zero each lane whose hash of `key` and its position, as 32 bits, is below `threshold`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        key, threshold = (
            _spread(builder, context.cast(builder, arguments[at], signature.args[at], types.uint32), lanes.width)
            for at in (1, 2)
        )
        bits = builder.add(key, key.type([lane * LANE_STEP % 2**31 for lane in range(lanes.width)]))
        for shift, factor in LANE_MIXER:
            bits = builder.xor(bits, builder.lshr(bits, _integers(shift, lanes.width)))
            bits = builder.mul(bits, _integers(factor, lanes.width))
        return builder.select(builder.icmp_unsigned(">=", bits, threshold), arguments[0], arguments[0].type(None))

    return lanes(lanes, key, threshold), emit


def _define(operators: tuple[Callable[..., Any], ...], instruction: str) -> None:
    """Arithmetic between two rows, or a row and a number after it."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            other = arguments[1]
            if not isinstance(right, Lanes):
                other = _spread(builder, context.cast(builder, other, right, types.float32), left.width)
            return getattr(builder, instruction)(arguments[0], other, flags=_FAST)

        return left(left, right), emit

    def choose(left: Any, right: Any) -> Any:
        def compute(left: Any, right: Any) -> Any:
            return apply(left, right)

        return compute if isinstance(left, Lanes) else None

    for symbol in operators:
        overload(symbol)(choose)


_define((operator.add, operator.iadd), "fadd")
_define((operator.sub, operator.isub), "fsub")
_define((operator.mul, operator.imul), "fmul")
_define((operator.truediv,), "fdiv")
