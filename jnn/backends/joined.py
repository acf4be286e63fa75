"""Convolutions and batch norms that hand each other unfinished work, for a whole backward pass.

A batch norm is little arithmetic and many passes over memory. Done inside the kernel of the
convolution beside it, it finds each image in cache. What these layers give each other is not
their true output or dx, so they serve only where nothing looks between the layers.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

from jnn.backends import plain
from jnn.backends.fused import FusedConv, FusedNorm, named, norm_sums
from jnn.backends.plain import SKIP, Tail
from jnn.backends.seam import with_kernel
from jnn.core.arrays import as_float
from jnn.core.layer import Training
from jnn.core.trees import Params
from jnn.layers.conv import conv_window

conv_between_norms = with_kernel(plain.conv_between_norms, shared=(1, 2, 3, 4, 5))
conv_gradients = with_kernel(plain.conv_gradients, shared=(1, 4, 5, 6, 8, 9), sums=1)


class Measured(NamedTuple):
    """From a convolution to its batch norm: z, and each image's mean and variance."""

    z: Array
    moments: tuple[Array, Array]


class Unnormalised(NamedTuple):
    """From a batch norm to the next convolution: the arguments of `normalise`."""

    x: Array
    mean: Any = None
    gain: Any = None
    offset: Any = None


class Summed(NamedTuple):
    """Back from that convolution: dy after the ReLU, and its `norm_sums`."""

    dz: Array
    sums: tuple[Array, Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pending:
    """Back from a batch norm to its convolution: the arguments of `norm_dx`."""

    factors: tuple[Array, ...]
    passed: Any
    dy: Array
    tail: Tail = jax.tree.static()


@dataclass(frozen=True)
class JoinedConv(FusedConv):
    """Makes dx and dW in one kernel. If it is ``normed``, a `JoinedNorm` follows."""

    normed: bool = False

    def forward(self, params: Params, x: Any) -> tuple[Any, Any]:
        if not self.normed:
            return super().forward(params, x)
        weight, settings = params["weight"], self.settings(params, self.tail)
        given = x if isinstance(x, Unnormalised) else Unnormalised(as_float(x, weight.dtype))
        conv_window(params, given.x, *settings.geometry)  # raises if the shapes do not fit
        z, *moments = conv_between_norms(given.x, weight, params.get("bias"), *given[1:], settings)
        return Measured(z, tuple(moments)), (None, None, given)

    def _backward(self, params: Params, saved: Any, dy: Any, tail: Tail) -> tuple[Params, Any]:
        passed, _, given = saved
        if self.normed:
            after, passed, dy, tail = dy.factors, dy.passed, dy.dy, dy.tail
        else:
            after, given = (None,) * 5, Unnormalised(given)
        arrays = given.x, params["weight"], passed, dy, *given[1:], *after
        dx, dweight, dbias, sums = conv_gradients(*arrays, self.settings(params, tail))
        return named(dweight, dbias), dx if sums is None else Summed(dx, sums)


@dataclass(frozen=True)
class JoinedNorm(FusedNorm):
    """Follows a `JoinedConv`. If it ``hands_on``, so does another, after a ReLU alone."""

    hands_on: bool = False

    def forward(self, params: Params, x: Any, training: Training | None = None) -> tuple[Any, Any]:
        skip = self._skip(params, x.z.shape)
        y, saved = self._on_images(params, x.z, x.moments, skip, training)
        if not self.hands_on:
            return y, saved
        _, r, mean, _, _ = saved[-1]  # XLA drops y, which nothing reads
        return Unnormalised(x.z, mean, params["scale"] * r, params["bias"]), (None, *saved[1:])

    def backward(self, params: Params, saved: Any, dy: Any) -> tuple[Params, Any]:
        (passed, _, (x, _, mean, _, _)), tail = saved, self.tail
        if self.hands_on:
            (dy, sums), passed, tail = dy, None, Tail()
        else:
            if self.adds:  # the shortcut needs dz as well
                dy, passed, tail = self.dz(saved, dy), None, Tail()
            sums = norm_sums(x, mean, passed, dy, tail)
        dparams, factors = self._from_sums(params, saved, *sums)
        return dparams | ({SKIP: dy} if self.adds else {}), Pending(factors, passed, dy, tail)
