"""Which fused layer stands in for which plain ones.

Only jnn's own classes are replaced: a subclass may have changed the mathematics.
"""

import math
from dataclasses import replace

import jax

from jnn.backends.fused import Fused, FusedConv, FusedDense, FusedMean, FusedNorm, FusedResidual
from jnn.backends.plain import MOST_POSITIONS, Tail
from jnn.layers.activation import ReLU
from jnn.layers.base import Layer, Wrapper, accelerated
from jnn.layers.containers import Residual, Sequential
from jnn.layers.conv import Conv
from jnn.layers.dense import Dense
from jnn.layers.norm import BatchNorm
from jnn.layers.pool import AvgPool, GlobalAvgPool, MaxPool
from jnn.layers.window import pair


@accelerated.register
def _accelerated(model: Layer, exact_ties: bool = False, forward_only: bool = False) -> Layer:
    device = jax.default_device.value or jax.default_backend()
    if getattr(device, "platform", device) != "cpu":
        return model
    layers = [layer.layer if isinstance(layer, Wrapper) else layer for _, layer in model.walk()]
    exact_ties |= any(isinstance(layer, MaxPool) and layer.ties == "all" for layer in layers)
    has_conv = any(type(layer) is Conv for layer in layers)
    return _fused(model, Tail(forward_only=forward_only), exact_ties, has_conv)


def _fused(layer: Layer, empty: Tail, exact_ties: bool, has_conv: bool) -> Layer:
    """``empty`` is the tail that each fused layer starts with."""
    if type(layer) is Conv:
        return FusedConv(layer, empty, exact_ties=exact_ties)
    if type(layer) is Dense:
        return FusedDense(layer, empty, after_conv=has_conv)
    if type(layer) is GlobalAvgPool:
        return FusedMean()
    if type(layer) is BatchNorm:
        return FusedNorm(layer, empty)
    if type(layer) is MaxPool or (type(layer) is AvgPool and layer.padding in ("valid", (0, 0))):
        fits = math.prod(pair(layer.window, "window")) <= MOST_POSITIONS
        return Fused(tail=empty._replace(pool=layer)) if fits else layer
    if isinstance(layer, Wrapper):
        return replace(layer, layer=_fused(layer.layer, empty, exact_ties, has_conv))
    if type(layer) is not Sequential and type(layer) is not Residual:
        return layer

    named: list[tuple[str, Layer]] = []
    for name, each in layer.items():
        each = _fused(each, empty, exact_ties, has_conv)
        if named and (joined := _joined(named[-1][1], each)):
            named[-1] = named[-1][0], joined
        else:
            named.append((name, each))
    name, last = named[-1] if named else ("", layer)
    if type(layer) is Residual and isinstance(last, FusedConv | FusedNorm) and last.tail == empty:
        return FusedResidual(name=layer.name).with_layers(
            [*named[:-1], (name, replace(last, adds=True))]
        )
    return layer.with_layers(named)


def _joined(first: Layer, second: Layer) -> Layer | None:
    """The first layer with the second in its tail, if it can go there."""
    if type(first) is FusedResidual:
        *rest, (name, last) = first.items()
        joined = _joined(last, second)
        return joined and first.with_layers([*rest, (name, joined)])
    if type(first) is ReLU and type(second) is Fused:
        return replace(second, tail=second.tail._replace(relu=True))
    if not isinstance(first, Fused):
        return None
    # A ReLU commutes with a max-pool, so it may follow one. It does not with a mean.
    if type(second) is ReLU and not isinstance(first.tail.pool, AvgPool):
        return replace(first, tail=first.tail._replace(relu=True))
    if type(second) is Fused and first.tail.pool is None and not isinstance(first, FusedDense):
        return replace(first, tail=first.tail._replace(pool=second.tail.pool))
    return None
