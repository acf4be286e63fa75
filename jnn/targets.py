"""What a loss may be given as targets, and which of them count."""

import functools
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnn.core.arrays import Shape, Value
from jnn.core.padding import is_padded, real_steps, values_of

IGNORED = -100
"""The label of a token or a pixel that is not to count, as in PyTorch."""


def are_labels(targets: Shape, outputs: Shape) -> bool:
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


def counted(outputs: Value, y: Value) -> Any:
    """Which positions count, with a last axis of 1; or None, if all must. It serves NumPy too."""
    shape, targets = values_of(outputs).shape, values_of(y)
    if len(shape) < 3:
        return None
    masks = [real_steps(each) for each in (outputs, y) if is_padded(each)]
    masks = [mask.reshape(*shape[:2], *(1,) * (len(shape) - 2)) for mask in masks]
    if are_labels(targets.shape, shape):
        masks.append(targets.reshape(*shape[:-1], 1).astype("i4") != IGNORED)
    everywhere = np.ones((1, *shape[1:-1], 1), bool)
    return functools.reduce(operator.and_, masks) & everywhere if masks else None


def is_class(labels: Array, outputs: Array) -> Array:
    given = labels.reshape(*outputs.shape[:-1], 1)
    whole = given.astype(jnp.int32)
    return (whole >= 0) & (whole < outputs.shape[-1]) & (whole.astype(given.dtype) == given)


def targets_like(outputs: Array, targets: Array) -> Array:
    """A target for each output. Compiled code cannot raise, so a label that is no class is NaN."""
    if not are_labels(targets.shape, outputs.shape):
        return targets.reshape(outputs.shape).astype(outputs.dtype)
    labels = targets.reshape(*outputs.shape[:-1], 1).astype(jnp.int32)
    hot = labels == lax.broadcasted_iota(jnp.int32, outputs.shape, outputs.ndim - 1)
    return jnp.where(is_class(targets, outputs), hot.astype(outputs.dtype), jnp.nan)


def check_labels(y: Value, outputs: Any) -> None:
    targets, shape = values_of(y), values_of(outputs)
    if not isinstance(targets, np.ndarray) or {*map(type, shape)} != {int}:
        raise ValueError(
            "this loss compares one array of outputs with one of targets. For any other "
            "arrangement, give your own jnn.Loss(value)"
        )
    if is_padded(y) and len(shape) < 3:
        raise ValueError(f"the targets are sequences, and outputs of shape {shape} are not")
    if are_labels(targets.shape, shape):
        wrong = (targets < 0) | (targets >= shape[-1]) | (targets != np.floor(targets))
        advice = f"the model has {shape[-1]} outputs, so labels are whole numbers from 0 to "
        advice += f"{shape[-1] - 1}" + f", or {IGNORED} to ignore one" * (len(shape) > 2)
        _refuse(wrong & ((targets != IGNORED) | (len(shape) < 3)), targets, y, advice)


def check_probabilities(y: Value, outputs: Any) -> None:
    check_labels(y, outputs)
    if not are_labels((targets := values_of(y)).shape, values_of(outputs)):
        _refuse((targets < 0) | (targets > 1), targets, y, "probabilities lie between 0 and 1")


def check_distributions(y: Value, outputs: Any) -> None:
    if isinstance(shape := values_of(outputs), tuple) and shape[-1] == 1:
        raise ValueError(
            "cross_entropy needs an output for each class, and the model has one. "
            "Use binary_cross_entropy, with Sigmoid in place of any Softmax; or squared_error"
        )
    check_probabilities(y, outputs)
    if not are_labels(values_of(y).shape, shape):
        sums = values_of(y).sum(-1, dtype=np.float64)
        reason = "that is the sum of its probabilities, which must be 1"
        _refuse(abs(sums - 1) > 0.02, sums, y, reason)


def _refuse(wrong: np.ndarray, values: np.ndarray, y: Value, reason: str) -> None:
    wrong = wrong & real_steps(y | {"values": wrong}) if is_padded(y) else wrong
    if wrong.any():
        place = tuple(np.argwhere(wrong)[0])
        raise ValueError(f"row {place[0]} has the target {values[place]:g}: {reason}")
