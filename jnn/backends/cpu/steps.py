"""Steps that several kernels take on a block: products, padding, and a layer's tail."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from jnn.backends.cpu.plan import Block, Plan
from jnn.backends.cpu.views import Operand, Shape, View
from jnn.backends.plain import Tail
from jnn.layers.pool import MaxPool

PANEL_BYTES = 64 << 10
"""How much of B the product uses at a time. Less would mean more passes over the result."""
BLOCK_BYTES = 64 << 10
"""About how much of an array to pass through at a time, where nothing asks for more."""


def product(
    block: Block,
    a: Operand,
    b: Operand,
    out: Operand,
    bias: View | None = None,
    add: bool = False,
    relu: bool = False,
    by_column: bool = False,
) -> None:
    """out = a b + bias, or out += that, for a (rows, terms) and b (even terms, whole vectors).

    With ``by_column`` each column has a matrix a of its own, and a is whole vectors wide too.
    """
    plan, tiles = block.plan, block.plan.machine.tiles
    assert (len(a.rows), len(a.terms)) == (len(out.rows), len(b.terms))
    assert b.width >= plan.whole(out.width) and len(set(np.diff(b.terms))) <= 1
    constants: dict[str, Any] = {
        "tiles": json.dumps(tiles),
        "widest": max(tiles),
        "panel": PANEL_BYTES // plan.machine.vector_bytes,
        "by_column": by_column,
    }
    operands = a, b, bias("sc"[-len(bias.shape) :]) if bias else None, out, block.streams
    block.run("product", *operands, add, relu, block.pace, ragged=True, **constants)


def canvas(
    block: Block, shape: Shape, extent: Sequence[int] = (), before: Sequence[int] = ()
) -> tuple[View, View]:
    """Scratch for an array of ``shape``, with a margin. Returns the whole, and the array's place.

    The place starts at ``before`` on the axes after the first, and those reach at least to
    ``extent``. The last axis is padded to whole vectors unless ``extent`` gives it too.
    """
    sizes, place = list(shape), [slice(n) for n in shape]
    sizes[-1] = block.plan.whole(shape[-1])
    for axis, reach in enumerate(extent, 1):
        start = before[axis - 1] if axis <= len(before) else 0
        place[axis] = slice(start, start + shape[axis])
        sizes[axis] = max(reach, place[axis].stop)
    whole = block.scratch(tuple(sizes))[0]
    return whole, whole[tuple(place)]


def padded(
    block: Block,
    x: View,
    extent: Sequence[int] = (),
    before: Sequence[int] = (),
    lowest: bool = False,
) -> View:
    """x on a `canvas` of zeros or of minus infinity; or x itself, if that adds no margin."""
    if not _has_margin(block.plan, x.shape, extent, before):
        return x
    whole, place = canvas(block, x.shape, extent, before)
    block.fill(whole, -lowest, once=True)
    block.copy(x, place)
    return whole


@contextmanager
def cropped(
    block: Block, y: View, extent: Sequence[int] = (), before: Sequence[int] = ()
) -> Iterator[View]:
    """The reverse of `padded`: yield an array to write, whose margin is then dropped to give y."""
    if not _has_margin(block.plan, y.shape, extent, before):
        yield y
        return
    whole, place = canvas(block, y.shape, extent, before)
    yield whole
    block.copy(place, y)


def _has_margin(plan: Plan, shape: Shape, extent: Sequence[int], before: Sequence[int]) -> bool:
    is_ragged = len(extent) < len(shape) - 1 and shape[-1] % plan.lanes != 0
    return is_ragged or any(before) or any(a > b for a, b in zip(extent, shape[1:], strict=False))


def block_of(plan: Plan, shape: Shape) -> int:
    """How many items of ``shape`` make a block."""
    return max(1, BLOCK_BYTES // (math.prod(shape) * plan.dtype.itemsize))


def tail_outputs(plan: Plan, tail: Tail, shape: Shape) -> tuple[View, View | None]:
    """Make the outputs of a tail on images of ``shape``: y, and what passed a pool."""
    shape, records = _after(tail, shape), tail.pool and not tail.forward_only
    return plan.output(shape), plan.output(shape, tail.bits) if records else None


def tail_inputs(plan: Plan, tail: Tail, shape: Shape, passed: Any, dy: Any) -> tuple[Any, View]:
    """The same on the way back: views of what passed, and of dy."""
    return plan.input(passed, _after(tail, shape)), plan.input(dy, _after(tail, shape))


def _after(tail: Tail, shape: Shape) -> Shape:
    return (shape[0], *tail.pool.over(shape).out, shape[-1]) if tail.pool else shape


def finish(block: Block, tail: Tail, z: View, skip: View | None, y: View, passed: Any) -> None:
    """From z to y, and to what passed. z must be scratch if there are both a skip and a pool."""
    if tail.pool is None:
        return block.each("finish", [z, skip, y], tail.relu)
    if skip:
        block.each("finish", [z, skip, z], False)
    window, is_max = tail.pool.over(z.shape), isinstance(tail.pool, MaxPool)
    z = padded(block, z, (*window.reach, 0), window.before, lowest=is_max)
    bits = passed or replace(y, dtype=np.dtype("uint8"))  # a stand-in, which is not written
    operands = z.windows(window.size, window.stride, window.out)("rrrttc"), y(), bits()
    constants: dict[str, Any] = {"size": math.prod(window.size), "records": passed is not None}
    if is_max:
        block.run("max_pool", *operands, tail.relu, **constants, all_ties=tail.all_ties)
    else:
        block.run("avg_pool", *operands, tail.relu, **constants)


def unfinish(block: Block, tail: Tail, passed: Any, dy: View, dz: View, is_zeroed: bool) -> None:
    """From dy to dz. If ``is_zeroed``, what no block writes of dz is zero already."""
    if tail.pool is None:
        return block.each("relu_backward", [passed, dy, dz]) if tail.relu else block.copy(dy, dz)
    window = tail.pool.over(dz.shape)
    size, is_max = math.prod(window.size), isinstance(tail.pool, MaxPool)
    overlaps = any(k > s for k, s in zip(window.size, window.stride, strict=True))
    covers = (
        window.size == window.stride and window.reach == dz.shape[1:3] and not any(window.before)
    )
    with cropped(block, dz, (*window.reach, 0), window.before) as whole:
        if overlaps or not (covers or (is_zeroed and whole is dz)):
            block.fill(whole)
        terms = whole.windows(window.size, window.stride, window.out)("rrrttc")
        block.run(
            "pool_backward", passed(), dy(), terms, 1 if is_max else size, overlaps, size=size
        )


def gradient(
    block: Block, tail: Tail, passed: Any, dy: View, shape: Shape, extent: Sequence[int] = ()
) -> View:
    """Return the block's dz, for a batch of ``shape``, on a `canvas` of zeros."""
    if tail == Tail():
        return padded(block, block.of(dy), extent)
    whole, dz = canvas(block, (block.size, *shape[1:]), extent)
    block.fill(whole, once=True)
    unfinish(block, tail, block.of(passed), block.of(dy), dz, is_zeroed=True)
    return whole
