"""The empirical neural tangent kernel."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnn.backprop.examples import Use, gradient_by_row
from jnn.backprop.functions import on_kernels
from jnn.backprop.objective import Objective
from jnn.core.arrays import Value, count_rows, widened
from jnn.core.layer import Layer
from jnn.core.reuse import compiled
from jnn.core.trees import Params
from jnn.curvature import directions as d
from jnn.curvature.output_space import as_outputs, width_of
from jnn.curvature.rows import Rows

MOST_ROWS = 1024
"""On each side of a block of the kernel."""


def ntk(model: Layer, params: Params, x1: Any, x2: Any = None) -> np.ndarray:
    """Σ ∇f(x1[i]) · ∇f(x2[j]) over the model's outputs f, as (N1, N2). x2 is by default x1."""
    first = Rows.of(model, params, x1, None, None)
    second = first if x2 is None else Rows.of(model, params, x2, None, None)
    kernel = np.zeros((len(first), len(second)), np.promote_types("f4", first.checker.dtype))
    for i, left in first.chunks(first.at_once, MOST_ROWS):
        for j, right in second.chunks(first.at_once, MOST_ROWS):
            if x2 is None and j < i:
                continue
            both = (left.x,) if x2 is None and i == j else (left.x, right.x)
            block = np.asarray(_block((first.objective, first.at_once), first.params, both))
            kernel[i : i + len(block), j : j + block.shape[1]] = block
            if x2 is None and j > i:
                kernel[j : j + block.shape[1], i : i + len(block)] = block.T
    return kernel


@compiled
def _block(fixed: tuple[Objective, int], params: Params, xs: tuple[Value, ...]) -> Array:
    objective, at_once = fixed
    passes = [on_kernels(objective).forward(params, x, None) for x in xs]
    if len(widths := {width_of(each.outputs) for each in passes}) > 1:
        raise ValueError(f"x1 and x2 must give as many outputs a row, and give {sorted(widths)}")
    zeros = jnp.zeros((count_rows(xs[0]), count_rows(xs[-1])), "f4")

    def along(directions: Array) -> Array:
        sides = [
            d.uses_for(each, lambda e, each=each: as_outputs(e, each.outputs), directions)  # type: ignore[misc]
            for each in passes
        ]
        return sum((_inner_products(*groups) for groups in zip(*sides, strict=True)), zeros)

    return d.summed_over_axes(along, widths.pop(), at_once)


def _inner_products(*groups: list[Use]) -> Array:
    """Of the rows' gradients for one group of parameters, on one side or between two."""
    left, right = (
        d.stacked_factors(g[0]) if len(g) == 1 else None for g in (groups[0], groups[-1])
    )
    if left and right and left[0].shape[2] == right[0].shape[2] == 1:
        inputs, cotangents = (
            jnp.einsum("dntc,dmtc->nm", a, b) for a, b in zip(left, right, strict=True)
        )
        return (inputs + ("bias" in groups[0][0].places)) * cotangents

    def of_direction(dys: Any) -> Array:
        by_side = (gradient_by_row(d.with_dys(*both)) for both in zip(groups, dys, strict=True))
        sides = [jax.vmap(of_row)(by_row) for of_row, by_row in by_side]
        flat = [[widened(a).reshape(len(a), -1) for a in jax.tree.leaves(s)] for s in sides]
        return sum((a @ b.T for a, b in zip(flat[0], flat[-1], strict=True)), jnp.zeros((), "f4"))

    return lax.map(of_direction, [[use.visit.dy for use in group] for group in groups]).sum(0)
