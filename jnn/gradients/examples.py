"""One layer's gradient for each example, from its inputs and output gradients."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jnn.gradients.hooks import Visit
from jnn.layers.base import Layer, Training, forward
from jnn.layers.cpu.conv import TunedConv
from jnn.layers.cpu.tuning import TunedDense
from jnn.layers.dense import Dense
from jnn.trees import Params


def example_grads(visit: Visit, training: Training | None) -> Params:
    """Run the layer's own backward on each row alone, under `jax.vmap`."""
    layer, params = visit.layer, visit.params
    if type(layer) is TunedConv:
        return layer.example_grads(params, visit.saved, visit.dy)

    def one(row: Array, x: Array, dy: Array) -> Params:
        _, saved = forward(layer, params, x, _mode(visit, training, row))
        return layer.backward(params, saved, dy)[0]

    return jax.vmap(one)(jnp.arange(len(visit.x)), visit.x[:, None], visit.dy[:, None])


def squared_norms(visit: Visit, training: Training | None, counts: set[str]) -> Array:
    """Return each example's squared gradient norm over the leaves named in ``counts``."""
    if type(visit.layer) in (Dense, TunedDense) and visit.x.ndim == 2:
        # An example's dW is the outer product of x and dy, so |dW|² = |x|² |dy|².
        inputs = _squares(visit.x) if "weight" in counts else 0
        return _squares(visit.dy) * (inputs + ("bias" in counts))
    grads = example_grads(visit, training)
    leaves = jax.tree.leaves({name: grads[name] for name in counts})
    return sum((_squares(leaf) for leaf in leaves), start=jnp.zeros((), jnp.float32))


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
    x = x.reshape(len(x), -1).astype(jnp.float32 if x.dtype.itemsize < 4 else x.dtype)
    return (x * x).sum(1)
