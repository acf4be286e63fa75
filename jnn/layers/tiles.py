"""Work through a batch a few rows at a time, so that what is computed stays in cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jnn.trees import cast_like, zeros_like

CPU_TILE_BYTES = 30 << 20
"""About a last-level cache, of which the fused layers need about half."""
ACCELERATOR_TILE_BYTES = 4 << 30


def tile_size(rows: int, row_bytes: int, budget: int) -> int:
    """Return the rows per tile that fit ``budget`` bytes: a divisor of ``rows`` if one is near."""
    most = max(1, budget // max(row_bytes, 1))
    if rows <= most:
        return rows
    divisors = (size for size in range(most, most // 2, -1) if rows % size == 0)
    return next(divisors, -(-rows // -(-rows // most)))


def over_tiles(
    compute: Callable[[Any, Array], tuple[Any, Any]], rows: Any, size: int
) -> tuple[Any, Any]:
    """Return the sum of the first results of ``compute(tile, index)``, and the second ones joined.

    ``rows`` is a tree of arrays with a leading axis N. ``index`` holds the tile's row numbers. The
    last tile is filled with copies of the last row, numbered from N, which must add nothing.
    """
    n = len(jax.tree.leaves(rows)[0])
    if size >= n:
        return compute(rows, jnp.arange(n))
    count = -(-n // size)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, count * size - n)] + [(0, 0)] * (x.ndim - 1), mode="edge")
        return x.reshape(count, size, *x.shape[1:])

    tiles = jax.tree.map(split, rows), jnp.arange(count * size).reshape(count, size)
    compute = jax.jit(compute)  # traced once for both uses
    sums, _ = jax.eval_shape(compute, *jax.tree.map(lambda x: x[0], tiles))

    def step(total: Any, tile: Any) -> tuple[Any, Any]:
        part, result = compute(*tile)
        return jax.tree.map(lambda a, b: a + b.astype(a.dtype), total, part), result

    start = jax.tree.map(_at_least_float32, zeros_like(sums))
    total, results = lax.scan(step, start, tiles)
    joined = jax.tree.map(lambda x: x.reshape(count * size, *x.shape[2:])[:n], results)
    return cast_like(total, sums), joined


def only(real: Array, x: Array) -> Array:
    """Zero the rows of ``x`` for which ``real`` is false."""
    return jnp.where(lax.expand_dims(real, range(1, x.ndim)), x, 0)


def _at_least_float32(x: Array) -> Array:
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x
