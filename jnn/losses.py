"""Losses: a value for each example, with its hand-coded gradient beneath it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnn.core.arrays import Value, as_float, as_value, count_rows, gradient_like, scale_rows
from jnn.core.autodiff import pull_back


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


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _mean(loss: Loss, outputs: Value, targets: Value) -> Array:
    return loss.value(outputs, targets).mean()


@_mean.defjvp
def _mean_slope(loss: Loss, point: Any, direction: Any) -> tuple[Array, Array]:
    values, doutputs = loss.value(*point), gradient_like(loss.gradient(*point), point[0])
    slopes = jax.tree.map(lambda d, step: (d * step).sum(), doutputs, direction[0])
    return values.mean(), jnp.asarray(sum(jax.tree.leaves(slopes)) / len(values), values.dtype)


def cross_entropy_value(logits: Array, targets: Array) -> Array:
    """-Σ t log softmax(z) over the last axis; the mean of that over any axes in between."""
    t, log_p = targets_like(logits, targets), _log_softmax(logits)
    return -_per_example(t * jnp.where(t == 0, 0, log_p)) / _positions(logits)


def cross_entropy_gradient(logits: Array, targets: Array) -> Array:
    """softmax(z) Σ t - t."""
    t, p = targets_like(logits, targets), jnp.exp(_log_softmax(logits))
    if are_labels(targets.shape, logits.shape):
        return (p - t) / _positions(logits)
    return (p * t.sum(-1, keepdims=True) - t) / _positions(logits)


def binary_cross_entropy_value(logits: Array, targets: Array) -> Array:
    """Σ t softplus(-z) + (1 - t) softplus(z) over the outputs."""
    t = targets_like(logits, targets)
    miss = jnp.where(t == 0, 0, jnp.logaddexp(0, -logits))
    false_alarm = jnp.where(t == 1, 0, jnp.logaddexp(0, logits))
    return _per_example(t * miss + (1 - t) * false_alarm)


def binary_cross_entropy_gradient(logits: Array, targets: Array) -> Array:
    """sigmoid(z) - t."""
    return lax.logistic(logits) - targets_like(logits, targets)


def squared_error_value(outputs: Array, targets: Array) -> Array:
    """½ Σ (y - t)² over the outputs."""
    return 0.5 * _per_example((outputs - targets_like(outputs, targets)) ** 2)


def squared_error_gradient(outputs: Array, targets: Array) -> Array:
    """y - t."""
    return outputs - targets_like(outputs, targets)


def are_labels(targets: tuple[int, ...], outputs: tuple[int, ...]) -> bool:
    """Whether targets of this shape are class numbers. Raises if they fit in no way.

    Targets are never broadcast: they are one for each output, or one label for each last axis.
    """
    if targets == outputs or (*targets, 1) == outputs:
        return False
    if outputs[:-1] in (targets, targets[:-1]) and np.prod(targets) == np.prod(outputs[:-1]):
        return True
    raise ValueError(
        f"targets of shape {targets} do not fit outputs of shape {outputs}: give an integer label "
        f"for each row, {outputs[:-1]}, or a value for each output, {outputs}"
    )


def _check_labels(targets: np.ndarray, outputs: tuple[int, ...]) -> None:
    if not isinstance(targets, np.ndarray) or {*map(type, outputs)} != {int}:
        raise ValueError(
            "this loss compares one array of outputs with one of targets. For any other "
            "arrangement, give your own jnn.Loss(value)"
        )
    if are_labels(targets.shape, outputs):
        wrong = (targets < 0) | (targets >= outputs[-1]) | (targets != np.floor(targets))
        advice = f"the model has {outputs[-1]} outputs, so labels are whole numbers from 0 to "
        _refuse(wrong, targets, f"{advice}{outputs[-1] - 1}")


def _check_probabilities(targets: np.ndarray, outputs: tuple[int, ...]) -> None:
    _check_labels(targets, outputs)
    if not are_labels(targets.shape, outputs):
        _refuse((targets < 0) | (targets > 1), targets, "probabilities lie between 0 and 1")


def _check_distributions(targets: np.ndarray, outputs: tuple[int, ...]) -> None:
    if isinstance(outputs, tuple) and outputs[-1] == 1:
        raise ValueError(
            "cross_entropy needs an output for each class, and the model has one. "
            "Use binary_cross_entropy, with Sigmoid in place of any Softmax; or squared_error"
        )
    _check_probabilities(targets, outputs)
    if not are_labels(targets.shape, outputs):
        sums = targets.sum(-1, dtype=np.float64)
        _refuse(abs(sums - 1) > 0.02, sums, "that is the sum of its probabilities, which must be 1")


cross_entropy = Loss(cross_entropy_value, cross_entropy_gradient, _check_distributions)
binary_cross_entropy = Loss(
    binary_cross_entropy_value, binary_cross_entropy_gradient, _check_probabilities
)
squared_error = Loss(squared_error_value, squared_error_gradient, _check_labels)


def _refuse(wrong: np.ndarray, targets: np.ndarray, reason: str) -> None:
    if wrong.any():
        place = tuple(np.argwhere(wrong)[0])
        raise ValueError(f"row {place[0]} has the target {targets[place]:g}: {reason}")


def targets_like(outputs: Array, targets: Array) -> Array:
    """A target for each output. Compiled code cannot raise, so a label that is no class is NaN."""
    if not are_labels(targets.shape, outputs.shape):
        return targets.reshape(outputs.shape).astype(outputs.dtype)
    given = targets.reshape(*outputs.shape[:-1], 1)
    labels = given.astype(jnp.int32)
    valid = (labels >= 0) & (labels < outputs.shape[-1]) & (labels.astype(given.dtype) == given)
    hot = labels == lax.broadcasted_iota(jnp.int32, outputs.shape, outputs.ndim - 1)
    return jnp.where(valid, hot.astype(outputs.dtype), jnp.nan)


def _log_softmax(logits: Array) -> Array:
    shifted = logits - lax.stop_gradient(logits.max(-1, keepdims=True))
    return shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))


def _per_example(values: Array) -> Array:
    return values.sum(tuple(range(1, values.ndim)))


def _positions(logits: Array) -> int:
    return int(np.prod(logits.shape[1:-1]))
