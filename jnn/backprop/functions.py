"""The gradient functions that users call: for a batch, and for each example in it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jnn.backends.fusion import accelerated, for_whole_backward
from jnn.backprop.examples import example_grads, example_norms, refuse_mixed_rows
from jnn.backprop.objective import Batch, Gradient, Objective
from jnn.backprop.rule import Rule
from jnn.core.arrays import Value, count_rows
from jnn.core.checks import is_one_example, outputs_for
from jnn.core.devices import sharded_by_xla
from jnn.core.layer import Layer, Training, changed
from jnn.core.reuse import cached, compiled
from jnn.core.shapes import example_of
from jnn.core.trees import Params
from jnn.core.visits import Pass, Visit
from jnn.losses import Loss, as_targets


def value_and_grad(
    model: Layer,
    loss: Loss,
    *,
    rule: Rule | None = None,
    clip: float | None = None,
    running: bool = False,
) -> Callable[..., tuple[Any, Params]]:
    """Return a function from ``(params, x, y)`` to the mean loss and its gradients.

    The function also takes ``training=jnn.Training(key)``, a rule's ``feedback=`` and the rows'
    ``weight=``. With ``clip``, each example's gradient is scaled down to that norm before the mean.
    With ``running``, the result is ``(loss, running statistics), gradients``.

    >>> import jnn
    >>> line = jnn.value_and_grad(jnn.Dense(1, bias=False), jnn.squared_error)
    >>> loss, grads = line({"weight": np.float32([[2]])}, [[3.0]], [[1.0]])
    >>> float(loss), grads["weight"].tolist()
    (12.5, [[15.0]])
    """
    objective = Objective(model, loss, rule, clip)

    def function(
        params: Params,
        x: Any,
        y: Any,
        training: Training | None = None,
        feedback: Params | None = None,
        weight: Any = None,
    ) -> tuple[Any, Params]:
        batch = checked_batch(objective, params, x, y, weight, feedback)
        value, grads, statistics = _gradient(objective, params, batch, training, feedback)
        return (value, statistics) if running else value, grads

    return function


def per_example_grads(model: Layer, loss: Loss) -> Callable[..., Params]:
    """Return a function from ``(params, x, y)`` to each example's gradient, on a leading axis."""
    return functools.partial(_per_example, Objective(model, loss), _grads)


def per_example_norms(model: Layer, loss: Loss) -> Callable[..., Array]:
    """Return a function from ``(params, x, y)`` to the norm of each example's gradient, (N,).

    Per-example gradients are built only where a layer's factors are no cheaper, a few at a time.
    """
    return functools.partial(_per_example, Objective(model, loss), _norms)


def on_kernels(objective: Objective) -> Objective:
    apart = bool(objective.rule and objective.rule.changes_updates)
    return changed(objective, model=accelerated(objective.model, apart=apart))


def gradient_on_kernels(
    objective: Objective, params: Params, batch: Batch, training: Any, feedback: Any
) -> Gradient:
    """`Objective.gradient`, as fast as its options allow."""
    if not training or any(
        (objective.rule, objective.clip, objective.frozen, objective.compute_dtype is not None)
    ):
        return on_kernels(objective).gradient(params, batch, training, feedback)
    fast = changed(objective, model=for_whole_backward(objective.model, params, batch.x))
    return fast.gradient(params, batch, training, feedback)


def as_batch(model: Layer, params: Params, x: Any, *others: Value) -> tuple[Value, ...]:
    """Make arrays of the inputs; and of one example, with all that goes with it, a batch of one."""
    values = as_targets(x), *others
    is_one = is_one_example(model, params, values[0])
    return jax.tree.map(lambda a: a[None], values) if is_one else values


def checked_batch(
    objective: Objective, params: Params, x: Any, y: Any, weight: Any = None, feedback: Any = None
) -> Batch:
    """Check what can be checked outside compiled code."""
    batch = Batch(*as_batch(objective.model, params, x, as_targets(y), as_targets(weight)))
    rows = count_rows(batch.x)
    if weight is not None and batch.weight.shape != (rows,):
        raise ValueError(
            f"weight must be one number for each of {rows} rows, got {np.shape(weight)}"
        )
    objective.loss.check_targets(batch.y, outputs_for(objective.model, params, batch.x))
    if objective.rule and feedback is None and _needs_feedback(objective, example_of(batch.x)):
        raise ValueError(
            f"{type(objective.rule).__name__} needs feedback=: run.feedback from fit, "
            "or rule.feedback(key, model, shape)"
        )
    return batch


@cached
def _needs_feedback(objective: Any, example: Any) -> bool:
    make = functools.partial(objective.rule.feedback, model=objective.model, shape=example)
    return bool(jax.eval_shape(lambda: make(jax.random.key(0))))


@compiled
def _gradient(objective: Objective, *arguments: Any) -> Any:
    return sharded_by_xla(lambda *a: gradient_on_kernels(objective, *a)[:3], *arguments)


def _per_example(
    objective: Objective,
    measure: Callable[..., Any],
    params: Params,
    x: Any,
    y: Any,
    training: Training | None = None,
) -> Any:
    return measure(objective, params, checked_batch(objective, params, x, y), training)


def _each_loss_backward(
    objective: Objective, params: Params, batch: Batch, training: Any
) -> tuple[Pass, list[Visit]]:
    forward = on_kernels(objective).forward(params, batch.x, training)
    refuse_mixed_rows(forward)
    return forward, objective.backward(forward, objective.doutputs(forward, batch.y))[1]


@compiled
def _grads(objective: Objective, *arguments: Any) -> Params:
    return sharded_by_xla(lambda *a: example_grads(*_each_loss_backward(objective, *a)), *arguments)


@compiled
def _norms(objective: Objective, *arguments: Any) -> Array:
    return sharded_by_xla(
        lambda *a: example_norms(*_each_loss_backward(objective, *a), objective.trains), *arguments
    )
