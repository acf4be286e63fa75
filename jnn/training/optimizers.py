"""Drive any Optax optimizer, or say at once why not."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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
        return self.build(**settings).init(self.shown(params))

    def update(
        self,
        settings: Params,
        state: Any,
        params: Params,
        loss: Array,
        grads: Params,
        gradient: Any,
    ) -> tuple[Params, Any]:
        """Return the updates and the new state. ``gradient`` serves those that try other points."""

        def at(shown: Params) -> tuple[Array, Params]:
            value, grads, *_ = gradient(trees.merge(params, shown))
            return value, self._without_still(grads)

        shown, grads = self.shown(params), self._without_still(grads)
        updates, new = optax.with_extra_args_support(self.build(**settings)).update(
            grads, state, shown, **offered(self.extras, loss, grads, at)
        )
        moves = {
            p: u for p, u in trees.flatten(updates).items() if u is not None and p not in self.still
        }
        return trees.unflatten(moves), trees.cast_like(new, state)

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

    def shown(self, params: Params) -> Params:
        return params if self.is_shown_all else trees.select(params, lambda p: p not in self.still)

    def _without_still(self, grads: Params) -> Params:
        zeros = trees.zeros_like(trees.select(grads, self.still.__contains__))
        return self.shown(trees.merge(grads, zeros))


def driven(
    build: Callable[..., Any], settings: Params, params: Params, still: frozenset[str]
) -> Optimizer:
    """Find how an optimizer wants to be called, by tracing it; and note what it computes.

    Each call of ``optax.adam(1e-3)`` makes new functions, and `jax.jit` would compile for each.
    """
    held = [] if settings else _held_by(build())
    if not held or not all(map(_is_optaxs_own, held)):
        return _traced(build, settings, params, still)
    # Nothing in it can change, so what it is made of tells what it computes.
    parts = tuple(getattr(part, "__code__", repr(part)) for part in held)
    key = parts, str(params), still, jax.enable_x64.value
    if key not in _known:
        _known[key] = _traced(build, settings, params, still)
    return replace(_known[key], build=build)


_known: dict[Any, Optimizer] = {}


def _held_by(value: Any, depth: int = 0) -> list[Any]:
    """An optimizer's functions, and all that their closures hold."""
    if isinstance(value, tuple):
        inner, own = list(value), [f"{len(value)} items"]
    else:
        cells = getattr(value, "__closure__", None) or ()
        inner, own = [cell.cell_contents for cell in cells], [value]
        inner += getattr(value, "__defaults__", None) or ()
    return (
        own + [part for each in inner for part in _held_by(each, depth + 1)]
        if depth < 12
        else [...]
    )


def _is_optaxs_own(part: Any) -> bool:
    if isinstance(part, FunctionType):
        return part.__module__.startswith("optax.")
    return isinstance(part, bool | int | float | str | np.dtype | None)


def _traced(
    build: Callable[..., Any], settings: Params, params: Params, still: frozenset[str]
) -> Optimizer:
    errors = []
    for is_shown_all, extras in itertools.product((False, True), EXTRAS):
        optimizer = Optimizer(build, still, is_shown_all, extras)

        def first_step(
            settings: Params, params: Params, grads: Params, own: Any = optimizer
        ) -> Any:
            _refuse_known(build(**settings))
            state = own.init(settings, params)
            return state, own.update(settings, state, params, bowl(params)[0], grads, bowl)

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


def offered(extras: tuple[str, ...], loss: Array, grads: Params, at: Any) -> dict[str, Any]:
    """The optimizer takes `jax.grad` of the function offered, and gets the hand-coded gradient."""
    function = jax.custom_vjp(lambda shown: at(shown)[0])
    function.defvjp(at, lambda grads, scale: (jax.tree.map(lambda g: g * scale, grads),))
    everything = {"value": loss, "grad": grads, "value_fn": function, "obj_fn": function}
    everything["grad_fn"] = lambda shown, _: at(shown)[1]
    return {name: everything[name] for name in extras}


def _refuse_known(optimizer: Any) -> None:
    for part in filter(_is_optaxs_own, _held_by(optimizer)):
        if (name := getattr(part, "__qualname__", "").partition(".")[0]) in REFUSED:
            raise _Refused(f"fit cannot use optax's {name}, which {REFUSED[name]}")


def schedule_free_parts(state: Any) -> list[Any]:
    kind = optax.contrib.ScheduleFreeState
    leaves = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def bowl(params: Params) -> tuple[Array, Params, Params]:
    """A stand-in for the model's loss and gradient: the sum of squares."""
    value = sum(((w * w).sum() for w in jax.tree.leaves(params)), start=jnp.zeros(()))
    return value, jax.tree.map(lambda w: 2 * w, params), {}
