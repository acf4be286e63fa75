"""The steps of a batch norm on a block of images, alone or inside a convolution's kernel."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from jnn.backends.cpu import steps
from jnn.backends.cpu.plan import Block, Plan
from jnn.backends.cpu.views import Operand, Shape, View
from jnn.backends.plain import Tail


def measure(block: Block, z: View, results: Sequence[View]) -> None:
    block.run("moments", z("rttc"), *(block.of(each)() for each in results))


def normalise(block: Block, x: View, vectors: Any, skip: View | None, y: View, relu: bool) -> None:
    factors = (_by_line(each, x) for each in vectors)
    block.run("normalise", x("rrtc"), *factors, skip("rrtc") if skip else None, y("rrtc"), relu)


def through_tail(block: Block, tail: Tail, passed: View | None, dy: View, shape: Shape) -> View:
    if tail == Tail():
        return block.of(dy)
    return steps.gradient(block, tail, passed, dy, shape)[..., : shape[-1]]


def add_sums(block: Block, x: View, mean: View, dz: View, sums: View) -> None:
    targets = _by_line(sums[0], x), _by_line(sums[1], x)
    block.run("norm_sums", x("rrtc"), _by_line(mean, x), dz("rrtc"), *targets)


def back_through_relu(block: Block, x: View, vectors: Any, dy: View, dz: View, sums: View) -> None:
    """dz and its sums, for the ReLU after `normalise`."""
    factors = (_by_line(each, x) for each in (*vectors, sums[0], sums[1]))
    block.run("rectified_sums", x("rrtc"), dy("rrtc"), dz("rrtc"), *factors)


def finish_sums(plan: Plan, all_sums: View) -> None:
    """Add up the parts' sums, as two outputs."""
    for block in plan.stage(1, 1, 0):
        for i in range(2):
            block.run("total", all_sums[:, i]("tc"), None, plan.output(all_sums.shape[-1:])())


def dx_inputs(plan: Plan, shape: Shape, x: Array, *factors: Array) -> list[View]:
    """Views of x, the mean and the gain, and each image's shift and slope."""
    views = [plan.input(x, shape), *(plan.input(each, shape[-1:]) for each in factors[:2])]
    return views + [plan.input(each, shape[::3])[:, None] for each in factors[2:]]


def dx(block: Block, views: list[View], dz: View, result: View) -> None:
    x = block.of(views[0])
    factors = (_by_line(each, x) for each in (*views[1:3], *map(block.of, views[3:])))
    block.run("norm_dx", x("rrtc"), *factors, dz("rrtc"), result("rrtc"))


def _by_line(vector: View, images: View) -> Operand:
    """One value a channel, repeated for each line of pixels."""
    return vector.broadcast((*images.shape[:2], images.shape[-1]))()
