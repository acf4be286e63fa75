"""More `routines`: layer norm, the softmax of attention, and one step of each recurrent cell."""

import math
from typing import Any

from numba import njit

from jnn.backends.cpu.vectors import beats, exp_parts, lane_sum, square_root, where

Operand = Any


@njit(inline="always")
def exp(x: Any) -> Any:
    scale, p = exp_parts(x)
    return scale * p + scale


@njit(inline="always")
def sigmoid(x: Any) -> Any:
    return 1 / (1 + exp(0 - x))


@njit(inline="always")
def tanh(x: Any) -> Any:
    """From e²ˣ - 1, which keeps its digits near zero."""
    scale, p = exp_parts(x + x)
    less_one = scale * p + (scale - 1)
    return less_one / (less_one + 2)


@njit(inline="always")
def mean_and_gain(x: Operand, t: int, epsilon: float) -> Any:
    total, squares = x.zero, x.zero
    for c in range(0, x.width, x.lanes):
        total += x[0, t, c]
    mean = lane_sum(total) / x.width
    for c in range(0, x.width, x.lanes):
        squares += (x[0, t, c] - mean) * (x[0, t, c] - mean)
    return mean, 1 / square_root(lane_sum(squares) / x.width + epsilon)


def layer_norm(x: Operand, scale: Operand, bias: Operand, y: Operand, epsilon: float) -> None:
    for t in range(x.terms):
        mean, r = mean_and_gain(x, t, epsilon)
        for c in range(0, x.width, x.lanes):
            y[0, t, c] = (x[0, t, c] - mean) * r * scale[0, c] + bias[0, c]


def layer_norm_gradients(
    x: Operand,
    scale: Operand,
    dy: Operand,
    dx: Operand,
    dscale: Operand,
    dbias: Operand,
    epsilon: float,
) -> None:
    for t in range(x.terms):
        (mean, r), plain, weighted = mean_and_gain(x, t, epsilon), x.zero, x.zero
        for c in range(0, x.width, x.lanes):
            xhat, own = (x[0, t, c] - mean) * r, dy[0, t, c]
            plain, weighted = plain + own * scale[0, c], weighted + own * scale[0, c] * xhat
            dscale[0, c] = dscale[0, c] + own * xhat if t else own * xhat
            dbias[0, c] = dbias[0, c] + own if t else own
        level, tilt = lane_sum(plain) / x.width, lane_sum(weighted) / x.width * r
        for c in range(0, x.width, x.lanes):
            dx[0, t, c] = r * (dy[0, t, c] * scale[0, c] - level - (x[0, t, c] - mean) * tilt)


def softmax(scores: Operand, visible: Operand, depth: int) -> None:
    """In place, of scores / √depth. A column is a query, which sees its first terms."""
    gain = 1 / math.sqrt(depth)
    for c in range(0, scores.width, scores.lanes):
        seen, best, total = visible[0, c], scores[0, 0, c], scores.zero
        for t in range(1, scores.terms):
            value = where(seen <= t, best, scores[0, t, c])
            best = where(beats(value, best), value, best)
        for t in range(scores.terms):
            value = where(seen <= t, 0, exp((scores[0, t, c] - best) * gain))
            scores[0, t, c], total = value, total + value
        share = 1 / total
        for t in range(scores.terms):
            scores[0, t, c] *= share


def softmax_backward(p: Operand, dp: Operand, depth: int) -> None:
    """From dp to dscores, in place."""
    gain = 1 / math.sqrt(depth)
    for c in range(0, p.width, p.lanes):
        mean = p.zero
        for t in range(p.terms):
            mean += p[0, t, c] * dp[0, t, c]
        for t in range(p.terms):
            dp[0, t, c] = p[0, t, c] * (dp[0, t, c] - mean) * gain


# The equations are in `layers.recurrent`. A term is a gate, a part of the state or a saved vector.


def lstm_forward(a: Operand, u: Operand, state: Operand, y: Operand, saved: Operand) -> None:
    for r in range(y.rows):
        for c in range(0, y.width, y.lanes):
            i, f = sigmoid(a[r, 0, c] + u[r, 0, c]), sigmoid(a[r, 1, c] + u[r, 1, c])
            g, o = tanh(a[r, 2, c] + u[r, 2, c]), sigmoid(a[r, 3, c] + u[r, 3, c])
            old = state[r, 1, c]
            state[r, 1, c] = new = f * old + i * g
            squashed = tanh(new)
            y[r, c] = state[r, 0, c] = o * squashed
            if saved.rows:
                saved[r, 0, c], saved[r, 1, c], saved[r, 2, c], saved[r, 3, c] = i, f, g, o
                saved[r, 4, c], saved[r, 5, c] = old, squashed


def lstm_backward(saved: Operand, dy: Operand, dstate: Operand, da: Operand) -> None:
    for r in range(dy.rows):
        for c in range(0, dy.width, dy.lanes):
            i, f, g, o = saved[r, 0, c], saved[r, 1, c], saved[r, 2, c], saved[r, 3, c]
            old, squashed, dh = saved[r, 4, c], saved[r, 5, c], dstate[r, 0, c] + dy[r, c]
            dc = dstate[r, 1, c] + dh * o * (1 - squashed * squashed)
            da[r, 0, c], da[r, 1, c] = dc * g * i * (1 - i), dc * old * f * (1 - f)
            da[r, 2, c], da[r, 3, c] = dc * i * (1 - g * g), dh * squashed * o * (1 - o)
            dstate[r, 0, c], dstate[r, 1, c] = dy.zero, dc * f


def gru_forward(a: Operand, u: Operand, state: Operand, y: Operand, saved: Operand) -> None:
    for r in range(y.rows):
        for c in range(0, y.width, y.lanes):
            reset, z = sigmoid(a[r, 0, c] + u[r, 0, c]), sigmoid(a[r, 1, c] + u[r, 1, c])
            n, h = tanh(a[r, 2, c] + reset * u[r, 2, c]), state[r, 0, c]
            y[r, c] = state[r, 0, c] = (1 - z) * n + z * h
            if saved.rows:
                saved[r, 0, c], saved[r, 1, c], saved[r, 2, c] = reset, z, n
                saved[r, 3, c], saved[r, 4, c] = u[r, 2, c], h


def gru_backward(saved: Operand, dy: Operand, dstate: Operand, da: Operand, du: Operand) -> None:
    for r in range(dy.rows):
        for c in range(0, dy.width, dy.lanes):
            reset, z, n, h = saved[r, 0, c], saved[r, 1, c], saved[r, 2, c], saved[r, 4, c]
            dh = dstate[r, 0, c] + dy[r, c]
            da[r, 2, c] = dn = dh * (1 - z) * (1 - n * n)
            da[r, 0, c] = du[r, 0, c] = dn * saved[r, 3, c] * reset * (1 - reset)
            da[r, 1, c] = du[r, 1, c] = dh * (h - n) * z * (1 - z)
            du[r, 2, c], dstate[r, 0, c] = dn * reset, dh * z
