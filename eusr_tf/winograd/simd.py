"""A Numba type for LANES float32 values in registers, and the pointer operations that it needs.

Without it, the compiler keeps the running sums of a matrix product in memory.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import extending, types
from numba.extending import models, overload, register_model

from eusr_tf.winograd.target import LANES

_VECTOR_IR = ir.VectorType(ir.FloatType(), LANES)
_INT32_IR = ir.IntType(32)

# Numba supplies the first argument and the operators, which a type checker cannot follow.
intrinsic: Callable[..., Any] = extending.intrinsic


class VectorType(types.Type):
    pass


VECTOR = VectorType("vector")
POINTER = types.CPointer(types.float32)
register_model(VectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _VECTOR_IR)
)


def _get_vector_address(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), _VECTOR_IR.as_pointer())


@intrinsic
def load_vector(typing: Any, pointer: Any, offset: Any) -> Any:
    """Return the LANES values that start at `pointer[offset]`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_vector_address(builder, *arguments), align=4)

    return VECTOR(POINTER, types.intp), emit_code


@intrinsic
def store_vector(typing: Any, pointer: Any, offset: Any, value: Any) -> Any:
    """Write the vector `value`, starting at `pointer[offset]`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _get_vector_address(builder, *arguments[:2]), align=4)

    return types.void(POINTER, types.intp, VECTOR), emit_code


@intrinsic
def prefetch_line(typing: Any, pointer: Any, offset: Any) -> Any:
    """Start loading `pointer[offset]` into the cache. Any address is safe."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.gep(arguments[0], [arguments[1]])
        function_type = ir.FunctionType(ir.VoidType(), [address.type, *[_INT32_IR] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type)
        builder.call(function, [address, _INT32_IR(0), _INT32_IR(3), _INT32_IR(1)])

    return types.void(POINTER, types.intp), emit_code


@intrinsic
def advance_pointer(typing: Any, pointer: Any, offset: Any) -> Any:
    """Return the address of `pointer[offset]`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return POINTER(POINTER, types.intp), emit_code


@intrinsic
def is_set(typing: Any, pointer: Any) -> Any:
    """Return whether `pointer` is not null."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.icmp_unsigned("!=", arguments[0], arguments[0].type(None))

    return types.boolean(POINTER), emit_code


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first_lane = builder.insert_element(_VECTOR_IR(None), arguments[0], _INT32_IR(0))
        return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(_INT32_IR, LANES)(None))

    return VECTOR(types.float32), emit_code


@intrinsic
def select_by_sign(typing: Any, key: Any, if_positive: Any, otherwise: Any) -> Any:
    """Return `otherwise` in the lanes where `key <= 0`. A NaN key counts as positive."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_nonpositive = builder.fcmp_ordered("<=", arguments[0], _VECTOR_IR(None))
        return builder.select(is_nonpositive, arguments[2], arguments[1])

    return VECTOR(VECTOR, VECTOR, VECTOR), emit_code


def _define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments, flags=["contract"])  # Allows FMA.

    apply = intrinsic(lambda typing, a, b: (VECTOR(VECTOR, VECTOR), emit_code))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == VECTOR else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


type Pointer = Any  # To float32 values. Nothing checks bounds.
type Vectors = tuple[Any, ...]

# The kernels neither allocate nor divide by zero, so they need no runtime support.
compile_function: Any = functools.partial(
    numba.njit, _nrt=False, error_model="numpy", no_cfunc_wrapper=True, no_cpython_wrapper=True
)
compile_inline = compile_function(forceinline=True)
