"""Kernels with no product in them, each one pass over memory: pools, and batch norm."""

import math
from typing import Any

from jax import Array

from jnn.backends.cpu import norms, steps
from jnn.backends.cpu.library import Declined
from jnn.backends.cpu.plan import Plan, Stage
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


def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Any:
    plan, rows, stage = _begin_sequences(x)
    vectors, y = (
        [plan.input(each, x.shape[-1:])() for each in (scale, bias)],
        plan.output(rows.shape),
    )
    for block in stage:
        block.run(
            "layer_norm", block.of(rows)("ttc"), *vectors, block.of(y)("ttc"), epsilon=epsilon
        )
    return plan.run()


def layer_norm_gradients(x: Array, scale: Array, dy: Array, epsilon: float) -> Any:
    plan, rows, stage = _begin_sequences(x)
    scales, dys = plan.input(scale, x.shape[-1:]), plan.input(dy, rows.shape)
    dx, sums = plan.output(rows.shape), [plan.output(rows.shape[::2]) for _ in range(2)]
    for block in stage:
        own, *others = (block.of(each)("stc") for each in (rows, dys, dx))
        results = (block.of(each)("sc") for each in sums)
        block.run("layer_norm_gradients", own, scales(), *others, *results, epsilon=epsilon)
    return plan.run()


def _begin_sequences(x: Array) -> tuple[Plan, View, Stage]:
    plan = Plan(x.dtype)
    if x.shape[-1] % plan.lanes:
        raise Declined
    rows, work = plan.images(x, 1), 2 * PASS_WORK * x.size / plan.lanes
    return plan, rows, plan.stage(rows.shape[0], steps.block_of(plan, rows.shape[1:]), work)


def moments(x: Array, settings: None) -> Any:
    plan, shape, stage = _begin(x)
    images, results = plan.input(x, shape), [plan.output(shape[::3]) for _ in range(2)]
    for block in stage:
        norms.measure(block, block.of(images), results)
    return plan.run()


def normalise(x: Array, mean: Array, gain: Array, bias: Array, skip: Any, tail: Tail) -> Any:
    plan, shape, stage = _begin(x)
    images, skips = plan.input(x, shape), plan.input(skip, shape)
    vectors = [plan.input(each, shape[-1:]) for each in (mean, gain, bias)]
    y, passed = steps.tail_outputs(plan, tail, shape)
    for block in stage:
        own = block.of(images)
        z = steps.canvas(block, own.shape)[1] if tail.pool else block.of(y)
        norms.normalise(block, own, vectors, block.of(skips), z, tail.relu and not tail.pool)
        if tail.pool:
            steps.finish(block, tail, z, None, block.of(y), block.of(passed))
    return plan.run()


def norm_sums(x: Array, mean: Array, passed: Any, dy: Array, tail: Tail) -> Any:
    plan, shape, stage = _begin(x)
    images, centre = plan.input(x, shape), plan.input(mean, shape[-1:])
    gate, dys = steps.tail_inputs(plan, tail, shape, passed, dy)
    sums, all_sums = stage.sums((2, shape[-1]))
    for block in stage:
        dz = norms.through_tail(block, tail, gate, dys, shape)
        norms.add_sums(block, block.of(images), centre, dz, sums)
    norms.finish_sums(plan, all_sums)
    return plan.run()


def norm_dx(x: Array, *arguments: Any) -> Any:
    *factors, passed, dy, tail = arguments
    plan, shape, stage = _begin(x)
    views = norms.dx_inputs(plan, shape, x, *factors)
    gate, dys = steps.tail_inputs(plan, tail, shape, passed, dy)
    dx = plan.output(shape)
    for block in stage:
        norms.dx(block, views, norms.through_tail(block, tail, gate, dys, shape), block.of(dx))
    return plan.run()


def _begin(x: Array, shape: Shape | None = None) -> tuple[Plan, Shape, Stage]:
    """Return a new plan, the shape with one leading axis, and a stage over that axis."""
    plan, shape = Plan(x.dtype), shape or x.shape
    count, image = math.prod(shape[:-3]), shape[-3:]
    work = PASS_WORK * math.prod(shape) / plan.lanes
    return plan, (count, *image), plan.stage(count, steps.block_of(plan, image), work)
