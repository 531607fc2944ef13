"""SIMD vectors and bit operations for kernels.

The tree kernels work on runs of 8 to 64 numbers, which are too short for LLVM's loop vectorizer
to be profitable. LLVM lowers these explicit vector operations to the processor's instruction set.
A *lane* is one element of a vector. No function checks bounds, so callers must pad their arrays.

The operators `+`, `-` and `*` are elementwise, and broadcast a scalar right operand.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.extending import models, overload, register_model
from numpy.typing import NDArray

from sklearn_uxai._compiled.kernel import CompiledFunction, subroutine

# Callers omit an intrinsic's first parameter, the typing context, which type checkers cannot know.
intrinsic: Callable[..., CompiledFunction] = extending.intrinsic

# An intrinsic returns its signature and the function that emits its LLVM instructions.
_IntrinsicDefinition = tuple[Signature, Callable[..., ir.Value]]

# Lets LLVM fuse a multiplication and an addition into one instruction.
_FASTMATH_FLAGS = ("contract",)


class Lanes(types.Type):
    """The numba type of a SIMD vector with `count` elements of type `dtype`."""

    def __init__(self, dtype: types.Type, count: int) -> None:
        self.dtype = dtype
        self.count = count
        super().__init__(name=f"Lanes({dtype}, {count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, lanes: Lanes) -> None:
        element_type = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element_type, lanes.count))


def _emit_pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    array: ir.Value,
    flat_index: ir.Value,
    lanes: Lanes,
) -> ir.Value:
    """Emit a pointer to the vector that starts at `flat_index` in `array`."""
    data = context.make_array(array_type)(context, builder, array).data
    element_pointer = builder.gep(data, [flat_index])
    return builder.bitcast(element_pointer, context.get_value_type(lanes).as_pointer())


def _emit_broadcast(builder: ir.IRBuilder, scalar: ir.Value, lane_count: int) -> ir.Value:
    """Emit a vector with `scalar` in every lane."""
    undefined = ir.Constant(ir.VectorType(scalar.type, lane_count), ir.Undefined)
    vector = builder.insert_element(undefined, scalar, ir.IntType(32)(0))
    zero_indices = ir.VectorType(ir.IntType(32), lane_count)(None)
    return builder.shuffle_vector(vector, undefined, zero_indices)


def _emit_bitmask(builder: ir.IRBuilder, flags: ir.Value) -> ir.Value:
    """Emit a 64-bit integer whose bit i is lane i of the boolean vector `flags`."""
    return builder.zext(builder.bitcast(flags, ir.IntType(flags.type.count)), ir.IntType(64))


def _create_load_intrinsic(lane_count: int) -> CompiledFunction:
    @intrinsic
    def load_lanes(_: object, array: types.Array, flat_index: types.Type) -> _IntrinsicDefinition:
        lanes = Lanes(array.dtype, lane_count)

        def generate_code(
            context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]
        ) -> ir.Value:
            pointer = _emit_pointer(context, builder, array, args[0], args[1], lanes)
            return builder.load(pointer, align=1)

        return lanes(array, types.intp), generate_code

    return load_lanes


# `load_lanes8(array, flat_index)` reads 8 consecutive elements of a C-ordered array, and so on.
load_lanes8 = _create_load_intrinsic(8)
load_lanes32 = _create_load_intrinsic(32)
load_lanes64 = _create_load_intrinsic(64)


@intrinsic
def store_lanes(
    _: object, array: types.Array, flat_index: types.Type, lanes: Lanes
) -> _IntrinsicDefinition | None:
    """Write `lanes` to a C-ordered `array` of the same dtype, starting at `flat_index`."""
    if array.dtype != lanes.dtype:
        return None

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]
    ) -> None:
        pointer = _emit_pointer(context, builder, array, args[0], args[1], lanes)
        builder.store(args[2], pointer, align=1)

    return types.void(array, types.intp, lanes), generate_code


@intrinsic
def prefetch_element(_: object, array: types.Array, flat_index: types.Type) -> _IntrinsicDefinition:
    """Start to load the cache line of an element. An index out of bounds is harmless."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]
    ) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        # LLVM's codes for a read, for keeping the line in every cache, and for data.
        arguments = [address, *map(ir.IntType(32), (0, 3, 1))]
        function_type = ir.FunctionType(ir.VoidType(), [x.type for x in arguments])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, arguments)

    return types.void(array, types.intp), generate_code


def _create_fill_intrinsic(
    lane_count: int, bitmask_type: types.Type, dtype: types.Type = types.float64
) -> CompiledFunction:
    @intrinsic
    def fill_lanes(_: object, bitmask: types.Type, value: types.Type) -> _IntrinsicDefinition:
        def generate_code(
            context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]
        ) -> ir.Value:
            flags = builder.bitcast(args[0], ir.VectorType(ir.IntType(1), lane_count))
            values = _emit_broadcast(builder, args[1], lane_count)
            return builder.select(flags, values, values.type(None))

        return Lanes(dtype, lane_count)(bitmask_type, dtype), generate_code

    return fill_lanes


# `fill_lanes8(bitmask, value)` returns 8 floats: `value` in lane i if bit i is set, and else 0.
# The others return 64 floats or 64 bytes.
fill_lanes8 = _create_fill_intrinsic(8, types.uint8)
fill_lanes64 = _create_fill_intrinsic(64, types.int64)
fill_bytes64 = _create_fill_intrinsic(64, types.int64, types.uint8)


@intrinsic
def sum_lanes(_: object, lanes: Lanes) -> _IntrinsicDefinition:
    """Sum a vector of floats, by repeatedly adding its upper half to its lower half."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        vector = args[0]
        while (half_count := vector.type.count // 2) > 0:
            index_type = ir.VectorType(ir.IntType(32), half_count)
            lower_indices = index_type(list(range(half_count)))
            upper_indices = index_type(list(range(half_count, 2 * half_count)))
            vector = builder.fadd(
                builder.shuffle_vector(vector, vector, lower_indices),
                builder.shuffle_vector(vector, vector, upper_indices),
            )
        return builder.extract_element(vector, ir.IntType(32)(0))

    return types.float64(lanes), generate_code


def _create_binary_intrinsic(
    emit_operation: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value],
    *,
    is_comparison: bool = False,
) -> CompiledFunction:
    """Create an elementwise operation on two vectors, or on a vector and a scalar."""

    @intrinsic
    def apply_operation(_: object, left: Lanes, right: types.Type) -> _IntrinsicDefinition:
        is_scalar = not isinstance(right, Lanes)

        def generate_code(
            context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]
        ) -> ir.Value:
            left_value, right_value = args
            if is_scalar:
                right_value = _emit_broadcast(builder, right_value, left.count)
            result = emit_operation(builder, left_value, right_value)
            return _emit_bitmask(builder, result) if is_comparison else result

        result_type = types.int64 if is_comparison else left
        return result_type(left, left.dtype if is_scalar else left), generate_code

    return apply_operation


def _overload_operator(python_operator: Callable[..., Any], operation: CompiledFunction) -> None:
    # Not annotated, because numba requires the same signature as the lambda's.
    def select_implementation(left, right):  # type: ignore[no-untyped-def]
        if isinstance(left, Lanes):
            return lambda left, right: operation(left, right)  # noqa: PLW0108
        return None

    overload(python_operator)(select_implementation)


def _emit_add(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    if isinstance(left.type.element, ir.IntType):
        return builder.add(left, right)
    return builder.fadd(left, right, flags=_FASTMATH_FLAGS)


def _emit_subtract(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.fsub(left, right, flags=_FASTMATH_FLAGS)


def _emit_multiply(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.fmul(left, right, flags=_FASTMATH_FLAGS)


def _emit_minimum(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", left, right), left, right)


def _emit_is_disjoint(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.icmp_signed("==", builder.and_(left, right), left.type(None))


_overload_operator(operator.add, _create_binary_intrinsic(_emit_add))
_overload_operator(operator.sub, _create_binary_intrinsic(_emit_subtract))
_overload_operator(operator.mul, _create_binary_intrinsic(_emit_multiply))

# Comparisons of floats, which return a bitmask with one bit per lane. A NaN gives a 0 bit.
compare_greater = _create_binary_intrinsic(
    lambda builder, left, right: builder.fcmp_ordered(">", left, right), is_comparison=True
)
compare_less_equal = _create_binary_intrinsic(
    lambda builder, left, right: builder.fcmp_ordered("<=", left, right), is_comparison=True
)

# Comparisons of integers, which also return a bitmask: `left < right`, and `left & right == 0`.
compare_less = _create_binary_intrinsic(
    lambda builder, left, right: builder.icmp_signed("<", left, right), is_comparison=True
)
compare_disjoint = _create_binary_intrinsic(_emit_is_disjoint, is_comparison=True)

# The elementwise minimum of integers.
compute_minimum = _create_binary_intrinsic(_emit_minimum)


@intrinsic
def count_bits(_: object, word: types.Type) -> _IntrinsicDefinition:
    """Count the set bits of `word`."""
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@subroutine
def create_low_mask(bit_count: int) -> int:
    """Return a word whose lowest `bit_count` bits are set, or all bits if that is 64 or more."""
    return -1 if bit_count >= 64 else (1 << bit_count) - 1


@intrinsic
def find_lowest_bit(_: object, word: types.Type) -> _IntrinsicDefinition:
    """Return the index of the lowest set bit of `word`, or 64 if `word` is 0."""
    is_zero_undefined = ir.IntType(1)(0)
    return (
        types.uint64(types.int64),
        lambda _, builder, __, args: builder.cttz(args[0], is_zero_undefined),
    )


# A (256, 8) lookup table: the indices of each byte's set bits, followed by padding.
_BIT_INDICES = np.argsort(~np.arange(256)[:, None] >> np.arange(8) & 1, kind="stable").astype("u4")


@subroutine
def append_bit_indices(word: int, offset: int, indices: NDArray[np.uint32], n_indices: int) -> int:
    """Append `offset + i` to `indices[:n_indices]` for each set bit i, and return the new count.

    Eight entries are written for every byte, which is cheaper than a mispredicted branch.
    """
    for shift in range(0, 64, 8):
        byte = word >> shift & 255
        store_lanes(indices, n_indices, load_lanes8(_BIT_INDICES, 8 * byte) + (offset + shift))
        n_indices += count_bits(byte)
    return n_indices


@intrinsic
def float_to_bits(_: object, number: types.Type) -> _IntrinsicDefinition:
    """Reinterpret the bits of a float64 as an int64."""
    return (
        types.int64(types.float64),
        lambda _, builder, __, args: builder.bitcast(args[0], ir.IntType(64)),
    )


@intrinsic
def float_from_bits(_: object, word: types.Type) -> _IntrinsicDefinition:
    """Reinterpret the bits of an int64 as a float64."""
    return (
        types.float64(types.int64),
        lambda _, builder, __, args: builder.bitcast(args[0], ir.DoubleType()),
    )
