"""Kernels for per-example norms and K-FAC. What they multiply never leaves the cache."""

import math
from typing import Any

from jax import Array

from jnn.backends.cpu.library import Declined
from jnn.backends.cpu.plan import Plan
from jnn.backends.cpu.steps import padded, product
from jnn.layers.window import Window

TERMS = 128
"""About how many vectors go into each pass over a Gram matrix."""
WIDEST = 2048
"""Each thread has a Gram matrix of its own."""


def gram(x: Array, window: Window | None) -> Any:
    """Only the panels on and above the diagonal are multiplied."""
    plan, (pixels, taps) = Plan(x.dtype), (window.out, window.size) if window else ((), ())
    rows, width = plan.images(x, len(taps)), math.prod(taps) * x.shape[-1]
    if width > WIDEST:
        raise Declined
    result, side = plan.output((width + 1,) * 2), plan.whole(width + 1)
    work = rows.shape[0] * math.prod(pixels) * side * side / plan.lanes / 2
    if not window and rows.shape[0] < width:  # adding up the threads' matrices would take longer
        a = plan.scratch((rows.shape[0], side))[0]
        for block in plan.stage(rows.shape[0], 16, 8 * x.size / plan.lanes):
            block.fill(block.of(a)[:, width:], 1)
            block.copy(block.of(rows), block.of(a)[:, :width])
        for block in plan.stage(width + 1, TERMS, 2 * work):
            product(block, block.of(a[:, : width + 1], 1)("tr"), a("tc"), block.of(result)())
        return plan.run()

    stage = plan.stage(rows.shape[0], -(-TERMS // math.prod(pixels)), work)
    sums, all_sums = stage.sums((side, side))
    starts = range(0, side, panel := max(plan.machine.tiles) * plan.lanes)
    for block in stage:
        a, own = block.scratch((block.size * math.prod(pixels), side))[0], block.of(rows)
        block.fill(a, once=True)
        block.fill(a[:, width : width + 1], 1, once=True)
        if window:
            own = padded(block, own, (*window.reach, 0), window.before)
            own = own.windows(window.size, window.stride, window.out, window.dilation)
        block.copy(own, a[:, :width].reshape(*own.shape))
        for start in starts:
            above, columns = slice(min(start + panel, width + 1)), slice(start, start + panel)
            product(block, a[:, above]("tr"), a[:, columns]("tc"), sums[above, columns](), add=True)
    total = all_sums[0]
    for block in plan.stage(1, 1, 0):
        for start in starts:
            columns = slice(start, start + panel)
            parts = all_sums[:, : start + panel, columns]
            block.run("total", parts("trc"), None, parts[0]())
            if start:
                block.run("transpose", total[:start, columns](), total[columns, :start]())
        block.copy(total[: width + 1, : width + 1], result)
    return plan.run()


def product_norms(inputs: Array, cotangents: Array, settings: None) -> Any:
    plan = Plan(inputs.dtype)
    left, right = plan.images(inputs, 1), plan.images(cotangents, 1)
    (rows, _, channels), features = left.shape, right.shape[-1]
    result = plan.output((rows, features))
    for block in plan.stage(rows, 1, inputs.size * features / plan.lanes, exactly=True):
        gradient, own = block.scratch((channels, features))[0], padded(block, block.of(right))[0]
        product(block, block.of(left)[0]("tr"), own("tc"), gradient())
        block.run("sum_squares", gradient("tc"), block.of(result)())
    return plan.run()
