"""Losses: a value for each example, with its hand-coded gradient beneath it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnn.core.arrays import Value, as_float, as_value, count_rows, gradient_like, scale_rows
from jnn.core.autodiff import pull_back
from jnn.core.padding import gradient_for, values_of
from jnn.targets import (
    are_labels,
    check_distributions,
    check_labels,
    check_probabilities,
    counted,
    is_class,
    targets_like,
)


@dataclass(frozen=True, init=False)
class Loss:
    """A loss, from functions of a batch's ``(outputs, targets)``.

    ``value`` gives each example's loss, (N,). ``gradient`` gives the gradient of their sum for the
    outputs, and is by default autodiff's. Calling the loss gives the mean, and `jax.grad` of that
    runs ``gradient``. Outputs with a single axis are one example.
    """

    value: Callable[[Value, Value], Array]
    hand_coded: Callable[[Value, Value], Value] | None
    check: Callable[[Any, Any], None] | None
    """Given targets on the host and the shape of the outputs, raises if they are unfit."""

    def __init__(self, value: Any, gradient: Any = None, check: Any = None) -> None:
        if not callable(value) or not (gradient is None or callable(gradient)):
            raise TypeError(
                "Loss takes functions of (outputs, targets): its value and its gradient"
            )
        vars(self).update(value=value, hand_coded=gradient, check=check)

    def gradient(self, outputs: Value, targets: Value, weights: Array | None = None) -> Value:
        """The gradient of Σ weights · value for the outputs."""
        if self.hand_coded:
            doutputs = self.hand_coded(outputs, targets)
            return doutputs if weights is None else scale_rows(doutputs, weights)
        weights = jnp.ones(count_rows(outputs)) if weights is None else weights
        return pull_back(lambda outputs: self.value(outputs, targets), (outputs,), weights)[0]

    def __call__(self, outputs: Any, targets: Any) -> Array:
        outputs, targets = jax.tree.map(as_float, as_value(outputs)), as_targets(targets)
        if getattr(outputs, "ndim", None) == 1:
            outputs, targets = jax.tree.map(lambda a: a[None], (outputs, targets))
        self.check_targets(targets, outputs)
        return _mean(self, outputs, as_value(targets))

    def check_targets(self, targets: Value, outputs: Value) -> None:
        """Run ``check``, unless the targets are being traced and so have no values yet."""
        if self.check and not any(isinstance(t, jax.core.Tracer) for t in jax.tree.leaves(targets)):
            self.check(jax.tree.map(np.asarray, targets), jax.tree.map(lambda a: a.shape, outputs))


def as_targets(targets: Any) -> Value:
    """Arrays, which stay on the host if they are there, so that they can be checked under jit."""
    return as_value(targets, lambda a: a if isinstance(a, Array) else np.asarray(a))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _mean(loss: Loss, outputs: Value, targets: Value) -> Array:
    values = loss.value(outputs, targets)
    return (values * shares_of(values, row_weights(loss, outputs, targets))).sum()


@_mean.defjvp
def _mean_slope(loss: Loss, point: Any, direction: Any) -> tuple[Array, Array]:
    values = loss.value(*point)
    shares = shares_of(values, row_weights(loss, *point))
    doutputs = gradient_like(loss.gradient(point[0], point[1], shares), point[0])
    slopes = jax.tree.map(lambda d, step: (d * step).sum(), doutputs, direction[0])
    return (values * shares).sum(), jnp.asarray(sum(jax.tree.leaves(slopes)), values.dtype)


def shares_of(losses: Array, *weights: Array | None) -> Array:
    """Each row's part in the mean. They add up to 1, unless no row has any weight."""
    given = [weight.astype(losses.dtype) for weight in weights if weight is not None]
    if not given:
        return jnp.full(len(losses), 1 / max(len(losses), 1), losses.dtype)
    weight = functools.reduce(jnp.multiply, given)
    return weight / jnp.where(weight.sum() > 0, weight.sum(), 1)


def cross_entropy_value(outputs: Value, y: Value) -> Array:
    """-Σ t log softmax(z) over the last axis; the mean of that over any axes in between."""
    z, targets, counts = aligned(outputs, y)
    shifted, _, total = softmax_parts(z)
    if are_labels(targets.shape, z.shape):
        labels = jnp.where(
            is_class(targets, z), targets.reshape(total.shape).astype("i4"), z.shape[-1]
        )
        terms = jnp.log(total) - jnp.take_along_axis(shifted, labels, -1, mode="fill")
    else:
        t = targets_like(z, targets)
        terms = t * jnp.where(t == 0, 0, jnp.log(total) - shifted)
    return _per_example(terms, counts) / positions(z, counts)


def cross_entropy_gradient(outputs: Value, y: Value) -> Value:
    """softmax(z) Σ t - t."""
    z, targets, counts = aligned(outputs, y)
    t, (_, e, total) = targets_like(z, targets), softmax_parts(z)
    mass = 1 if are_labels(targets.shape, z.shape) else t.sum(-1, keepdims=True)
    dz = where_counted(e * (mass / total) - t, counts)
    return gradient_for(outputs, scale_rows(dz, 1 / positions(z, counts)) if z.ndim > 2 else dz)


def binary_cross_entropy_value(outputs: Value, y: Value) -> Array:
    """Σ t softplus(-z) + (1 - t) softplus(z) over the outputs."""
    z, targets, counts = aligned(outputs, y)
    t = targets_like(z, targets)
    miss = jnp.where(t == 0, 0, jnp.logaddexp(0, -z))
    false_alarm = jnp.where(t == 1, 0, jnp.logaddexp(0, z))
    return _per_example(t * miss + (1 - t) * false_alarm, counts)


def binary_cross_entropy_gradient(outputs: Value, y: Value) -> Value:
    """sigmoid(z) - t."""
    z, targets, counts = aligned(outputs, y)
    return gradient_for(outputs, where_counted(lax.logistic(z) - targets_like(z, targets), counts))


def squared_error_value(outputs: Value, y: Value) -> Array:
    """½ Σ (y - t)² over the outputs."""
    return 0.5 * _per_example(values_of(squared_error_gradient(outputs, y)) ** 2, None)


def squared_error_gradient(outputs: Value, y: Value) -> Value:
    """y - t."""
    z, targets, counts = aligned(outputs, y)
    return gradient_for(outputs, where_counted(z - targets_like(z, targets), counts))


cross_entropy = Loss(cross_entropy_value, cross_entropy_gradient, check_distributions)
binary_cross_entropy = Loss(
    binary_cross_entropy_value, binary_cross_entropy_gradient, check_probabilities
)
squared_error = Loss(squared_error_value, squared_error_gradient, check_labels)


def row_weights(loss: Loss, outputs: Value, y: Value) -> Array | None:
    """A row's cross-entropy is a mean over its tokens, so it counts as often as it has them."""
    if loss != cross_entropy or (counts := counted(outputs, y)) is None:
        return None
    return _per_example(counts.astype(jnp.float32), None)


def total_weight(tokens: Array | None, weight: Array | None) -> Array | None:
    return None if tokens is None else (tokens if weight is None else tokens * weight).sum()


def aligned(outputs: Value, y: Value) -> tuple[Array, Array, Array | None]:
    return values_of(outputs), values_of(y), counted(outputs, y)


def softmax_parts(z: Array) -> tuple[Array, Array, Array]:
    """z less its largest, the exponential of that, and the sum of those."""
    shifted = z - lax.stop_gradient(z.max(-1, keepdims=True))
    return shifted, (e := jnp.exp(shifted)), e.sum(-1, keepdims=True)


def where_counted(values: Array, counts: Array | None) -> Array:
    return values if counts is None else jnp.where(counts, values, 0)


def _per_example(values: Array, counts: Array | None) -> Array:
    return where_counted(values, counts).sum(tuple(range(1, values.ndim)))


def positions(z: Array, counts: Array | None) -> Array:
    """How many count in each row, or 1 if none does."""
    if counts is None:
        return jnp.full(len(z), math.prod(z.shape[1:-1]), z.dtype)
    return jnp.maximum(_per_example(counts.astype(z.dtype), None), 1)
