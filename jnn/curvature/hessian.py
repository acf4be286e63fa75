"""The Hessian's largest eigenvalue."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jnn.backprop.objective import Batch, Objective
from jnn.core import trees
from jnn.core.layer import Layer
from jnn.core.reuse import compiled
from jnn.core.trees import Params
from jnn.curvature.rows import Rows, row_weights
from jnn.losses import Loss, cross_entropy


def sharpness(model: Layer, params: Params, x: Any, y: Any, loss: Loss = cross_entropy) -> float:
    """By Lanczos's method, to about 1e-4 in float32 and 1e-10 in float64."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    rows = Rows.of(model, params, x, y, loss)
    rows.refuse_swapped_backwards("sharpness")
    size = sum(np.size(a) for a in jax.tree.leaves(_weights(rows.params)))
    dtype = np.promote_types("f4", rows.checker.dtype)

    def times(vector: np.ndarray) -> np.ndarray:
        own = vector.astype(dtype).ravel()
        total, weight = rows.totals(lambda _, b: _product(rows.objective, rows.params, b, own))
        if not np.isfinite(total := np.asarray(total)).all():
            raise ValueError("the Hessian holds NaN or infinity")
        return total / (float(weight) or 1)

    start = np.random.default_rng(0).normal(size=size).astype(dtype)
    if not (first := times(start)).any() or size == 1:
        return float(first[0] / start[0])
    hessian = LinearOperator((size, size), times, dtype=dtype)
    tolerance = 1e-4 if dtype == np.float32 else 1e-10
    return float(
        eigsh(hessian, 1, which="LA", v0=first, tol=tolerance, return_eigenvectors=False)[0]
    )


def _weights(params: Params) -> Params:
    return trees.select(params, lambda path: not trees.is_statistic(path))


@compiled
def _product(objective: Objective, params: Params, batch: Batch, vector: Array) -> Any:
    """The change in the hand-coded gradient of the rows' summed loss, along ``vector``."""
    point, as_tree = ravel_pytree(_weights(params))

    def gradient(point: Array) -> tuple[Array, Array]:
        forward = objective.forward(trees.merge(params, as_tree(point)), batch.x, None)
        weights = row_weights(objective.loss, forward.outputs, batch.y)
        grads, _ = forward.backward(objective.doutputs(forward, batch.y, weights))
        return ravel_pytree(_weights(grads))[0], weights.sum()

    return jax.jvp(gradient, (point,), (vector.astype(point.dtype),), has_aux=True)[1:]
