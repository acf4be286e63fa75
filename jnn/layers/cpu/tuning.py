"""Which tuned layer stands in for which plain ones.

Only jnn's own classes are replaced: a subclass may have changed the mathematics.
"""

import math
from dataclasses import replace

from jax import Array

from jnn.layers.activation import ReLU
from jnn.layers.base import Layer, Wrapper, tuned
from jnn.layers.containers import Residual, Sequential
from jnn.layers.conv import Conv
from jnn.layers.cpu.conv import TunedConv
from jnn.layers.cpu.kernels import outer
from jnn.layers.cpu.norm import TunedBatchNorm
from jnn.layers.cpu.pool import MOST_POSITIONS, TunedAvgPool, TunedMaxPool
from jnn.layers.dense import Dense, dense_backward
from jnn.layers.norm import BatchNorm
from jnn.layers.pool import AvgPool, MaxPool, Pool
from jnn.layers.window import pair
from jnn.trees import Params


class TunedDense(Dense):
    @staticmethod
    def backward(params: Params, x: Array, dy: Array) -> tuple[Params, Array]:
        dparams, dx = dense_backward(params, x, dy)
        dweight = outer(x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1]))
        return dparams | {"weight": dweight}, dx


@tuned.register
def _dense(layer: Dense) -> Layer:
    return TunedDense(layer.features, layer.bias) if type(layer) is Dense else layer


@tuned.register
def _conv(layer: Conv) -> Layer:
    return TunedConv(layer) if type(layer) is Conv else layer


@tuned.register
def _norm(layer: BatchNorm) -> Layer:
    return TunedBatchNorm(layer) if type(layer) is BatchNorm else layer


@tuned.register
def _pool(layer: Pool) -> Layer:
    if math.prod(pair(layer.window, "window")) > MOST_POSITIONS:
        return layer
    if type(layer) is MaxPool:
        return TunedMaxPool(layer)
    return TunedAvgPool(layer) if type(layer) is AvgPool else layer


@tuned.register
def _wrapper(layer: Wrapper) -> Layer:
    return replace(layer, layer=tuned(layer.layer))


@tuned.register
def _container(model: Sequential) -> Layer:
    if type(model) not in (Sequential, Residual):
        return model
    named: list[tuple[str, Layer]] = []
    for name, layer in model.items():
        layer = tuned(layer)
        if named and (fused := _fuse(named[-1][1], layer)):
            named[-1] = named[-1][0], fused
        else:
            named.append((name, layer))
    return model.with_layers(named)


def _fuse(first: Layer, second: Layer) -> Layer | None:
    """A ReLU commutes with a max-pool, so a convolution takes in one of each in either order."""
    if isinstance(first, TunedConv | TunedBatchNorm) and type(second) is ReLU:
        return replace(first, relu=True)
    if isinstance(first, TunedConv) and isinstance(second, TunedMaxPool) and first.pool is None:
        pool = second.pool
        if pool.stride == pool.window and pool.padding in ("valid", (0, 0)):
            return replace(first, pool=pool)
    return None
