"""Which fused layer stands in for which plain ones.

Only jnn's own classes are replaced: a subclass may have changed the mathematics.
"""

import itertools
import math
from dataclasses import replace
from typing import Any

import jax

from jnn.backends.columns import OnColumn
from jnn.backends.fused import (
    Fused,
    FusedConv,
    FusedDense,
    FusedMean,
    FusedNorm,
    FusedResidual,
    FusedTranspose,
    FusedTransposedDense,
)
from jnn.backends.gpu import with_vendors_attention
from jnn.backends.joined import JoinedConv, JoinedNorm
from jnn.backends.plain import MOST_POSITIONS, Tail
from jnn.backends.sequences import FusedAttention, FusedLayerNorm, FusedRecurrent
from jnn.core.arrays import Value, is_float
from jnn.core.containers import Residual, Sequential
from jnn.core.layer import Layer, changed
from jnn.core.reuse import is_ours
from jnn.core.subclasses import computes_as
from jnn.core.trees import Params
from jnn.core.wrapper import Wrapper, unwrapped
from jnn.layers.activation import ReLU
from jnn.layers.attention import Attention
from jnn.layers.conv import Conv, ConvTranspose
from jnn.layers.dense import Dense, TransposedDense
from jnn.layers.norm import BatchNorm, LayerNorm
from jnn.layers.pool import AvgPool, GlobalAvgPool, MaxPool
from jnn.layers.recurrent import GRU, LSTM
from jnn.layers.window import sizes


def accelerated(
    model: Layer, exact_ties: bool = False, forward_only: bool = False, apart: bool = False
) -> Layer:
    """Return a model that computes the same from the same parameters, on the device's kernels.

    With ``exact_ties`` a convolution gives equal bits for equal windows, which may be slower.
    With ``forward_only`` the work that only a backward pass needs is left out.
    With ``apart`` no layer takes on another's work, so each has its own output and dy.
    """
    if not on_cpu():
        return model.map(lambda path, layer: with_vendors_attention(layer))
    layers = [unwrapped(layer) for _, layer in model.walk()]
    exact_ties |= any(isinstance(layer, MaxPool) and layer.ties == "all" for layer in layers)
    has_conv, empty = any(type(layer) is Conv for layer in layers), Tail(forward_only=forward_only)

    def fused(path: str, layer: Any) -> Layer:
        if computes_as(layer, Wrapper):
            return changed(layer, layer=fused(path, layer.layer))
        if type(layer) is Conv:
            return FusedConv(layer, empty, exact_ties=exact_ties)
        if type(layer) is ConvTranspose:
            return FusedTranspose(layer, empty)
        if type(layer) is Attention:
            return changed(FusedAttention(layer.heads), **vars(layer))
        if type(layer) in (LSTM, GRU):
            cell = layer.cell._replace(saves=0) if forward_only else layer.cell
            return changed(FusedRecurrent.__new__(FusedRecurrent), **vars(layer), cell=cell)
        if type(layer) is TransposedDense:
            return FusedTransposedDense()
        if computes_as(layer, Dense) and is_ours(type(layer)):
            return FusedDense(layer, empty, after_conv=has_conv)
        if type(layer) is GlobalAvgPool:
            return FusedMean(layer.axes)
        if type(layer) is LayerNorm:
            return FusedLayerNorm(layer.epsilon)
        if type(layer) is BatchNorm:
            return FusedNorm(layer, empty)
        if type(layer) is MaxPool or (
            type(layer) is AvgPool and layer.padding in ("valid", (0,), (0, 0))
        ):
            window = sizes(layer.window, "window")
            fits = len(window) <= 2 and math.prod(window) <= MOST_POSITIONS
            return Fused(tail=empty._replace(pool=layer)) if fits else layer
        is_chain = computes_as(layer, Sequential, Residual) and not apart
        return _with_tails(layer, empty) if is_chain else layer

    return model.map(fused).map(lambda path, layer: _on_columns(layer))


def _on_columns(layer: Any) -> Layer:
    if computes_as(layer, Wrapper):
        return changed(layer, layer=_on_columns(layer.layer))
    is_fused = isinstance(layer, Fused)
    return OnColumn(layer) if is_fused and 1 in map(_rank, layer.parts) else layer


def _rank(layer: Any) -> int | None:
    """Of a layer's window, if it has one."""
    window = getattr(layer, "kernel", None) or getattr(layer, "window", None)
    return window and len(window)


def for_whole_backward(model: Layer, params: Params, x: Value) -> Layer:
    """`accelerated`, where every gradient is wanted and nothing looks between the layers."""
    floats = [a.dtype for a in jax.tree.leaves((params, x)) if is_float(a)]
    if len(set(floats)) > 1 or any(dtype.itemsize < 4 for dtype in floats):
        return accelerated(model)
    return accelerated(model).map(lambda path, layer: _with_neighbours(layer))


def _with_neighbours(layer: Any) -> Layer:
    if type(layer) is FusedConv and _rank(layer.layer) == 2:
        return JoinedConv(**vars(layer))
    if not computes_as(layer, Sequential, Residual, FusedResidual):
        return layer
    layers = list(layer.layers)
    for i, (conv, norm) in enumerate(itertools.pairwise(layer.layers)):
        if type(conv) is JoinedConv and conv.tail == Tail() and type(norm) is FusedNorm:
            layers[i : i + 2] = replace(conv, normed=True), JoinedNorm(**vars(norm))
            if i and type(layers[i - 1]) is JoinedNorm and layers[i - 1].tail == Tail(relu=True):
                layers[i - 1] = replace(layers[i - 1], hands_on=True)
    return changed(layer, layers=tuple(layers))


def on_cpu() -> bool:
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def _with_tails(chain: Any, empty: Tail) -> Layer:
    """Join each layer of a `Sequential` or `Residual` to those after it that fit in its tail."""
    named: dict[str, Any] = {}
    last = ""
    for name, layer in chain.items():
        if last and (joined := _joined(named[last], layer)):
            named[last] = joined
        else:
            named[last := name] = layer
    end = named.get(last)
    if isinstance(chain, Residual) and isinstance(end, FusedConv | FusedNorm) and end.tail == empty:
        named[last] = replace(end, adds=True)
        chain = changed(FusedResidual(), **vars(chain))
    return changed(chain, layers=tuple(named.values()), names=tuple(named))


def _joined(first: Layer, second: Layer) -> Layer | None:
    """The first layer with the second in its tail, if it can go there."""
    if type(first) is FusedResidual:
        joined = _joined(first.layers[-1], second)
        return joined and first.with_children(first.children() | {first.names[-1]: joined})
    if type(first) is ReLU and type(second) is Fused:
        return replace(second, tail=second.tail._replace(relu=True))
    if not isinstance(first, Fused):
        return None
    # A ReLU commutes with a max-pool, so it may follow one. It does not with a mean.
    if type(second) is ReLU and not isinstance(first.tail.pool, AvgPool):
        return replace(first, tail=first.tail._replace(relu=True))
    takes_pool = first.tail.pool is None and isinstance(first, FusedConv | FusedNorm)
    if (
        type(second) is Fused
        and takes_pool
        and _rank(first.layer) in (None, _rank(second.tail.pool))
    ):
        return replace(first, tail=first.tail._replace(pool=second.tail.pool))
    return None
