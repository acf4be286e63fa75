"""The convolution's kernels. Each finishes a block of images while it is in cache."""

import math
from typing import Any

from jax import Array

from jnn.backends.cpu import steps
from jnn.backends.cpu.banded import Banded
from jnn.backends.cpu.direct import Direct
from jnn.backends.cpu.grouped import Depthwise, Grouped
from jnn.backends.cpu.lines import Lines
from jnn.backends.cpu.plan import Plan
from jnn.backends.cpu.views import View
from jnn.backends.cpu.winograd import POINTS, Winograd
from jnn.backends.plain import ConvSettings
from jnn.layers.window import Window

BLANK_WORK = 4
"""The time to see that a window is not blank, in multiplications."""


def conv(x: Array, weight: Array, bias: Any, skip: Any, settings: ConvSettings) -> Any:
    plan, method, z_shape = _begin(x, weight, settings, "forward")
    tail, images = settings.tail, plan.images(x, weight.ndim - 2)
    skips, biases = plan.input(skip, z_shape), plan.input(bias, z_shape[-1:])
    prepared = method.prepare(_taps(plan, weight), biases)
    y, passed = steps.tail_outputs(plan, tail, z_shape)
    # The method may write y itself if it needs no margin. Only a product can end within a vector.
    width = z_shape[-1] if type(method) in (Direct, Grouped, Depthwise) else plan.whole(z_shape[-1])
    in_place = (
        (*method.extent, width)[: weight.ndim - 1] == z_shape[1:]
        and tail.pool is None
        and skip is None
    )
    for block in plan.stage(method.images, method.block, method.work):
        block.fetch_next(images, skips, y, passed)
        own, relu = block.of(y), tail.relu and in_place
        whole, z = (
            (own, own)
            if in_place
            else steps.canvas(block, (block.size, *z_shape[1:]), method.extent)
        )
        read = method.forward(block, block.of(images), *prepared, whole, relu)
        if not (method.is_exact or tail.forward_only):
            block.run(
                "restore_blanks",
                method.windows(read)("rrrtcc"),
                biases and biases(),
                z(),
                relu,
                ragged=True,
            )
        if not in_place:
            steps.finish(block, tail, z, block.of(skips), own, block.of(passed))
    return plan.run()


def conv_dx(x: Array, weight: Array, passed: Any, dy: Array, settings: ConvSettings) -> Any:
    plan, method, z_shape = _begin(x, weight, settings, "dx")
    weights = method.transposed_weights(_taps(plan, weight))
    gate, dys = steps.tail_inputs(plan, settings.tail, z_shape, passed, dy)
    dx = plan.output((method.images, *x.shape[1 - weight.ndim :]))
    for block in plan.stage(method.images, method.block, method.work):
        block.fetch_next(gate, dys, dx)
        dz = steps.gradient(block, settings.tail, gate, dys, z_shape, method.extent)
        method.dx(block, dz, weights, block.of(dx))
    return plan.run()


def conv_dparams(x: Array, weight: Array, passed: Any, dy: Array, settings: ConvSettings) -> Any:
    """Each part adds up its own images, and the parts are then added in order."""
    plan, method, z_shape = _begin(x, weight, settings, "dW")
    *kernel, channels, features = weight.shape
    images = plan.images(x, rank := len(kernel))
    gate, dys = steps.tail_inputs(plan, settings.tail, z_shape, passed, dy)
    dweight = plan.output(weight.shape).reshape(-1, channels, features)
    dbias = plan.output((1, features))

    stage = plan.stage(method.images, method.block, method.work)
    sums, all_sums = stage.sums(method.sums_shape)
    columns, all_columns = stage.sums((*method.extent, plan.whole(features))[rank - 1 : rank + 1])
    for block in stage:
        block.fetch_next(gate, dys, images)
        dz = steps.gradient(block, settings.tail, gate, dys, z_shape, method.extent)
        method.add_dparams(block, block.of(images), dz, sums, columns if settings.bias else None)

    for block in plan.stage(channels, 16, 8 * math.prod(all_sums.shape) / plan.lanes):
        parts = block.of(all_sums, 2)
        if stage.parts > 1:
            block.run("total", parts("trcc"), None, parts[0]("rcc"))
        method.dweight(block, parts[0], block.of(dweight, 1))
    for block in plan.stage(1, 1, 0):
        block.run("total", all_columns[..., :features]("ttc"), None, dbias())
    return plan.run()


def conv_image_dparams(
    x: Array, weight: Array, passed: Any, dy: Array, settings: ConvSettings
) -> Any:
    *kernel, channels, features = weight.shape
    lead = x.ndim - len(kernel) - 1
    plan, method, z_shape = _begin(x[(0,) * lead], weight, settings, "dW")
    z_shape = (count := math.prod(x.shape[:lead]), *z_shape[1:])
    images = plan.images(x, len(kernel))
    gate, dys = steps.tail_inputs(plan, settings.tail, z_shape, passed, dy)
    dweight = plan.output((count, *weight.shape)).reshape(count, -1, channels, features)
    dbias = plan.output((count, features))
    for block in plan.stage(count, 1, count * method.work):
        dz = steps.gradient(block, settings.tail, gate, dys, z_shape, method.extent)
        sums = block.scratch(method.sums_shape)[0]
        block.fill(sums)
        method.add_dparams(block, block.of(images), dz, sums, None)
        method.dweight(block, sums, block.of(dweight)[0])
        block.run("total", dz[..., :features]("t" * len(kernel) + "tc"), None, block.of(dbias)())
    return plan.run()


def methods(x: Array, weight: Array, settings: ConvSettings, result: str) -> list[Direct]:
    """Every way to compute the ``result``, which is "forward", "dW" or "dx", on a new plan."""
    plan, (*kernel, channels, features) = Plan(x.dtype), weight.shape
    window = Window.over(x.shape, tuple(kernel), *settings.geometry[:3])
    direct = Direct(plan, window, math.prod(x.shape[: 1 - weight.ndim]), channels, features)
    if settings.groups > 1:
        is_depthwise = (channels, features) == (1, settings.groups)
        return [
            Depthwise(**vars(direct))
            if is_depthwise
            else Grouped(**vars(direct), groups=settings.groups)
        ]
    if settings.exact_ties or window.dilation != (1, 1):
        return [direct]
    height, width = kernel
    taps = -(-height // window.stride[0])
    sides = range(taps + 1, len(POINTS) + 2) if taps > 1 else ()

    def with_lines(problem: Direct) -> list[Direct]:
        return [problem, *(Lines(**vars(problem), side=side, width=x.shape[-2]) for side in sides)]

    found = with_lines(direct)
    if height == width and window.stride == (1, 1):
        found += [Winograd(**vars(direct), side=side) for side in sides]
    fewest = plan.lanes // math.gcd(features, plan.lanes)  # the outputs that fill whole vectors
    for cell in () if result == "dx" or window.out[1] == 1 else {fewest, 2 * fewest} - {1}:
        found += [
            Banded(**vars(direct), wide=wide) for wide in with_lines(Banded.problem(direct, cell))
        ]
    return found


def cheapest(x: Array, weight: Array, settings: ConvSettings, result: str) -> Direct:
    def work(method: Direct) -> float:
        restores = result == "forward" and not (method.is_exact or settings.tail.forward_only)
        # One grey channel is often blank, and then the whole window is searched.
        blanks = BLANK_WORK * (method.window.size[0] if method.channels == 1 else 1) * restores
        return method.work + blanks * method.images * math.prod(method.window.out)

    return min(methods(x, weight, settings, result), key=work)


def _taps(plan: Plan, weight: Array) -> View:
    return plan.input(weight, (math.prod(weight.shape[:-2]), *weight.shape[-2:]))


def _begin(
    x: Array, weight: Array, settings: ConvSettings, result: str
) -> tuple[Plan, Direct, tuple[int, ...]]:
    """Return the plan, the method, and the shape of z."""
    method = cheapest(x, weight, settings, result)
    return method.plan, method, (method.images, *method.window.out, method.features)
