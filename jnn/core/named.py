"""What jnn's containers share: a list of layers, each with a name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from jax import Array

from jnn.core import trees
from jnn.core.arrays import Shape, Value
from jnn.core.checks import as_floats, check_like, own_params
from jnn.core.errors import positive
from jnn.core.layer import Layer, Training, changed
from jnn.core.shapes import declared_or
from jnn.core.summary import summary
from jnn.core.tied import Tie, bound, lend, repay
from jnn.core.trees import Params


@dataclass(frozen=True, init=False, repr=False)
class NamedLayers(Layer):
    """Layers whose parameters are kept under their names.

    ``input_shape``, the shape of one example, lets the model print its shapes and `init` without
    being told one. ``names`` replaces the layers' own or default names.
    """

    layers: tuple[Layer, ...]
    names: tuple[str, ...]
    input_shape: Shape | None
    tied: tuple[Tie, ...]

    def __init__(
        self,
        *layers: Layer,
        name: str | None = None,
        names: Sequence[str | None] | None = None,
        input_shape: Sequence[int] | None = None,
    ) -> None:
        for layer in layers:
            if not isinstance(layer, Layer):
                raise TypeError(
                    f"{type(self).__name__} takes layers one by one, such as jnn.ReLU(); "
                    f"got {layer!r}"
                )
        if input_shape is not None:
            input_shape = tuple(positive(n, "each size in input_shape") for n in input_shape)
        names = _complete_names(layers, [x.name for x in layers] if names is None else names)
        vars(self).update(name=name, layers=layers, names=names, input_shape=input_shape, tied=())
        children, ties = bound(self)
        vars(self).update(vars(self.with_children(children)), tied=ties)

    def init(self, key: Array, shape: Any = None, given: Params | None = None) -> Params:
        """Return new parameters, except for those in ``given``, which are checked and kept."""
        params = self.init_children(key, declared_or(self, shape))
        check_like(own_params(self, given or {}), params, partial=True)
        return trees.merge(params, as_floats(own_params(self, given or {})))

    init.only_children = True  # type: ignore[attr-defined]

    def items(self) -> list[tuple[str, Layer]]:
        return list(zip(self.names, self.layers, strict=True))

    def children(self) -> dict[str, Layer]:
        return dict(self.items())

    def with_children(self, children: dict[str, Layer]) -> Self:
        return changed(self, layers=tuple(children.values()), names=tuple(children))

    def with_layers(self, named: Sequence[tuple[str | None, Layer]]) -> Self:
        """Return a container like this one around other layers, named and tied anew."""
        twin, names, layers = changed(self), [n for n, _ in named], [x for _, x in named]
        NamedLayers.__init__(
            twin, *layers, name=self.name, names=names, input_shape=self.input_shape
        )
        return twin

    def forward_child(
        self, name: str, params: Params, x: Value, training: Training | None
    ) -> tuple[Value, Any]:
        if not isinstance(training, Training | None):
            raise TypeError("training mode is given as jnn.Training(key), not a bare key or flag")
        return super().forward_child(name, lend(self.tied, params), x, training)

    def backward_child(
        self, name: str, params: Params, saved: Any, dy: Value
    ) -> tuple[Params, Value]:
        dparams, dx = super().backward_child(name, lend(self.tied, params), saved, dy)
        return repay(self.tied, dparams), dx

    def summary(self, shape: Any = None) -> str:
        """Return a table of the layers; with shapes and counts if the input's shape is known."""
        return summary(self, shape or self.input_shape)

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        settings = [f"{k}={v!r}" for k in ("shortcut", "merge") if (v := getattr(self, k, None))]
        return f"{type(self).__name__}({', '.join([*map(repr, self.layers), *settings])})"


def _complete_names(layers: Sequence[Layer], chosen: Sequence[str | None]) -> tuple[str, ...]:
    """Call each unnamed layer by its kind and the lowest count that is free."""
    taken: set[str] = set()
    for name in (name for name in chosen if name is not None):
        if not re.fullmatch(r"\w[\w.-]*", name) or name == trees.RUNNING or name in taken:
            raise ValueError(
                f"cannot name a layer {name!r}: a name is letters, digits, '_', '.' and '-', "
                f"is used once, and is not {trees.RUNNING!r}"
            )
        taken.add(name)
    names = []
    for layer, own in zip(layers, chosen, strict=True):
        free = (f"{layer.kind}{n}" for n in range(1, len(layers) + 1))
        names.append(own or next(name for name in free if name not in taken))
        taken.add(names[-1])
    return tuple(names)
