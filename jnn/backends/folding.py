"""Out of training a batch norm only scales and shifts, which the convolution before it can do."""

from dataclasses import replace

from jax import lax

from jnn.layers.base import Layer, spread
from jnn.layers.containers import Residual, Sequential
from jnn.layers.conv import Conv
from jnn.layers.norm import BatchNorm
from jnn.trees import RUNNING, Params


def folded(model: Layer, params: Params) -> tuple[Layer, Params]:
    """Return a model and parameters that predict the same, with no batch norm after a Conv."""
    if type(model) is not Sequential and type(model) is not Residual:
        return model, params
    named: list[tuple[str, Layer]] = []
    params = dict(params)
    for name, layer in model.items():
        last, conv = named[-1] if named else ("", None)
        if type(layer) is BatchNorm and type(conv) is Conv and _is_wide(params[last]):
            named[-1] = last, replace(conv, bias=True)
            params[last] = _scaled(params[last], params.pop(name), layer.epsilon)
        else:
            layer, params[name] = folded(layer, params.get(name, {}))
            named.append((name, layer))
    return model.with_layers(named), params


def _is_wide(conv: Params) -> bool:
    """A batch norm computes in float32 at least. Narrower weights would round its result."""
    return conv["weight"].dtype.itemsize >= 4


def _scaled(conv: Params, norm: Params, epsilon: float) -> Params:
    """(x * W + b - mean) gain + shift = x * (W gain) + (b - mean) gain + shift."""
    gain = norm["scale"] * lax.rsqrt(norm[RUNNING]["var"] + epsilon)
    bias = (conv.get("bias", 0) - norm[RUNNING]["mean"]) * gain + norm["bias"]
    return {"weight": conv["weight"] * spread(gain, conv["weight"]), "bias": bias}
