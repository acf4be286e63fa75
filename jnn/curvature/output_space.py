"""A row's K outputs as one vector, and its loss's Hessian H = S Sᵀ for them."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jnn.core.arrays import Value, count_rows, gradient_like, scale_rows
from jnn.core.padding import gradient_for, values_of
from jnn.losses import (
    Loss,
    aligned,
    binary_cross_entropy,
    cross_entropy,
    positions,
    softmax_parts,
    squared_error,
    where_counted,
)
from jnn.targets import counted, targets_like

MOST_OUTPUTS = 2048
"""Of a row, under a user's loss, whose Hessian is built whole."""


def width_of(outputs: Value) -> int:
    """K."""
    return sum(math.prod(a.shape[1:]) for a in jax.tree.leaves(gradient_like(outputs, outputs)))


def as_outputs(vectors: Array, outputs: Value) -> Value:
    """From (N, K) to a gradient for the outputs."""
    leaves, structure = jax.tree.flatten(gradient_like(outputs, outputs))
    parts = lax.split(vectors, [math.prod(a.shape[1:]) for a in leaves], 1)
    shaped = (part.reshape(a.shape).astype(a.dtype) for part, a in zip(parts, leaves, strict=True))
    return jax.tree.unflatten(structure, shaped)


def hessian_times(loss: Loss, outputs: Value, y: Value, doutputs: Value) -> Value:
    """H u, for each row: how the loss's gradient changes as the outputs move by u."""

    def gradient(step: Array) -> Value:
        moved = jax.tree.map(lambda a, d: a if d is None else a + step * d, outputs, doutputs)
        return gradient_like(loss.gradient(moved, y), outputs)

    return jax.jvp(gradient, (0.0,), (1.0,))[1]


def root_of(loss: Loss, outputs: Value, y: Value) -> Callable[[Array], Value]:
    """The function from directions e, (N, K), to S e. It is NaN if the loss is not convex."""
    if root := HESSIAN_ROOTS.get(loss):
        return lambda e: root(outputs, y, as_outputs(e, outputs))
    rows, width = count_rows(outputs), width_of(outputs)
    if width > MOST_OUTPUTS:
        raise ValueError(f"with your own loss a row may have {MOST_OUTPUTS} outputs, not {width}")

    def column(e: Array) -> Array:
        found = hessian_times(loss, outputs, y, as_outputs(jnp.tile(e, (rows, 1)), outputs))
        return jnp.hstack([a.reshape(rows, -1) for a in jax.tree.leaves(found)])

    values, vectors = jnp.linalg.eigh(jax.vmap(column, out_axes=1)(jnp.eye(width)))
    rounding = jnp.finfo(values.dtype).eps ** 0.5 * (1 + abs(values).max(1, keepdims=True))
    scales = jnp.sqrt(jnp.where(values < -rounding, jnp.nan, values.clip(0)))
    return lambda e: as_outputs(jnp.einsum("nij,nj->ni", vectors, scales * e), outputs)


def _cross_entropy_root(outputs: Value, y: Value, e: Value) -> Value:
    """H = diag(p) - p pᵀ, so S e = √p e - p Σ √p e."""
    z, targets, counts = aligned(outputs, y)
    _, exponentials, total = softmax_parts(z)
    p, mass = exponentials / total, targets_like(z, targets).sum(-1, keepdims=True)
    scaled = jnp.sqrt(p) * values_of(e)
    dz = where_counted(jnp.sqrt(mass) * (scaled - p * scaled.sum(-1, keepdims=True)), counts)
    return gradient_for(outputs, scale_rows(dz, positions(z, counts) ** -0.5))


def _binary_cross_entropy_root(outputs: Value, y: Value, e: Value) -> Value:
    z, _, counts = aligned(outputs, y)
    dz = jnp.sqrt(lax.logistic(z) * lax.logistic(-z)) * values_of(e)
    return gradient_for(outputs, where_counted(dz, counts))


def _squared_error_root(outputs: Value, y: Value, e: Value) -> Value:
    return gradient_for(outputs, where_counted(values_of(e), counted(outputs, y)))


HESSIAN_ROOTS = {
    cross_entropy: _cross_entropy_root,
    binary_cross_entropy: _binary_cross_entropy_root,
    squared_error: _squared_error_root,
}
