"""A measure of an optimizer that does not depend on how it is traced."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jnn.core import trees
from jnn.core.trees import Params
from jnn.training.optimizers import Optimizer, bowl, offered


def signature(optimizer: Optimizer, params: Params) -> list[float] | None:
    """Measure how far an optimizer moves, at several places in its schedule, for set gradients.

    Unlike its digest, this stays the same in another version of JAX. One that calls Python, as to
    log its gradients, must see no invented ones, and has no signature.
    """
    return None if optimizer.callbacks else _signature(optimizer, params).tolist()


@functools.partial(jax.jit, static_argnums=0)
def _signature(optimizer: Optimizer, params: Params) -> Array:
    ones = jax.tree.map(jnp.ones_like, optimizer.shown(params))
    transform = optax.with_extra_args_support(optimizer.build())

    def probe(state: Any, case: tuple[Array, Array]) -> tuple[Any, Array]:
        count, size = case
        state = jax.tree.map(
            lambda s: jnp.full_like(s, count) if s.dtype == jnp.int32 and not s.ndim else s, state
        )
        grads = jax.tree.map(lambda one: one * size.astype(one.dtype), ones)
        extras = offered(optimizer.extras, bowl(ones)[0], grads, lambda w: bowl(w)[:2])
        updates, new = transform.update(grads, state, ones, **extras)
        means = jnp.stack([u.astype(jnp.float32).mean() for u in jax.tree.leaves(updates)])
        return trees.cast_like(new, state), means

    counts = jnp.array([1, 2, 3, 10, 30, 100, 300, 1000, 10**4, 10**5])
    sizes = jnp.array([0, 1e-8, 1, 0.5, 2, 0.1, 1, 0.3, 100, 1])
    return jax.lax.scan(probe, transform.init(ones), (counts, sizes))[1].sum(1)
