"""What the tree kernels need and Numba lacks, written as LLVM IR. Nothing here checks bounds.

The vectors are LLVM's portable ones, which it lowers to whatever the processor has.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from scorebeam.jit.intrinsics import (
    array_data,
    call,
    has_feature,
    instruction,
    item_address,
    load_vector,
    splat,
)

PLANE_BITS = 512
FAN_OUT = 16
"""How many values `count_reached` compares at once."""
SHUFFLED_BYTES = 1024
"""The largest table that `add_leaves` holds in registers. It may read this far from any table."""

_WORDS = ir.VectorType(ir.IntType(64), PLANE_BITS // 64)
_INT16, _INT32 = ir.IntType(16), ir.IntType(32)


class _Plane(types.Type):
    """512 bits in registers. Takes `&`, `|` and `^`; `<<` and `>>` shift each 64-bit word."""


_plane = _Plane("Plane")


@register_model(_Plane)
class _PlaneModel(models.PrimitiveModel):
    def __init__(self, manager: Any, plane: _Plane) -> None:
        super().__init__(manager, plane, _WORDS)


@instruction
def load(_: Any, planes: Any, index: Any) -> Any:
    """The `index`th 64 bytes of a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(item_address(context, builder, signature, arguments, _WORDS), align=1)

    return _plane(planes, types.int64), emit


@instruction
def store(_: Any, planes: Any, index: Any, plane: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(
            arguments[2], item_address(context, builder, signature, arguments, _WORDS), align=1
        )

    return types.void(planes, types.int64, _plane), emit


@instruction
def repeated(_: Any, word: Any) -> Any:
    """The plane that has this 64-bit word throughout."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return splat(builder, arguments[0], _WORDS.count)

    return _plane(types.int64), emit


def _define_operator(python_operator: Any, name: str) -> None:
    @instruction
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, name)(*arguments)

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


@instruction
def count_reached(_: Any, cuts: Any, start: Any, value: Any) -> Any:
    """How many of `cuts[start : start + FAN_OUT]` are at most the value. NaN reaches none."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, start, value = arguments
        address = builder.gep(array_data(context, builder, cuts, array), [start])
        block = load_vector(builder, address, FAN_OUT, value.type)
        reached = builder.fcmp_ordered("<=", block, splat(builder, value, FAN_OUT))
        mask = builder.bitcast(reached, ir.IntType(FAN_OUT))
        return builder.ctpop(builder.zext(mask, ir.IntType(64)))

    return types.int64(cuts, types.int64, cuts.dtype), emit


@instruction
def add_leaves(_: Any, table: Any, size: Any, at: Any, count: Any, sums: Any) -> Any:
    """`sums[:count] += table[at[:count]]`, with `count` rounded up to whole vectors.

    With AVX-512, a table that fits the registers is looked up there instead of in memory.
    """
    lanes = PLANE_BITS // table.dtype.bitwidth

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        entries, indices, totals = (
            array_data(context, builder, signature.args[index], arguments[index])
            for index in (0, 2, 4)
        )
        size, count = arguments[1], arguments[3]
        item, number = context.get_value_type(table.dtype), size.type

        def add_each(look_up: Callable[[Any], Any]) -> None:
            with cgutils.for_range_slice(builder, number(0), count, number(lanes)) as (row, _):
                address = builder.gep(totals, [row])
                total = load_vector(builder, address, lanes, item)
                total = builder.fadd(total, look_up(builder.gep(indices, [row])))
                builder.store(total, builder.bitcast(address, total.type.as_pointer()), align=1)

        fits, registers = cgutils.false_bit, 2
        while has_feature(context, "avx512f") and registers * PLANE_BITS <= SHUFFLED_BYTES * 8:
            fitted, fits = fits, builder.icmp_signed("<=", size, number(registers * lanes))
            with builder.if_then(builder.xor(fits, fitted)):
                starts = (builder.gep(entries, [number(r * lanes)]) for r in range(registers))
                held = [load_vector(builder, start, lanes, item) for start in starts]
                add_each(functools.partial(_shuffle, builder, held))
            registers *= 2
        with builder.if_then(builder.not_(fits)):
            add_each(functools.partial(_gather, builder, entries, item, lanes))

    return types.void(table, types.int64, at, types.int64, sums), emit


def _gather(builder: Any, entries: Any, item: Any, lanes: int, indices: Any) -> Any:
    """Loads one value at a time, as the instructions that gather are slow on many processors."""
    values = ir.VectorType(item, lanes)(ir.Undefined)
    for lane in map(_INT32, range(lanes)):
        index = builder.zext(builder.load(builder.gep(indices, [lane])), _INT32)
        values = builder.insert_element(values, builder.load(builder.gep(entries, [index])), lane)
    return values


def _shuffle(builder: Any, registers: list[Any], indices: Any) -> Any:
    """One instruction looks up in two registers; the index's higher bits choose among the pairs."""
    lanes, half = registers[0].type.count, len(registers) // 2
    index = load_vector(builder, indices, lanes, _INT16)
    wide = builder.zext(index, ir.VectorType(ir.IntType(PLANE_BITS // lanes), lanes))
    if half == 1:
        name = f"llvm.x86.avx512.vpermi2var.{'ps' if lanes == 16 else 'pd'}.512"
        return call(builder, name, registers[0].type, [registers[0], wide, registers[1]])
    is_low = builder.icmp_unsigned("==", builder.and_(wide, wide.type(half * lanes)), wide.type(0))
    low, high = (_shuffle(builder, part, indices) for part in (registers[:half], registers[half:]))
    return builder.select(is_low, low, high)
