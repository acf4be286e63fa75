"""Augmentations for ``fit(augment=)``: functions from ``(key, x, y)`` to a new ``(x, y)``.

Give several as a list, and other settings with `functools.partial`. A target that is itself an
image, of the same height and width, moves with its input.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jnn.core.arrays import Value, as_float, is_float
from jnn.core.errors import positive

__all__ = ["flip", "mixup", "shift"]


def shift(key: Array, x: Array, y: Value, pixels: int = 2) -> tuple[Array, Value]:
    """Move each image by up to ``pixels`` each way. Zeros come in at the edges."""
    most = positive(pixels, "pixels", least=0)

    def moved(images: Array) -> Array:
        others = images.ndim - 3
        padded = jnp.pad(images, [(0, 0), (most, most), (most, most), *[(0, 0)] * others])
        corners = jax.random.randint(key, (len(x), 2), 0, 2 * most + 1, "int32")
        corners = jnp.pad(corners, [(0, 0), (0, others)])
        return jax.vmap(lambda a, at: lax.dynamic_slice(a, at, images.shape[1:]))(padded, corners)

    return _on_images(moved, x, y)


def flip(key: Array, x: Array, y: Value) -> tuple[Array, Value]:
    """Mirror each image from left to right, with a chance of one half."""

    def mirrored(images: Array) -> Array:
        chosen = jax.random.bernoulli(key, shape=(len(x),))
        return jnp.where(lax.expand_dims(chosen, range(1, images.ndim)), images[:, :, ::-1], images)

    return _on_images(mirrored, x, y)


def mixup(
    key: Array, x: Array, y: Array, classes: int | None = None, alpha: float = 0.2
) -> tuple[Array, Array]:
    """Blend each row with the one before, by a share from Beta(alpha, alpha) (Zhang and others).

    Labels become probabilities, for which it needs the number of ``classes``.
    """
    if not alpha > 0:
        raise ValueError(f"mixup's alpha must be above 0, got {alpha!r}")
    if classes is None and not is_float(y):
        raise ValueError(
            "mixup blends labels only given classes=; values to predict must be floats"
        )
    y = y if classes is None else jax.nn.one_hot(y.astype("int32"), classes)
    share = jax.random.beta(key, alpha, alpha)
    x, y = jax.tree.map(as_float, (x, y))
    return jax.tree.map(lambda a: a + share.astype(a.dtype) * (jnp.roll(a, 1, 0) - a), (x, y))


def _on_images(change: Callable[[Array], Array], x: Any, y: Value) -> tuple[Array, Value]:
    if getattr(x, "ndim", None) != 4:
        raise ValueError(
            "shift and flip take a batch of images (N, height, width, channels), got "
            f"{jax.tree.map(jnp.shape, x)}"
        )
    return change(x), jax.tree.map(lambda a: change(a) if a.shape[:3] == x.shape[:3] else a, y)
