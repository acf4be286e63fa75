"""Small operations that hold XLA to the loops that we want."""

import math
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


def sum_rows(x: Array, features: int, weights: Array | None = None) -> Array:
    """Sum x (N, L) by feature, where features repeat along L. A product beats XLA's reduction."""
    weights = jnp.ones(len(x), x.dtype) if weights is None else jnp.broadcast_to(weights, len(x))
    return (weights @ x).reshape(-1, features).sum(0)


def outer(a: Array, b: Array) -> Array:
    """aᵀ b for a (..., M, C) and b (..., M, F)."""
    rows, (left, right) = a.shape[-2], (a.shape[-1], b.shape[-1])
    if a.ndim == 2 and rows >= max(2048, 16 * min(left, right)) and rows % 2 == 0:
        parts = math.gcd(rows, 8)  # XLA shares out a product's result, and this one's is small
        return outer(a.reshape(parts, -1, left), b.reshape(parts, -1, right)).sum(0)
    if rows >= 16 and 2 * right <= min(left, max(rows // 4, 32)):
        swap = (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)  # bᵀ in memory is worth its copy
        return permute(permute(b, swap) @ a, swap)
    return a.mT @ b
