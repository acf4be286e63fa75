"""Let a kernel stand in for a plain function, under any of JAX's transformations."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jnn.core.devices import ROWS, varying


def with_kernel(
    plain: Callable[..., Any], shared: tuple[int, ...] = (), sums: int | None = None, rank: int = 3
) -> Any:
    """Return ``plain``, run by the kernel of its name in programs that are compiled for a CPU.

    Its arrays hold a value of ``rank`` axes for each example, but for those numbered in ``shared``.
    So do its results, but for those from number ``sums`` on, which are sums over the examples.
    """

    def function(*arguments: Any) -> Any:
        *arrays, settings = arguments
        staged = _staged(plain, shared if sums is None else None, settings)
        is_split = ROWS in jax.sharding.get_abstract_mesh().auto_axes
        if is_split and next(a for a in arrays if a is not None).ndim > rank:
            return _on_each_device(staged, shared, sums, arrays)
        return staged(*arrays)

    return functools.wraps(plain)(function)


def _on_each_device(
    staged: Any, shared: tuple[int, ...], sums: int | None, arrays: list[Any]
) -> Any:
    """XLA cannot divide a kernel between devices, so each runs its own on its share of the rows."""
    by_row = [a is not None and i not in shared for i, a in enumerate(arrays)]
    rows, structures = len(arrays[by_row.index(True)]), []
    extra = -rows % jax.sharding.get_abstract_mesh().shape[ROWS]  # zeros add nothing to any sum

    def on_one(*own: Any) -> Any:
        results, structure = jax.tree.flatten(staged(*own))
        structures.append(structure)
        return results[:sums], [] if sums is None else lax.psum(results[sums:], ROWS)

    each, totals = jax.shard_map(
        on_one,
        in_specs=tuple(PartitionSpec(*[ROWS] * is_rows) for is_rows in by_row),
        out_specs=(PartitionSpec(ROWS), PartitionSpec()),
        check_vma=False,
    )(
        *(
            jnp.pad(a, [(0, extra)] + [(0, 0)] * (a.ndim - 1)) if is_rows else a
            for a, is_rows in zip(arrays, by_row, strict=True)
        )
    )
    return jax.tree.unflatten(structures[0], [a[:rows] for a in each] + totals)


@functools.lru_cache(maxsize=1024)
def _staged(plain: Callable[..., Any], shared: tuple[int, ...] | None, settings: Any) -> Any:
    """Under `jax.vmap`, more examples are one larger call, and anything else is a loop."""
    from jnn.backends import cpu  # not before it is needed, which keeps `import jnn` quick

    reference = jax.jit(lambda *arrays: plain(*arrays, settings), inline=True)  # traced once

    def either(*arrays: Any) -> Any:
        try:
            return differentiable(*arrays)
        except cpu.Declined:
            return reference(*arrays)

    @jax.custom_batching.custom_vmap
    def mappable(*arrays: Any) -> Any:
        wanted = jax.eval_shape(reference, *arrays)
        if not _suit_a_kernel(arrays):
            raise cpu.Declined
        kernel = functools.partial(_kernel, cpu.KERNELS[plain.__name__], settings, wanted)
        return lax.platform_dependent(*arrays, cpu=kernel, default=reference)

    @mappable.def_vmap
    def mapped(size: int, is_mapped: list[Any], *arrays: Any) -> Any:
        if shared is None or any(is_mapped[i] for i in shared):
            looped = jax.custom_batching.sequential_vmap(mappable)
            results = jax.vmap(looped, [0 if each else None for each in is_mapped])(*arrays)
        else:
            results = either(
                *(
                    a if a is None or is_mapped[i] or i in shared else lax.broadcast(a, [size])
                    for i, a in enumerate(arrays)
                )
            )
        return results, jax.tree.map(lambda _: True, results)

    # The hand-coded backward is made of these functions too. Only a derivative of that backward,
    # which a user may ask JAX for, reaches this rule. Its result must be the kernel's own, or
    # under an earlier `jax.vmap` the two could have the mapped axis in different places.
    differentiable: Any = jax.custom_jvp(mappable)
    differentiable.defjvp(
        lambda arrays, tangents: (either(*arrays), jax.jvp(reference, arrays, tangents)[1])
    )

    return jax.jit(either, inline=True)


def _suit_a_kernel(arrays: tuple[Any, ...]) -> bool:
    """Whether they are floats or bits, of known sizes, and each whole on its device."""
    given = [jax.typeof(a) for a in arrays if a is not None]
    return (
        all(a.dtype.kind == "u" or jnp.issubdtype(a.dtype, jnp.floating) for a in given)
        and all(isinstance(size, int) and size > 0 for a in given for size in a.shape)
        and all(axis is None for a in given for axis in a.sharding.spec)
    )


def _kernel(kernel: Callable[..., Any], settings: Any, wanted: Any, *arrays: Any) -> Any:
    """Run a kernel in float32 or float64, and give its results the plain function's types."""
    is_wide = any(a is not None and a.dtype == jnp.float64 for a in arrays)
    dtype = jnp.float64 if is_wide else jnp.float32
    results = kernel(
        *(a if a is None or a.dtype.kind == "u" else a.astype(dtype) for a in arrays), settings
    )

    def typed(result: Array, like: Any) -> Array:
        # Inside shard_map a result varies between the devices as the plain one does.
        result = result.reshape(like.shape).astype(like.dtype)
        return lax.pcast(result, tuple(varying(like) - varying(result)), to="varying")

    return jax.tree.unflatten(
        jax.tree.structure(wanted), map(typed, results, jax.tree.leaves(wanted))
    )
