"""The functions that a kernel may stand in for, in plain JAX and made of the layers' own.

Each takes arrays, any of which may be None, and then its settings. They define what the kernels
compute, and run wherever no kernel does. z is a layer's own output, and y is z after its `Tail`.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jnn.core.arrays import Shape, spread, sum_leading
from jnn.layers import pool
from jnn.layers.activation import relu_backward, relu_forward
from jnn.layers.conv import conv_backward, conv_forward
from jnn.layers.norm import layer_norm_backward, layer_norm_forward
from jnn.layers.pool import Pool
from jnn.layers.window import Padding, Size, Window, sizes

MOST_POSITIONS = 32
"""In the window of a tail's pool: each has a bit that says whether it passed."""
SKIP = "(skip)"
"""A `FusedResidual` hands the shortcut to its last layer under this key among the parameters, and
takes its gradient from under the same key."""


class Tail(NamedTuple):
    """What follows a layer in the same pass: y = pool(relu(z + skip)), each part optional."""

    relu: bool = False
    pool: Pool | None = None
    forward_only: bool = False  # then nothing records what passed

    @property
    def all_ties(self) -> bool:
        return getattr(self.pool, "ties", None) == "all"

    @property
    def bits(self) -> np.dtype:
        """The smallest type with a bit for each position in the pool's window."""
        assert self.pool
        return np.min_scalar_type(2 ** math.prod(sizes(self.pool.window, "window")) - 1)


class ConvSettings(NamedTuple):
    stride: Size
    padding: Padding
    bias: bool
    tail: Tail
    exact_ties: bool  # equal windows must give equal bits
    dilation: Size = 1
    groups: int = 1

    @property
    def geometry(self) -> tuple[Size, Padding, Size, int]:
        return self.stride, self.padding, self.dilation, self.groups


class MatmulSettings(NamedTuple):
    transpose_a: bool = False
    transpose_b: bool = False
    relu: bool = False
    however_small: bool = False


def tail_forward(z: Array, skip: Array | None, tail: Tail) -> tuple[Array, Array | None]:
    """Return y and, after a pool, the positions in each window through which the gradient goes."""
    z = z if skip is None else z + skip
    z = relu_forward({}, z)[0] if tail.relu else z
    if tail.pool is None:
        return z, None
    window = tail.pool.over(z.shape)
    if tail.forward_only:
        return tail.pool.forward({}, z)[0], None
    values = window.unfold(z, -np.inf)
    y = tail.pool.forward({}, z)[0]
    passes = pool.winners(values, tail.pool.ties) if isinstance(tail.pool, pool.MaxPool) else True
    passes = (passes & ~((values <= 0) & tail.relu)).astype(tail.bits)
    return y, (passes << _positions(window, passes)).sum(-2, tail.bits)


def tail_backward(passed: Any, dy: Array, settings: tuple[Tail, Shape]) -> Array:
    """Return dz for images of a shape. ``passed`` is a pool's bits, or y after a ReLU alone."""
    tail, shape = settings
    if tail.pool is None:
        return relu_backward({}, passed, dy)[1] if tail.relu else dy
    window, passed = tail.pool.over(shape), passed[..., None, :]
    dy = pool.averaged(dy, window) if isinstance(tail.pool, pool.AvgPool) else dy
    return window.fold(
        jnp.where(passed >> _positions(window, passed) & 1 == 1, dy[..., None, :], 0)
    )


def _positions(window: Window, bits: Array) -> Array:
    return spread(jnp.arange(len(window.offsets), dtype=bits.dtype)[:, None], bits)


def conv(x: Array, weight: Array, bias: Any, skip: Any, settings: ConvSettings) -> Any:
    params = {"weight": weight} | ({} if bias is None else {"bias": bias})
    z = conv_forward(params, x, *settings.geometry)[0]
    return tail_forward(z, skip, settings.tail)


def conv_dx(x: Array, weight: Array, passed: Any, dy: Array, settings: ConvSettings) -> Array:
    return _conv_backward(x, weight, passed, dy, settings)[1]


def conv_dparams(x: Array, weight: Array, passed: Any, dy: Array, settings: ConvSettings) -> Any:
    """Return dW, and db or None."""
    dparams = _conv_backward(x, weight, passed, dy, settings)[0]
    return dparams["weight"], dparams["bias"] if settings.bias else None


def conv_image_dparams(
    x: Array, weight: Array, passed: Any, dy: Array, settings: ConvSettings
) -> Any:
    """`conv_dparams` of each image, on the leading axes of x."""
    if x.ndim < weight.ndim:
        return conv_dparams(x, weight, passed, dy, settings)
    return jax.vmap(lambda x, passed, dy: conv_image_dparams(x, weight, passed, dy, settings))(
        x, passed, dy
    )


def conv_between_norms(
    x: Array, weight: Array, bias: Any, mean: Any, gain: Any, offset: Any, settings: ConvSettings
) -> tuple[Array, Array, Array]:
    """z and its `moments`. Given a mean, x goes through `normalise` and a ReLU first."""
    x = x if mean is None else normalise(x, mean, gain, offset, None, Tail(True))[0]
    z = conv(x, weight, bias, None, settings)[0]
    return z, *moments(z, None)


def conv_gradients(x: Array, weight: Array, passed: Any, dy: Array, *others: Any) -> Any:
    """dx, dW and db at once, with the work of a batch norm on either side.

    ``others`` are the mean, gain and offset of `conv_between_norms`; the first five arguments of
    the `norm_dx` that comes before the tail; and the settings. Either set may be all None. Given
    the first, dx is that norm's dz, and its two `norm_sums` follow db.
    """
    (mean, gain, offset), after, settings = others[:3], others[3:-1], others[-1]
    if after[0] is not None:
        dy = norm_dx(*after, passed, dy, settings.tail)  # type: ignore[call-arg]
        settings = settings._replace(tail=Tail())
    entering = x if mean is None else normalise(x, mean, gain, offset, None, Tail(True))[0]
    dparams, dx = _conv_backward(entering, weight, passed, dy, settings)
    results = dparams["weight"], dparams["bias"] if settings.bias else None
    if mean is None:
        return dx, *results, None
    dx = relu_backward({}, entering, dx)[1]
    return dx, *results, norm_sums(x, mean, None, dx, Tail())


def _conv_backward(x: Array, weight: Array, passed: Any, dy: Array, settings: ConvSettings) -> Any:
    params, geometry = {"weight": weight, "bias": None}, settings.geometry
    z = jax.eval_shape(lambda: conv_forward({"weight": weight}, x, *geometry)[0])
    return conv_backward(params, x, tail_backward(passed, dy, (settings.tail, z.shape)), *geometry)


def matmul(a: Array, b: Array, bias: Array | None, settings: MatmulSettings) -> Array:
    """a b + bias. Unless it is transposed, a may have any leading axes."""
    z = (a.T if settings.transpose_a else a) @ (b.T if settings.transpose_b else b)
    return tail_forward(z, None if bias is None else spread(bias, z), Tail(settings.relu))[0]


def gram(x: Array, window: Window | None) -> Array:
    """Σ a aᵀ over the rows of x, or over its windows, where each a has a 1 added at its end."""
    a = x if window is None else window.unfold(x, 0)
    a = a.reshape(-1, x.shape[-1] * (len(window.offsets) if window else 1))
    a = jnp.pad(a, [(0, 0), (0, 1)], constant_values=1)
    return a.T @ a


def product_norms(inputs: Array, cotangents: Array, settings: None) -> Array:
    """For each example, the sum of squares of each column of Σ inputsᵀ cotangents."""
    return (jnp.einsum("...tc,...tf->...cf", inputs, cotangents) ** 2).sum(-2)


def layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    return layer_norm_forward({"scale": scale, "bias": bias}, x, epsilon)[0]


def layer_norm_gradients(x: Array, scale: Array, dy: Array, epsilon: float) -> Any:
    """For (..., T, C): dx, and each sequence's own dscale and dbias."""
    params = {"scale": scale, "bias": scale}
    saved = layer_norm_forward(params, x, epsilon)[1]
    wide = dy.astype(saved[0].dtype)
    return layer_norm_backward(params, saved, dy)[1], (wide * saved[0]).sum(-2), wide.sum(-2)


def column_sums(x: Array, settings: None) -> Array:
    return sum_leading(x)


def moments(x: Array, settings: None) -> tuple[Array, Array]:
    """The mean and variance of each channel of each image."""
    return x.mean((-3, -2)), x.var((-3, -2))


def normalise(x: Array, mean: Array, gain: Array, bias: Array, skip: Any, tail: Tail) -> Any:
    """z = (x - mean) gain + bias."""
    return tail_forward((x - spread(mean, x)) * spread(gain, x) + spread(bias, x), skip, tail)


def norm_sums(x: Array, mean: Array, passed: Any, dy: Array, tail: Tail) -> tuple[Array, Array]:
    """Σ dz and Σ dz (x - mean), for each channel."""
    dz = tail_backward(passed, dy, (tail, x.shape))
    return sum_leading(dz), sum_leading(dz * (x - spread(mean, x)))


def norm_dx(
    x: Array,
    mean: Array,
    gain: Array,
    shift: Array,
    slope: Array,
    passed: Any,
    dy: Array,
    tail: Tail,
) -> Array:
    """dx = gain (dz - shift - slope (x - mean)), with a shift and a slope for each image."""
    dz = tail_backward(passed, dy, (tail, x.shape))
    through = shift[..., None, None, :] + slope[..., None, None, :] * (x - spread(mean, x))
    return spread(gain, x) * (dz - through)
