"""What the kernels need and Numba lacks, written as LLVM IR. Nothing here checks bounds.

The vectors are LLVM's portable ones, which it lowers to whatever the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

PLANE_BITS = 512
FAN_OUT = 16
"""How many values `count_below` compares at once."""

_WORDS = ir.VectorType(ir.IntType(64), PLANE_BITS // 64)
_INT32 = ir.IntType(32)


class _Plane(types.Type):
    """512 bits in registers. Takes `&`, `|` and `^`; `<<` and `>>` shift each 64-bit word."""


_plane = _Plane("Plane")


@register_model(_Plane)
class _PlaneModel(models.PrimitiveModel):
    def __init__(self, manager: Any, plane: _Plane) -> None:
        super().__init__(manager, plane, _WORDS)


def _instruction(define: Callable[..., Any]) -> Any:
    return intrinsic(define)


def _splat(builder: Any, scalar: Any, lanes: int) -> Any:
    vector = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    vector = builder.insert_element(vector, scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, lanes)(None))


def _data(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    return context.make_array(array_type)(context, builder, array).data


def _plane_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = _data(context, builder, signature.args[0], arguments[0])
    return builder.gep(builder.bitcast(data, _WORDS.as_pointer()), [arguments[1]])


def _load_vector(builder: Any, address: Any, lanes: int, item: Any) -> Any:
    return builder.load(builder.bitcast(address, ir.VectorType(item, lanes).as_pointer()), align=1)


@_instruction
def load(_: Any, planes: Any, index: Any) -> Any:
    """The `index`th 64 bytes of a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_plane_address(context, builder, signature, arguments), align=1)

    return _plane(planes, types.int64), emit


@_instruction
def store(_: Any, planes: Any, index: Any, plane: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _plane_address(context, builder, signature, arguments), align=1)

    return types.void(planes, types.int64, _plane), emit


@_instruction
def repeated(_: Any, word: Any) -> Any:
    """The plane that has this 64-bit word throughout."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _splat(builder, arguments[0], _WORDS.count)

    return _plane(types.int64), emit


def _define_operator(python_operator: Any, instruction: str) -> None:
    @_instruction
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments)

        return _plane(_plane, _plane), emit

    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba matches it to the lambdas.
        if left != _plane:
            return None
        if right == _plane:
            return lambda left, right: apply(left, right)
        return lambda left, right: apply(left, repeated(right))

    overload(python_operator)(choose)


_define_operator(operator.and_, "and_")
_define_operator(operator.or_, "or_")
_define_operator(operator.xor, "xor")
_define_operator(operator.lshift, "shl")
_define_operator(operator.rshift, "lshr")


@_instruction
def count_below(_: Any, cuts: Any, start: Any, value: Any) -> Any:
    """How many of `cuts[start : start + FAN_OUT]` are less than the value."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, start, value = arguments
        address = builder.gep(_data(context, builder, cuts, array), [start])
        block = _load_vector(builder, address, FAN_OUT, value.type)
        below = builder.fcmp_ordered("<", block, _splat(builder, value, FAN_OUT))
        mask = builder.bitcast(below, ir.IntType(FAN_OUT))
        return builder.ctpop(builder.zext(mask, ir.IntType(64)))

    return types.int64(cuts, types.int64, cuts.dtype), emit


@_instruction
def pointer(_: Any, address: Any, item: Any) -> Any:
    """An address as a pointer to items of a NumPy type, to be indexed like an array."""
    result = types.CPointer(item.instance_type)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, item), emit
