"""The compiled loop. A sweep is `jax.vmap` of it, and several devices share each of its steps."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jnn import trees
from jnn.gradients.objective import Objective
from jnn.layers.base import Layer, Shape, Training
from jnn.training.optimizers import Optimizer
from jnn.training.sharding import over_devices
from jnn.trees import Params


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
class Program:
    """All that is fixed when the loop is compiled."""

    objective: Objective
    optimizer: Optimizer
    padded: bool
    mesh: Mesh | None = None

    def start(
        self, model: Layer, shape: Shape, dtype: Any, seed: Array, params: Any, settings: Params
    ) -> State:
        key, rule = jax.random.key(seed), self.objective.rule
        if params is None:
            params = model.init(key, shape)
        params = jax.tree.map(lambda leaf: leaf.astype(dtype), params)
        optimizer = self.optimizer.init(settings, trees.select(params, self.objective.trains))
        feedback = rule.feedback(jax.random.fold_in(key, 1), model, shape) if rule else {}
        step_key = jax.random.key_data(jax.random.fold_in(key, 2))
        state = State(params, optimizer, jnp.int32(0), step_key, feedback, settings)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)

    def advance(
        self, state: State, x: Array, y: Array, order: Array, first: Array, last: Array
    ) -> tuple[State, Array]:
        """Take the steps ``order[first:last]``. Returns the state, and the steps' losses."""

        def carried(state: State) -> State:
            # A CPU updates a narrow matrix faster as one long row, unless the batch is one row,
            # whose outer product fuses into the update.
            if jax.default_backend() != "cpu" or order.shape[1] == 1:
                return state
            return jax.tree.map(lambda a: a.ravel() if _is_narrow(a) else a, state)

        def shaped(flat: State) -> State:
            return jax.tree.map(lambda a, like: a.reshape(like.shape), flat, state)

        def body(i: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            rows = lax.dynamic_index_in_dim(order, i, keepdims=False, allow_negative_indices=False)
            # Without the barrier all of ``order`` counts against compiling a tiny loop whole.
            after, loss = self.step(shaped(carry[0]), x, y, lax.optimization_barrier(rows))
            loss = loss.astype(carry[1].dtype)
            return carried(after), lax.dynamic_update_index_in_dim(
                carry[1], loss, i, 0, allow_negative_indices=False
            )

        losses = jnp.zeros(len(order), jnp.float64 if x.dtype == jnp.float64 else jnp.float32)
        after, losses = lax.fori_loop(first, last, body, (carried(state), losses))
        return shaped(after), losses

    def step(self, state: State, x: Array, y: Array, rows: Array) -> tuple[State, Array]:
        """Train on ``x[rows]``. A row of -1 is padding: a copy of the first, with no share."""
        real = shares = None
        if self.padded:
            real = rows >= 0
            rows = jnp.where(real, rows, rows[0])
            shares = real.astype(float) / real.sum().astype(float)
        elif self.mesh is not None:
            shares = jnp.full(len(rows), 1 / len(rows))

        def part(shared: Any, own: Any, first_row: Any, axis: str | None) -> Any:
            (state, x, y), (rows, real, shares) = shared, own
            real = jnp.ones(len(rows), bool) if axis and real is None else real
            training = Training(state.training().key, first_row, real, axis)
            x, y = (_take(array, rows) for array in (x, y))
            loss, grads, running = self.objective.gradient(
                state.params, x, y, training, state.feedback, shares
            )
            return (loss, trees.select(grads, self.objective.trains)), running

        def gradient(weights: Params) -> Any:
            shared = state._replace(params=trees.merge(state.params, weights), optimizer=None), x, y
            return over_devices(part, self.mesh, shared, (rows, real, shares))

        weights = trees.select(state.params, self.objective.trains)
        (loss, grads), running = gradient(weights)
        weights, optimizer = self.optimizer.step(
            state.settings, state.optimizer, weights, grads, loss, _loss_of(gradient)
        )
        running = trees.select(running, lambda path: path not in self.objective.frozen)
        params = trees.merge(trees.merge(state.params, weights), running)
        optimizer = trees.cast_like(optimizer, state.optimizer)
        return state._replace(params=params, optimizer=optimizer, step=state.step + 1), loss


def _is_narrow(leaf: Array) -> bool:
    return leaf.ndim == 2 and leaf.shape[1] < 64 <= leaf.shape[0]


def _take(array: Array, rows: Array) -> Array:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _loss_of(gradient: Callable[[Params], Any]) -> Callable[[Params], Array]:
    """The loss as a line search wants it: a function whose `jax.grad` is the hand-coded one."""
    loss = jax.custom_vjp(lambda weights: gradient(weights)[0][0])
    loss.defvjp(
        lambda weights: gradient(weights)[0],
        lambda grads, dloss: (jax.tree.map(lambda g: g * dloss, grads),),
    )
    return loss


@functools.lru_cache(maxsize=64)
def compiled_start(program: Program, model: Layer, shape: Shape, dtype: Any, many: bool) -> Any:
    start = functools.partial(program.start, model, shape, dtype)
    # This runs once, and optimising its random number generators would take seconds.
    quickly = {"xla_backend_optimization_level": 0}
    return jax.jit(jax.vmap(start, (0, None, 0)) if many else start, compiler_options=quickly)


@functools.lru_cache(maxsize=64)
def compiled_advance(program: Program, many: bool) -> Any:
    return jax.jit(
        jax.vmap(program.advance, (0, None, None, 0, None, None)) if many else program.advance
    )
