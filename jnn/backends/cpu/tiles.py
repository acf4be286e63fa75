"""The three pieces of code that hold a whole tile in registers.

Numba has no arrays of registers, so each is a Python function that writes its instructions out:
a Python loop here is unrolled there.
"""

import functools
import json
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jnn.backends.cpu.vectors import FUSED, INT32, INT64, Memory, splat


class Tile(NamedTuple):
    row: Any
    column: Any
    vectors: Any  # its width
    first: Any  # term
    last: Any
    ahead: Any  # an address from which to prefetch meanwhile
    pace: Any  # bytes to prefetch with each term


def _operands(builder: Any, signature: Any, values: Any, count: int) -> list[Memory]:
    return [Memory(builder, signature.args[i], values[i]) for i in range(count)]


@intrinsic(prefer_literal=True)
def product_tile(
    typing: Any,
    a: Any,
    b: Any,
    bias: Any,
    out: Any,
    tile: Any,
    add: Any,
    relu: Any,
    tiles: Any,
    by_column: Any,
) -> Any:
    """Compute the part of the product that a `Tile` describes, and return its height.

    That is the tallest of ``tiles``, unless short ones cover the rows left in as few steps.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = _operands(builder, signature, values, 4)
        tile = Tile(*cgutils.unpack_tuple(builder, values[4]))
        left, end = builder.sub(operands[0].rows, tile.row), builder.append_basic_block()
        with builder.goto_block(end):
            chosen = builder.phi(INT64)
        for width, heights in json.loads(tiles.literal_value).items():
            for height in heights:
                fits = builder.icmp_signed("==", tile.vectors, INT64(int(width)))
                if height != heights[-1]:
                    once, twice, tall = (
                        builder.icmp_signed("<=", left, INT64(n))
                        for n in (height, 2 * height, heights[-1])
                    )
                    suits = builder.select(tall, once, twice)
                    if height == heights[-1] - 1:  # nearly as fast, so it is worth an even fit
                        spare = builder.urem(left, INT64(height))
                        suits = builder.or_(suits, builder.icmp_signed("==", spare, INT64(0)))
                    fits = builder.and_(fits, suits)
                with builder.if_then(fits):
                    _multiply(
                        builder,
                        (height, int(width)),
                        operands,
                        tile,
                        values[5:7],
                        by_column.literal_value,
                    )
                    chosen.add_incoming(INT64(height), builder.block)
                    builder.branch(end)
        builder.unreachable()
        builder.position_at_end(end)
        return chosen

    words = types.UniTuple(types.int64, len(Tile._fields))
    return types.int64(a, b, bias, out, words, types.boolean, types.boolean, tiles, by_column), emit


def _multiply(
    builder: Any,
    size: tuple[int, int],
    operands: list[Memory],
    tile: Tile,
    flags: Any,
    by_column: bool,
) -> None:
    (height, width), (a, b, bias, out), (add, relu) = size, operands, flags
    row, column, _, first, last, ahead, pace = tile
    # The tables repeat their last row, so a tile that hangs over the end computes that row again.
    lanes, zero = out.lanes, out.kind.vector.llvm(None)
    rows = [builder.add(row, INT64(i)) for i in range(height)]
    places = [builder.add(column, INT64(v * lanes)) for v in range(width)]
    a_rows, b_step = [a.row(r) for r in rows], b.term(INT64(1))
    b_panel = b.moved(b.data, builder.add(column, builder.mul(first, b_step)))
    b_next, fetch_next = (cgutils.alloca_once_value(builder, each) for each in (b_panel, ahead))

    is_biased = builder.icmp_signed(">", bias.rows, first)  # it has a row, and first is 0
    sums = [[cgutils.alloca_once(builder, zero.type) for _ in places] for _ in rows]
    for place, totals in zip(places, zip(*sums, strict=True), strict=True):
        start = cgutils.alloca_once_value(builder, zero)
        with builder.if_then(is_biased):
            builder.store(bias.load_inside(bias.moved(bias.data, place), place), start)
        for total in totals:
            builder.store(builder.load(start), total)

    with cgutils.for_range(builder, last, start=first) as loop:
        a_term, b_row, fetched = a.term(loop.index), builder.load(b_next), builder.load(fetch_next)
        builder.store(b.moved(b_row, b_step), b_next)
        builder.store(builder.add(fetched, pace), fetch_next)
        b_vectors = [b.load(b.moved(b_row, v * lanes)) for v in range(width)]
        for a_row, row_sums in zip(a_rows, sums, strict=True):
            address = a.moved(a_row, a_term)
            factor = None if by_column else splat(builder, builder.load(address), lanes)
            for vector, total, place in zip(b_vectors, row_sums, places, strict=True):
                factor = a.load(a.moved(address, place)) if by_column else factor
                term = builder.fmul(factor, vector, flags=FUSED)
                builder.store(builder.fadd(builder.load(total), term, flags=FUSED), total)
        _prefetch(builder, fetched)

    floor = builder.select(relu, zero, zero.type([-np.inf] * lanes))

    def write(r: Any, row_sums: list[Any], last_mask: Any, adding: bool) -> None:
        masks = [None] * (width - 1) + [last_mask]
        for total, place, mask in zip(row_sums, places, masks, strict=True):
            address, value = out.moved(out.row(r), place), builder.load(total)
            value = builder.fadd(value, out.load(address, mask)) if adding else value
            out.store(address, _at_least(builder, floor, value), mask)

    for mask in out.masks(places[-1]):
        with builder.if_else(add) as (adding, replacing):
            with adding:
                for r, row_sums in zip(rows, sums, strict=True):
                    with builder.if_then(builder.icmp_signed("<", r, out.rows), likely=True):
                        write(r, row_sums, mask, True)
            with replacing:
                for r, row_sums in zip(rows, sums, strict=True):
                    write(r, row_sums, mask, False)


def _at_least(builder: Any, floor: Any, value: Any) -> Any:
    """The larger of the two, where a NaN value stays NaN."""
    return builder.select(builder.fcmp_ordered(">", floor, value), floor, value)


def _prefetch(builder: Any, address: Any) -> None:
    """Start bringing a line into the second-level cache. This is safe at any address."""
    arguments = builder.inttoptr(address, INT64.as_pointer()), INT32(0), INT32(2), INT32(1)
    kind = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
    builder.call(
        cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), arguments
    )


@intrinsic(prefer_literal=True)
def transform_tile(
    typing: Any, x: Any, y: Any, row: Any, column: Any, matrices: Any, add: Any, relu: Any
) -> Any:
    """Y = L X Rᵀ, or Y += that, where the terms of a row of x are a tile X of whole vectors."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        x, y = _operands(builder, signature, values, 2)
        source, target = (each.moved(each.row(values[2]), values[3]) for each in (x, y))
        left, right = (np.array(each, float) for each in json.loads(matrices.literal_value))
        half = []
        for i in range(left.shape[1]):
            terms = (x.term(INT64(i * right.shape[1] + j)) for j in range(right.shape[1]))
            half.append(_times(builder, right, [x.load(x.moved(source, term)) for term in terms]))
        for j, vectors in enumerate(zip(*half, strict=True)):
            for i, value in enumerate(_times(builder, left, list(vectors))):
                address = y.moved(target, y.term(INT64(i * len(right) + j)))
                value = builder.fadd(value, y.load(address)) if add.literal_value else value
                y.store(
                    address,
                    _at_least(builder, value.type(None), value) if relu.literal_value else value,
                )

    return types.none(x, y, types.int64, types.int64, matrices, add, relu), emit


def _times(builder: Any, matrix: np.ndarray, vectors: list[Any]) -> list[Any]:
    """A constant matrix times a column of vectors, skipping its zeros.

    Winograd's points come in pairs ±p, so pairs of rows or of columns differ only in signs. Such
    a pair is computed from its sum and its difference, in each of which half the entries vanish.
    """

    def split_pairs(rows: np.ndarray) -> list[int]:
        pairs = [i for i in range(1, len(rows) - 2, 2) if (abs(rows[i]) == abs(rows[i + 1])).all()]
        for i in pairs:
            rows[i], rows[i + 1] = (rows[i] + rows[i + 1]) / 2, (rows[i] - rows[i + 1]) / 2
        return pairs

    def butterflies(values: list[Any], pairs: list[int]) -> list[Any]:
        for i in pairs:
            both = values[i : i + 2]
            values[i : i + 2] = builder.fadd(*both, flags=FUSED), builder.fsub(*both, flags=FUSED)
        return values

    def dot(factors: np.ndarray) -> Any:
        terms = [
            builder.fmul(
                vectors[i], vectors[i].type([factors[i]] * vectors[i].type.count), flags=FUSED
            )
            for i in sorted(np.flatnonzero(factors), key=lambda i: factors[i] != 1)
        ]
        return functools.reduce(functools.partial(builder.fadd, flags=FUSED), terms)

    matrix = matrix.copy()
    vectors = butterflies(vectors, split_pairs(matrix.T))
    row_pairs = split_pairs(matrix)
    return butterflies([dot(factors) for factors in matrix], row_pairs)


@intrinsic
def transpose_tile(typing: Any, x: Any, y: Any, row: Any, column: Any) -> Any:
    """Turn the square of x at (row, column) into the square of y at (column, row)."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        (x, y), (row, column) = _operands(builder, signature, values, 2), values[2:]
        lanes, half = x.lanes, x.lanes // 2

        # The tables repeat their last row, so the square may hang over the end of either.
        sources = (x.moved(x.row(builder.add(row, INT64(i))), column) for i in range(lanes))
        square = [x.load_inside(address, column) for address in sources]
        orders = np.arange(2 * lanes).reshape(2, 2, half).transpose(1, 2, 0).reshape(2, lanes)
        for _ in range(lanes.bit_length() - 1):  # interleave the two halves, log₂(lanes) times
            square = [
                builder.shuffle_vector(top, bottom, ir.VectorType(INT32, lanes)(order))
                for top, bottom in zip(square[:half], square[half:], strict=True)
                for order in orders.tolist()
            ]
        for i in reversed(range(lanes)):  # so that the last row's own values are written last
            y.store(y.moved(y.row(builder.add(column, INT64(i))), row), square[i])

    return types.none(x, y, types.int64, types.int64), emit
