"""Sequences on the kernels for images: (..., T, C) is (..., T, 1, C), in the same memory."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jnn.backends.plain import SKIP
from jnn.core.layer import Layer, Training, changed, forward
from jnn.core.trees import Params


@dataclass(frozen=True)
class OnColumn(Layer):
    """A fused layer for sequences, which runs as its twin for images that are one pixel wide."""

    fused: Any

    linear, modal = (
        property(lambda self: self.fused.linear),
        property(lambda self: self.fused.modal),
    )
    kind = property(lambda self: self.fused.kind)
    stepwise = property(lambda self: self.fused.stepwise)
    lengths_after = property(lambda self: self.fused.lengths_after)
    mixes_rows = property(lambda self: self.fused.mixes_rows)

    def __getattr__(self, name: str) -> Any:
        if name in ("fused", "unfused", "example_grads", "input_gram") or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.fused, name)

    def children(self) -> dict[str, Layer]:
        return {}

    def forward(
        self, params: Params, x: Array, training: Training | None = None
    ) -> tuple[Array, Any]:
        y, saved = forward(self.twin, _each_array(as_column, params), as_column(x), training)
        return y.squeeze(-2), saved

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        dparams, dx = self.twin.backward(_each_array(as_column, params), saved, as_column(dy))
        return _each_array(lambda a, axis: a.squeeze(axis), dparams), dx.squeeze(-2)

    def running(self, params: Params, saved: Any) -> Params:
        return self.twin.running(params, saved)

    @property
    def factors(self) -> Any:
        own = self.twin.factors
        return own and (lambda saved, dy: own(saved, as_column(dy)))

    @property
    def twin(self) -> Any:
        def widen(layer: Any) -> Any:
            added = {"kernel": 1, "window": 1, "stride": 1, "dilation": 1, "padding": 0}
            own = {k: v for k, v in vars(layer).items() if k in added and isinstance(v, tuple)}
            return changed(layer, **{name: (*value, added[name]) for name, value in own.items()})

        layer, tail = self.fused.layer, self.fused.tail
        tail = tail._replace(pool=tail.pool and widen(tail.pool))
        return changed(self.fused, layer=layer and widen(layer), tail=tail)


def as_column(array: Array, axis: int = -2) -> Array:
    return jnp.expand_dims(array, axis)


def _each_array(change: Any, params: Params) -> Params:
    axes = {"weight": 1, SKIP: -2}
    return params | {name: change(params[name], axes[name]) for name in axes.keys() & params.keys()}
