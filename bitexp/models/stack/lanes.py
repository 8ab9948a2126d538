"""Sixteen-lane vectors for numba, which does not vectorise the sparse products by itself.

These are LLVM's portable vectors: each CPU runs them at whatever width it has.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, overload, register_model

# numba's own annotation keeps the typing context as an argument that callers would have to pass.
intrinsic: Any = extending.intrinsic

LANES = 16
_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


class Lanes(types.Type):
    """numba's type for sixteen float32 or uint32 values."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, _FLOATS if lanes.dtype == types.float32 else _INTS)


def _emitting(signature: Any, emit: Callable[..., Any]) -> Any:
    """What ``@intrinsic`` expects, from a function of the builder and the arguments.

    Arrays arrive as pointers to their data and whole numbers as 64-bit values.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def lowered(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                return context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Integer):
                return context.cast(builder, value, kind, types.int64)
            return value

        result = emit(builder, *map(lowered, signature.args, values))
        return context.get_dummy_value() if signature.return_type == types.void else result

    return signature, generate


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _address(builder: Any, data: Any, index: Any) -> Any:
    vector = ir.VectorType(data.type.pointee, LANES)
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


def _spread(builder: Any, value: Any) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    if isinstance(value.type, ir.IntType):
        value = builder.trunc(value, _INT)
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _INT(0))
    return builder.shuffle_vector(first, first, _INTS(None))


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """``array[index : index + 16]``, unchecked."""
    return _emitting(
        Lanes(array.dtype)(array, index), lambda b, a, i: b.load(_address(b, a, i), align=4)
    )


@intrinsic
def store(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Writes the lanes' bits at ``array[index : index + 16]``, unchecked."""

    def emit(builder: Any, data: Any, at: Any, value: Any) -> None:
        address = _address(builder, data, at)
        builder.store(builder.bitcast(value, address.type.pointee), address, align=4)

    return _emitting(types.void(array, index, lanes), emit)


@intrinsic
def item(_: Any, array: Any, index: Any) -> Any:
    """``array[index]`` without the test for a negative index."""
    return _emitting(array.dtype(array, index), lambda b, a, i: b.load(b.gep(a, [i])))


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Asks for the cache line of ``array[index]`` ahead of its use."""

    def emit(builder: Any, data: Any, at: Any) -> None:
        address = builder.bitcast(builder.gep(data, [at]), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(2), _INT(1))

    return _emitting(types.void(array, index), emit)


@intrinsic
def zeros(_: Any) -> Any:
    """Sixteen float32 zeros."""
    return _emitting(Lanes(types.float32)(), lambda _: _FLOATS(None))


@intrinsic
def multiply_add(_: Any, factor: Any, lanes: Any, addend: Any) -> Any:
    """``factor * lanes + addend``, where the factor is one number or lanes too."""
    return _emitting(
        lanes(factor if isinstance(factor, Lanes) else types.float32, lanes, addend),
        lambda b, f, x, y: _call(b, "llvm.fmuladd.v16f32", _FLOATS, _spread(b, f), x, y),
    )


@intrinsic
def total(_: Any, lanes: Any) -> Any:
    """The sum of sixteen float32 values, by halves."""

    def emit(builder: Any, values: Any) -> Any:
        while (half := values.type.count // 2) > 0:
            places = (list(range(start, start + half)) for start in (0, half))
            masks = (ir.VectorType(_INT, half)(each) for each in places)
            values = builder.fadd(*(builder.shuffle_vector(values, values, m) for m in masks))
        return builder.extract_element(values, _INT(0))

    return _emitting(types.float32(lanes), emit)


@intrinsic
def compress(_: Any, lanes: Any, draws: Any, threshold: Any) -> Any:
    """The non-zero lanes whose draw reaches the threshold, moved to the front; and their count.

    The lanes after those hold anything.
    """
    # LLVM's portable forms will not do: vector.compress gives wrong lanes on ARM with SVE, and
    # masked.compressstore branches on every lane without AVX-512 and is microcoded on Zen 4.
    features = cpu_target.target_context.codegen().magic_tuple()[-1]
    to_front = _to_front_by_avx512 if "+avx512f" in features.split(",") else _to_front_by_lane

    def emit(builder: Any, values: Any, drawn: Any, least: Any) -> Any:
        keep = builder.and_(
            builder.icmp_unsigned("!=", values, _INTS(None)),
            builder.icmp_unsigned(">=", drawn, _spread(builder, least)),
        )
        kept, count = to_front(builder, values, keep)
        return cgutils.make_anonymous_struct(builder, [kept, builder.zext(count, ir.IntType(64))])

    return _emitting(types.Tuple([lanes, types.int64])(lanes, draws, threshold), emit)


def _to_front_by_avx512(builder: Any, values: Any, keep: Any) -> tuple[Any, Any]:
    kept = _call(builder, "llvm.x86.avx512.mask.compress.v16i32", _INTS, values, _INTS(None), keep)
    return kept, builder.ctpop(builder.bitcast(keep, ir.IntType(LANES)))


def _to_front_by_lane(builder: Any, values: Any, keep: Any) -> tuple[Any, Any]:
    """Writes every lane and moves on only after a kept one, so that nothing branches."""
    scratch = cgutils.alloca_once(builder, _INTS)
    slots = builder.bitcast(scratch, _INT.as_pointer())
    count = ir.IntType(64)(0)
    for lane in map(_INT, range(LANES)):
        builder.store(builder.extract_element(values, lane), builder.gep(slots, [count]))
        count = builder.add(count, builder.zext(builder.extract_element(keep, lane), count.type))
    return builder.load(scratch), count


def _define(operation: Any, on_ints: str, on_floats: str = "") -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        instruction = on_floats if left.dtype == types.float32 else on_ints
        return _emitting(
            left(left, right), lambda b, x, y: getattr(b, instruction)(x, _spread(b, y))
        )

    @overload(operation)
    def _(left: Any, right: Any) -> Any:
        def lanewise(left: Any, right: Any) -> Any:
            return apply(left, right)

        return lanewise if isinstance(left, Lanes) else None


_define(operator.add, "add", "fadd")
_define(operator.mul, "mul", "fmul")
_define(operator.and_, "and_")
_define(operator.xor, "xor")
_define(operator.rshift, "lshr")
