"""One step of training. Loops, devices, sweeps and checkpoints wrap it from outside."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

from jnn.backprop.functions import gradient_on_kernels
from jnn.backprop.objective import Batch, Objective
from jnn.core import trees
from jnn.core.layer import Training
from jnn.core.trees import Params
from jnn.training.optimizers import Optimizer


class State(NamedTuple):
    """All that a run carries from one step to the next."""

    params: Params
    optimizer: Any
    step: Array
    key: Array  # as key data; each step's key is this one folded with the step
    feedback: Params  # the learning rule's
    settings: Params  # the optimizer's, in a sweep

    def training(self) -> Training:
        return Training(jax.random.fold_in(jax.random.wrap_key_data(self.key), self.step))


@dataclass(frozen=True)
class Step:
    objective: Objective
    optimizer: Optimizer

    def __call__(self, state: State, batch: Batch) -> tuple[State, Array]:
        """Return the state after training on a batch, and the batch's loss."""

        def gradient(params: Params) -> tuple[Array, Params, Params]:
            return gradient_on_kernels(
                self.objective, params, batch, state.training(), state.feedback
            )

        loss, grads, running = gradient(state.params)
        params, optimizer = self.optimizer.update(
            state.settings, state.optimizer, state.params, loss, grads, gradient
        )
        params = trees.merge(params, trees.cast_to(running, params))
        return state._replace(params=params, optimizer=optimizer, step=state.step + 1), loss
