"""Two types for Numba: a vector that fills one register, and an array that is read by vectors.

``x[r, t, c]`` is the vector at ``x.data + row_offsets[r] + term_offsets[t] + c``, and ``x[r, c]``
is the same with no term. Lanes past ``x.width`` are never written. Read, they hold any values, so
nothing may move from one lane to another.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    type_callable,
)

from jnn.backends.cpu.structures import OPERAND

INT32, INT64 = ir.IntType(32), ir.IntType(64)
FLOATS = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
ELEMENTS = FLOATS | {"bool": ir.IntType(1), "bits": INT32}


class Vector(types.Type):
    def __init__(self, element: str, lanes: int) -> None:
        super().__init__(f"{element}x{lanes}")
        self.element, self.lanes = element, lanes
        self.llvm = ir.VectorType(ELEMENTS[element], lanes)


class Operand(types.Type):
    """Unless ``ragged``, it is whole vectors wide. Unsigned integers are read as 32 bits."""

    def __init__(self, dtype: str, lanes: int, ragged: bool) -> None:
        super().__init__(f"{dtype}x{lanes}[{ragged}]")
        self.vector = Vector(dtype if dtype in FLOATS else "bits", lanes)
        self.itemsize, self.ragged = np.dtype(dtype).itemsize, ragged
        self.stored = ir.VectorType(FLOATS.get(dtype) or ir.IntType(8 * self.itemsize), lanes)


register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))
register_model(Operand)(
    lambda manager, kind: models.StructModel(manager, kind, [(n, types.int64) for n in OPERAND])
)


@infer_getattr
class _Attributes(AttributeTemplate):
    key = Operand

    def generic_resolve(self, kind: Operand, name: str) -> Any:
        return dict.fromkeys([*OPERAND, "lanes"], types.int64).get(name, kind.vector)


@lower_getattr_generic(Operand)
def _attribute(context: Any, builder: Any, kind: Operand, value: Any, name: str) -> Any:
    if name in OPERAND:
        return builder.extract_value(value, OPERAND.index(name))
    return {"lanes": INT64(kind.vector.lanes), "zero": kind.vector.llvm(None)}[name]


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    first = builder.insert_element(empty, scalar, INT32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(INT32, lanes)(None))


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    numbers = ir.VectorType(INT32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, splat(builder, builder.trunc(count, INT32), lanes))


class Memory:
    """Writes the instructions that read and write one operand."""

    def __init__(self, builder: Any, kind: Operand, value: Any) -> None:
        self.builder, self.kind, self.lanes = builder, kind, kind.vector.lanes
        data, self.end, self.row_offsets, self.term_offsets, self.rows, self.terms, self.width = (
            builder.extract_value(value, i) for i in range(len(OPERAND))
        )
        self.data = builder.inttoptr(data, kind.stored.element.as_pointer())

    def row(self, index: Any) -> Any:
        """The address of a row."""
        return self.moved(self.data, self._entry(self.row_offsets, index))

    def term(self, index: Any) -> Any:
        """The offset of a term within any row."""
        return self._entry(self.term_offsets, index)

    def moved(self, address: Any, offset: Any) -> Any:
        return self.builder.gep(address, [INT64(offset) if isinstance(offset, int) else offset])

    def load(self, address: Any, mask: Any = None) -> Any:
        builder, stored = self.builder, self.kind.stored
        address = builder.bitcast(address, stored.as_pointer())
        if mask is None:
            value = builder.load(address, align=self.kind.itemsize)
        else:
            value = self._masked("load", stored, address, INT32(1), mask, stored(None))
        return builder.zext(value, self.kind.vector.llvm)

    def store(self, address: Any, value: Any, mask: Any = None) -> None:
        builder, stored = self.builder, self.kind.stored
        address, value = builder.bitcast(address, stored.as_pointer()), builder.trunc(value, stored)
        if mask is None:
            builder.store(value, address, align=self.kind.itemsize)
        else:
            self._masked("store", ir.VoidType(), value, address, INT32(1), mask)

    def load_inside(self, address: Any, column: Any) -> Any:
        """Read the vector at ``column``, with a mask only if it would leave the buffer."""
        builder = self.builder
        last = builder.sub(self.end, INT64(self.kind.itemsize * self.lanes))
        value = cgutils.alloca_once(builder, self.kind.vector.llvm)
        for mask in self.masks(
            column, builder.icmp_signed("<=", builder.ptrtoint(address, INT64), last)
        ):
            builder.store(self.load(address, mask), value)
        return builder.load(value)

    def masks(self, column: Any, whole: Any = None) -> Iterator[Any]:
        """Branch on whether the vector at ``column`` is ``whole``, and yield each branch's mask.

        Even on AVX-512 masks slow down streams from memory, so a whole vector has None.
        """
        builder = self.builder
        if not self.kind.ragged:
            yield None
            return
        count = builder.sub(self.width, column)
        whole = whole or builder.icmp_signed(">=", count, INT64(self.lanes))
        with builder.if_else(whole, likely=True) as (then, otherwise):
            with then:
                yield None
            with otherwise:
                yield _first_lanes(builder, count, self.lanes)

    def _masked(self, verb: str, result: Any, *arguments: Any) -> Any:
        name = f"llvm.masked.{verb}.v{self.lanes}{self.kind.stored.element.intrinsic_name}.p0"
        kind = ir.FunctionType(result, [each.type for each in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)

    def _entry(self, table: Any, index: Any) -> Any:
        entry = self.moved(self.builder.inttoptr(table, INT32.as_pointer()), index)
        value = self.builder.load(entry)
        value.set_metadata("invariant.load", self.builder.module.add_metadata([]))
        return self.builder.sext(value, INT64)


def _indexed(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Memory, Any, Any]:
    x = Memory(builder, signature.args[0], values[0])
    row, *term, column = cgutils.unpack_tuple(builder, values[1])
    address = x.moved(x.row(row), x.term(*term)) if term else x.row(row)
    return x, x.moved(address, column), column


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, wanted: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    scalar = getattr(
        types, {"bits": "uint32", "bool": "boolean"}.get(wanted.element, wanted.element)
    )
    return splat(builder, context.cast(builder, value, kind, scalar), wanted.lanes)


def _vector_among(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


@type_callable(operator.getitem)
def _type_read(context: Any) -> Any:
    return lambda x, index: x.vector if isinstance(x, Operand) else None


@lower_builtin(operator.getitem, Operand, types.BaseTuple)
def _read(*call: Any) -> Any:
    x, address, column = _indexed(*call)
    return x.load_inside(address, column)


@type_callable(operator.setitem)
def _type_write(context: Any) -> Any:
    return lambda x, index, value: types.none if isinstance(x, Operand) else None


@lower_builtin(operator.setitem, Operand, types.BaseTuple, types.Any)
def _write(context: Any, builder: Any, signature: Any, values: Any) -> None:
    x, address, column = _indexed(context, builder, signature, values)
    value = _as_vector(context, builder, values[2], signature.args[2], x.kind.vector)
    for mask in x.masks(column):
        x.store(address, value, mask)


def _define(operators: list[Any], emit: Callable[..., Any], element: str | None = None) -> None:
    """Let operators act on two vectors, or on a vector and a number."""

    def result(x: Any, y: Any) -> Vector | None:
        kind = _vector_among(x, y)
        return kind and Vector(element or kind.element, kind.lanes)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = _vector_among(*signature.args)
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, *pair, kind) for pair in pairs))

    for each in operators:
        type_callable(each)(lambda context: result)
        for kinds in (Vector, Vector), (Vector, types.Any), (types.Number, Vector):
            lower_builtin(each, *kinds)(lower)


FUSED = ["contract"]
"""The one liberty that LLVM may take with arithmetic: a multiply and an add become one."""

_define([operator.add, operator.iadd], lambda b, x, y: b.fadd(x, y, flags=FUSED))
_define([operator.sub, operator.isub], lambda b, x, y: b.fsub(x, y, flags=FUSED))
_define([operator.mul, operator.imul], lambda b, x, y: b.fmul(x, y, flags=FUSED))
_define([operator.truediv], lambda b, x, y: b.fdiv(x, y))
_define([operator.or_], lambda b, x, y: b.or_(x, y))
_define([operator.and_], lambda b, x, y: b.and_(x, y))
_define([operator.le], lambda b, x, y: b.fcmp_ordered("<=", x, y), "bool")


@intrinsic
def exp_parts(typing: Any, x: Vector) -> Any:
    """Return 2ⁿ and p, where eˣ = 2ⁿ (1 + p), for x clamped to where eˣ is a normal number."""
    facts, bits = np.finfo(x.element), ir.VectorType(ir.IntType(np.finfo(x.element).bits), x.lanes)
    limit, rounder = (facts.maxexp - 2) * math.log(2), 1.5 * 2**facts.nmant

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def fma(*factors: Any) -> Any:
            a, b, c = (x.llvm([f] * x.lanes) if isinstance(f, float) else f for f in factors)
            return builder.fadd(builder.fmul(a, b, flags=FUSED), c, flags=FUSED)

        (value,) = values
        for beyond, bound in (">", x.llvm([limit] * x.lanes)), ("<", x.llvm([-limit] * x.lanes)):
            value = builder.select(builder.fcmp_ordered(beyond, value, bound), bound, value)
        rounded = fma(value, 1 / math.log(2), rounder)  # which leaves n in its lowest bits
        n = fma(rounded, 1.0, -rounder)
        rest = fma(n, 0.693359375 - math.log(2), fma(n, -0.693359375, value))  # x - n log 2
        series = 0.0  # Taylor's
        for power in range(facts.precision * 2 // 3 + 2, 0, -1):
            series = fma(series, rest, 1 / math.factorial(power))
        exponent = builder.add(builder.bitcast(rounded, bits), bits([facts.maxexp - 1] * x.lanes))
        scale = builder.bitcast(builder.shl(exponent, bits([facts.nmant] * x.lanes)), x.llvm)
        return cgutils.pack_array(builder, [scale, builder.fmul(series, rest)])

    return types.UniTuple(x, 2)(x), emit


@intrinsic
def beats(typing: Any, x: Vector, y: Vector) -> Any:
    """Where x > y, with NaN as larger than any number and equal to itself."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        x, y = values
        return builder.and_(builder.fcmp_unordered(">", x, y), builder.fcmp_ordered("ord", y, y))

    return Vector("bool", x.lanes)(x, y), emit


@intrinsic
def lane_sum(typing: Any, x: Vector) -> Any:
    """The sum of all the lanes, in each. The exception: it is only for whole vectors."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (total,) = values
        for bit in range(x.lanes.bit_length() - 1):
            partners = ir.VectorType(INT32, x.lanes)([lane ^ 1 << bit for lane in range(x.lanes)])
            total = builder.fadd(total, builder.shuffle_vector(total, total, partners))
        return total

    return x(x), emit


@intrinsic
def square_root(typing: Any, x: Vector) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name, kind = f"llvm.sqrt.v{x.lanes}f{x.element[-2:]}", ir.FunctionType(x.llvm, [x.llvm])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)

    return x(x), emit


@intrinsic
def is_zero(typing: Any, x: Vector, count: Any) -> Any:
    """Whether the first ``count`` lanes are all zero."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        others = builder.fcmp_unordered("!=", values[0], x.llvm(None))
        others = builder.and_(others, _first_lanes(builder, values[1], x.lanes))
        bits = builder.bitcast(others, ir.IntType(x.lanes))
        return builder.icmp_unsigned("==", bits, bits.type(0))

    return types.boolean(x, types.int64), emit


@intrinsic
def where(typing: Any, mask: Vector, x: Any, y: Any) -> Any:
    """x in the lanes where the mask is true or not zero, else y."""
    kind = _vector_among(x, y)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        chosen = builder.icmp_unsigned("!=", values[0], mask.llvm(None))
        pairs = zip(values[1:], signature.args[1:], strict=True)
        return builder.select(chosen, *(_as_vector(context, builder, *p, kind) for p in pairs))

    return kind(mask, x, y), emit
