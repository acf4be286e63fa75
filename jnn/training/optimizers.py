"""Use any Optax optimizer, and tell when two are the same."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jnn.trees import Params


@dataclass(frozen=True)
class Optimizer:
    """Builds an Optax optimizer from settings, which in a sweep are traced. Equal by ``key``."""

    build: Callable[..., optax.GradientTransformation] = field(compare=False)
    key: Any

    def init(self, settings: Params, weights: Params) -> Any:
        return self.build(**settings).init(weights)

    def step(
        self,
        settings: Params,
        state: Any,
        weights: Params,
        grads: Params,
        value: Array,
        value_fn: Callable[[Params], Array],
    ) -> tuple[Params, Any]:
        """Return the new weights and state. Line searches and plateau schedules use the loss."""
        optimizer = optax.with_extra_args_support(self.build(**settings))
        updates, new = optimizer.update(
            grads, state, weights, value=value, grad=grads, value_fn=value_fn
        )
        return optax.apply_updates(weights, updates), new


def recognised(build: Callable[..., Any], settings: Params, weights: Params) -> Optimizer:
    """Key an optimizer by the program that it computes.

    Each call of ``optax.adam(1e-3)`` makes new functions, and `jax.jit` would compile for each.
    """
    leaves, structure = jax.tree.flatten((settings, weights))
    return _recognised(build, structure, tuple(jax.typeof(leaf) for leaf in leaves))


@functools.lru_cache(maxsize=64)
def _recognised(build: Callable[..., Any], structure: Any, leaves: tuple[Any, ...]) -> Optimizer:
    optimizer = Optimizer(build, build)

    def program(settings: Params, weights: Params, grads: Params, value: Array) -> Any:
        state = optimizer.init(settings, weights)
        unknown = jax.lax.optimization_barrier(state)
        return state, optimizer.step(settings, unknown, weights, grads, value, _squares)

    settings, weights = structure.unflatten(
        [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves]
    )
    text = jax.jit(program).lower(settings, weights, weights, 0.0).as_text()
    if "callback" in text:  # calls Python, which the text does not show
        return optimizer
    return Optimizer(build, hashlib.sha256(text.encode()).digest())


@dataclass(frozen=True)
class Given:
    """The ``build`` of an optimizer that is built already."""

    optimizer: optax.GradientTransformation

    def __post_init__(self) -> None:
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise TypeError(f"optimizer must be like optax.adam(1e-3), got {self.optimizer!r}")

    def __call__(self) -> optax.GradientTransformation:
        return self.optimizer


@functools.partial(jax.jit, static_argnums=0)
def signature(optimizer: Optimizer, weights: Params) -> Array:
    """Measure how far an optimizer moves, at several places in its schedule, for set gradients.

    Unlike its program's text, this stays the same on another device or version of JAX.
    """
    ones = jax.tree.map(jnp.ones_like, weights)
    transform = optax.with_extra_args_support(optimizer.build())

    def probe(state: Any, case: tuple[Array, Array]) -> tuple[Any, Array]:
        count, size = case
        state = jax.tree.map(
            lambda s: jnp.full_like(s, count) if s.dtype == jnp.int32 and not s.ndim else s, state
        )
        grads = jax.tree.map(lambda one: one * size.astype(one.dtype), ones)
        updates, state = transform.update(
            grads, state, ones, value=_squares(ones), grad=grads, value_fn=_squares
        )
        return state, jnp.stack([u.astype(jnp.float32).mean() for u in jax.tree.leaves(updates)])

    counts = jnp.array([1, 2, 3, 10, 30, 100, 300, 1000, 10**4, 10**5])
    sizes = jnp.array([0, 1e-8, 1, 0.5, 2, 0.1, 1, 0.3, 100, 1])
    return jax.lax.scan(probe, transform.init(ones), (counts, sizes))[1].sum(1)


def _squares(weights: Params) -> Array:
    return sum(((w * w).sum() for w in jax.tree.leaves(weights)), start=jnp.zeros(()))
