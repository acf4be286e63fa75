"""What every layer has in common."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, singledispatch
from numbers import Integral
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jnn.trees import Params, cast_like

Shape = tuple[int, ...]


class ShapeError(ValueError):
    """An input does not fit a layer. Containers put the layer's path before the message."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(f"{path}: {message}" if path else message)
        self.message, self.path = message, path


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Training:
    """Training mode: pass ``Training(key)`` to switch on dropout and batch statistics.

    The other fields are set by jnn when ``x`` is only a part of the batch.
    """

    key: Array
    first_row: Array | int = 0  # where this part starts in the whole batch
    real: Array | None = None  # (N,), false for rows that are padding
    axis: str | None = field(default=None, metadata={"static": True})  # of the other devices

    def of_layer(self, name: str) -> "Training":
        return replace(self, key=key_of(self.key, name))


@dataclass(frozen=True, eq=False)
class Layer:
    """An immutable description of a layer. It holds settings, never arrays.

    A subclass is a frozen dataclass with `forward`, `backward` and, if it has parameters, `init`.
    """

    name: str | None = field(default=None, kw_only=True, repr=False)

    modal: ClassVar[bool] = False
    """Whether `forward` takes a third argument, a `Training` or None."""
    mixes_rows: ClassVar[bool] = False
    """Whether, in training, one row's output depends on the other rows."""
    linear: ClassVar[bool] = False
    """Whether `backward` reads ``params["weight"]`` only to compute dx. Rules act on these."""

    def init(self, key: Array, shape: Shape) -> Params:
        """Return new parameters, given the shape of one example."""
        return {}

    def forward(self, params: Params, x: Array) -> tuple[Array, Any]:
        """Return the output, and whatever `backward` needs."""
        raise NotImplementedError(f"{type(self).__name__} has no forward(params, x)")

    def backward(self, params: Params, saved: Any, dy: Array, /) -> tuple[Params, Array]:
        """Return the gradients of the parameters and of the input."""
        raise NotImplementedError(f"{type(self).__name__} has no backward(params, saved, dy)")

    def running(self, params: Params, saved: Any) -> Params:
        """Return the running statistics after the batch that gave ``saved``; see `jnn.merge`."""
        return {}

    def apply(self, params: Params, x: Array, training: Training | None = None) -> Array:
        """Return the output. `jax.grad` of this runs the hand-coded backward."""
        return _compiled_apply(self, params, as_float(x), training)

    def map(self, change: Callable[[str, "Layer"], "Layer"], path: str = "") -> "Layer":
        """Return this model with ``change(path, layer)`` in place of each non-container layer."""
        return change(path, self)

    def walk(self, path: str = "") -> Iterator[tuple[str, "Layer"]]:
        """Yield the path and layer of each non-container layer, in order."""
        yield path, self

    @property
    def kind(self) -> str:
        """The stem of this layer's default name."""
        return type(self).__name__.lower()


@dataclass(frozen=True)
class Wrapper(Layer):
    """A layer that does what ``layer`` does, for subclasses that change one thing about it.

    It saves the layer's input and output, then what the layer saved.
    """

    layer: Layer

    def __post_init__(self) -> None:
        inner = self.layer
        self.__dict__.update(
            name=self.name or inner.name, modal=inner.modal, mixes_rows=inner.mixes_rows
        )

    def init(self, key: Array, shape: Shape) -> Params:
        return self.layer.init(key, shape)

    def forward(
        self, params: Params, x: Array, training: Training | None = None
    ) -> tuple[Array, Any]:
        y, saved = forward(self.layer, params, x, training)
        return y, (x, y, saved)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        return self.layer.backward(params, saved[-1], dy)

    def running(self, params: Params, saved: Any) -> Params:
        return self.layer.running(params, saved[-1])

    @property
    def kind(self) -> str:
        return self.layer.kind


def forward(layer: Layer, params: Params, x: Array, training: Training | None) -> tuple[Array, Any]:
    """Call any layer's forward, with the mode if it takes one."""
    mode = (training,) if layer.modal else ()
    return layer.forward(params, x, *mode)


@singledispatch
def accelerated(model: Any, exact_ties: bool = False, forward_only: bool = False) -> Layer:
    """Return a model that computes the same from the same parameters, on the device's kernels.

    With ``exact_ties`` a convolution gives equal bits for equal windows, which may be slower.
    With ``forward_only`` the work that only a backward pass needs is left out.
    `jnn.backends.fusion`, which imports the layers, registers the function that does so.
    """
    return model


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(model: Layer, params: Params, x: Array, training: Training | None) -> Array:
    return forward(model, params, x, training)[0]


def _apply_forward(
    model: Layer, params: Params, x: Array, training: Training | None
) -> tuple[Array, Any]:
    y, saved = forward(model, params, x, training)
    return y, (params, x, saved)


def _apply_backward(model: Layer, residuals: Any, dy: Array) -> tuple[Params, Array, None]:
    params, x, saved = residuals
    gradients = cast_like(model.backward(params, saved, dy), (params, x))
    dparams, dx = jax.tree.map(_varying_like, gradients, (params, x))
    return dparams, dx, None


def varying(x: Any) -> frozenset[str]:
    """Inside `jax.shard_map`, the axes along which x differs between the devices."""
    kind = jax.typeof(x).manual_axis_type
    return kind.varying if kind else frozenset()


def _varying_like(dx: Array, x: Array) -> Array:
    """Devices that share a value add up their gradients for it."""
    dx = lax.psum(dx, tuple(varying(dx) - varying(x)))
    return lax.pcast(dx, tuple(varying(x) - varying(dx)), to="varying")


_apply.defvjp(_apply_forward, _apply_backward)


@partial(jax.jit, static_argnums=0)
def _compiled_apply(model: Layer, params: Params, x: Array, training: Training | None) -> Array:
    return _apply(accelerated(model), params, x, training)


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Put a layer's name on its operations in profiles, and on its shape errors."""
    try:
        with jax.named_scope(name):
            yield
    except ShapeError as error:
        raise ShapeError(error.message, f"{name}/{error.path}".rstrip("/")) from None


def key_of(key: Array, name: str) -> Array:
    """A layer's key follows from its name, not its place, so fusing or growing changes none."""
    return jax.random.fold_in(key, zlib.crc32(name.encode()) >> 1)


def as_float(x: Any) -> Array:
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)


def spread(vector: Array, x: Array) -> Array:
    """Give a per-feature vector the rank of ``x``, so that broadcasting is explicit."""
    return lax.expand_dims(vector, range(x.ndim - vector.ndim))


def sum_leading(x: Array) -> Array:
    """Sum over every axis but the last."""
    return x.reshape(-1, x.shape[-1]).sum(0)


def positive(value: Any, what: str, least: int = 1) -> int:
    """Return ``value`` as an int, or raise unless it is a whole number of ``least`` or more."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{what} must be a whole number of at least {least}, got {value!r}")
    return int(value)
