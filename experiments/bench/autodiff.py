"""The training loop of the JAX peers: `jax.grad` and Optax, as a jitted step or a whole loop."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax import Array, lax

from experiments.bench.cases import Case


def settings(case: Case) -> list[str]:
    return ["step", "scan"]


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

        def step(carry: list[Array], x: Array, y: Array) -> list[Array]:
            params, state, moments, _ = tree.unflatten(carry)
            (value, state), grads = jax.value_and_grad(loss, has_aux=True)(params, state, x, y)
            updates, moments = optimizer.update(grads, moments)
            return jax.tree.leaves((optax.apply_updates(params, updates), state, moments, value))

        def scan(carry: list[Array], x: Array, y: Array, steps: int) -> list[Array]:
            return lax.fori_loop(
                0, steps, lambda i, carry: step(carry, x[i % len(x)], y[i % len(x)]), carry
            )

        x, y = (a.reshape(-1, case.batch, *a.shape[1:]) for a in data)
        self.scans = setting == "scan"
        self.data = jax.device_put((x, y) if self.scans else list(zip(x, y, strict=True)))
        self.run = jax.jit(scan if self.scans else step)

    def first_step(self) -> float:
        self.train(1)
        return float(self.carry[-1])

    def train(self, steps: int) -> int:
        if self.scans:
            self.carry = self.run(self.carry, *self.data, steps)
        else:
            for i in range(steps):
                self.carry = self.run(self.carry, *self.data[i % len(self.data)])
        jax.block_until_ready(self.carry)
        return steps
