"""Send many cotangents back through one forward pass.

The Gauss-Newton matrix is Σ Jᵀ H J over the rows, where J is the Jacobian of a row's K outputs and
H is its loss's Hessian for them. With H = S Sᵀ, that is a sum of outer products of the gradients
Jᵀ S e, one for each of the K directions e. One direction of random signs gives the same on average.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jnn.backprop.examples import Use, uses_by_parameter
from jnn.core import trees
from jnn.core.arrays import Value, count_rows, gradient_like, widened
from jnn.core.visits import Pass


def turns_for(width: int, most: int) -> tuple[int, int]:
    """In how many turns K directions go, and how many in each."""
    turns = -(-width // most)
    return turns, -(-width // turns)


def summed_over_axes(measure: Callable[[Array], Any], width: int, at_once: int) -> Any:
    """Add up what ``measure`` gives for some of the K unit vectors at a time, as (D, K)."""
    turns, count = turns_for(width, at_once)

    def take(turn: Any) -> Any:
        return measure(jax.nn.one_hot(turn * count + jnp.arange(count), width))

    if turns == 1:
        return take(0)
    start = trees.zeros_like(jax.eval_shape(take, 0))
    return lax.fori_loop(0, turns, lambda i, total: jax.tree.map(jnp.add, total, take(i)), start)


def uses_for(
    forward: Pass, cotangent: Callable[[Array], Value], directions: Array
) -> list[list[Use]]:
    """`uses_by_parameter`, in which each dy has a leading axis for the directions."""
    groups: list[list[Use]] = []

    def dys(direction: Array) -> Any:
        e = jnp.broadcast_to(direction, (count_rows(forward.outputs), direction.shape[-1]))
        _, visits = forward.backward(gradient_like(cotangent(e), forward.outputs))
        groups[:] = uses_by_parameter(forward, visits, lambda path: not trees.is_statistic(path))
        return [[use.visit.dy for use in group] for group in groups]

    each = jax.vmap(dys)(directions)
    return [with_dys(group, own) for group, own in zip(groups, each, strict=True)]


def with_dys(group: list[Use], dys: list[Value]) -> list[Use]:
    return [Use(u.visit._replace(dy=dy), u.places) for u, dy in zip(group, dys, strict=True)]


def stacked_factors(use: Use) -> tuple[Array, Array] | None:
    """A use's factors with the directions' axis, which has length 1 on the side that is fixed."""
    visit = use.visit
    if visit.layer.factors and "weight" in use.places and use.places.keys() <= {"weight", "bias"}:
        for axes in (None, 0), (0, None):
            with contextlib.suppress(ValueError):  # that side does depend on dy
                both = jax.vmap(lambda dy: visit.layer.factors(visit.saved, dy), 0, axes)(visit.dy)
                inputs, cotangents = (widened(a if a.ndim == 4 else a[None]) for a in both)
                return inputs, cotangents
    return None
