"""Kernels with no product in them, each one pass over memory: pools, and batch norm."""

import math
from typing import Any

from jax import Array

from jnn.backends.cpu import steps
from jnn.backends.cpu.library import Declined
from jnn.backends.cpu.plan import Block, Plan, Stage
from jnn.backends.cpu.views import Shape, View
from jnn.backends.plain import Tail

PASS_WORK = 16
"""The time to bring one vector from memory and back, in multiplications."""
FEWEST_VALUES = 40_000
"""XLA goes through fewer as fast, and can fuse that with its neighbours."""


def tail_forward(z: Array, skip: Any, tail: Tail) -> Any:
    if tail.pool is None or skip is not None:
        raise Declined  # XLA makes one loop of a sum and a ReLU
    plan, shape, stage = _begin(z)
    images, (y, passed) = plan.input(z, shape), steps.tail_outputs(plan, tail, shape)
    for block in stage:
        steps.finish(block, tail, block.of(images), None, block.of(y), block.of(passed))
    return plan.run()


def tail_backward(passed: Any, dy: Array, settings: tuple[Tail, Shape]) -> Any:
    tail, image = settings
    if tail.pool is None:
        raise Declined
    plan, shape, stage = _begin(dy, (*dy.shape[:-3], *image[-3:]))
    gate, dys = steps.tail_inputs(plan, tail, shape, passed, dy)
    dz = plan.output(shape)
    for block in stage:
        steps.unfinish(block, tail, block.of(gate), block.of(dys), block.of(dz), is_zeroed=False)
    return plan.run()


def column_sums(x: Array, settings: None) -> Any:
    if x.size < FEWEST_VALUES:
        raise Declined
    plan = Plan(x.dtype)
    rows = plan.images(x, 0)
    work = PASS_WORK * x.size / plan.lanes
    stage = plan.stage(rows.shape[0], steps.block_of(plan, x.shape[-1:]) // 2 + 1, work)
    sums, all_sums = stage.sums(x.shape[-1:])
    for block in stage:
        block.run("total", block.of(rows)("tc"), sums(), sums())
    for block in plan.stage(1, 1, 0):
        block.run("total", all_sums("tc"), None, plan.output(x.shape[-1:])())
    return plan.run()


def moments(x: Array, settings: None) -> Any:
    plan, shape, stage = _begin(x)
    images, results = plan.input(x, shape), [plan.output(shape[::3]) for _ in range(2)]
    for block in stage:
        block.run("moments", block.of(images)("rttc"), *(block.of(each)() for each in results))
    return plan.run()


def normalise(x: Array, mean: Array, gain: Array, bias: Array, skip: Any, tail: Tail) -> Any:
    plan, shape, stage = _begin(x)
    images, skips = plan.input(x, shape), plan.input(skip, shape)
    vectors = [plan.input(each, shape[-1:]) for each in (mean, gain, bias)]
    y, passed = steps.tail_outputs(plan, tail, shape)
    for block in stage:
        own, added = block.of(images), skips and block.of(skips)("rrtc")
        z = steps.canvas(block, own.shape)[1] if tail.pool else block.of(y)
        factors = (_by_line(each, own) for each in vectors)
        block.run("normalise", own("rrtc"), *factors, added, z("rrtc"), tail.relu and not tail.pool)
        if tail.pool:
            steps.finish(block, tail, z, None, block.of(y), block.of(passed))
    return plan.run()


def norm_sums(x: Array, mean: Array, passed: Any, dy: Array, tail: Tail) -> Any:
    plan, shape, stage = _begin(x)
    images, centre = plan.input(x, shape), plan.input(mean, shape[-1:])
    gate, dys = steps.tail_inputs(plan, tail, shape, passed, dy)
    sums, all_sums = stage.sums((2, shape[-1]))
    for block in stage:
        own, dz = block.of(images), _dz(block, tail, gate, dys, shape)
        targets = _by_line(sums[0], own), _by_line(sums[1], own)
        block.run("norm_sums", own("rrtc"), _by_line(centre, own), dz("rrtc"), *targets)
    for block in plan.stage(1, 1, 0):
        for i in range(2):
            block.run("total", all_sums[:, i]("tc"), None, plan.output(shape[-1:])())
    return plan.run()


def norm_dx(
    x: Array,
    mean: Array,
    gain: Array,
    shift: Array,
    slope: Array,
    passed: Any,
    dy: Array,
    tail: Tail,
) -> Any:
    plan, shape, stage = _begin(x)
    images, vectors = (
        plan.input(x, shape),
        [plan.input(mean, shape[-1:]), plan.input(gain, shape[-1:])],
    )
    by_image = [plan.input(each, shape[::3])[:, None] for each in (shift, slope)]
    gate, dys = steps.tail_inputs(plan, tail, shape, passed, dy)
    dx = plan.output(shape)
    for block in stage:
        own, dz = block.of(images), _dz(block, tail, gate, dys, shape)
        factors = (_by_line(each, own) for each in (*vectors, *map(block.of, by_image)))
        block.run("norm_dx", own("rrtc"), *factors, dz("rrtc"), block.of(dx)("rrtc"))
    return plan.run()


def _begin(x: Array, shape: Shape | None = None) -> tuple[Plan, Shape, Stage]:
    """Return a new plan, the shape with one leading axis, and a stage over that axis."""
    plan, shape = Plan(x.dtype), shape or x.shape
    count, image = math.prod(shape[:-3]), shape[-3:]
    work = PASS_WORK * math.prod(shape) / plan.lanes
    return plan, (count, *image), plan.stage(count, steps.block_of(plan, image), work)


def _dz(block: Block, tail: Tail, passed: View | None, dy: View, shape: Shape) -> View:
    if tail == Tail():
        return block.of(dy)
    return steps.gradient(block, tail, passed, dy, shape)[..., : shape[-1]]


def _by_line(vector: View, images: View) -> Any:
    """One value a channel, repeated for each line of pixels."""
    return vector.broadcast((*images.shape[:2], images.shape[-1]))()
