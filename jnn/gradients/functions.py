"""The gradient functions that users call: for a batch, and for each example in it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jnn import trees
from jnn.gradients.examples import example_grads, refuse_mixed_rows
from jnn.gradients.hooks import Rule
from jnn.gradients.objective import Objective, Pass
from jnn.layers.base import Layer, Shape, Training, accelerated, as_float
from jnn.layers.containers import output_shape, parameter_shapes
from jnn.losses import Loss
from jnn.trees import Params


def value_and_grad(
    model: Layer,
    loss: Loss,
    *,
    rule: Rule | None = None,
    clip: float | None = None,
    running: bool = False,
) -> Callable[..., tuple[Any, Params]]:
    """Return a function from ``(params, x, y)`` to the mean loss and its gradients. No autodiff.

    The function also takes ``training=jnn.Training(key)``, and a rule's ``feedback=``. With
    ``clip``, each example's gradient is scaled down to that norm before the mean. With
    ``running``, the result is ``(loss, running statistics), gradients``.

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
    ) -> tuple[Any, Params]:
        x, y = checked_batch(objective, params, x, y)
        if rule and feedback is None and _needs_feedback(rule, objective.model, x.shape[1:]):
            raise ValueError(
                f"{type(rule).__name__} needs feedback=: run.feedback from fit, "
                "or rule.feedback(key, model, shape)"
            )
        value, grads, statistics = _gradient(objective, params, x, y, training, feedback)
        return (value, statistics) if running else value, grads

    return function


def per_example_grads(model: Layer, loss: Loss) -> Callable[..., Params]:
    """Return a function from ``(params, x, y)`` to each example's gradient, on a leading axis."""
    return _per_example(Objective(model, loss), _grads)


def per_example_norms(model: Layer, loss: Loss) -> Callable[..., Array]:
    """Return a function from ``(params, x, y)`` to the norm of each example's gradient, (N,).

    Dense layers' per-example gradients are never built; others' only for a few rows at a time.
    """
    return _per_example(Objective(model, loss), Pass.norms)


def checked_batch(objective: Objective, params: Params, x: Any, y: Any) -> tuple[Array, Any]:
    """Check what can be checked outside compiled code, and make one example a batch of one."""
    x = x if isinstance(x, Array | np.ndarray) and x.dtype.kind == "f" else as_float(x)
    y = y if isinstance(y, Array) else np.asarray(y)
    leaves, structure = jax.tree.flatten(params)
    outputs = _outputs(objective.model, structure, tuple(np.shape(v) for v in leaves), x.shape)
    if len(outputs) == 1:
        x, y, outputs = x[None], y[None], (1, *outputs)
    if objective.loss.check and not isinstance(y, jax.core.Tracer):
        objective.loss.check(np.asarray(y), outputs)
    return x, y


@functools.lru_cache(maxsize=256)
def _outputs(model: Layer, structure: Any, shapes: tuple[Shape, ...], x: Shape) -> Shape:
    params = structure.unflatten([jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes])
    try:
        return output_shape(model, params, x)
    except KeyError:
        trees.check_like(params, parameter_shapes(model, x[1:]))
        raise


@functools.lru_cache(maxsize=256)
def _needs_feedback(rule: Rule, model: Layer, shape: Shape) -> bool:
    return bool(jax.eval_shape(lambda: rule.feedback(jax.random.key(0), model, shape)))


_gradient = jax.jit(Objective.gradient, static_argnums=0)


def _per_example(objective: Objective, measure: Callable[[Pass], Any]) -> Callable[..., Any]:
    def function(params: Params, x: Any, y: Any, training: Training | None = None) -> Any:
        refuse_mixed_rows(objective.model, training)
        x, y = checked_batch(objective, params, x, y)
        return _by_row(objective, measure, params, x, y, training)

    return function


@functools.partial(jax.jit, static_argnums=(0, 1))
def _by_row(objective: Objective, measure: Callable[[Pass], Any], *batch: Any) -> Any:
    return measure(objective.forward(accelerated(objective.model), *batch))


def _grads(done: Pass) -> Params:
    each = ((v.path, example_grads(v, done.training)) for v in done.backward()[1] if v.params)
    return trees.cast_like(trees.assemble(each), done.params)
