"""What a prediction rests on: the strongest features, and the input's saliency."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jnn.backends.fusion import accelerated
from jnn.backprop.objective import up_to_loss
from jnn.backprop.trace import trace
from jnn.core.arrays import Value, as_float, as_value
from jnn.core.checks import is_one_example
from jnn.core.errors import positive
from jnn.core.layer import Layer
from jnn.core.reuse import compiled
from jnn.core.trees import Params
from jnn.losses import cross_entropy
from jnn.targets import targets_like


def strongest_features(
    model: Layer, params: Params, x: Any, layer: str | None = None, k: int = 25
) -> tuple[Array, Array]:
    """Return the flat indices and the values of the ``k`` largest inputs of a layer, largest first.

    The layer is by default the last with weights. Of equal values the lower index comes first.
    """
    layer = layer or [path for path, each in model.walk() if each.linear][-1] or model.kind
    return _strongest((model, layer, positive(k, "k")), params, as_value(x))


@compiled
def _strongest(wanted: tuple[Layer, str, int], params: Params, x: Value) -> tuple[Array, Array]:
    model, layer, k = wanted
    entering = trace(model, params, x)[layer].input
    entering = entering.reshape(len(entering), -1)
    values, indices = lax.top_k(entering, min(k, entering.shape[1]))
    return (indices[0], values[0]) if is_one_example(model, params, x) else (indices, values)


def saliency(model: Layer, params: Params, x: Any, classes: Any = None) -> Array:
    """Return, in the shape of x, the gradient of each example's logit for its input.

    The logit is that of the predicted class, unless ``classes`` gives a label for each example.
    """
    classes = None if classes is None else jnp.asarray(classes)
    x = jax.tree.map(as_float, as_value(x))
    return _saliency(up_to_loss(model, cross_entropy), params, x, classes)


@compiled
def _saliency(model: Layer, params: Params, x: Array, classes: Array | None) -> Array:
    model = accelerated(model, exact_ties=True)  # or rounding would speckle an even background
    logits, saved = model.forward(params, x)
    if logits.shape[-1] == 1:
        return model.backward(params, saved, jnp.ones_like(logits))[1]
    chosen = logits.argmax(-1) if classes is None else classes
    return model.backward(params, saved, targets_like(logits, chosen))[1]
