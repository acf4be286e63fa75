"""Small operations that hold XLA to the loops that we want."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def kernel(compute: Callable[[], T]) -> T:
    """Return ``compute()``, with its inputs and outputs in memory and its loops in their own shape.

    Nothing fuses across a conditional whose branch XLA cannot foresee. (An optimization barrier
    alone does not do: JAX 0.10 removes it before fusing.)
    """
    compute = jax.jit(compute)  # traced once for both branches
    return lax.cond(
        lax.optimization_barrier(True), compute, lambda: jax.tree.map(jnp.zeros_like, compute())
    )


def permute(x: Array, axes: tuple[int, ...]) -> Array:
    """Transpose in memory. XLA would only relabel the axes, and leave the reader to stride."""
    return kernel(lambda: x.transpose(axes).ravel()).reshape([x.shape[axis] for axis in axes])


def outer(a: Array, b: Array) -> Array:
    """aᵀ b for a (..., M, C) and b (..., M, F).

    A product is quicker with its left operand transposed beforehand, where that operand is small.
    """
    swap = (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)
    rows, (left, right) = a.shape[-2], (a.shape[-1], b.shape[-1])
    if rows >= 16 and 2 * right <= min(left, max(rows // 4, 32)):  # the result is transposed too
        return permute(permute(b, swap) @ a, swap)
    if rows >= 16 and 2 * left <= right:
        return permute(a, swap) @ b
    return a.mT @ b
