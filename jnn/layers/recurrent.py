"""Recurrent layers, with PyTorch's equations and order of gates. The state starts at zero.

A cell gets a = x Wₓ + bₓ and u = h Wₕ + bₕ, each with all the gates side by side.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jnn.core.arrays import Shape
from jnn.core.errors import positive
from jnn.core.layer import Layer, key_of
from jnn.core.trees import Params
from jnn.layers.dense import Dense
from jnn.layers.window import check_images

State = tuple[Array, ...]  # h, and then whatever else a cell carries


def lstm_cell_forward(a: Array, u: Array, state: State) -> tuple[State, Any]:
    """c' = f c + i g and h' = o tanh c', for sigmoid gates i, f and o, and g = tanh."""
    i, f, g, o = jnp.split(a + u, 4, -1)
    i, f, g, o = lax.logistic(i), lax.logistic(f), jnp.tanh(g), lax.logistic(o)
    c = f * state[1] + i * g
    squashed = jnp.tanh(c)
    return (o * squashed, c), (i, f, g, o, state[1], squashed)


def lstm_cell_backward(saved: Any, dstate: State) -> tuple[Array, Array, State]:
    """Return da, du, and the earlier state's gradient other than through u."""
    (i, f, g, o, old_c, squashed), (dh, dc) = saved, dstate
    dc += dh * o * (1 - squashed**2)  # c' reaches the loss through h', and through the next c
    di, df, dg, do = dc * g, dc * old_c, dc * i, dh * squashed
    dgates = [di * i * (1 - i), df * f * (1 - f), dg * (1 - g * g), do * o * (1 - o)]
    da = jnp.concatenate(dgates, -1)
    return da, da, (jnp.zeros_like(dh), dc * f)


def gru_cell_forward(a: Array, u: Array, state: State) -> tuple[State, Any]:
    """h' = (1 - z) n + z h, for sigmoid gates r and z, and n = tanh(aₙ + r uₙ)."""
    (a_r, a_z, a_n), (u_r, u_z, u_n), (h,) = jnp.split(a, 3, -1), jnp.split(u, 3, -1), state
    r, z = lax.logistic(a_r + u_r), lax.logistic(a_z + u_z)
    n = jnp.tanh(a_n + r * u_n)
    return ((1 - z) * n + z * h,), (r, z, n, u_n, h)


def gru_cell_backward(saved: Any, dstate: State) -> tuple[Array, Array, State]:
    """Return da, du, and the earlier state's gradient other than through u."""
    (r, z, n, u_n, h), (dh,) = saved, dstate
    da_n = dh * (1 - z) * (1 - n * n)
    da_r, da_z = da_n * u_n * r * (1 - r), dh * (h - n) * z * (1 - z)
    da, du = (jnp.concatenate([da_r, da_z, last], -1) for last in (da_n, da_n * r))
    return da, du, (dh * z,)


class _Hidden(Dense):
    linear = False  # no rule reaches inside the loop


@dataclass(frozen=True)
class Recurrent(Layer):
    """Run a cell along a sequence: (..., T, C) to (..., T, features).

    Only the product with h is inside the loop. a, and both weights' gradients, are each one
    product over all the steps, made by the dense children ``input`` and ``hidden``.
    """

    features: int

    gates: ClassVar[int]
    states: ClassVar[int]
    cell_forward: ClassVar[Any]
    cell_backward: ClassVar[Any]

    def __post_init__(self) -> None:
        width = self.gates * positive(self.features, f"{type(self).__name__} features")
        vars(self).update(input=Dense(width), hidden=_Hidden(width))

    def init(self, key: Array, shape: Shape) -> Params:
        check_images(shape, 1)
        shapes = {"input": shape, "hidden": (self.features,)}
        return {n: child.init(key_of(key, n), shapes[n]) for n, child in self.children().items()}

    def forward(self, params: Params, x: Array) -> tuple[Array, Any]:
        def step(state: State, a: Array) -> tuple[State, Any]:
            u, of_product = self.forward_child("hidden", params, state[0], None)
            new, of_cell = self.cell_forward(a, u, state)
            return new, (state[0], new[0], (of_product, of_cell))

        a, of_input = self.forward_child("input", params, x, None)
        start = (jnp.zeros_like(a[..., 0, : self.features]),) * self.states
        _, (before, after, of_steps) = lax.scan(step, start, jnp.moveaxis(a, -2, 0))
        # For what it saves. Its output was made step by step, and XLA does not make it again.
        _, of_hidden = self.forward_child("hidden", params, jnp.moveaxis(before, 0, -2), None)
        return jnp.moveaxis(after, 0, -2), (of_input, of_hidden, of_steps)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        """From the last step to the first. Each h gets its own dy, and the next step's gradient."""

        def step(dstate: State, own: Any) -> tuple[State, Any]:
            dy, (of_product, of_cell) = own
            da, du, (dh, *others) = self.cell_backward(of_cell, (dstate[0] + dy, *dstate[1:]))
            _, through_u = self.backward_child("hidden", params, of_product, du)
            return (dh + through_u, *others), (da, du)

        of_input, of_hidden, of_steps = saved
        end = (jnp.zeros_like(dy[..., 0, :]),) * self.states
        _, by_step = lax.scan(step, end, (jnp.moveaxis(dy, -2, 0), of_steps), reverse=True)
        da, du = jax.tree.map(lambda d: jnp.moveaxis(d, 0, -2), by_step)
        dhidden, _ = self.backward_child("hidden", params, of_hidden, du)
        dinput, dx = self.backward_child("input", params, of_input, da)
        return dinput | dhidden, dx


class LSTM(Recurrent):
    """Long short-term memory."""

    gates, states = 4, 2
    cell_forward, cell_backward = staticmethod(lstm_cell_forward), staticmethod(lstm_cell_backward)


class GRU(Recurrent):
    """The gated recurrent unit."""

    gates, states = 3, 1
    cell_forward, cell_backward = staticmethod(gru_cell_forward), staticmethod(gru_cell_backward)
