"""What a prediction rests on: the strongest features, and the input's saliency."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jnn.gradients.objective import up_to_loss
from jnn.gradients.trace import trace
from jnn.layers.base import Layer, accelerated, as_float, positive
from jnn.layers.containers import output_shape
from jnn.losses import Loss, cross_entropy, targets_like
from jnn.trees import Params

NO_LOSS = Loss(lambda outputs, _: jnp.zeros(len(outputs)), lambda outputs, _: outputs * 0)
"""For a trace of the forward pass alone."""


def strongest_features(
    model: Layer, params: Params, x: Any, layer: str | None = None, k: int = 25
) -> tuple[Array, Array]:
    """Return the flat indices and the values of the ``k`` largest inputs of a layer, largest first.

    The layer is by default the last with weights. Of equal values the lower index comes first.
    """
    layer = layer or [path for path, each in model.walk() if each.linear][-1] or model.kind
    return _strongest(model, params, as_float(x), layer, positive(k, "k"))


@partial(jax.jit, static_argnums=(0, 3, 4))
def _strongest(model: Layer, params: Params, x: Array, layer: str, k: int) -> tuple[Array, Array]:
    entering = trace(model, params, x, 0, NO_LOSS)[layer].input
    entering = entering.reshape(len(entering), -1)
    values, indices = lax.top_k(entering, min(k, entering.shape[1]))
    is_one = len(output_shape(model, params, x.shape)) == 1
    return (indices[0], values[0]) if is_one else (indices, values)


def saliency(model: Layer, params: Params, x: Any, classes: Any = None) -> Array:
    """Return, in the shape of x, the gradient of each example's logit for its input.

    The logit is that of the predicted class, unless ``classes`` gives a label for each example.
    """
    classes = None if classes is None else jnp.asarray(classes)
    return _saliency(up_to_loss(model, cross_entropy), params, as_float(x), classes)


@partial(jax.jit, static_argnums=0)
def _saliency(model: Layer, params: Params, x: Array, classes: Array | None) -> Array:
    model = accelerated(model, exact_ties=True)  # or rounding would speckle an even background
    logits, saved = model.forward(params, x)
    if logits.shape[-1] == 1:
        return model.backward(params, saved, jnp.ones_like(logits))[1]
    chosen = logits.argmax(-1) if classes is None else classes
    return model.backward(params, saved, targets_like(logits, chosen))[1]
