"""The convolution's kernels. Each finishes a block of images while it is in cache."""

import functools
import math
from contextlib import nullcontext
from typing import Any

from jax import Array

from jnn.backends.cpu import norms, steps
from jnn.backends.cpu.banded import Banded
from jnn.backends.cpu.direct import Direct
from jnn.backends.cpu.grouped import Depthwise, Grouped
from jnn.backends.cpu.lines import Lines
from jnn.backends.cpu.plan import Block, Plan
from jnn.backends.cpu.views import View
from jnn.backends.cpu.winograd import POINTS, Winograd
from jnn.backends.plain import ConvSettings
from jnn.layers.window import Window

BLANK_WORK = 4
"""The time to see that a window is not blank, in multiplications."""
FEW_CHANNELS = 8
NO_NORM = None, None, None


def conv(x: Array, weight: Array, bias: Any, skip: Any, settings: ConvSettings) -> Any:
    return _forward(x, weight, bias, skip, settings)


def conv_between_norms(x: Array, weight: Array, bias: Any, *others: Any) -> Any:
    return _forward(x, weight, bias, None, others[-1], before=others[:3], measures=True)


def conv_dx(x: Array, weight: Array, passed: Any, dy: Array, settings: ConvSettings) -> Any:
    return _backward(x, weight, passed, dy, settings, {"dx"})


def conv_dparams(x: Array, weight: Array, passed: Any, dy: Array, settings: ConvSettings) -> Any:
    return _backward(x, weight, passed, dy, settings, {"dW"})


def conv_gradients(x: Array, weight: Array, passed: Any, dy: Array, *others: Any) -> Any:
    before, after, settings = others[:3], others[3:-1], others[-1]
    run = functools.partial(_backward, x, weight, passed, dy, settings, before=before, after=after)
    # With few channels this may be the first layer, and XLA drops a call that nothing reads.
    # With few features dW has methods that dx lacks.
    is_narrow = x.shape[-1] < FEW_CHANNELS or type(cheapest(x, weight, settings, "dW")) is Banded
    return run({"dx"}) + run({"dW"}) if is_narrow and before[0] is None else run({"dx", "dW"})


def _forward(
    x: Array,
    weight: Array,
    bias: Any,
    skip: Any,
    settings: ConvSettings,
    before: Any = NO_NORM,
    measures: bool = False,
) -> list[Array]:
    plan, method, z_shape = _begin(x, weight, settings, "forward")
    tail, images = settings.tail, plan.images(x, weight.ndim - 2)
    skips, biases = plan.input(skip, z_shape), plan.input(bias, z_shape[-1:])
    vectors = [plan.input(each, x.shape[-1:]) for each in before]
    prepared = method.prepare(_taps(plan, weight), biases)
    y, passed = steps.tail_outputs(plan, tail, z_shape)
    moments = [plan.output(z_shape[::3]) for _ in range(2 * measures)]
    # The method may write y itself if it needs no margin. Only a product can end within a vector.
    width = z_shape[-1] if type(method) in (Direct, Grouped, Depthwise) else plan.whole(z_shape[-1])
    fits = (*method.extent, width)[: weight.ndim - 1] == z_shape[1:]
    in_place = fits and tail.pool is None and skip is None
    for block in plan.stage(method.images, method.block, method.work):
        block.fetch_next(images, skips, y, passed)
        own, relu = block.of(y), tail.relu and in_place
        shape = block.size, *z_shape[1:]
        whole, z = (own, own) if in_place else steps.canvas(block, shape, method.extent)
        method.forward(
            block, read := _entering(block, method, images, vectors), *prepared, whole, relu
        )
        if not (method.is_exact or tail.forward_only or measures):
            windows = method.windows(read)("rrrtcc")
            block.run("restore_blanks", windows, biases and biases(), z(), relu, ragged=True)
        if not in_place:
            steps.finish(block, tail, z, block.of(skips), own, block.of(passed))
        if measures:
            norms.measure(block, z, moments)
    return plan.run()


def _backward(
    x: Array,
    weight: Array,
    passed: Any,
    dy: Array,
    settings: ConvSettings,
    wanted: set[str],
    before: Any = NO_NORM,
    after: Any = NO_NORM,
) -> list[Array]:
    """Each part adds up its own images for dW, and the parts are then added in order."""
    plan, method, z_shape = _begin(x, weight, settings, "dx" if "dx" in wanted else "dW")
    rank, x_shape = weight.ndim - 2, (method.images, *x.shape[1 - weight.ndim :])
    gate, dys = steps.tail_inputs(plan, settings.tail, z_shape, passed, dy)
    vectors = [plan.input(each, x.shape[-1:]) for each in before]
    norm = [] if after[0] is None else norms.dx_inputs(plan, z_shape, *after)
    images = plan.input(x if "dW" in wanted else None, x_shape)
    dx = plan.output(x_shape) if "dx" in wanted else None
    weights = dx and method.transposed_weights(_taps(plan, weight))

    stage = plan.stage(method.images, method.block, method.work * len(wanted))
    sums = columns = None
    if images:
        sums, all_sums = stage.sums(method.sums_shape)
        line = (*method.extent, plan.whole(method.features))[rank - 1 : rank + 1]
        columns, all_columns = stage.sums(line)
    if vectors[0]:
        norm_sums, all_norm_sums = stage.sums((2, x.shape[-1]))
    for block in stage:
        block.fetch_next(gate, dys, *norm[:1], images, dx)
        if norm:
            dz, place = steps.canvas(block, (block.size, *z_shape[1:]), method.extent)
            block.fill(dz, once=True)
            norms.dx(
                block, norm, norms.through_tail(block, settings.tail, gate, dys, z_shape), place
            )
        else:
            dz = steps.gradient(block, settings.tail, gate, dys, z_shape, method.extent)
        entering = images and _entering(block, method, images, vectors)
        lines = columns if settings.bias else None
        if not vectors[0]:
            with (
                steps.cropped(block, block.of(dx), *method.margin) if dx else nullcontext() as whole
            ):
                method.gradients(block, entering, dz, sums, lines, weights, whole)
        else:
            whole, place = steps.canvas(block, block.of(dx).shape, *method.margin)
            method.gradients(block, entering, dz, sums, lines, weights, whole)
            norms.back_through_relu(
                block, block.of(images), vectors, place, block.of(dx), norm_sums
            )

    if images:
        dweight = plan.output(weight.shape).reshape(-1, *weight.shape[-2:])
        for block in plan.stage(method.channels, 16, 8 * math.prod(all_sums.shape) / plan.lanes):
            parts = block.of(all_sums, 2)
            if stage.parts > 1:
                block.run("total", parts("trcc"), None, parts[0]("rcc"))
            method.dweight(block, parts[0], block.of(dweight, 1))
        for block in plan.stage(1, 1, 0) if settings.bias else ():
            dbias = plan.output((1, method.features))
            block.run("total", all_columns[..., : method.features]("ttc"), None, dbias())
    if vectors[0]:
        norms.finish_sums(plan, all_norm_sums)
    return plan.run()


def _entering(block: Block, method: Direct, images: View, vectors: Any = NO_NORM) -> View:
    """The block's x with the method's margin: as it is, or after a batch norm and a ReLU."""
    if not vectors[0]:
        return steps.padded(block, block.of(images), *method.margin)
    whole, place = steps.canvas(block, block.of(images).shape, *method.margin)
    block.fill(whole, once=True)
    norms.normalise(block, block.of(images), vectors, None, place, True)
    return whole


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
        method.gradients(block, _entering(block, method, images), dz, sums, None, None, None)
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
