"""Fixed-length vectors for kernels.

numba vectorises long flat loops by itself, but unrolls a loop over one small block into scalar code. These
vectors say it outright. LLVM maps them to whatever registers the CPU has. Nothing checks bounds.

Operators work lane by lane, between two vectors of one type or with a scalar on the right.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

Pointer = Any  # to elements of one type. `load` and `store` take these and arrays alike, and these compile faster
_CACHE_LINE = 64


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")

    @property
    def is_float(self) -> bool:
        return isinstance(self.element, types.Float)

    @property
    def kind(self) -> int:
        """0 for floats, 1 for signed and 2 for unsigned integers."""
        return 0 if self.is_float else 1 if self.element.signed else 2


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), vector.lanes))


register_model(Vector)(_VectorModel)


def _intrinsic(typer: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], intrinsic(prefer_literal=True)(typer))


def _element(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    is_pointer = isinstance(array_type, types.CPointer)
    return builder.gep(array if is_pointer else context.make_array(array_type)(context, builder, array).data, [index])


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, vector: Vector) -> Any:
    element = _element(context, builder, array_type, array, index)
    return builder.bitcast(element, context.get_value_type(vector).as_pointer())


@_intrinsic
def pointer(typing: Any, array: Any, index: Any) -> Any:
    """To an element of a contiguous array, which must outlive it."""
    return types.CPointer(array.dtype)(array, types.intp), lambda context, builder, _, values: _element(
        context, builder, array, *values
    )


@_intrinsic
def cast_pointer(typing: Any, given: Any, dtype: Any) -> Any:
    result = types.CPointer(dtype.instance_type)
    return result(given, dtype), lambda context, builder, _, values: builder.bitcast(
        values[0], context.get_value_type(result)
    )


@_intrinsic
def on_stack(typing: Any, count: Any, dtype: Any) -> Any:
    """A pointer to `count` zeros, which last as long as the kernel's call. `count` is a constant."""
    element = dtype.instance_type

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with builder.goto_entry_block():
            memory = builder.alloca(context.get_value_type(element), count.literal_value)
            memory.align = _CACHE_LINE
        size = context.get_constant(types.intp, count.literal_value * element.bitwidth // 8)
        cgutils.memset(builder, memory, size, 0)
        return memory

    return types.CPointer(element)(count, dtype), emit


@_intrinsic
def load(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """`lanes` elements of a contiguous array, from a flat index on. `lanes` is a constant."""
    result = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, values[0], values[1], result), align=1)

    return result(array, types.intp, lanes), emit


@_intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write the vector's bytes into a contiguous array, from a flat index on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _address(context, builder, array, values[0], values[1], vector), align=1)

    return types.none(array, types.intp, vector), emit


@_intrinsic
def view(typing: Any, vector: Any, dtype: Any) -> Any:
    """The same bits as lanes of another type."""
    element = dtype.instance_type
    result = Vector(element, vector.lanes * vector.element.bitwidth // element.bitwidth)
    return result(vector, dtype), lambda context, builder, _, values: builder.bitcast(
        values[0], context.get_value_type(result)
    )


@_intrinsic
def astype(typing: Any, vector: Any, dtype: Any) -> Any:
    """Each lane as another type. Floats are cut towards zero, and integers wrap."""
    result = Vector(dtype.instance_type, vector.lanes)
    if vector.is_float or result.is_float:
        instruction = "fptosi" if vector.is_float else "sitofp" if vector.element.signed else "uitofp"
    elif result.element.bitwidth < vector.element.bitwidth:
        instruction = "trunc"
    else:
        instruction = "sext" if vector.element.signed else "zext"
    return result(vector, dtype), lambda context, builder, _, values: getattr(builder, instruction)(
        values[0], context.get_value_type(result)
    )


@_intrinsic
def largest_lane(typing: Any, vector: Any) -> Any:
    """Of a vector of unsigned integers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name = f"llvm.vector.reduce.umax.v{vector.lanes}i{vector.element.bitwidth}"
        function_type = ir.FunctionType(values[0].type.element, [values[0].type])
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)

    return vector.element(vector), emit


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    undefined = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    first = builder.insert_element(undefined, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, undefined, ir.Constant(ir.VectorType(ir.IntType(32), lanes), None))


def _spread(builder: Any, value: Any, like: Any) -> Any:
    return value if value.type == like.type else _broadcast(builder, value, like.type.count)


def _operand(given: Any, vector: Vector) -> Any:
    """The type that an operand is cast to: the vector's, or its element's."""
    return vector if isinstance(given, Vector) else vector.element


def _is_less(builder: Any, vector: Vector, left: Any, right: Any) -> Any:
    return (builder.fcmp_ordered, builder.icmp_signed, builder.icmp_unsigned)[vector.kind]("<", left, right)


def _float_function(builder: Any, name: str, *operands: Any) -> Any:
    result = operands[0].type
    function_type = ir.FunctionType(result, [result] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{result.count}f32")
    return builder.call(function, operands)


@_intrinsic
def full(typing: Any, lanes: Any, value: Any) -> Any:
    """An F32 vector with `value` in every lane. `lanes` is a constant."""
    result = Vector(types.float32, lanes.literal_value)
    return result(lanes, types.float32), lambda context, builder, _, values: _broadcast(
        builder, values[1], result.lanes
    )


@_intrinsic
def less(typing: Any, left: Any, right: Any) -> Any:
    """A mask for `where` and `any_lane`. It is false where either side is NaN."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _is_less(builder, left, values[0], _spread(builder, values[1], values[0]))

    return Vector(types.boolean, left.lanes)(left, _operand(right, left)), emit


@_intrinsic
def where(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(values[0], values[1], _spread(builder, values[2], values[1]))

    return chosen(mask, chosen, _operand(otherwise, chosen)), emit


@_intrinsic
def any_lane(typing: Any, mask: Any) -> Any:
    bits = ir.IntType(mask.lanes)
    return types.boolean(mask), lambda context, builder, _, values: builder.icmp_unsigned(
        "!=", builder.bitcast(values[0], bits), bits(0)
    )


def _extremum(*, is_maximum: bool) -> Callable[..., Any]:
    """Where the left is NaN, the result is the right."""

    def typer(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pair = values[0], _spread(builder, values[1], values[0])
            return builder.select(_is_less(builder, left, *(pair[::-1] if is_maximum else pair)), *pair)

        return left(left, _operand(right, left)), emit

    return _intrinsic(typer)


minimum = _extremum(is_maximum=False)
maximum = _extremum(is_maximum=True)


@_intrinsic
def multiply_add(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """Of F32 vectors, in one instruction where the CPU has it."""
    return left(left, left, left), lambda context, builder, _, values: _float_function(builder, "fmuladd", *values)


@_intrinsic
def magnitude(typing: Any, vector: Any) -> Any:
    return vector(vector), lambda context, builder, _, values: _float_function(builder, "fabs", *values)


@_intrinsic
def square_root(typing: Any, vector: Any) -> Any:
    return vector(vector), lambda context, builder, _, values: _float_function(builder, "sqrt", *values)


@_intrinsic
def transpose_8x8(typing: Any, source: Any, start: Any, stride: Any, target: Any, to: Any, to_stride: Any) -> Any:
    """Copy a square of 32-bit elements, turned over. Its rows lie a stride apart, from a flat index on."""
    row = Vector(types.int32, 8)
    # Pairs of rows exchange single elements, then pairs, then halves: the shuffles that every CPU has.
    rounds = {1: (0, 8, 2, 10, 4, 12, 6, 14), 2: (0, 1, 8, 9, 4, 5, 12, 13), 4: (0, 1, 2, 3, 8, 9, 10, 11)}

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def addresses(array_type: Any, array: Any, first: Any, pitch: Any) -> list[Any]:
            indices = (builder.add(first, builder.mul(pitch, pitch.type(number))) for number in range(8))
            return [_address(context, builder, array_type, array, index, row) for index in indices]

        rows = [builder.load(address, align=1) for address in addresses(source, *values[:3])]
        for distance, picks in rounds.items():
            masks = [context.get_value_type(row)([pick + shift for pick in picks]) for shift in (0, distance)]
            rows = [
                builder.shuffle_vector(rows[each & ~distance], rows[each | distance], masks[bool(each & distance)])
                for each in range(8)
            ]
        for value, address in zip(rows, addresses(target, *values[3:]), strict=True):
            builder.store(value, address, align=1)

    return types.none(source, types.intp, types.intp, target, types.intp, types.intp), emit


def _define_operator(function: Callable[..., Any], *instructions: str) -> None:
    """`instructions` are by `Vector.kind`."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, arguments: Any, keywords: Any) -> Any:
            left = arguments[0]
            return left(left, _operand(arguments[1], left)) if isinstance(left, Vector) else None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        instruction = getattr(builder, instructions[signature.args[0].kind])
        return instruction(values[0], _spread(builder, values[1], values[0]))

    # numba's `overload` would compile a function for each pair of operand types.
    infer_global(function)(Template)
    lower_builtin(function, Vector, types.Any)(emit)


_define_operator(operator.add, "fadd", "add", "add")
_define_operator(operator.sub, "fsub", "sub", "sub")
_define_operator(operator.mul, "fmul", "mul", "mul")
_define_operator(operator.truediv, "fdiv", "", "")
_define_operator(operator.and_, "", "and_", "and_")
_define_operator(operator.or_, "", "or_", "or_")
_define_operator(operator.xor, "", "xor", "xor")
_define_operator(operator.lshift, "", "shl", "shl")
_define_operator(operator.rshift, "", "ashr", "lshr")
