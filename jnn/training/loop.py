"""The compiled loop around the step. A sweep is `jax.vmap` of it."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jnn.backprop.objective import Batch
from jnn.training import devices
from jnn.training.batches import Block
from jnn.training.step import Record, State, Step

FIXED_LAPS = 32
"""The length of the loop on a GPU or TPU, where a length known only at run time would make the
device wait for the host after each step. Fewer laps than this are run one at a time."""


@dataclass(frozen=True)
class Loop:
    """Two loops are equal only if they compile to the same program."""

    step: Step = field(compare=False)
    program: Hashable
    mesh: Mesh | None
    on_cpu: bool
    blank: Record = field(compare=False)  # with the names that a step records
    is_mapped: bool = False  # over the runs of a sweep

    def run(self, state: State, block: Block, first: int, last: int) -> tuple[State, Record]:
        """Train on the laps from ``first`` to ``last``. Returns the state and the records."""
        whole, rest = divmod(last - first, FIXED_LAPS)
        counts, records = [last - first] if self.on_cpu else [FIXED_LAPS] * whole + [1] * rest, []
        with devices.using(self.mesh):
            for count in counts:
                compiled = _of_any_length if self.on_cpu else _of_fixed_length
                state, own = compiled(
                    self, block.sizes, count, state, block.data, block.order, first
                )
                records.append(own)
                first += count

        def joined(*arrays: Array) -> np.ndarray:
            parts = [devices.to_host(a)[..., :n, :] for a, n in zip(arrays, counts, strict=True)]
            return np.concatenate(parts, -2).reshape(*parts[0].shape[:-2], -1)

        return state, jax.tree.map(joined, *records)

    def advance(
        self,
        sizes: tuple[int, ...],
        count: Any,
        state: State,
        data: Batch,
        order: Array,
        first: Any,
    ) -> tuple[State, Record]:
        def carried(state: State) -> State:
            # A CPU updates a narrow matrix faster as one long row, unless the batch is one row,
            # whose outer product fuses into the update.
            if not self.on_cpu or sizes[0] == 1:
                return state
            return jax.tree.map(lambda a: a.ravel() if _is_narrow(a) else a, state)

        def shaped(flat: State) -> State:
            return jax.tree.map(lambda a, like: a.reshape(like.shape), flat, state)

        def lap(i: Array, carry: tuple[State, Record]) -> tuple[State, Record]:
            rows = lax.dynamic_index_in_dim(
                order, first + i, 0, False, allow_negative_indices=False
            )
            # XLA compiles a loop as a single function, which is far faster for a tiny model, only
            # if it reads few bytes. The barrier stops it from counting the whole table as read.
            rows = lax.optimization_barrier(rows) if self.on_cpu else rows
            after, own = self._lap(shaped(carry[0]), data, rows, sizes)
            return carried(after), jax.tree.map(functools.partial(_noted, i), carry[1], own)

        dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(state.params))
        blank = jnp.zeros((count if isinstance(count, int) else len(order), len(sizes)), dtype)
        records = jax.tree.map(lambda _: blank, self.blank)
        after, records = lax.fori_loop(0, count, lap, (carried(state), records))
        return devices.whole_on_each((shaped(after), records), self.mesh)

    def _lap(self, state: State, data: Batch, rows: Array, sizes: tuple[int, ...]) -> Any:
        """Take a step for each size. All are equal but the last."""

        def step(state: State, rows: Array) -> tuple[State, Record]:
            return self.step(state, devices.shared_out(take(data, rows), self.mesh))

        records = []
        if len(sizes) > 1:
            state, before = lax.scan(step, state, rows[: -sizes[-1]].reshape(-1, sizes[0]))
            records.append(before)
        state, last = step(state, rows[-sizes[-1] :])
        return state, jax.tree.map(lambda *each: jnp.hstack(each), *records, last)


def _noted(lap: Array, table: Array, values: Array) -> Array:
    values = values.astype(table.dtype)
    return lax.dynamic_update_index_in_dim(table, values, lap, 0, allow_negative_indices=False)


def take(data: Batch, rows: Array) -> Batch:
    options: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    return jax.tree.map(lambda array: array.at[rows].get(**options), data)


def _advance(loop: Loop, sizes: tuple[int, ...], count: Any, *arrays: Any) -> tuple[State, Record]:
    advance = functools.partial(loop.advance, sizes, count)
    return (jax.vmap(advance, (0, None, 0, None)) if loop.is_mapped else advance)(*arrays)


_of_any_length = jax.jit(_advance, static_argnums=(0, 1))
_of_fixed_length = jax.jit(_advance, static_argnums=(0, 1, 2))


def _is_narrow(leaf: Array) -> bool:
    return leaf.ndim == 2 and leaf.shape[1] < 64 <= leaf.shape[0]
