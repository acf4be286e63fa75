"""Recurrent layers, with PyTorch's equations and order of gates. The state starts at zero.

A cell gets a = x Wₓ + bₓ and u = h Wₕ + bₕ, each with all the gates side by side.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jnn.core.arrays import Shape
from jnn.core.errors import positive
from jnn.core.layer import Layer, key_of
from jnn.core.trees import Params
from jnn.layers.dense import Dense, dense_forward
from jnn.layers.window import check_images

State = tuple[Array, ...]  # h, and then whatever else a cell carries


class Cell(NamedTuple):
    """One step's two functions, and how many vectors it has in a, in its state and in ``saved``."""

    name: str
    forward: Any
    backward: Any
    gates: int
    states: int
    saves: int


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


def recurrent_forward(a: Array, weight: Array, bias: Array, cell: Cell) -> tuple[Array, Any]:
    """Run a cell from the first step to the last. Returns each h, and what the cell saved."""

    def step(state: State, a: Array) -> tuple[State, Any]:
        u, _ = dense_forward({"weight": weight, "bias": bias}, state[0])
        state, saved = cell.forward(a, u, state)
        return state, (state[0], jnp.concatenate(saved, -1) if cell.saves else None)

    start = (jnp.zeros_like(a[..., 0, : len(weight)]),) * cell.states
    return _along_steps(step, start, a)


def recurrent_backward(saved: Array, dy: Array, weight: Array, cell: Cell) -> tuple[Array, Any]:
    """From the last step to the first. Returns each da, and each du unless that is the same."""

    def step(dstate: State, own: tuple[Array, Array]) -> tuple[State, Any]:
        saved, dy = own
        dh = dstate[0] + dy  # h goes on to the next step, and is an output too
        da, du, (dh, *others) = cell.backward(jnp.split(saved, cell.saves, -1), (dh, *dstate[1:]))
        return (dh + du @ weight.T, *others), (da, None if du is da else du)

    end = (jnp.zeros_like(dy[..., 0, :]),) * cell.states
    return _along_steps(step, end, (saved, dy), reverse=True)


def _along_steps(step: Any, state: State, arrays: Any, reverse: bool = False) -> Any:
    by_step = jax.tree.map(lambda array: jnp.moveaxis(array, -2, 0), arrays)
    _, results = lax.scan(step, state, by_step, reverse=reverse)
    return jax.tree.map(lambda array: jnp.moveaxis(array, 0, -2), results)


class _Hidden(Dense):
    linear = False  # no rule reaches inside the loop


@dataclass(frozen=True)
class Recurrent(Layer):
    """Run a cell along a sequence: (..., T, C) to (..., T, features).

    Only the product with h is inside the loop. a, and both weights' gradients, are each one
    product over all the steps, made by the dense children ``input`` and ``hidden``.
    """

    features: int

    stepwise = True
    loop, loop_backward = staticmethod(recurrent_forward), staticmethod(recurrent_backward)
    cell: ClassVar[Cell]

    def __post_init__(self) -> None:
        width = self.cell.gates * positive(self.features, f"{type(self).__name__} features")
        vars(self).update(input=Dense(width), hidden=_Hidden(width))

    def init(self, key: Array, shape: Shape) -> Params:
        check_images(shape, 1)
        shapes = {"input": shape, "hidden": (self.features,)}
        return {n: child.init(key_of(key, n), shapes[n]) for n, child in self.children().items()}

    def forward(self, params: Params, x: Array) -> tuple[Array, Any]:
        a, of_input = self.forward_child("input", params, x, None)
        h, of_cells = self.loop(a, params["hidden"]["weight"], params["hidden"]["bias"], self.cell)
        before = jnp.concatenate([jnp.zeros_like(h[..., :1, :]), h[..., :-1, :]], -2)
        # For what it saves. Its output was made step by step, and XLA does not make it again.
        _, of_hidden = self.forward_child("hidden", params, before, None)
        return h, (of_input, of_cells, of_hidden)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        of_input, of_cells, of_hidden = saved
        da, du = self.loop_backward(of_cells, dy, params["hidden"]["weight"], self.cell)
        dhidden, _ = self.backward_child("hidden", params, of_hidden, da if du is None else du)
        dinput, dx = self.backward_child("input", params, of_input, da)
        return dinput | dhidden, dx


class LSTM(Recurrent):
    """Long short-term memory."""

    cell = Cell("lstm", lstm_cell_forward, lstm_cell_backward, gates=4, states=2, saves=6)


class GRU(Recurrent):
    """The gated recurrent unit."""

    cell = Cell("gru", gru_cell_forward, gru_cell_backward, gates=3, states=1, saves=5)
