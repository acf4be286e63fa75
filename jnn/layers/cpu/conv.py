"""A convolution fused with the ReLU and the max-pool after it."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jnn.layers.base import Layer, Shape
from jnn.layers.conv import Conv, conv_window
from jnn.layers.cpu import products
from jnn.layers.cpu.kernels import kernel, outer, permute, sum_rows
from jnn.layers.cpu.pool import pick, unpick
from jnn.layers.pool import MaxPool
from jnn.layers.tiles import CPU_TILE_BYTES, only, over_tiles, tile_size
from jnn.trees import Params


@dataclass(frozen=True)
class TunedConv(Layer):
    """Saves its input, and which outputs passed: a pool's winners, or the ReLU's output.

    The patches are saved too if the batch is one tile. Those of a larger batch are taken again.
    """

    conv: Conv
    relu: bool = False
    pool: MaxPool | None = None  # its windows tile the image: no overlap, gap or padding

    linear = True

    def init(self, key: Array, shape: Shape) -> Params:
        return self.conv.init(key, shape)

    def forward(self, params: Params, x: Array) -> tuple[Array, Any]:
        way, images, weight, tile = self._plan(params, x)
        out = way.grid if self.pool else way.window.out
        bias = None
        if "bias" in params:  # repeated along a whole image, to make the loop that adds it long
            bias = jnp.tile(params["bias"].astype(weight.dtype), math.prod(out))

        def compute(rows: Array, _: Array) -> Any:
            taken = way.take(rows)
            z = way.forward(taken, weight)
            if self.pool:
                y, passed = pick(z.reshape(len(z), len(rows), -1), self.pool.ties, bias, self.relu)
                return (), (y, passed, taken if tile == len(images) else None)
            y = _finish(_to_image(z, way).reshape(len(rows), -1), bias, self.relu)
            return (), (y, y if self.relu else None, taken if tile == len(images) else None)

        _, (y, passed, taken) = over_tiles(compute, images, tile)
        return y.reshape(*x.shape[:-3], *out, weight.shape[-1]), (x, passed, taken)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        x, passed, taken = saved
        way, images, weight, tile = self._plan(params, x)
        features, n = weight.shape[-1], len(images)

        def compute(rows: Any, index: Array) -> tuple[Params, Array]:
            images, passed, dy = rows
            if n % tile:
                dy = only(index < n, dy)
            if self.pool:
                dz = unpick(passed, dy, math.prod(way.cell))
                dy = self._gate(passed, dy) if "bias" in params else dy
            else:
                dy = self._gate(passed, dy)
                dz = _to_cells(dy.reshape(len(dy), *way.window.out, features), way)
            patches = way.take(images) if taken is None else taken
            dweight, dpatches = way.backward(patches, weight, dz.reshape(len(dz), -1, features))
            dparams = {"weight": dweight}
            if "bias" in params:
                dparams["bias"] = sum_rows(dy, features)
            return dparams, way.put(dpatches, images.shape)

        dparams, dx = over_tiles(compute, (images, passed, dy.reshape(n, -1)), tile)
        return dparams, dx.reshape(x.shape)

    def example_grads(self, params: Params, saved: Any, dy: Array) -> Params:
        """`backward` without its sum over the images. XLA is slow at the same under `jax.vmap`."""
        x, passed, _ = saved
        way, images, weight, _ = self._plan(params, x)
        features, n = weight.shape[-1], len(images)
        if self.pool:
            dz = unpick(passed, dy, math.prod(way.cell))
            dz = _to_image(dz.reshape(len(dz), -1, features), way)
        else:
            dz = self._gate(passed, dy.reshape(n, -1)).reshape(n, *way.window.out, features)
        patches = products.Direct(way.window, (1, 1), (dz.shape[1], dz.shape[2])).take(images)
        dz = dz.reshape(len(x), -1, features)
        dweight = outer(patches.reshape(*dz.shape[:2], -1), dz).reshape(len(x), *weight.shape)
        return {"weight": dweight} | ({"bias": dz.sum(1)} if "bias" in params else {})

    def _gate(self, passed: Array, dy: Array) -> Array:
        """What each output passes on in all: after a pool, dy once for each winner."""
        if self.pool and self.pool.ties == "all":
            return dy * jnp.bitwise_count(passed).astype(dy.dtype)
        return kernel(lambda: jnp.where(passed <= 0, 0, dy)) if self.pool or self.relu else dy

    def _plan(self, params: Params, x: Array) -> tuple[products.Direct, Array, Array, int]:
        """The way, the images and the weight in one type, and the images in a tile."""
        window = conv_window(params, x, self.conv.stride, self.conv.padding)
        dtype = jnp.result_type(x, params["weight"])
        images, weight = x.reshape(-1, *x.shape[-3:]).astype(dtype), params["weight"].astype(dtype)
        row_bytes = 4 * math.prod(window.out) * (math.prod(weight.shape[:3]) + weight.shape[-1])
        tile = tile_size(len(images), row_bytes, CPU_TILE_BYTES)
        cell = self.pool.over((*window.out, 1)).size if self.pool else None
        return products.choose(window, weight, tile, cell), images, weight, tile


def _finish(y: Array, bias: Array | None, relu: bool) -> Array:
    def compute() -> Array:
        biased = y if bias is None else y + bias[None]
        return jnp.maximum(biased, 0) if relu else biased

    return kernel(compute) if relu or bias is not None else y


def _to_image(z: Array, way: products.Direct) -> Array:
    """From cells (P, M, F) to images (N, H, W, F), less the edge that a pool would drop."""
    (height, width), features = way.window.out, z.shape[-1]
    if len(z) == 1:
        return z.reshape(-1, height, width, features)
    z = permute(z.reshape(*way.cell, -1, *way.grid, features), (2, 3, 0, 4, 1, 5))
    return z.reshape(len(z), way.grid[0] * way.cell[0], -1, features)[:, :height, :width]


def _to_cells(dy: Array, way: products.Direct) -> Array:
    """The transpose of `_to_image`."""
    if way.cell == (1, 1):
        return dy[None]
    (rows, columns), (down, across), (n, height, width, features) = way.grid, way.cell, dy.shape
    dy = jnp.pad(dy, [(0, 0), (0, rows * down - height), (0, columns * across - width), (0, 0)])
    cells = permute(dy.reshape(n, rows, down, columns, across, features), (2, 4, 0, 1, 3, 5))
    return cells.reshape(down * across, -1, features)
