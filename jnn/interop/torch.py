"""Parameters from PyTorch's tensors."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnn.core import trees
from jnn.core.layer import Layer
from jnn.core.shapes import Site, declared_or, parameter_shapes, sites
from jnn.core.trees import Params
from jnn.core.wrapper import unwrapped
from jnn.interop.feature_order import reordered
from jnn.interop.torch_modules import Module, modules_of
from jnn.layers.attention import Projection
from jnn.layers.conv import Conv, ConvTranspose
from jnn.layers.dense import Dense
from jnn.layers.embedding import Embedding, Positions

ROLES = {"scale": "weight", "running/mean": "running_mean", "running/var": "running_var"}


def from_torch(
    model: Layer, state_dict: Any, shape: Any = None, order: Sequence[str] | None = None
) -> Params:
    """Return the model's parameters, from a state dict or a safetensors file of the same network.

    ``shape`` is one example's, with the channels last. Each layer in turn takes the first module
    left whose weight fits it. ``order`` gives the modules' names, if they come in another order.
    """
    shape = declared_or(model, shape) if hasattr(model, "input_shape") else shape
    wanted, left, used = parameter_shapes(model, shape), modules_of(state_dict, order), []
    found = {}
    for site in sites(model, shape):
        if not site.layer.children() and (own := trees.flatten(trees.at(wanted, site.path))):
            used.append(module := _take(left, site, own))
            for name, values in _converted(module, site, own).items():
                found[trees.join(site.path, name)] = values
    if missing := trees.flatten(wanted).keys() - found.keys():
        raise ValueError(f"nothing says which of PyTorch's tensors is {min(missing)}")
    if strays := [m.described(role) for m in left if not _is_copy(m, used) for role in m.tensors]:
        raise ValueError(
            f"the model has no place for {', '.join(strays[:8])}" + ", ..." * (len(strays) > 8)
        )
    params = trees.merge(wanted, trees.unflatten(reordered(model, shape, found)))
    return jax.tree.map(lambda a, like: jnp.asarray(a, like.dtype), params, wanted)


def _take(left: list[Module], site: Site, own: dict[str, Any]) -> Module:
    layer = unwrapped(site.layer)
    main = next(name for name in ("weight", "scale", *own) if name in own)
    alike = [
        module
        for module in left
        if "weight" in module.tensors
        and ("running_mean" in module.tensors) <= ("running/mean" in own)
    ]
    for module in sorted(
        alike, key=lambda m: m.is_embedding != isinstance(layer, Embedding | Positions)
    ):
        weight = _in_our_layout(module.tensors["weight"], layer, main, own[main].shape)
        if isinstance(layer, Projection) and weight.shape == (len(weight), 3 * own[main].shape[1]):
            at = left.index(module)
            left[at : at + 1] = module.thirds()
            return left.pop(at)
        if weight.shape == own[main].shape:
            left.remove(module)
            return module
    theirs = own[main].shape
    theirs = (
        (*theirs[:-3:-1], *theirs[:-2])
        if isinstance(layer, Dense | Conv | ConvTranspose)
        else theirs
    )
    ranks = {own[main].ndim, 1} if main == "scale" else {own[main].ndim}
    nearest = [m.described("weight") for m in alike if m.tensors["weight"].ndim in ranks]
    lacking = [f"{m.name} has no weight" for m in left if "weight" not in m.tensors]
    raise ValueError(
        f"{site.path}: no tensor fits its {main}, which PyTorch would have as {theirs}. "
        + "; ".join(
            [*lacking, *(f"{each} is left" for each in nearest[:3])]
            or ["None of that rank is left"]
        )
    )


def _converted(module: Module, site: Site, own: dict[str, Any]) -> dict[str, np.ndarray]:
    roles = {ROLES.get(name, name if name == "bias" else "weight"): name for name in own}
    for role in module.tensors.keys() - roles.keys():
        raise ValueError(f"{site.path} has no place for {module.described(role)}")
    found = {}
    for role, name in roles.items():
        if role not in module.tensors:
            raise ValueError(f"{site.path} needs {module.name}.{role}, which is missing")
        found[name] = _in_our_layout(
            module.tensors[role], unwrapped(site.layer), name, own[name].shape
        )
        if found[name].shape != own[name].shape:
            raise ValueError(
                f"{site.path} needs a {name} of {own[name].shape}, not {module.described(role)}"
            )
    return found


def _in_our_layout(tensor: np.ndarray, layer: Layer, name: str, shape: Any) -> np.ndarray:
    """PyTorch puts the two axes of channels first, and the other way round."""
    if name == "weight" and isinstance(layer, Dense | Conv | ConvTranspose):
        return np.moveaxis(tensor, (0, 1), (-1, -2)) if tensor.ndim > 1 else tensor
    if isinstance(layer, Positions) and tensor.shape == (1, *shape):
        return tensor[0]
    return tensor.reshape(shape) if tensor.shape == shape[-1:] == (np.prod(shape),) else tensor


def _is_copy(module: Module, used: list[Module]) -> bool:
    """PyTorch lists a tied weight under each of its names."""
    return any(
        all(
            np.array_equal(tensor, other.tensors.get(role, ()))
            for role, tensor in module.tensors.items()
        )
        for other in used
        if np.ndim(other.tensors["weight"]) > 1
    )
