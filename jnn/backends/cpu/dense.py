"""The matrix product as a kernel."""

import math
from typing import Any

from jax import Array

from jnn.backends.cpu.direct import transposed, widened
from jnn.backends.cpu.library import Declined
from jnn.backends.cpu.plan import Plan
from jnn.backends.cpu.steps import padded, product
from jnn.backends.plain import MatmulSettings

FEWEST_PRODUCTS = 2_000
"""XLA does fewer as fast, and can fuse them with their neighbours."""
MOST_WEIGHTS = 1 << 21
"""For a weight that is far larger than the cache, XLA's product is blocked better."""
FEWEST_ROWS = 4
"""With fewer in a batch, the backward's time would go to turning and writing the weight."""
FEW_ROWS, BLOCK_ROWS, BLOCK_TERMS = 16, 144, 512


def matmul(a: Array, b: Array, bias: Any, settings: MatmulSettings) -> Any:
    plan = Plan(a.dtype)
    if b.ndim != 2:
        raise Declined
    left, right = plan.input(a, (math.prod(a.shape[:-1]), a.shape[-1])), plan.input(b, b.shape)
    left = left.transpose(1, 0) if settings.transpose_a else left
    (rows, terms), columns = left.shape, b.shape[not settings.transpose_b]
    is_turned = settings.transpose_a or settings.transpose_b
    is_small = rows * terms * columns < FEWEST_PRODUCTS and not settings.however_small
    if is_small or (is_turned and min(rows, terms) < FEWEST_ROWS):
        raise Declined
    if (rows * columns if settings.transpose_a else b.size) > MOST_WEIGHTS:
        raise Declined
    biases, out = plan.input(bias, (columns,)), plan.output((rows, columns))
    work = rows * (terms + 4) * plan.whole(columns) / plan.lanes
    panel = max(plan.machine.tiles) * plan.lanes

    if rows <= FEW_ROWS and not is_turned and columns < panel and terms > plan.lanes:
        # Padding b would take as long as the product. Its vectors run on into its next row
        # instead, except in its last rows.
        for block in plan.stage(1, 1, 0):
            most, width = terms - -(-plan.lanes // columns), plan.whole(columns)
            runs = right.reshape(-1, 1).windows([width], [columns], [most])
            product(block, left[:, :most]("rt"), runs("tcc"), out(), biases)
            last = padded(block, right[most:])
            product(block, left[:, most:]("rt"), last("tc"), out(), add=True, relu=settings.relu)
    elif columns >= 2 * panel and rows <= columns:
        # Few rows: each thread takes columns, and turns its panel of b while that is in cache.
        for block in plan.stage(columns, panel, work, exactly=True):
            if settings.transpose_b:
                own = block.scratch((terms, plan.whole(block.size)))[0]
                block.run("transpose", block.of(right)(), own())
            else:
                own = padded(block, block.of(right, 1))
            product(
                block,
                left("rt"),
                own("tc"),
                block.of(out, 1)(),
                block.of(biases),
                relu=settings.relu,
            )
    elif terms > 8 * max(rows, BLOCK_TERMS) and settings.transpose_a and not settings.transpose_b:
        # A long sum, as over the pixels of a batch: each thread takes terms.
        stage = plan.stage(terms, BLOCK_TERMS, work)
        sums, all_sums = stage.sums(out.shape)
        for block in stage:
            own = padded(block, block.of(right))
            product(block, block.of(left, 1)("rt"), own("tc"), sums(), add=True)
        for block in plan.stage(rows, BLOCK_ROWS, math.prod(all_sums.shape) / plan.lanes):
            block.run("total", block.of(all_sums, 1)("trc"), None, block.of(out)())
    else:
        right = transposed(plan, right[None])[0] if settings.transpose_b else widened(plan, right)
        for block in plan.stage(rows, BLOCK_ROWS, work):
            product(
                block,
                block.of(left)("rt"),
                right("tc"),
                block.of(out)(),
                biases,
                relu=settings.relu,
            )
    return plan.run()
