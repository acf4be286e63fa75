"""Data parallelism: every device holds the model and takes a share of each batch.

The step is written for a whole batch and XLA divides it, so devices change no result.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jnn.core.arrays import is_key
from jnn.core.devices import ROWS


def mesh_of(devices: Sequence[Any] | None) -> Mesh | None:
    if devices is None:
        return None
    if not isinstance(devices, Sequence) or not devices or len(set(devices)) < len(devices):
        raise ValueError(f"devices must be a list of different devices, got {devices!r}")
    return Mesh(np.array(devices), (ROWS,))


def place(tree: Any, mesh: Mesh | None) -> Any:
    """Copy arrays that are the same in every process to every device."""
    if mesh is None:
        return jax.tree.map(lambda a: a if isinstance(a, Array) else jax.device_put(a), tree)
    everywhere = NamedSharding(mesh, PartitionSpec())

    def copy(leaf: Any) -> Array:
        if isinstance(leaf, Array) and leaf.sharding == everywhere:
            return leaf
        if is_key(leaf):
            return jax.random.wrap_key_data(
                copy(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf)
            )
        return jax.make_array_from_process_local_data(everywhere, np.asarray(leaf), np.shape(leaf))

    return jax.tree.map(copy, tree)


def local(tree: Any, mesh: Mesh | None) -> Any:
    """Undo `place`."""
    if mesh is None:
        return tree
    return jax.tree.map(
        lambda a: a.addressable_data(0) if is_key(a) else jax.device_put(to_host(a)), tree
    )


def to_host(array: Any) -> np.ndarray:
    """An array that is whole on every device, in this process or in several."""
    is_spread = isinstance(array, Array) and not array.is_fully_addressable
    return np.asarray(array.addressable_data(0) if is_spread else array)


def from_any_mesh(tree: Any) -> Any:
    """Arrays that the user has spread over devices come to the host, to be placed anew."""

    def is_spread(leaf: Any) -> bool:
        return isinstance(leaf, Array) and isinstance(leaf.sharding, NamedSharding)

    return jax.tree.map(lambda leaf: to_host(leaf) if is_spread(leaf) else leaf, tree)


def using(mesh: Mesh | None) -> Any:
    """A context in which this mesh, or none, is in force, whatever mesh the user has set."""
    is_set = mesh is not None or not jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(mesh) if is_set else contextlib.nullcontext()


def shared_out(batch: Any, mesh: Mesh | None) -> Any:
    if mesh is None:
        return batch
    return lax.with_sharding_constraint(batch, NamedSharding(mesh, PartitionSpec(ROWS)))


def whole_on_each(tree: Any, mesh: Mesh | None) -> Any:
    if mesh is None:
        return tree
    return lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def spans_processes(mesh: Mesh | None) -> bool:
    return mesh is not None and len({d.process_index for d in mesh.devices.flat}) > 1


@contextlib.contextmanager
def explained(mesh: Mesh | None) -> Iterator[None]:
    """Say what a failed exchange between processes means."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not spans_processes(mesh) or not re.search("gloo|nccl|unavailable", str(error), re.I):
            raise
        raise ConnectionError(
            "another process has died or cannot be reached. Start them all again, and resume "
            "from the checkpoint"
        ) from error


def writes_files(mesh: Mesh | None) -> bool:
    return not spans_processes(mesh) or jax.process_index() == 0


def gathered(values: Sequence[float], mesh: Mesh | None) -> np.ndarray:
    """Return a row of ``values`` for each process, so that all can come to the same decision."""
    if not spans_processes(mesh):
        return np.array([values], float)
    from jax.experimental.multihost_utils import process_allgather

    return np.asarray(process_allgather(np.array(values, np.float32)), float)
