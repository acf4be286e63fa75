"""Out of training a batch norm only scales and shifts, which the convolution before it can do."""

from dataclasses import replace
from typing import Any

from jax import lax

from jnn.core.arrays import spread
from jnn.core.containers import Residual, Sequential
from jnn.core.layer import Layer, changed
from jnn.core.subclasses import computes_as
from jnn.core.trees import RUNNING, Params
from jnn.layers.conv import Conv
from jnn.layers.norm import BatchNorm


def folded(model: Any, params: Params) -> tuple[Layer, Params]:
    """Return a model and parameters that predict the same, with no batch norm after a Conv."""
    if not computes_as(model, Sequential, Residual) or model.tied:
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
    names, layers = tuple(name for name, _ in named), tuple(layer for _, layer in named)
    return changed(model, names=names, layers=layers), params


def _is_wide(conv: Params) -> bool:
    """A batch norm computes in float32 at least. Narrower weights would round its result."""
    return conv["weight"].dtype.itemsize >= 4


def _scaled(conv: Params, norm: Params, epsilon: float) -> Params:
    """(x * W + b - mean) gain + shift = x * (W gain) + (b - mean) gain + shift."""
    gain = norm["scale"] * lax.rsqrt(norm[RUNNING]["var"] + epsilon)
    bias = (conv.get("bias", 0) - norm[RUNNING]["mean"]) * gain + norm["bias"]
    return {"weight": conv["weight"] * spread(gain, conv["weight"]), "bias": bias}
