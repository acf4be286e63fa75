"""The generalised Gauss-Newton matrix: its diagonal, and its product with a vector."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jnn import host
from jnn.backends.fused import column_sums, summed_products
from jnn.backprop.examples import Use, gradient_by_row
from jnn.backprop.functions import on_kernels
from jnn.backprop.objective import Batch, Objective, for_loss, parameter_gradients
from jnn.core import trees
from jnn.core.arrays import count_rows, gradient_like, scale_rows, widened
from jnn.core.checks import check_like
from jnn.core.layer import Layer
from jnn.core.reuse import compiled
from jnn.core.trees import Params
from jnn.curvature import directions as d
from jnn.curvature.output_space import hessian_times, root_of, width_of
from jnn.curvature.rows import Rows, divided, row_weights
from jnn.losses import Loss, cross_entropy


def ggn_diagonal(
    model: Layer, params: Params, x: Any, y: Any, loss: Loss = cross_entropy, key: Any = None
) -> Params:
    """The diagonal: exact, by a backward pass for each output; or, given a key, sampled by one."""
    rows = Rows.of(model, params, x, y, loss)
    each, weight, _ = summed_over_rows(rows, diagonal_of, key)
    return rows.like_params(divided({p: a for group in each for p, a in group.items()}, weight))


def ggn_product(model: Layer, params: Params, x: Any, y: Any, loss: Loss, vector: Params) -> Params:
    """The matrix times ``vector``, which is shaped as the parameters."""
    rows = Rows.of(model, params, x, y, loss)
    rows.refuse_swapped_backwards("ggn_product")
    check_like(vector, rows.params, partial=True)
    flat = {p: a for p, a in trees.flatten(vector).items() if not trees.is_statistic(p)}
    vector = trees.cast_like(rows.like_params(flat), rows.params)
    return divided(*rows.totals(lambda _, b: _product(rows.objective, rows.params, b, vector)))


@compiled
def _product(objective: Objective, params: Params, batch: Batch, vector: Params) -> Any:
    """J v going forward, then H, then Jᵀ going backward."""
    _, moved = jax.jvp(lambda p: objective.forward(p, batch.x, None).outputs, (params,), (vector,))
    forward = on_kernels(objective).forward(params, batch.x, None)
    outputs = for_loss(forward.outputs)
    weights = row_weights(objective.loss, outputs, batch.y)
    doutputs = hessian_times(objective.loss, outputs, batch.y, gradient_like(moved, outputs))
    grads, _ = forward.backward(gradient_like(scale_rows(doutputs, weights), forward.outputs))
    return parameter_gradients(grads, params), weights.sum()


def diagonal_of(group: list[Use]) -> dict[str, Array]:
    """The sum of the squared gradients of each row and direction, by the parameters' paths."""
    use, factors = group[0], d.stacked_factors(group[0]) if len(group) == 1 else None
    if (
        factors and factors[0].shape[2] == 1
    ):  # each gradient is one outer product, and so its square
        inputs, cotangents = (functools.reduce(jnp.add, list(side * side)) for side in factors)
        weight = summed_products(inputs, cotangents).reshape(use.visit.params["weight"].shape)
        found = {"weight": weight, "bias": column_sums(cotangents, None)}
        return {place: found[name] for name, place in use.places.items()}

    def add(total: dict[str, Array], dys: Any) -> tuple[dict[str, Array], None]:
        of_row, by_row = gradient_by_row(d.with_dys(group, dys))
        each = jax.vmap(of_row)(by_row)
        return {p: total[p] + (widened(each[p]) ** 2).sum(0) for p in total}, None

    own = [(trees.flatten(use.visit.params), use.places) for use in group]
    zeros = {p: widened(jnp.zeros_like(flat[n])) for flat, places in own for n, p in places.items()}
    return lax.scan(add, zeros, [use.visit.dy for use in group])[0]


def summed_over_rows(rows: Rows, measure: Callable[..., Any], key: Any) -> tuple[Any, Array, int]:
    """Add up ``measure`` of each group of uses over all the rows and directions.

    Also returns the rows' total weight, and in how many turns each row was measured.
    """
    width = sum(a.size for a in jax.tree.leaves(rows.checker.outputs) if a.dtype.kind not in "iub")
    turns, at_once = d.turns_for(width, rows.at_once) if key is None else (1, 1)
    fixed = rows.objective, measure, rows.at_once
    found = rows.totals(lambda start, b: _measured(fixed, rows.params, b, key, start), at_once)
    if not host.finite(found):
        raise ValueError(
            "the curvature holds NaN or infinity. Either the parameters or the outputs do, or the "
            "loss is not convex in the outputs, and then only ggn_product has a meaning"
        )
    return found[0], found[1], turns


@compiled
def _measured(fixed: Any, params: Params, batch: Batch, key: Any, start: int) -> Any:
    objective, measure, at_once = fixed
    forward = on_kernels(objective).forward(params, batch.x, None)
    outputs = for_loss(forward.outputs)
    weights, width = row_weights(objective.loss, outputs, batch.y), width_of(outputs)
    root = root_of(objective.loss, outputs, batch.y)

    def along(directions: Array) -> Any:
        groups = d.uses_for(forward, lambda e: scale_rows(root(e), weights**0.5), directions)
        return [measure(group) for group in groups]

    if key is None:
        return d.summed_over_axes(along, width, at_once), weights.sum()
    shape = 1, count_rows(outputs), width
    return along(jax.random.rademacher(jax.random.fold_in(key, start), shape)), weights.sum()
