"""One layer's gradient for each example, from its inputs and output gradients."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jnn.backends.fused import Fused, FusedConv
from jnn.gradients.hooks import Visit
from jnn.layers.base import Layer, Training, forward
from jnn.layers.dense import Dense
from jnn.trees import Params

GRADIENT_BYTES = 16 << 20
"""Norms build a layer's per-example gradients for as many rows at a time as fit in this."""


def example_grads(visit: Visit, training: Training | None) -> Params:
    """Run the layer's own backward on each row alone, under `jax.vmap`."""
    one, rows = _by_row(visit, training)
    return jax.vmap(one)(rows)


def squared_norms(visit: Visit, training: Training | None, counts: set[str]) -> Array:
    """Return each example's squared gradient norm over the leaves named in ``counts``."""
    layer, dy = _unfused(visit)
    if type(layer) is Dense and visit.x.ndim == 2:
        # An example's dW is the outer product of x and dy, so |dW|² = |x|² |dy|².
        inputs = jax.vmap(_squares)(visit.x) if "weight" in counts else 0
        return jax.vmap(_squares)(dy) * (inputs + ("bias" in counts))
    one, rows = _by_row(visit, training)

    def squares(row: Any) -> Array:
        grads = one(row)
        leaves = jax.tree.leaves({name: grads[name] for name in counts})
        return sum(map(_squares, leaves), start=jnp.zeros((), jnp.float32))

    size = 4 * sum(leaf.size for leaf in jax.tree.leaves(visit.params))
    return lax.map(squares, rows, batch_size=min(len(visit.x), 1 + GRADIENT_BYTES // max(size, 1)))


def _by_row(visit: Visit, training: Training | None) -> tuple[Callable[[Any], Params], Any]:
    """Return a function from one row's values to its gradient, and those values for all rows."""
    if isinstance(fused := visit.layer, FusedConv):
        return lambda row: fused.example_grads(visit.params, *row), (visit.saved, visit.dy)
    layer, dy = _unfused(visit)

    def one(row: Any) -> Params:
        number, x, dy = row
        _, saved = forward(layer, visit.params, x[None], _mode(visit, training, number))
        return layer.backward(visit.params, saved, dy[None])[0]

    return one, (jnp.arange(len(dy)), visit.x, dy)


def _unfused(visit: Visit) -> tuple[Layer, Array]:
    """The plain layer, and the gradient of its own output."""
    if isinstance(visit.layer, Fused):
        return visit.layer.layer, visit.layer.dz(visit.saved, visit.dy)
    return visit.layer, visit.dy


def refuse_mixed_rows(model: Layer, training: Training | None) -> None:
    for path, layer in model.walk():
        if training and layer.mixes_rows:
            raise ValueError(
                f"{path}: in training mode this layer's statistics mix the examples, so no "
                "example has a gradient of its own. Use LayerNorm, or evaluation mode"
            )


def _mode(visit: Visit, training: Training | None, row: Array) -> Training | None:
    """The mode in which the containers above the layer ran it, narrowed to one row."""
    for name in filter(None, visit.path.split("/")):
        training = training and training.of_layer(name)
    return training and replace(training, first_row=training.first_row + row, real=None)


def _squares(x: Array) -> Array:
    x = x.astype(jnp.float32 if x.dtype.itemsize < 4 else x.dtype)
    return (x * x).sum()
