"""Data parallelism: every device holds the model and takes a share of each batch."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "batch"


def mesh_of(devices: Sequence[Any] | None) -> Mesh | None:
    if devices is None:
        return None
    if not isinstance(devices, Sequence) or not devices or len(set(devices)) < len(devices):
        raise ValueError(f"devices must be a list of different devices, got {devices!r}")
    return Mesh(np.array(devices), (AXIS,))


def place(tree: Any, mesh: Mesh | None) -> Any:
    """Copy arrays that are the same in every process to every device."""
    if mesh is None:
        return jax.device_put(tree)
    everywhere = NamedSharding(mesh, PartitionSpec())

    def copy(leaf: Any) -> Array:
        if isinstance(leaf, Array) and leaf.sharding == everywhere:
            return leaf
        return jax.make_array_from_process_local_data(everywhere, np.asarray(leaf), np.shape(leaf))

    return jax.tree.map(copy, tree)


def local(tree: Any, mesh: Mesh | None) -> Any:
    """Undo `place`."""
    if mesh is None:
        return tree
    return jax.tree.map(lambda leaf: jax.device_put(np.asarray(leaf.addressable_data(0))), tree)


def over_devices(compute: Callable[..., Any], mesh: Mesh | None, shared: Any, rows: Any) -> Any:
    """Split ``rows`` between the devices and run ``compute(shared, rows, first row, axis)``.

    Of its two results the first is summed, and the second must be the same on each device.
    """
    if mesh is None:
        return compute(shared, rows, 0, None)

    def part(shared: Any, rows: Any) -> Any:
        first = lax.axis_index(AXIS) * len(jax.tree.leaves(rows)[0])
        summed, same = compute(shared, rows, first, AXIS)
        return lax.psum(summed, AXIS), same

    specs = PartitionSpec(), PartitionSpec(AXIS)
    return jax.shard_map(part, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False)(
        shared, rows
    )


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
