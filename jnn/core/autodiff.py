"""The gradient of a user's layer or loss that brings none. Nothing of jnn's own comes here."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from jnn.core import layer as layers
from jnn.core.arrays import Value, gradient_like, is_float
from jnn.core.functions import remember
from jnn.core.layer import Layer, Training, forward
from jnn.core.trees import Params
from jnn.core.wrapper import Wrapper


@dataclass(frozen=True)
class Lambda(Layer):
    """y = function(x), differentiated by autodiff."""

    function: Callable[[Value], Value]

    reads_lengths = True

    def __post_init__(self) -> None:
        remember(self.function, "Lambda")

    def forward(self, params: Params, x: Value) -> tuple[Value, None]:
        return self.function(x), None


def uses_autodiff(layer: Layer) -> bool:
    if isinstance(layer, Wrapper) and type(layer).backward is Wrapper.backward:
        return uses_autodiff(layer.layer)
    return type(layer).backward is Layer.backward


def backward(layer: Layer, params: Params, saved: Any, dy: Value) -> tuple[Params, Value]:
    """Run the forward again under autodiff. A container's children keep their own backward."""
    children = {name: _HandCoded(child) for name, child in layer.children().items()}
    again = layer.with_children(dict(children))
    return pull_back(
        lambda *both: again.forward(*both, *saved["mode"])[0], (params, saved["x"]), dy
    )


def pull_back(function: Callable[..., Value], arguments: tuple[Any, ...], dy: Value) -> Any:
    """The gradients of a function's arguments, given that of its result."""
    y, back = jax.vjp(function, *arguments)
    dy = gradient_like(dy, y)
    nothing = functools.partial(np.zeros, dtype=jax.dtypes.float0)  # JAX's gradient of an integer
    dy = jax.tree.map(lambda a, da: da if is_float(a) else nothing(a.shape), y, dy)
    return gradient_like(back(dy), arguments)


def keeping_constants(saved: Any) -> Any:
    """A function that returns ``saved``, and that JAX can carry: only its arrays are traced."""
    leaves, structure = jax.tree.flatten(saved)
    constants = [None if isinstance(leaf, Array) else leaf for leaf in leaves]

    def restore(*arrays: Any) -> Any:
        return jax.tree.unflatten(
            structure, [a if c is None else c for a, c in zip(arrays, constants, strict=True)]
        )

    return jax.tree_util.Partial(restore, *(a if isinstance(a, Array) else None for a in leaves))


class _HandCoded(Wrapper):
    """Shows autodiff the layer's own backward."""

    def forward(
        self, params: Params, x: Value, training: Training | None = None
    ) -> tuple[Value, None]:
        return self.apply(params, x, training), None

    def apply(self, params: Params, x: Value, training: Training | None = None) -> Value:  # type: ignore[override]
        def there(params: Params, x: Value, training: Training | None) -> tuple[Value, Any]:
            y, saved = forward(self.layer, params, x, training)
            return y, (params, x, y, keeping_constants(saved))

        def back(kept: Any, dy: Value) -> tuple[Params, Value, None]:
            params, x, y, saved = kept
            dparams, dx = layers.backward(self.layer, params, saved(), gradient_like(dy, y))
            return gradient_like(dparams, params), gradient_like(dx, x), None

        function = jax.custom_vjp(lambda *arguments: there(*arguments)[0])
        function.defvjp(there, back)
        return function(params, x, training)
