"""One step of training. Loops, devices, sweeps and checkpoints wrap it from outside."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

from jnn.backprop.objective import Batch, Gradient, Objective
from jnn.core import trees
from jnn.core.layer import Training
from jnn.core.trees import Params
from jnn.losses import row_weights, total_weight
from jnn.training.hooks import Hooks
from jnn.training.optimizers import Optimizer


class State(NamedTuple):
    """All that a run carries from one step to the next."""

    params: Params
    optimizer: Any
    step: Array
    key: Array  # as key data; each step's key is this one folded with the step
    feedback: Params  # the learning rule's
    settings: Params  # the optimizer's, in a sweep
    ema: Params  # the parameters' moving average, if one is kept

    def training(self) -> Training:
        return Training(jax.random.fold_in(jax.random.wrap_key_data(self.key), self.step))


class Record(NamedTuple):
    """The numbers that a step leaves behind."""

    loss: Any
    metrics: dict[str, Any]
    monitored: dict[str, Any]
    tokens: Any = None  # how much the step counts in its epoch, if not by its rows


@dataclass(frozen=True)
class Step:
    objective: Objective
    optimizer: Optimizer
    hooks: Hooks

    def __call__(self, state: State, batch: Batch) -> tuple[State, Record]:
        objective, hooks, training = self.objective, self.hooks, state.training()
        batch = hooks.augmented(batch, training)

        def gradient(params: Params) -> Gradient:
            return hooks.gradient(objective, params, batch, training, state.feedback)

        found = gradient(state.params)
        updates, optimizer = self.optimizer.update(
            state.settings, state.optimizer, state.params, found.loss, found.grads, gradient
        )
        params = trees.cast_like(
            trees.merge(trees.add(state.params, updates), found.running), state.params
        )

        monitored = hooks.monitored(objective, state, batch, found, updates)
        tokens = None if hooks.objective else row_weights(objective.loss, found.outputs, batch.y)
        metrics = hooks.measured(found.outputs, batch, tokens)
        record = Record(found.loss, metrics, monitored, total_weight(tokens, batch.weight))
        ema = state.ema and hooks.averaged(
            state.ema, self.optimizer.for_evaluation(optimizer, params), state.step + 1
        )
        return state._replace(
            params=params, optimizer=optimizer, step=state.step + 1, ema=ema
        ), record
