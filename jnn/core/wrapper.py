"""A layer that stands in for another."""

from dataclasses import dataclass
from typing import Any, Self

from jax import Array

from jnn.core.arrays import Shape, Value
from jnn.core.layer import Layer, Training, changed, forward
from jnn.core.trees import Params


@dataclass(frozen=True)
class Wrapper(Layer):
    """Does what ``layer`` does, under the same path. A subclass changes one thing about it."""

    layer: Layer

    modal = property(lambda self: self.layer.modal)
    linear = property(lambda self: self.layer.linear)
    factors = property(lambda self: self.layer.factors)
    kind = property(lambda self: self.layer.kind)
    mixes_rows = property(lambda self: self.layer.mixes_rows)
    stepwise = property(lambda self: self.layer.stepwise)
    reads_lengths = property(lambda self: self.layer.reads_lengths)
    lengths_after = property(lambda self: self.layer.lengths_after)

    def __post_init__(self) -> None:
        vars(self)["name"] = self.name or self.layer.name

    def __getattr__(self, name: str) -> Any:
        """A container may read its child's settings."""
        if name.startswith("_") or name == "layer":
            raise AttributeError(name)
        return getattr(self.layer, name)

    def init(self, key: Array, shape: Shape) -> Params:
        return self.layer.init(key, shape)

    def forward(
        self, params: Params, x: Value, training: Training | None = None
    ) -> tuple[Value, Any]:
        return forward(self.layer, params, x, training)

    def backward(self, params: Params, saved: Any, dy: Value) -> tuple[Params, Value]:
        return self.layer.backward(params, saved, dy)

    def running(self, params: Params, saved: Any) -> Params:
        return self.layer.running(params, saved)

    def children(self) -> dict[str, Layer]:
        return self.layer.children()

    def with_children(self, children: dict[str, Layer]) -> Self:
        return changed(self, layer=self.layer.with_children(children))


def unwrapped(layer: Layer) -> Layer:
    return unwrapped(layer.layer) if isinstance(layer, Wrapper) else layer
