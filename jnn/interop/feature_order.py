"""PyTorch flattens an image with its channels first, and jnn with them last.

So the same vector has its features in another order, which the layers on either side must follow.
"""

import math
from typing import Any

import numpy as np

from jnn.core import trees
from jnn.core.containers import Parallel, Sequential
from jnn.core.layer import Layer
from jnn.core.shapes import Site, sites
from jnn.core.subclasses import computes_as
from jnn.layers.attention import Attention
from jnn.layers.conv import Conv, ConvTranspose
from jnn.layers.dense import Dense
from jnn.layers.embedding import Embedding
from jnn.layers.flatten import Flatten
from jnn.layers.norm import LayerNorm
from jnn.layers.pool import Pool
from jnn.layers.recurrent import Recurrent
from jnn.layers.reshape import Reshape

Order = np.ndarray | None
"""For each of jnn's features, its place in PyTorch's vector. None if they are the same."""


def reordered(model: Layer, shape: Any, flat: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    places, flat = {site.path: site for site in sites(model, shape)}, dict(flat)

    def follow(site: Site, order: Order, axis: int) -> None:
        """On axis 0 it reorders a weight's rows, and on axis -1 every parameter's columns."""
        for path in flat:
            if (
                order is not None
                and trees.is_inside(path, site.path)
                and (axis or flat[path].ndim > 1)
            ):
                flat[path] = flat[path].take(order, axis)

    def through(site: Site, order: Order, earlier: list[Site]) -> Order:
        """``earlier`` lists the layers that the input came through."""
        layer = site.layer
        inside = [
            places[p] for name in layer.children() if (p := trees.join(site.path, name)) in places
        ]
        if computes_as(layer, Sequential):
            for child in inside:
                order = through(child, order, earlier)
            return order
        if computes_as(layer, Parallel):
            each = [through(child, order, list(earlier)) for child in inside]
            earlier.append(site)
            return _merged(site, inside, each)
        if isinstance(layer, Recurrent):
            follow(inside[0], order, 0)
            earlier.append(site)
            return None
        if inside:
            own = [through(child, None, earlier) for child in inside]
            if any(each is not None for each in (order, *own)):
                raise _cannot_follow(site)
            earlier.append(site)
            return None
        before = list(earlier)
        earlier.append(site)
        ends = [shape for shape in (site.input, site.output) if _is_shape(shape)]
        if (
            len(ends) == 2
            and len(site.input) > len(site.output) > 0
            and _has_channels_first(site, before)
        ):
            joined = [
                site.input[i:]
                for i in range(len(site.input))
                if math.prod(site.input[i:]) == site.output[-1]
            ]
            if isinstance(layer, Flatten | Reshape) and joined:
                return _channels_first(joined[0])
            if (
                math.prod(site.input) == math.prod(site.output)
                and site.input[-1] != site.output[-1]
            ):
                raise _cannot_follow(site)
        if isinstance(layer, Reshape) and len(site.input) == 1 and len(site.output) > 1:
            if order is None and (len(site.output) > 2 or _has_windows(model)):
                for source in reversed(before):
                    if source.layer.children():
                        raise _cannot_follow(source)
                    follow(source, _channels_first(site.output), -1)
                    if isinstance(source.layer, Dense):
                        break
            return None
        follow(site, order, 0 if layer.linear else -1)
        return None if layer.linear else order

    through(places[""], None, [])
    return flat


def _is_shape(shape: Any) -> bool:
    return isinstance(shape, tuple) and all(isinstance(n, int) for n in shape)


def _has_channels_first(site: Site, before: list[Site]) -> bool:
    """In PyTorch an image does, and a sequence only while it is among convolutions and pools."""
    for earlier in reversed(before) if len(site.input) == 2 else ():
        if isinstance(earlier.layer, Conv | ConvTranspose | Pool):
            return True
        if isinstance(earlier.layer, Dense | Recurrent | Attention | Embedding | LayerNorm):
            return False
    return len(site.input) > 2


def _channels_first(shape: tuple[int, ...]) -> Order:
    order = np.moveaxis(np.arange(math.prod(shape)).reshape(shape[-1], *shape[:-1]), 0, -1).ravel()
    return order if (np.diff(order) != 1).any() else None


def _merged(site: Site, branches: list[Site], orders: list[Order]) -> Order:
    if all(order is None for order in orders):
        return None
    if getattr(site.layer, "merge", None) != "concat":
        raise _cannot_follow(site)
    widths = [branch.output[-1] for branch in branches]
    each = zip(orders, widths, np.cumsum([0, *widths]), strict=False)
    return np.hstack(
        [start + (np.arange(n) if order is None else order) for order, n, start in each]
    )


def _has_windows(model: Layer) -> bool:
    return any(isinstance(layer, Conv | ConvTranspose) for _, layer in model.walk())


def _cannot_follow(site: Site) -> ValueError:
    return ValueError(
        f"{site.path or 'the model'}: PyTorch orders a flattened image's features differently, and "
        "jnn follows that only from Flatten or Reshape, through Sequential and Parallel's concat"
    )
