"""Trace the user's own layers, loss and rule before training with them."""

from typing import Any

import jax
import jax.numpy as jnp

from jnn.backprop.objective import Batch, Gradient, Objective, for_loss, losses_of
from jnn.core import trees
from jnn.core.checks import outputs_for
from jnn.core.layer import Layer, Training
from jnn.core.reuse import Snapshot, digest
from jnn.core.shapes import example_of, shapes_of
from jnn.core.trees import Params
from jnn.training.hooks import Hooks
from jnn.training.step import Record, State


def check_statistics(objective: Objective, params: Params, batch: Batch) -> None:
    """A model whose statistics stayed as they began would train well, and then predict badly."""

    def running(params: Params, x: Any) -> Params:
        return objective.forward(params, x, Training(jax.random.key(0))).running()

    kept = [p for p in trees.flatten(params) if trees.is_statistic(p) and p not in objective.frozen]
    updated = trees.flatten(jax.eval_shape(running, params, batch.x)) if kept else {}
    if stale := [path for path in kept if path not in updated]:
        raise ValueError(
            f"nothing updates the statistics {', '.join(stale)}. A container must hold its layers "
            "in its fields, take training= in forward, and hand that on with forward_child, "
            "outside any scan or vmap; a layer needs running(). Or else pass them as frozen="
        )


def traced_hooks(
    hooks: Hooks, objective: Objective, params: Params, batch: Batch, is_validated: bool
) -> tuple[Any, Record]:
    """Return what the hooks compute now, as a program, and the names that they record."""

    def run(key: Any, params: Params, grads: Params, outputs: Any, batch: Batch, value: Any) -> Any:
        rule, example = objective.rule, example_of(batch.x)
        feedback = rule.feedback(key, objective.model, example) if rule else {}
        state = State(
            params, None, value.astype("int32"), jax.random.key_data(key), feedback, {}, {}
        )
        batch = hooks.augmented(batch, state.training())
        found = Gradient(value, grads, {}, outputs)
        modes = [state.training(), None][: 1 + is_validated] if hooks.objective else []
        values = [hooks.scalar(params, batch, mode) for mode in modes]
        monitored = hooks.monitored(objective, state, batch, found, jax.tree.map(jnp.square, grads))
        return Record(0, hooks.measured(outputs, batch, None), monitored), batch, values

    x = jax.eval_shape(lambda batch: hooks.augmented(batch, Training(jax.random.key(0))).x, batch)
    outputs = outputs_for(objective.model, params, x) if hooks.metrics else None
    program, results = jax.make_jaxpr(run, return_shape=True)(
        jax.random.key(0), params, params, outputs, batch, 0.0
    )
    return program, results[0]


def traced_digests(
    model: Layer, objective: Objective, params: Params, batch: Batch
) -> dict[str, str]:
    """What each part computes now. Its settings do not show a changed closure or global."""
    example, rule = example_of(batch.x), objective.rule

    def of_model(key: Any, params: Params, batch: Batch) -> Any:
        forward = objective.forward(params, batch.x, Training(key))
        feedback = rule.feedback(key, model, example) if rule else None
        grads, _ = objective.backward(forward, forward.outputs, feedback)
        return model.init(key, shapes_of(example)), forward.outputs, forward.running(), grads

    def of_loss(outputs: Any, y: Any) -> Any:
        return losses_of(objective.loss, outputs, y), objective.loss.gradient(for_loss(outputs), y)

    digests = {}
    if Snapshot((model, rule)).has_users_code:
        program = jax.make_jaxpr(of_model)(jax.random.key(0), params, batch)
        digests["a layer or the rule"] = digest(program)
    if Snapshot(objective.loss).has_users_code:
        outputs = outputs_for(objective.model, params, batch.x)
        digests["the loss"] = digest(jax.make_jaxpr(of_loss)(outputs, batch.y))
    return digests
