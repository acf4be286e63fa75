"""Drive any Optax optimizer, or say at once why not."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jnn.core import trees
from jnn.core.reuse import calls_python, digest
from jnn.core.trees import Params

EXTRAS = ("value", "grad", "value_fn"), ("obj_fn",), ("grad_fn",), ()
"""What an ``update`` may ask for, by name. Some refuse all that they do not need."""
REFUSED = {
    "differentially_private_aggregate": "needs each example's gradient. Use clip= with "
    "optax.add_noise, or jnn.per_example_grads in a loop of your own",
    "lookahead": "keeps two sets of parameters. Use jnn.value_and_grad in a loop of your own",
}
"""By the name of Optax's function."""


class _Refused(ValueError):
    pass


@dataclass(frozen=True)
class Optimizer:
    """Builds an Optax optimizer from settings, which in a sweep are traced."""

    build: Callable[..., optax.GradientTransformation] = field(compare=False)
    still: frozenset[str]  # the paths of the frozen parameters and of the statistics
    is_shown_all: bool = False  # those too, with gradients of zero, for a mask that lists them
    extras: tuple[str, ...] = ()
    program: str = ""  # the digest of what it computes
    callbacks: Any = None  # if it calls Python, which no digest shows: something unique

    def init(self, settings: Params, params: Params) -> Any:
        return self.build(**settings).init(self._shown(params))

    def update(
        self,
        settings: Params,
        state: Any,
        params: Params,
        loss: Array,
        grads: Params,
        gradient: Any,
    ) -> tuple[Params, Any]:
        """Return the new parameters and state. ``gradient`` serves those that try other points."""

        def at(shown: Params) -> tuple[Array, Params]:
            value, grads, _ = gradient(trees.merge(params, shown))
            return value, self._without_still(grads)

        shown, grads = self._shown(params), self._without_still(grads)
        updates, new = optax.with_extra_args_support(self.build(**settings)).update(
            grads, state, shown, **_offered(self.extras, loss, grads, at)
        )
        moved = trees.select(optax.apply_updates(shown, updates), lambda p: p not in self.still)
        return trees.merge(params, moved), trees.cast_like(new, state)

    def for_evaluation(self, state: Any, params: Params) -> Params:
        """A schedule-free optimizer trains at one point, and is to be evaluated at another."""
        for part in schedule_free_parts(state):
            # Under a mask, z has no array where another optimizer is in charge.
            averaged = {p: z for p, z in trees.flatten(part.z).items() if hasattr(z, "shape")}
            own = {path: trees.flatten(params)[path] for path in averaged if path not in self.still}
            part = part._replace(z={path: averaged[path] for path in own})
            own = trees.cast_like(optax.contrib.schedule_free_eval_params(part, own), own)
            params = trees.merge(params, trees.unflatten(own))
        return params

    def _shown(self, params: Params) -> Params:
        return params if self.is_shown_all else trees.select(params, lambda p: p not in self.still)

    def _without_still(self, grads: Params) -> Params:
        zeros = trees.zeros_like(trees.select(grads, self.still.__contains__))
        return self._shown(trees.merge(grads, zeros))


def driven(
    build: Callable[..., Any], settings: Params, params: Params, still: frozenset[str]
) -> Optimizer:
    """Find how an optimizer wants to be called, by tracing it; and note what it computes.

    Each call of ``optax.adam(1e-3)`` makes new functions, and `jax.jit` would compile for each.
    """
    errors = []
    for is_shown_all, extras in itertools.product((False, True), EXTRAS):
        optimizer = Optimizer(build, still, is_shown_all, extras)

        def first_step(
            settings: Params, params: Params, grads: Params, own: Any = optimizer
        ) -> Any:
            _refuse_known(build(**settings).update)
            state = own.init(settings, params)
            return state, own.update(settings, state, params, _bowl(params)[0], grads, _bowl)

        try:
            program = jax.make_jaxpr(first_step)(settings, params, params)
        except _Refused:
            raise
        except Exception as error:
            errors.append(error)
            continue
        callbacks = object() if calls_python(program) else None
        return replace(optimizer, program=digest(program), callbacks=callbacks)
    reason = f"{type(errors[0]).__name__}: {errors[0]}"
    raise ValueError(f"fit cannot use this optimizer. Its first step raises {reason}") from errors[
        0
    ]


def _offered(extras: tuple[str, ...], loss: Array, grads: Params, at: Any) -> dict[str, Any]:
    """The optimizer takes `jax.grad` of the function offered, and gets the hand-coded gradient."""
    function = jax.custom_vjp(lambda shown: at(shown)[0])
    function.defvjp(at, lambda grads, scale: (jax.tree.map(lambda g: g * scale, grads),))
    offered = {"value": loss, "grad": grads, "value_fn": function, "obj_fn": function}
    offered["grad_fn"] = lambda shown, _: at(shown)[1]
    return {name: offered[name] for name in extras}


def _refuse_known(function: Any, depth: int = 0) -> None:
    """Look through the functions that a chain or a wrapper holds."""
    name = getattr(function, "__qualname__", "").partition(".")[0]
    if name in REFUSED and function.__module__.startswith("optax"):
        raise _Refused(f"fit cannot use optax's {name}, which {REFUSED[name]}")
    for cell in getattr(function, "__closure__", None) or () if depth < 6 else ():
        held = cell.cell_contents
        for inner in held if isinstance(held, tuple) else [held]:
            _refuse_known(inner, depth + 1)


def schedule_free_parts(state: Any) -> list[Any]:
    kind = optax.contrib.ScheduleFreeState
    leaves = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def _bowl(params: Params) -> tuple[Array, Params, Params]:
    """A stand-in for the model's loss and gradient: the sum of squares."""
    value = sum(((w * w).sum() for w in jax.tree.leaves(params)), start=jnp.zeros(()))
    return value, jax.tree.map(lambda w: 2 * w, params), {}


def signature(optimizer: Optimizer, params: Params) -> list[float] | None:
    """Measure how far an optimizer moves, at several places in its schedule, for set gradients.

    Unlike its digest, this stays the same in another version of JAX. One that calls Python, as to
    log its gradients, must see no invented ones, and has no signature.
    """
    return None if optimizer.callbacks else _signature(optimizer, params).tolist()


@functools.partial(jax.jit, static_argnums=0)
def _signature(optimizer: Optimizer, params: Params) -> Array:
    ones = jax.tree.map(jnp.ones_like, optimizer._shown(params))
    transform = optax.with_extra_args_support(optimizer.build())

    def probe(state: Any, case: tuple[Array, Array]) -> tuple[Any, Array]:
        count, size = case
        state = jax.tree.map(
            lambda s: jnp.full_like(s, count) if s.dtype == jnp.int32 and not s.ndim else s, state
        )
        grads = jax.tree.map(lambda one: one * size.astype(one.dtype), ones)
        offered = _offered(optimizer.extras, _bowl(ones)[0], grads, lambda w: _bowl(w)[:2])
        updates, new = transform.update(grads, state, ones, **offered)
        means = jnp.stack([u.astype(jnp.float32).mean() for u in jax.tree.leaves(updates)])
        return trees.cast_like(new, state), means

    counts = jnp.array([1, 2, 3, 10, 30, 100, 300, 1000, 10**4, 10**5])
    sizes = jnp.array([0, 1e-8, 1, 0.5, 2, 0.1, 1, 0.3, 100, 1])
    return jax.lax.scan(probe, transform.init(ones), (counts, sizes))[1].sum(1)
