"""What a pass must know when its arrays are spread over devices."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

ROWS = "jnn_rows"
"""The axis of the mesh along which `fit` shares out a batch."""


def varying(x: Any) -> frozenset[str]:
    """Inside `jax.shard_map`, the axes along which x differs between the devices."""
    kind = jax.typeof(x).manual_axis_type
    return kind.varying if kind else frozenset()


def varying_like(dx: Array, x: Array) -> Array:
    """Devices that share a value add up their gradients for it."""
    dx = lax.psum(dx, tuple(varying(dx) - varying(x)))
    return lax.pcast(dx, tuple(varying(x) - varying(dx)), to="varying")


def sharded_by_xla(function: Callable[..., Any], *arguments: Any, like: Any = None) -> Any:
    """Call a function, leaving XLA to divide its work even on a mesh whose axes are explicit.

    There, each sum over the rows would have to say where its result goes. The results are laid out
    as ``like`` is, or else whole on every device.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    layout = jax.tree.map(lambda a: NamedSharding(mesh, jax.typeof(a).sharding.spec), like)
    layout = NamedSharding(mesh, PartitionSpec()) if like is None else layout
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=layout)(
            *arguments
        )
