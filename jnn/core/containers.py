"""Layers made of layers: in a row, around a shortcut, and side by side."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp

from jnn.core import trees
from jnn.core.arrays import Shape, Value, add_gradients, as_value, has_gradient, zero_gradient
from jnn.core.errors import ShapeError, scope
from jnn.core.layer import Layer, Training, backward, changed
from jnn.core.named import NamedLayers
from jnn.core.padding import gradient_for, is_padded, padded_like, values_of
from jnn.core.tied import lend, repay
from jnn.core.trees import Params

Mode = Training | None


class Sequential(NamedLayers):
    """Apply layers in order."""

    reads_lengths = True
    left_out: tuple[str, ...] = ()  # of a slice: layers whose parameters it may be given in vain

    def forward(self, params: Params, x: Value, training: Mode = None) -> tuple[Value, Any]:
        """Return the last layer's output, and what each layer saved, by name."""
        x, saved = as_value(x), {}
        for name in self.names:
            x, saved[name] = self.forward_child(name, params, x, training)
        return x, saved

    def backward(self, params: Params, saved: Any, dy: Value) -> tuple[Params, Value]:
        """The chain rule: each layer's dx is the dy of the layer before it."""
        lent, dparams = lend(self.tied, params), {}
        for name, layer in reversed(self.items()):
            if has_gradient(dy):
                with scope(name):
                    dparams[name], dy = backward(layer, lent.get(name, {}), saved[name], dy)
        unreached = (params.keys() & {*self.names, *self.left_out}) - dparams.keys()
        dparams = {name: d for name, d in dparams.items() if d or name in params}
        zeros = trees.zeros_like({name: params[name] for name in unreached})
        return repay(self.tied, dparams | zeros), dy if has_gradient(dy) else None

    def __getitem__(self, which: int | str | slice) -> Any:
        """A layer, by its place or name; or a slice, which takes the whole model's parameters."""
        if not isinstance(which, slice):
            return self.children()[which] if isinstance(which, str) else self.layers[which]
        kept = dict(self.items()[which])
        shape = self.input_shape if tuple(kept)[:1] == self.names[:1] else None
        part = Sequential(*kept.values(), names=list(kept), input_shape=shape)
        for tie in {*self.tied} - {*part.tied}:
            if tie.borrower.partition("/")[0] in kept:
                raise ValueError(f"{tie.borrower} is tied to {tie.owner}, which the slice lacks")
        return changed(part, left_out=(*self.left_out, *(n for n in self.names if n not in kept)))

    def grow(self, *layers: Layer, before: str | None = None) -> Self:
        """Add layers at the end, or before the one named. The old layers keep their names.

        ``grown.init(key, shape, given=params)`` then keeps the trained weights.
        """
        if before is not None and before not in self.names:
            raise ValueError(f"no layer is named {before!r}; there are {', '.join(self.names)}")
        old, at = self.items(), len(self.names) if before is None else self.names.index(before)
        grown = self.with_layers([*old[:at], *((x.name, x) for x in layers), *old[at:]])
        vars(grown).pop("left_out", None)  # a new layer may have taken such a name
        return grown


class Residual(Sequential):
    """y = f(x) + shortcut(x), where f is the layers in order. The default shortcut is x itself."""

    shortcut: Layer | None = None

    def __init__(self, *layers: Layer, shortcut: Layer | None = None, **options: Any) -> None:
        if not isinstance(shortcut, Layer | None):
            raise TypeError(f"the shortcut must be a layer, got {shortcut!r}")
        vars(self)["shortcut"] = shortcut
        super().__init__(*layers, **options)
        if shortcut and "shortcut" in self.names:
            raise ValueError("cannot name a layer 'shortcut' in a Residual that has one")

    def forward(self, params: Params, x: Value, training: Mode = None) -> tuple[Value, Any]:
        x = as_value(x)
        y, saved = super().forward(params, x, training)
        if self.shortcut:
            x, saved["shortcut"] = self.forward_child("shortcut", params, x, training)
        check_addable(values_of(x).shape, values_of(y).shape)
        return padded_like(y, values_of(x) + values_of(y)), saved

    def backward(self, params: Params, saved: Any, dy: Value) -> tuple[Params, Value]:
        """Both paths get dy, and their dx add up."""
        dparams, dx = super().backward(params, saved, dy)
        if self.shortcut:
            part, dy = self.backward_child("shortcut", params, saved["shortcut"], dy)
            dparams = trees.add(dparams, part)
        return dparams, add_gradients(dy, dx)

    def children(self) -> dict[str, Layer]:
        return super().children() | ({"shortcut": self.shortcut} if self.shortcut else {})

    def with_children(self, children: dict[str, Layer]) -> Self:
        layers = dict(children)
        shortcut = self.shortcut and layers.pop("shortcut")
        return changed(super().with_children(layers), shortcut=shortcut)


class Parallel(NamedLayers):
    """Give x to each branch, and merge their outputs.

    ``merge`` is "concat" (on the last axis), "add", "multiply", or None for a tuple.
    """

    merge: str | None

    def __init__(self, *branches: Layer, merge: str | None = "concat", **options: Any) -> None:
        if merge not in ("concat", "add", "multiply", None):
            raise ValueError(f'merge must be "concat", "add", "multiply" or None, got {merge!r}')
        if not branches:
            raise ValueError("Parallel needs at least one branch")
        vars(self)["merge"] = merge
        super().__init__(*branches, **options)

    def forward(self, params: Params, x: Value, training: Mode = None) -> tuple[Value, Any]:
        each = [self.forward_child(name, params, as_value(x), training) for name in self.names]
        ys, saved = zip(*each, strict=True)
        return merge_forward(ys, self.merge), (ys, saved)

    def backward(self, params: Params, saved: Any, dy: Value) -> tuple[Params, Value]:
        """Each branch gets its share of dy, and their dx add up."""
        (ys, saved), dparams, dx = saved, Params(), None
        for name, own, share in zip(
            self.names, saved, merge_backward(ys, dy, self.merge), strict=True
        ):
            part, dbranch = self.backward_child(name, params, own, share)
            dparams, dx = trees.add(dparams, part), add_gradients(dx, dbranch)
        return dparams, dx


def merge_forward(ys: tuple[Value, ...], merge: str | None) -> Value:
    if merge is None:
        return ys
    if any(map(is_padded, ys)):
        return padded_like(ys[0], merge_forward(tuple(map(values_of, ys)), merge))
    if len({y.shape[:-1] if merge == "concat" else y.shape for y in ys}) > 1:
        raise ShapeError(f"cannot {merge} branches of shapes {', '.join(str(y.shape) for y in ys)}")
    if merge == "concat":
        return jnp.concatenate(ys, -1)
    return functools.reduce(jnp.add if merge == "add" else jnp.multiply, ys)


def merge_backward(ys: tuple[Value, ...], dy: Value, merge: str | None) -> list[Value]:
    """A branch gets its own columns of dy; or dy; or dy times the other branches."""
    if merge and any(map(is_padded, ys)):
        shares = merge_backward(tuple(map(values_of, ys)), values_of(dy), merge)
        return list(map(gradient_for, ys, shares))
    if merge == "concat":
        return jnp.split(dy, list(itertools.accumulate(y.shape[-1] for y in ys[:-1])), -1)
    if merge == "multiply":
        return [functools.reduce(jnp.multiply, ys[:i] + ys[i + 1 :], dy) for i in range(len(ys))]
    return [dy] * len(ys) if merge == "add" else list(dy)


@dataclass(frozen=True)
class Select(Layer):
    """y = x[key], of a dict or a tuple of inputs."""

    key: str | int

    reads_lengths = True

    def forward(self, params: Params, x: Value) -> tuple[Value, Value]:
        if not isinstance(x, dict | tuple):
            raise ShapeError("expected a dict or a tuple of inputs, got a single array")
        if self.key not in (x if isinstance(x, dict) else range(-len(x), len(x))):
            raise ShapeError(
                f"no input {self.key!r} among {list(x) if isinstance(x, dict) else len(x)}"
            )
        return x[self.key], x  # type: ignore[index]

    def backward(self, params: Params, x: Value, dy: Value) -> tuple[Params, Value]:
        """The chosen input gets dy, and the others nothing."""
        dx = zero_gradient(x if isinstance(x, dict) else list(x))
        dx[self.key] = dy
        return {}, dx if isinstance(x, dict) else tuple(dx)


def check_addable(before: Shape, after: Shape) -> None:
    if before != after:
        raise ShapeError(
            f"the layers turn shape {before} into {after}, so the two cannot be added. "
            'Keep the number of features and use padding="same", or give a shortcut='
        )
