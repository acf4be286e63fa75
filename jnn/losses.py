"""Losses: a value for each example, with its hand-coded gradient beneath it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnn.layers.base import as_float


@dataclass(frozen=True)
class Loss:
    """A loss, from two functions of a batch's ``(outputs, targets)``.

    ``value`` gives each example's loss, (N,). ``gradient`` gives the gradient of each example's
    loss for its own outputs. Calling the loss gives the mean, and `jax.grad` of that runs
    ``gradient``. Outputs with a single axis are one example.
    """

    value: Callable[[Array, Array], Array]
    gradient: Callable[[Array, Array], Array]
    check: Callable[[np.ndarray, tuple[int, ...]], None] | None = None
    """Given targets on the host and the shape of the outputs, raises if they are unfit."""

    def __call__(self, outputs: Any, targets: Any) -> Array:
        outputs = as_float(outputs)
        if self.check and not isinstance(targets, jax.core.Tracer):
            lift = (1,) * (outputs.ndim == 1)
            self.check(np.reshape(targets, lift + np.shape(targets)), lift + outputs.shape)
        return _mean(self, outputs, jnp.asarray(targets))

    def forward(self, outputs: Array, targets: Array) -> tuple[Array, Any]:
        """Return the mean loss in plain JAX, and what `backward` needs."""
        return self.value(*_batched(outputs, targets)).mean(), (outputs, targets)

    def backward(self, saved: Any, dloss: Array | float = 1.0) -> Array:
        """Return the gradient of the mean loss for the outputs."""
        outputs, targets = _batched(*saved)
        return (self.gradient(outputs, targets) * (dloss / len(outputs))).reshape(saved[0].shape)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mean(loss: Loss, outputs: Array, targets: Array) -> Array:
    return loss.forward(outputs, targets)[0]


_mean.defvjp(Loss.forward, lambda loss, saved, dloss: (loss.backward(saved, dloss), None))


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
    if are_labels(targets.shape, outputs):
        wrong = (targets < 0) | (targets >= outputs[-1]) | (targets != np.floor(targets))
        advice = f"the model has {outputs[-1]} outputs, so labels are whole numbers from 0 to "
        _refuse(wrong, targets, f"{advice}{outputs[-1] - 1}")


def _check_probabilities(targets: np.ndarray, outputs: tuple[int, ...]) -> None:
    _check_labels(targets, outputs)
    if not are_labels(targets.shape, outputs):
        _refuse((targets < 0) | (targets > 1), targets, "probabilities lie between 0 and 1")


def _check_distributions(targets: np.ndarray, outputs: tuple[int, ...]) -> None:
    if outputs[-1] == 1:
        raise ValueError(
            "cross_entropy needs an output for each class, and the model has one. "
            "Use binary_cross_entropy or squared_error, or more outputs"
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


def _batched(outputs: Array, targets: Array) -> tuple[Array, Array]:
    outputs, targets = as_float(outputs), jnp.asarray(targets)
    return (outputs[None], targets[None]) if outputs.ndim == 1 else (outputs, targets)
