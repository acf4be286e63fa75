"""The training loop of the JAX peers: `jax.grad` and Optax, as a jitted step or a whole loop."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax import Array, lax

from experiments.bench.cases import Case


def settings(case: Case) -> list[str]:
    # Inside a loop XLA's CPU back end differentiates a stack of convolutions several times slower.
    is_stack = sum(weight.ndim > 2 for weight, _ in case.weights()) > 1
    loops = ["step"] if is_stack and jax.default_backend() == "cpu" else ["step", "scan"]
    return loops + [f"reshape {loop}" for loop in loops if case.has_tiling_pool]


def pool_by_reshape(kind: str, size: int, x: Array) -> Array:
    """For (N, H, W, C). XLA's CPU back end differentiates this faster than a sliding window."""
    n, height, width, channels = len(x), x.shape[1] // size, x.shape[2] // size, x.shape[3]
    cells = x[:, : height * size, : width * size].reshape(n, height, size, width, size, channels)
    return cells.max((2, 4)) if kind == "max" else cells.mean((2, 4))


class Loop:
    """``apply(params, state, x)`` returns the outputs and the new state."""

    def __init__(
        self,
        case: Case,
        data: tuple[np.ndarray, np.ndarray],
        setting: str,
        apply: Callable[..., tuple[Array, Any]],
        params: Any,
        state: Any,
    ) -> None:
        optimizer = (optax.adam if case.adam else optax.sgd)(case.rate)

        def loss(params: Any, state: Any, x: Array, y: Array) -> tuple[Array, Any]:
            outputs, state = apply(params, state, x)
            each = optax.l2_loss if case.is_xor else optax.softmax_cross_entropy_with_integer_labels
            return each(outputs, y).mean(), state

        # Flat lists, so that a call does not pay to walk a library's own tree of modules.
        self.carry, tree = jax.tree.flatten((params, state, optimizer.init(params), np.float32(0)))

        def step(carry: list[Array], x: Array, y: Array, rows: Array) -> list[Array]:
            params, state, moments, _ = tree.unflatten(carry)
            x, y = (a.at[rows].get(mode="promise_in_bounds") for a in (x, y))
            (value, state), grads = jax.value_and_grad(loss, has_aux=True)(params, state, x, y)
            updates, moments = optimizer.update(grads, moments)
            return jax.tree.leaves((optax.apply_updates(params, updates), state, moments, value))

        def scan(carry: list[Array], x: Array, y: Array, order: Array, steps: int) -> list[Array]:
            def body(i: Array, carry: list[Array]) -> list[Array]:
                # The barrier lets XLA compile a tiny loop whole, as in jnn's own.
                return step(carry, x, y, lax.optimization_barrier(order[i]))

            return lax.fori_loop(0, steps, body, carry)

        self.case, self.scans, self.data = case, "scan" in setting, jax.device_put(data)
        self.orders, self.run = case.batches(), jax.jit(scan if self.scans else step)

    def first_step(self) -> float:
        order = next(self.orders)
        order[0] = np.arange(self.case.batch)
        self._steps(order, 1)
        return float(self.carry[-1])

    def train(self, steps: int) -> int:
        left = steps
        while left > 0:
            self._steps(order := next(self.orders), min(left, len(order)))
            left -= len(order)
        jax.block_until_ready(self.carry)
        return steps

    def _steps(self, order: np.ndarray, count: int) -> None:
        if self.scans:
            self.carry = self.run(self.carry, *self.data, order, count)
        else:
            for rows in order[:count]:
                self.carry = self.run(self.carry, *self.data, rows)
