"""The checker's measurements on one layer."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jnn import host
from jnn.backprop.objective import parameter_gradients
from jnn.core import trees
from jnn.core.arrays import Value, as_value, count_rows, gradient_like, is_float
from jnn.core.layer import Layer, backward, forward
from jnn.core.reuse import snapshot
from jnn.core.shapes import batch_of, example_of, shapes_of
from jnn.core.trees import Params

STEP = 1e-6
"""Of the central differences, as a share of the size of the values."""
NUDGE = 1e-2
"""How far the second point that is checked lies from the given one, likewise."""
BY_AUTODIFF = " (autodiff)"
"""Ends the verdict of a layer or a loss that has no backward of its own."""


class Row(NamedTuple):
    """One leaf's errors, as a share of the norm of its gradient, and the verdict."""

    layer: str
    leaf: str
    autodiff: float | None
    differences: float | None
    verdict: str
    """A fault; "ok"; or "kink", where there is no derivative but the rule is right nearby."""

    @property
    def ok(self) -> bool:
        return self.verdict.removesuffix(BY_AUTODIFF) in ("ok", "kink")


@dataclass(frozen=True)
class Comparer:
    rng: np.random.Generator
    tolerance: float

    def gradients(
        self, name: str, layer: Layer, params: Params, x: Value, training: Any, note: str = ""
    ) -> list[Row]:
        """Compare at the given point, and at one nearby, which has no kink, and no 0s or 1s."""
        try:
            function = _Function(layer, params, x, training, self.rng)
            given = function.point
            sizes = {k: float(np.sqrt(np.mean(np.square(v)))) or 1.0 for k, v in given.items()}
            nearby = {
                k: v + NUDGE * sizes[k] * self.rng.normal(size=v.shape) for k, v in given.items()
            }
            both = jax.jit(lambda point: (function.by_hand(point), jax.grad(function.total)(point)))
            (hand, auto), (hand_nearby, auto_nearby) = both(given), both(nearby)
        except (TypeError, ValueError) as error:
            return [Row(name, "all", None, None, f"fails: {str(error).splitlines()[0]}")]
        if not host.finite(auto_nearby):  # the nudge left the layer's domain
            nearby, hand_nearby, auto_nearby = given, hand, auto

        output, rows = jax.jit(function.output), []
        floor = 1e-6 * host.norm(auto_nearby) + 1e-30  # some gradients are zero but for rounding
        for leaf in given:
            scale = max(host.norm(auto_nearby[leaf]), floor)
            here = host.norm(np.subtract(hand[leaf], auto[leaf])) / scale
            near = host.norm(np.subtract(hand_nearby[leaf], auto_nearby[leaf])) / scale
            probe = partial(_differences, output, function.dy, leaf, STEP * sizes[leaf], self.rng)
            miss, bend = probe(nearby, hand_nearby[leaf]) / max(scale, 1e3 * floor)
            kink = probe(given, hand[leaf])[1].max() > 1e-3 * max(scale, 1e3 * floor)
            if not near <= self.tolerance or not (
                here <= self.tolerance or (kink and np.isfinite(here))
            ):
                verdict = "wrong"
            elif (miss - 2 * bend).min() > self.tolerance:
                verdict = "wrong: autodiff agrees, so the forward hides a rule of its own"
            else:
                verdict = ("kink" if kink else "ok") + note
            worst = None if note else near if kink else float(np.max([here, near]))
            rows.append(Row(name, leaf.removeprefix("params/"), worst, float(miss.min()), verdict))
        return rows

    def independence(
        self, name: str, layer: Layer, params: Params, x: Value, training: Any
    ) -> list[Row]:
        """Per-example gradients need a row's output to depend on that row alone, or to be told."""
        if (
            layer.mixes_rows
            or not snapshot(layer).has_users_code
            or not _is_batch(layer, params, x)
        ):
            return []

        def others_changed(a: Any) -> Any:
            others = a[1:] + self.rng.normal(size=a[1:].shape) if is_float(a) else a[:-1]
            return np.concatenate([a[:1], others])

        first_row = jax.jit(
            lambda x: _vector(jax.tree.map(lambda y: y[0], forward(layer, params, x, training)[0]))
        )
        before, after = first_row(x), first_row(jax.tree.map(others_changed, x))
        if not host.norm(after - before) > self.tolerance * host.norm(before):
            return []
        verdict = "wrong: a row's output depends on the other rows. If it should, set mixes_rows"
        return [Row(name, "rows", None, None, verdict)]


class _Function:
    """A layer as a function from one flat dict, of all that has a gradient, to one vector."""

    def __init__(self, layer: Layer, params: Params, x: Value, training: Any, rng: Any) -> None:
        self.layer, self.params, self.training = layer, params, training
        self.x = _with_numbers_as_floats(layer, params, x, training)
        flat = trees.flatten({"params": params, "input": self.x})
        self.point = {k: v for k, v in flat.items() if is_float(v) and not trees.is_statistic(k)}
        self.dy = rng.normal(size=jax.eval_shape(self.output, self.point).shape)

    def output(self, point: Params) -> Array:
        return _vector(forward(self.layer, *self._arguments(point), self.training)[0])

    def total(self, point: Params) -> Array:
        return (self.output(point) * self.dy).sum()

    def by_hand(self, point: Params) -> Params:
        params, x = self._arguments(point)
        y, saved = forward(self.layer, params, x, self.training)
        dy = ravel_pytree(gradient_like(y, y))[1](jnp.asarray(self.dy, _vector(y).dtype))
        dparams, dx = (
            backward(self.layer, params, saved, dy)
            if self.dy.size
            else (trees.zeros_like(params), None)
        )
        if dx is not None and shapes_of(gradient_like(dx, x)) != shapes_of(gradient_like(x, x)):
            raise ValueError(f"dx has shape {shapes_of(dx)}, and x has {shapes_of(x)}")
        found = {"params": parameter_gradients(dparams, params), "input": gradient_like(dx, x)}
        return {path: d for path, d in trees.flatten(found).items() if path in point}

    def _arguments(self, point: Params) -> tuple[Params, Value]:
        both = trees.merge({"params": self.params, "input": self.x}, trees.unflatten(point))
        return both["params"], as_value(both["input"])


def _vector(y: Value) -> Array:
    return ravel_pytree(gradient_like(y, y))[0]


def _with_numbers_as_floats(layer: Layer, params: Params, x: Value, training: Any) -> Value:
    """Integers to which a layer gives a gradient are numbers to it, and not ids."""
    if all(map(is_float, jax.tree.leaves(x))):
        return x

    def dx(x: Value) -> Value:
        y, saved = forward(layer, params, x, training)
        return backward(layer, params, saved, jax.tree.map(lambda a: a * 1.0, y))[1]

    def typed(da: Any, a: Any) -> Any:
        return a.astype(np.float64) if da is not None and is_float(da) else a

    floats = jax.tree.map(typed, jax.eval_shape(dx, x), x, is_leaf=lambda node: node is None)
    try:
        jax.eval_shape(dx, floats)
    except (TypeError, ValueError):  # it indexes with them all the same
        return x
    return floats


def _is_batch(layer: Layer, params: Params, x: Value) -> bool:
    """False for one example, whose first axis is one that the layer acts on."""
    if max(a.ndim for a in jax.tree.leaves(x)) < 2 or count_rows(x) < 2:
        return False
    try:
        y = jax.eval_shape(lambda x: forward(layer, params, x, None)[0], batch_of(example_of(x), 1))
    except (TypeError, ValueError):
        return False
    return all(a.shape[:1] == (1,) for a in jax.tree.leaves(y))


def _differences(
    output: Any,
    dy: np.ndarray,
    leaf: str,
    step: float,
    rng: np.random.Generator,
    point: Params,
    gradient: Array,
) -> np.ndarray:
    """Along three random directions: how far the rule is from the central difference, and how far
    the two one-sided differences are from each other, which tells of a kink within the step."""
    value, centre, found = np.asarray(point[leaf]), np.asarray(output(point)), []
    for direction in rng.normal(size=(3, *value.shape)):
        ahead, behind = (
            ((np.asarray(output(point | {leaf: value + h * direction})) - centre) * dy).sum() / h
            for h in (step, -step)
        )
        slope = (np.asarray(gradient) * direction).sum()
        found.append((abs((ahead + behind) / 2 - slope), abs(ahead - behind)))
    return np.array(found).T
