"""Check the data once, and go through it in chunks that fit in memory."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jnn import losses
from jnn.backends.fusion import on_cpu
from jnn.backprop.objective import Batch, Objective, for_loss
from jnn.core import trees
from jnn.core.arrays import Value, add_gradients, count_rows
from jnn.core.checks import own_params
from jnn.core.layer import Layer
from jnn.core.shapes import sites
from jnn.core.trees import Params
from jnn.losses import Loss
from jnn.rules import WithBackward
from jnn.training import inputs
from jnn.training.workload import workload

CHUNK_BYTES = 256 << 20
CACHED_BYTES = 8 << 20
"""On a CPU, for a product with a vector, whose many small passes are quickest within the cache."""
AT_ONCE, ROW_BYTES = 16, 512 << 10
"""The most directions that go backward together, and about the most that they take for a row."""


@dataclass(frozen=True)
class Rows:
    objective: Objective
    params: Params
    checker: inputs.Checker
    data: Batch

    @staticmethod
    def of(model: Layer, params: Params, x: Any, y: Any, loss: Loss | None) -> "Rows":
        objective, data = Objective(model, loss or losses.squared_error), inputs.unpack((x, y))
        params = own_params(model, params)
        checker = inputs.Checker.of(objective.model, loss, params, data.x)
        return Rows(objective, params, checker, checker.all_but_inputs(data))

    def __len__(self) -> int:
        return count_rows(self.data)

    @property
    def at_once(self) -> int:
        """How many directions are to go backward together."""
        row_bytes = workload(self.checker.model, self.checker.example).row_bytes
        return min(AT_ONCE, 1 + ROW_BYTES // row_bytes)

    def refuse_swapped_backwards(self, what: str) -> None:
        """For a product that goes forward by true derivatives, and comes back by the backward."""
        for path, layer in self.objective.model.walk(containers=True):
            if isinstance(layer, WithBackward):
                raise ValueError(f"{path}: {what} has no meaning with a backward that is swapped")

    def chunks(self, passes: int, most: int = 1 << 14) -> Iterator[tuple[int, Batch]]:
        """Each with its first row's number, where so many ``passes`` are held row by row."""
        model, example = self.checker.model, self.checker.example
        # A weight that a row uses only once needs no gradient for each row.
        built = [
            sum(4 * a.size for a in jax.tree.leaves(site.params))
            for site in sites(model, example)
            if not site.layer.children() and not (site.layer.factors and len(site.output) == 1)
        ]
        load = workload(model, example)
        row_bytes = (1 + max(passes, 1)) * load.row_bytes + max(built, default=0) * bool(passes)
        small = (
            max(CACHED_BYTES, 16 * load.parameter_bytes) if on_cpu() and not passes else CHUNK_BYTES
        )
        count = -(-len(self) // max(1, min(most, min(small, CHUNK_BYTES) // row_bytes)))
        for start in range(0, len(self), size := -(-len(self) // count)):
            x, y, _ = jax.tree.map(lambda a, start=start: a[start : start + size], self.data)
            yield start, Batch(self.checker.inputs(x, start), y)

    def totals(self, function: Callable[[int, Batch], Any], passes: int = 0) -> Any:
        """The sum over the chunks of what ``function`` gives for each."""
        # Waiting for each sum keeps the chunks from piling up on the device.
        return functools.reduce(
            lambda a, b: jax.block_until_ready(add_gradients(a, b)),
            (function(*chunk) for chunk in self.chunks(passes)),
        )

    def like_params(self, flat: dict[str, Any]) -> Params:
        return like_params(self.params, flat)


def like_params(params: Params, flat: dict[str, Any]) -> Params:
    """A whole tree, with zeros where ``flat`` has nothing."""
    zeros = {p: jnp.zeros_like(a) for p, a in trees.flatten(params).items() if p not in flat}
    return trees.merge(params, trees.unflatten(flat | zeros))


def row_weights(loss: Loss, outputs: Value, y: Value) -> Array:
    """How much each row counts in the mean loss. They do not add up to 1."""
    tokens = losses.row_weights(loss, outputs := for_loss(outputs), y)
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(outputs))
    return jnp.ones(count_rows(outputs), dtype) if tokens is None else tokens.astype(dtype)


@jax.jit
def divided(tree: Any, weight: Any) -> Any:
    return jax.tree.map(lambda a: a / jnp.where(weight > 0, weight, 1).astype(a.dtype), tree)
