"""Layers made of layers."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jnn import trees
from jnn.layers.activation import activation_named
from jnn.layers.base import (
    Layer,
    Shape,
    ShapeError,
    Training,
    as_float,
    forward,
    key_of,
    positive,
    scope,
)
from jnn.layers.dense import Dense
from jnn.text import table
from jnn.trees import Params


@dataclass(frozen=True, init=False, repr=False)
class Sequential(Layer):
    """Apply layers in order. Their parameters are kept under their names.

    ``input_shape``, the shape of one example, lets the model print its shapes and `init` without
    being told one. ``names`` replaces the layers' own or default names.
    """

    layers: tuple[Layer, ...]
    names: tuple[str, ...]
    input_shape: Shape | None

    modal = True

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
        chosen = [layer.name for layer in layers] if names is None else names
        self.__dict__.update(
            layers=layers, name=name, names=_complete_names(layers, chosen), input_shape=input_shape
        )

    def forward(
        self, params: Params, x: Array, training: Training | None = None
    ) -> tuple[Array, Any]:
        """Return the last layer's output, and what each layer saved, by name."""
        if not isinstance(training, Training | None):
            raise TypeError("training mode is given as jnn.Training(key), not a bare key or flag")
        x, saved = as_float(x), {}
        for name, layer in self.items():
            with scope(name):
                mode = training.of_layer(name) if training and layer.modal else None
                x, saved[name] = forward(layer, params.get(name, {}), x, mode)
        return x, saved

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        """The chain rule: each layer's dx is the dy of the layer before it."""
        dparams = {}
        for name, layer in reversed(self.items()):
            with scope(name):
                dparams[name], dy = layer.backward(params.get(name, {}), saved[name], dy)
        return {name: dparams[name] for name in self.names if dparams[name] or name in params}, dy

    def init(self, key: Array, shape: Shape | None = None, given: Params | None = None) -> Params:
        """Return new parameters, except for those in ``given``, which are checked and kept."""
        shape = self.input_shape if shape is None else tuple(shape)
        if shape is None:
            raise ValueError("init needs the shape of one example, such as (28, 28, 1)")
        if self.input_shape not in (None, shape):
            raise ShapeError(f"the model takes examples of shape {self.input_shape}, got {shape}")
        params = {}
        for name, layer in self.items():
            with scope(name):
                own = layer.init(key_of(key, name), shape)
                shape = output_shape(layer, own, shape)
            if own:
                params[name] = own
        if given is None:
            return params
        trees.check_like(given, params, partial=True)
        return trees.merge(params, trees.unflatten(_float_leaves(given)))

    def running(self, params: Params, saved: Any) -> Params:
        each = {n: layer.running(params.get(n, {}), saved[n]) for n, layer in self.items()}
        return {name: statistics for name, statistics in each.items() if statistics}

    def items(self) -> list[tuple[str, Layer]]:
        return list(zip(self.names, self.layers, strict=True))

    def with_layers(self, named: Sequence[tuple[str | None, Layer]]) -> Self:
        """Return a container like this one, around other layers."""
        layers, names = [layer for _, layer in named], [name for name, _ in named]
        return type(self)(*layers, names=names, name=self.name, input_shape=self.input_shape)

    def grow(self, *layers: Layer, before: str | None = None) -> Self:
        """Add layers at the end, or before the one named. The old layers keep their names.

        ``grown.init(key, shape, given=params)`` then keeps the trained weights.
        """
        if before is not None and before not in self.names:
            raise ValueError(f"no layer is named {before!r}; there are {', '.join(self.names)}")
        old, at = self.items(), len(self.names) if before is None else self.names.index(before)
        return self.with_layers([*old[:at], *((layer.name, layer) for layer in layers), *old[at:]])

    def map(self, change: Callable[[str, Layer], Layer], path: str = "") -> Self:
        return self.with_layers([(n, x.map(change, trees.join(path, n))) for n, x in self.items()])

    def walk(self, path: str = "") -> Iterator[tuple[str, Layer]]:
        for name, layer in self.items():
            yield from layer.walk(trees.join(path, name))

    def summary(self, shape: Shape | None = None) -> str:
        """Return a table of the layers; with shapes and counts if the input's shape is known."""
        shape = shape or self.input_shape
        if shape is None:
            return table(["layer", "settings"], [(p, repr(layer)) for p, layer in self.walk()])
        rows = [
            (site.path, repr(site.layer), str(site.output), _count(site.params))
            for site in sites(self, tuple(shape))
        ]
        total = ("total", "", "", sum(row[3] for row in rows))
        first = ("input", "", str(tuple(shape)), "")
        return table(["layer", "settings", "output", "parameters"], [first, *rows, total])

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(repr(layer) for layer in self.layers)})"


class Residual(Sequential):
    """y = x + f(x), where f is the layers in order."""

    def forward(
        self, params: Params, x: Array, training: Training | None = None
    ) -> tuple[Array, Any]:
        y, saved = super().forward(params, x, training)
        check_addable(x.shape, y.shape)
        return x + y, saved

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        """dx = dy + the dx of f."""
        dparams, dx = super().backward(params, saved, dy)
        return dparams, dy + dx


def check_addable(before: Shape, after: Shape) -> None:
    if before != after:
        raise ShapeError(
            f"the layers turn shape {before} into {after}, so the two cannot be added. "
            'Keep the number of features, and use padding="same"'
        )


def mlp(
    sizes: Sequence[int], activation: str = "sigmoid", output: str | None = "same"
) -> Sequential:
    """Build dense layers from ``sizes``, the first of which is the input's.

    The activation follows every layer. ``output`` names another for the last, or None for logits.

    >>> mlp([2, 3, 1], "tanh", output=None).names
    ('dense1', 'tanh1', 'dense2')
    """
    if len(sizes) < 2:
        raise ValueError(f"mlp needs an input size and at least one more, got {list(sizes)}")
    layers = [layer for n in sizes[1:] for layer in (Dense(n), activation_named(activation))]
    if output != "same":
        layers[-1:] = [] if output is None else [activation_named(output)]
    return Sequential(*layers, input_shape=sizes[:1])


@dataclass(frozen=True)
class Site:
    """A layer in its place in a model: the shapes of its parameters and of one example there."""

    path: str
    layer: Layer
    params: Params
    input: Shape
    output: Shape


@functools.lru_cache(maxsize=1024)
def sites(model: Layer, shape: Shape, path: str = "") -> tuple[Site, ...]:
    """List the non-container layers with their shapes, computing nothing."""
    if not isinstance(model, Sequential):
        params = jax.eval_shape(lambda: model.init(jax.random.key(0), shape))
        return (Site(path, model, params, shape, output_shape(model, params, shape)),)
    found: tuple[Site, ...] = ()
    for name, layer in model.items():
        with scope(name):
            found += sites(layer, found[-1].output if found else shape, trees.join(path, name))
    return found


def parameter_shapes(model: Layer, shape: Shape) -> Params:
    """Return what ``model.init`` would, with shapes in place of arrays."""
    return trees.assemble((site.path, site.params) for site in sites(model, shape))


def output_shape(layer: Layer, params: Params, shape: Shape) -> Shape:
    dtype = next((leaf.dtype for leaf in jax.tree.leaves(params)), jnp.float32)
    example = jax.ShapeDtypeStruct(shape, dtype)
    return jax.eval_shape(lambda params, x: layer.forward(params, x)[0], params, example).shape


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


def _float_leaves(params: Params) -> Params:
    return {path: as_float(leaf) for path, leaf in trees.flatten(params).items()}


def _count(params: Params) -> int:
    flat = trees.flatten(params)
    return sum(math.prod(leaf.shape) for p, leaf in flat.items() if not trees.is_statistic(p))
