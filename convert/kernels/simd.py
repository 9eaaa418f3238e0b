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
from numba.extending import intrinsic, models, overload, register_model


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


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, vector: Vector) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), context.get_value_type(vector).as_pointer())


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


def _define_operator(function: Callable[..., Any], *instructions: str) -> None:
    """`instructions` are by `Vector.kind`."""

    @_intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operand = values[1] if right == left else _broadcast(builder, values[1], left.lanes)
            return getattr(builder, instructions[left.kind])(values[0], operand)

        return left(left, left if isinstance(right, Vector) else left.element), emit

    overload(function, strict=False, jit_options={"forceinline": True})(
        lambda left, right: (lambda left, right: apply(left, right)) if isinstance(left, Vector) else None
    )


_define_operator(operator.add, "fadd", "add", "add")
_define_operator(operator.sub, "fsub", "sub", "sub")
_define_operator(operator.mul, "fmul", "mul", "mul")
_define_operator(operator.and_, "", "and_", "and_")
_define_operator(operator.or_, "", "or_", "or_")
_define_operator(operator.lshift, "", "shl", "shl")
_define_operator(operator.rshift, "", "ashr", "lshr")
