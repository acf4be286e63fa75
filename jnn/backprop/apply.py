"""`Layer.apply`: the fast path, with the hand-coded backward as its derivative.

`jax.custom_vjp` would forbid forward mode. So the derivative is an operation of its own, which is
linear in the tangents: run forward it is the plain model's, and transposed it is `backward`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jnn.backends.fusion import accelerated, for_whole_backward
from jnn.backprop.objective import parameter_gradients
from jnn.core import trees
from jnn.core.arrays import Value, gradient_like, is_float
from jnn.core.autodiff import keeping_constants
from jnn.core.devices import sharded_by_xla, varying_like
from jnn.core.layer import Layer, Training, backward, forward
from jnn.core.reuse import compiled
from jnn.core.trees import Params
from jnn.core.visits import Pass


@compiled
def apply(model: Layer, params: Params, x: Value, training: Training | None) -> Any:
    """Return the outputs and the new running statistics."""
    has_statistics = training and any(map(trees.is_statistic, trees.flatten(params)))
    # XLA drops this pass if the statistics go unused, and otherwise merges it with the other.
    fixed = lax.stop_gradient((params, x)) if has_statistics else ()
    running = (
        Pass(fast_path(model, params, x, training), *fixed, training).running() if fixed else {}
    )
    return _outputs(model, params, x, training), running


def fast_path(model: Layer, params: Params, x: Value, training: Training | None) -> Layer:
    """Out of training it is often only dx that is wanted."""
    return for_whole_backward(model, params, x) if training else accelerated(model)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _outputs(model: Layer, params: Params, x: Value, training: Training | None) -> Value:
    return forward(fast_path(model, params, x, training), params, x, training)[0]


@_outputs.defjvp
def _outputs_and_tangents(model: Layer, point: Any, tangents: Any) -> tuple[Value, Value]:
    fast = fast_path(model, *point)
    y, saved = forward(fast, *point)
    known, structure = jax.tree.flatten((y, point, keeping_constants(saved)))

    def push(known: list[Any], tangents: list[Any]) -> list[Any]:
        y, (params, x, training), _ = jax.tree.unflatten(structure, known)
        direction = _from_floats(tangents, (params, x))
        dy = jax.jvp(lambda p, x: forward(model, p, x, training)[0], (params, x), direction)[1]
        return trees.cast_like(_floats(dy, y), _floats(y, y))

    def pull(known: list[Any], cotangents: list[Any]) -> list[Any]:
        y, (params, x, _), saved = jax.tree.unflatten(structure, known)

        def gradients(params: Params, x: Value, saved: Any, dy: Value) -> list[Any]:
            dparams, dx = backward(fast, params, saved(), dy)
            return jax.tree.leaves((parameter_gradients(dparams, params), gradient_like(dx, x)))

        dy, given = gradient_like(_from_floats(cotangents, y), y), _floats((params, x), (params, x))
        found = sharded_by_xla(gradients, params, x, saved, dy, like=given)
        return list(map(varying_like, found, given))

    results = tuple(i for i, leaf in enumerate(jax.tree.leaves(y)) if is_float(leaf))
    derivative = _Derivative(push, pull, len(known), results)
    dy = _tangents.bind(*known, *_floats(tangents[:2], point[:2]), derivative=derivative)
    return y, _from_floats(dy, y)


def _floats(tree: Any, like: Any) -> list[Any]:
    both = zip(jax.tree.leaves(tree), jax.tree.leaves(like), strict=True)
    return [leaf for leaf, twin in both if is_float(twin)]


def _from_floats(floats: Any, like: Any) -> Any:
    """Undo `_floats`, with what JAX takes as the tangent of an integer."""
    rest = iter(floats)
    return jax.tree.map(
        lambda a: next(rest) if is_float(a) else np.zeros(a.shape, jax.dtypes.float0), like
    )


@dataclass(frozen=True, repr=False)
class _Derivative:
    """Its operands are ``count`` known values, and then the tangents."""

    push: Callable[..., list[Any]]
    pull: Callable[..., list[Any]]
    count: int
    results: tuple[int, ...]  # which known values the results are the tangents of


def _run(*operands: Any, derivative: _Derivative) -> list[Any]:
    return derivative.push(list(operands[: derivative.count]), list(operands[derivative.count :]))


def _transposed(cotangents: list[Any], *operands: Any, derivative: _Derivative) -> list[Any]:
    found = derivative.pull(
        list(operands[: derivative.count]), list(map(ad.instantiate_zeros, cotangents))
    )
    each = zip([None] * derivative.count + found, operands, strict=True)
    return [d if ad.is_undefined_primal(operand) else None for d, operand in each]


def _mapped(operands: Any, axes: Any, derivative: _Derivative) -> tuple[Any, list[int]]:
    size = next(a.shape[axis] for a, axis in zip(operands, axes, strict=True) if axis is not None)
    operands, axes = list(operands), list(axes)
    for i in (*derivative.results, *range(derivative.count, len(operands))):
        operands[i], axes[i] = batching.bdim_at_front(operands[i], axes[i], size), 0
    push, pull = (
        jax.vmap(f, (axes[: derivative.count], 0)) for f in (derivative.push, derivative.pull)
    )
    results = _tangents.bind(
        *operands, derivative=_Derivative(push, pull, derivative.count, derivative.results)
    )
    return results, [0] * len(results)


def _differentiated(operands: Any, tangents: Any, derivative: _Derivative) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(partial(_run, derivative=derivative), tuple(operands), tangents)


_tangents = Primitive("jnn_tangents")
_tangents.multiple_results = True
_tangents.def_impl(_run)
_tangents.def_abstract_eval(
    lambda *a, derivative: [a[i].to_tangent_aval() for i in derivative.results]
)
mlir.register_lowering(_tangents, mlir.lower_fun(_run))
ad.primitive_jvps[_tangents] = _differentiated
ad.primitive_transposes[_tangents] = _transposed
batching.primitive_batchers[_tangents] = _mapped
