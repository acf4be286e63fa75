"""The values that flow between layers, and their gradients.

A value is an array, or a dict or tuple of values. Integers have no gradient: theirs is None.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Shape = tuple[int, ...]
Value = Any


def as_value(x: Any, convert: Callable[[Any], Any] | None = None) -> Value:
    """Make JAX arrays of NumPy's, of lists, and of tuples of numbers."""

    def is_array(node: Any) -> bool:
        first = jax.tree.leaves(node)[:1] if type(node) is tuple else []
        return isinstance(node, list) or any(np.isscalar(leaf) for leaf in first)

    return jax.tree.map(convert or _as_array, x, is_leaf=is_array)


def _as_array(x: Any) -> Array:
    """Narrow integers widen, so that arithmetic on bytes does not wrap around."""
    x = jnp.asarray(x)
    return x.astype("int32") if x.dtype.kind in "iu" and x.dtype.itemsize < 4 else x


def is_float(x: Any) -> bool:
    return getattr(x.dtype, "kind", None) == "f" or jnp.issubdtype(x.dtype, jnp.floating)


def is_key(x: Any) -> bool:
    return isinstance(x, Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def as_float(x: Any, dtype: Any = float) -> Array:
    """Leave floats as they are, and give all else ``dtype``."""
    x = jnp.asarray(x)
    return x if is_float(x) else x.astype(dtype)


def widened(x: Array) -> Array:
    """In float32 at least, for sums that a narrower type would round away."""
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def count_rows(x: Value) -> int:
    return (x if hasattr(x, "shape") else jax.tree.leaves(x)[0]).shape[0]


def spread(vector: Array, x: Array) -> Array:
    """Give a per-feature vector the rank of ``x``, so that broadcasting is explicit."""
    return lax.expand_dims(vector, range(x.ndim - vector.ndim))


def sum_leading(x: Array) -> Array:
    """Sum over every axis but the last."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).sum(0)


def scale_rows(x: Value, factors: Array) -> Value:
    return jax.tree.map(lambda a: a * lax.expand_dims(factors, range(1, a.ndim)), x)


def has_gradient(dy: Value) -> bool:
    """False for the gradient of integers."""
    return bool(jax.tree.leaves(dy))


def zero_gradient(x: Value) -> Value:
    return jax.tree.map(lambda a: jnp.zeros_like(a) if is_float(a) else None, x)


def add_gradients(first: Value, second: Value) -> Value:
    def add(a: Value, b: Value) -> Value:
        return b if a is None else a if b is None else jax.tree.map(jnp.add, a, b)

    if first is None or second is None:
        return add(first, second)
    return jax.tree.map(add, first, second, is_leaf=lambda node: node is None)


def gradient_like(dx: Value, x: Value) -> Value:
    """dx in the types of x: zeros for a float that no gradient reached, and None for integers."""

    def typed(a: Array, da: Array | None) -> Array | None:
        return zero_gradient(a) if da is None or not is_float(a) else jnp.asarray(da, a.dtype)

    return jax.tree.map(
        lambda da, a: zero_gradient(a) if da is None else jax.tree.map(typed, a, da),
        dx,
        x,
        is_leaf=lambda node: node is None,
    )
