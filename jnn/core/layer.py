"""What a layer is."""

import copy
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import jax
from jax import Array

from jnn.core import trees
from jnn.core.arrays import Shape, Value, as_value, has_gradient, is_float
from jnn.core.errors import ShapeError, scope
from jnn.core.padding import blanked, gradient_for, is_padded, padded_like
from jnn.core.subclasses import adopt
from jnn.core.trees import Params


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Training:
    """Training mode: pass ``Training(key)`` to switch on dropout and batch statistics."""

    key: Array

    def of_child(self, name: str) -> "Training":
        """A child's key follows from its name and, if it runs again, from how often it has run."""
        calls = vars(self).get("calls", {})  # kept while a user's container runs
        calls[name] = calls.get(name, 0) + 1
        return Training(key_of(self.key, name if calls[name] == 1 else f"{name}/{calls[name]}"))


@dataclass(frozen=True, eq=False)
class Layer:
    """An immutable description of a layer. Its arrays are in its parameters.

    A subclass is a frozen dataclass with `forward`, `backward` and, if it has parameters, `init`.
    One that holds other layers in its fields is a container, and those are its `children`.
    """

    name: str | None = field(default=None, kw_only=True, repr=False)

    modal: ClassVar[bool] = False
    """Whether `forward` takes a third argument. It is set if that is called ``training``."""
    linear: ClassVar[bool] = False
    """Whether `backward` reads ``params["weight"]`` only to compute dx. Rules act on these."""
    factors: ClassVar[Any] = None
    """A layer with a weight, and perhaps a bias, may have the method ``factors(saved, dy)``.

    It gives inputs (N, T, C) and cotangents (N, T, F), where dW = Σ inputsᵀ cotangents and
    db = Σ cotangents. T counts the pixels, tokens or time steps at which the weight is used.
    """
    stepwise: ClassVar[bool] = False
    """Whether zeros after the end of a sequence change none of the outputs before it."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        adopt(cls, Layer)

    def init(self, key: Array, shape: Shape) -> Params:
        """Return new parameters, given the shape of one example."""
        return self.init_children(key, shape) if self.children() else {}

    def forward(self, params: Params, x: Value) -> tuple[Value, Any]:
        """Return the output, and whatever `backward` needs."""
        raise NotImplementedError(f"{type(self).__name__} has no forward(params, x)")

    def backward(self, params: Params, saved: Any, dy: Value, /) -> tuple[Params, Value]:
        """Return the gradients of the parameters and of the input. By default, autodiff's."""
        from jnn.core import autodiff

        return autodiff.backward(self, params, saved, dy)

    def running(self, params: Params, saved: Any) -> Params:
        """Return this layer's own statistics after the batch that gave ``saved``."""
        return {}

    def apply(
        self, params: Params, x: Value, training: Training | None = None, *, running: bool = False
    ) -> Any:
        """Return the output. `jax.grad` of this runs the hand-coded backward.

        With ``running``, return the output and the new running statistics; see `jnn.merge`.
        """
        from jnn.backprop.apply import apply

        results = apply(self, params, as_value(x), training)
        return results if running else results[0]

    @property
    def kind(self) -> str:
        """The stem of this layer's default name."""
        return type(self).__name__.lower()

    @property
    def mixes_rows(self) -> bool:
        """Whether, in training, one row's output depends on the other rows."""
        return any(child.mixes_rows for child in self.children().values())

    @property
    def reads_lengths(self) -> bool:
        """Whether `forward` takes padded sequences as they are: see `jnn.pad`."""
        return bool(self.children())

    def lengths_after(self, lengths: Array, shape: Shape) -> Array:
        """The lengths that a `stepwise` layer makes of these, in values of ``shape``."""
        return lengths

    # Containers. Names, shapes, statistics, traces, rules and files all follow from the first two.

    def children(self) -> dict[str, "Layer"]:
        """The layers in this one's fields. Those in a tuple ``blocks`` are ``blocks1``, ..."""
        found = {}
        for name, value in vars(self).items():
            if isinstance(value, Layer):
                found[name] = value
            elif _holds_layers(value):
                found |= {f"{name}{i}": layer for i, layer in enumerate(value, 1)}
        return found

    def with_children(self, children: dict[str, "Layer"]) -> Self:
        """Return a copy around other children, of the same names."""
        fields: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Layer):
                fields[name] = children[name]
            elif _holds_layers(value):
                fields[name] = type(value)(children[f"{name}{i + 1}"] for i in range(len(value)))
        return changed(self, **fields)

    def init_children(self, key: Array, shape: Shape, own: Params | None = None) -> Params:
        """Return ``own``, and each child's parameters for the input that `forward` gives it."""
        from jnn.core.shapes import init_children

        return init_children(self, key, shape, own or {})

    def forward_child(
        self, name: str, params: Params, x: Value, training: Training | None
    ) -> tuple[Value, Any]:
        """Run a child on its part of this container's ``params``, with a key of its own."""
        child = self.children()[name]
        mode = training.of_child(name) if training and child.modal else None
        with scope(name):
            return forward(child, params.get(name, {}), x, mode)

    def backward_child(
        self, name: str, params: Params, saved: Any, dy: Value
    ) -> tuple[Params, Value]:
        """Return a child's part of this container's gradient, ``{name: ...}``, and its dx."""
        own = params.get(name, {})
        if has_gradient(dy):
            with scope(name):
                dparams, dx = backward(self.children()[name], own, saved, dy)
        else:
            dparams, dx = trees.zeros_like(own), None
        return {name: dparams} if dparams or name in params else {}, dx

    def walk(self, path: str = "", containers: bool = False) -> Iterator[tuple[str, "Layer"]]:
        """Yield the path and layer of each layer that has no children, or else of all, in order."""
        children = self.children()
        if containers or not children:
            yield path, self
        for name, child in children.items():
            yield from child.walk(trees.join(path, name), containers)

    def map(self, change: Callable[[str, "Layer"], "Layer"], path: str = "") -> "Layer":
        """Return the model with ``change(path, layer)`` for each layer, from the inside out."""
        new = {name: x.map(change, trees.join(path, name)) for name, x in self.children().items()}
        return change(path, self.with_children(new) if new else self)


class _Stepwise(NamedTuple):
    """What a layer saved, between the padded sequences that it got and gave."""

    x: Value
    saved: Any
    y: Value


def forward(layer: Layer, params: Params, x: Value, training: Training | None) -> tuple[Value, Any]:
    """Call any layer's forward: with the mode if it takes one, and with no padding in its sight."""
    mode = (training,) if layer.modal else ()
    if not is_padded(x) or (layer.reads_lengths and not layer.stepwise):
        return layer.forward(params, x, *mode)
    if not layer.stepwise:
        raise ShapeError(
            "padding would change what this layer computes. A window needs one axis, and numbers "
            'in place of "same" with a stride; a norm must be LayerNorm or RMSNorm; a layer of '
            "your own sets stepwise or reads_lengths"
        )
    values, saved = layer.forward(
        params, blanked(x) if is_float(x["values"]) else x["values"], *mode
    )
    y = {"values": values, "lengths": layer.lengths_after(x["lengths"], x["values"].shape)}
    return padded_like(y, blanked(y)), _Stepwise(x, saved, y)


def backward(layer: Layer, params: Params, saved: Any, dy: Value) -> tuple[Params, Value]:
    """Go back through `forward`."""
    if not isinstance(saved, _Stepwise):
        return layer.backward(params, saved, dy)
    dparams, dx = layer.backward(params, saved.saved, blanked(saved.y, dy["values"]))
    return dparams, None if dx is None else gradient_for(saved.x, blanked(saved.x, dx))


def key_of(key: Array, path: str) -> Array:
    """A layer's key follows from its name, not its place, so fusing or growing changes none."""
    return jax.random.fold_in(key, zlib.crc32(path.encode()) >> 1)


def changed(layer: Any, /, **fields: Any) -> Any:
    """Copy a layer with some fields changed, whatever arguments its class takes."""
    twin = copy.copy(layer)
    vars(twin).update(fields)
    return twin


def _holds_layers(value: Any) -> bool:
    is_sequence = type(value) in (tuple, list) and len(value) > 0
    return is_sequence and all(isinstance(item, Layer) for item in value)
