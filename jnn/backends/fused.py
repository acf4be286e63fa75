"""Layers that do the work of several plain ones, with the same parameters, in fewer passes."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jnn.backends import plain
from jnn.backends.columns import OnColumn, as_column
from jnn.backends.plain import SKIP, ConvSettings, MatmulSettings, Tail
from jnn.backends.seam import with_kernel
from jnn.core import trees
from jnn.core.arrays import (
    Shape,
    Value,
    add_gradients,
    as_float,
    as_value,
    spread,
    sum_leading,
    widened,
)
from jnn.core.containers import Residual, Sequential, check_addable
from jnn.core.layer import Layer, Training
from jnn.core.padding import gradient_for, is_padded, values_of
from jnn.core.trees import RUNNING, Params, cast_like, zeros_like
from jnn.layers.conv import conv_window
from jnn.layers.dense import TransposedDense, check_features
from jnn.layers.norm import checked
from jnn.layers.pool import GlobalAvgPool
from jnn.layers.window import check_images

conv, conv_dx = with_kernel(plain.conv, shared=(1, 2)), with_kernel(plain.conv_dx, shared=(1,))
conv_dparams = with_kernel(plain.conv_dparams, shared=(1,), sums=0)
conv_image_dparams = with_kernel(plain.conv_image_dparams, shared=(1,))
matmul = with_kernel(plain.matmul, shared=(1, 2), rank=1)
matmul_over_rows = with_kernel(plain.matmul, sums=0, rank=1)
tail_forward, tail_backward = with_kernel(plain.tail_forward), with_kernel(plain.tail_backward)
moments, normalise = with_kernel(plain.moments), with_kernel(plain.normalise, shared=(1, 2, 3))
norm_sums = with_kernel(plain.norm_sums, shared=(1,), sums=0)
norm_dx = with_kernel(plain.norm_dx, shared=(1, 2))
gram, product_norms = with_kernel(plain.gram, sums=0), with_kernel(plain.product_norms, rank=2)
column_sums = with_kernel(plain.column_sums, sums=0, rank=1)


@dataclass(frozen=True)
class Fused(Layer):
    """``layer``, then a residual sum if it ``adds``, then ``tail``. With no layer, the tail alone.

    It saves what the tail passed, the shape of the layer's output as an empty array, and whatever
    the layer needs.
    """

    layer: Any = None
    tail: Tail = Tail()
    adds: bool = False

    def __getattr__(self, name: str) -> Any:
        """A container may read its child's settings."""
        return getattr(vars(self).get("layer") or vars(self).get("tail", Tail()).pool, name)

    def children(self) -> dict[str, Layer]:
        return {}

    @property
    def parts(self) -> list[Layer]:
        return [part for part in (self.layer, self.tail.pool) if part]

    kind = property(lambda self: self.parts[0].kind)
    stepwise = property(lambda self: all(part.stepwise for part in self.parts))

    def lengths_after(self, lengths: Array, shape: Shape) -> Array:
        for part in self.parts:
            lengths = part.lengths_after(lengths, shape)
        return lengths

    def forward(self, params: Params, x: Array) -> tuple[Array, Any]:
        x = as_float(x)
        return self._saving(tail_forward(x, None, self.tail), x.shape, None)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        if not self.adds:
            return self._backward(params, saved, dy, self.tail)
        dz = self.dz(saved, dy)
        dparams, dx = self._backward(params, (None, *saved[1:]), dz, Tail())
        return dparams | {SKIP: dz}, dx

    def dz(self, saved: Any, dy: Array) -> Array:
        """The gradient of the layer's own output."""
        return tail_backward(saved[0], dy, (self.tail, saved[1].shape[-4:-1]))

    @property
    def factors(self) -> Any:
        own = self.layer and self.layer.factors
        return own and (lambda saved, dy: own(saved[-1], self.dz(saved, dy)))

    def unfused(self, saved: Any, dy: Array) -> tuple[Layer, Array]:
        return self.layer, self.dz(saved, dy)

    def _backward(self, params: Params, saved: Any, dy: Array, tail: Tail) -> tuple[Params, Array]:
        return {}, self.dz(saved, dy)

    def _skip(self, params: Params, shape: Shape) -> Array | None:
        if self.adds:
            check_addable(params[SKIP].shape, shape)
        return params.get(SKIP)

    def _saving(self, results: Any, shape: Shape, own: Any) -> tuple[Array, Any]:
        y, bits = results
        passed = bits if self.tail.pool else y if self.tail.relu else None
        return y, (passed, jnp.zeros((*shape, 0)), own)


@dataclass(frozen=True)
class FusedConv(Fused):
    exact_ties: bool = False

    linear = True

    def forward(self, params: Params, x: Array) -> tuple[Array, Any]:
        x = as_float(x, params["weight"].dtype)
        out = conv_window(params, x, *self.settings(params, self.tail).geometry).out
        shape = *x.shape[: -len(out) - 1], *out, params["weight"].shape[-1]
        arrays = x, params["weight"], params.get("bias"), self._skip(params, shape)
        return self._saving(conv(*arrays, self.settings(params, self.tail)), shape, x)

    def _backward(self, params: Params, saved: Any, dy: Array, tail: Tail) -> tuple[Params, Array]:
        passed, _, x = saved
        arguments = x, params["weight"], passed, dy, self.settings(params, tail)
        return named(*conv_dparams(*arguments)), conv_dx(*arguments)

    def input_gram(self, saved: Any) -> Array:
        """`gram` of the factors' inputs, which are never built."""
        return gram(saved[-1], self.layer.over(saved[-1].shape))

    def example_grads(self, params: Params, saved: Any, dy: Array) -> Params:
        """The parameters' gradients for one example. Under `jax.vmap` all take one call."""
        passed, _, x = saved
        each = conv_image_dparams(x, params["weight"], passed, dy, self.settings(params, self.tail))
        return {
            name: d.sum(tuple(range(x.ndim - params["weight"].ndim + 1)))
            for name, d in named(*each).items()
        }

    def settings(self, params: Params, tail: Tail) -> ConvSettings:
        layer = self.layer
        options = "bias" in params, tail, self.exact_ties, layer.dilation, layer.groups
        return ConvSettings(layer.stride, layer.padding, *options)


class FusedTranspose(Fused):
    """The convolution's three kernels, with x and dy exchanged. Its tail is at most a ReLU."""

    linear = True

    def forward(self, params: Params, x: Array) -> tuple[Array, Any]:
        x, weight = as_float(x, params["weight"].dtype), params["weight"]
        like = jax.eval_shape(self.layer.forward, params, x)[0]
        z = conv_dx(jnp.zeros_like(like), weight, None, x, self.settings)
        bias = spread(params["bias"], z) if "bias" in params else None
        return self._saving(plain.tail_forward(z, bias, self.tail), z.shape, x)

    def _backward(self, params: Params, saved: Any, dy: Array, tail: Tail) -> tuple[Params, Array]:
        x, dz, weight = saved[-1], self.dz(saved, dy), params["weight"]
        dweight, _ = conv_dparams(dz, weight, None, x, self.settings)
        dx, _ = conv(dz, weight, None, None, self.settings)
        return named(dweight, column_sums(dz, None) if "bias" in params else None), dx

    @property
    def settings(self) -> ConvSettings:
        return ConvSettings(self.layer.stride, self.layer.padding, False, Tail(), False)


@dataclass(frozen=True)
class FusedDense(Fused):
    # XLA runs a program that is all kernels on the caller's thread, which saves one row a third.
    after_conv: bool = False

    linear = property(lambda self: self.layer.linear)

    def forward(self, params: Params, x: Array) -> tuple[Array, Any]:
        check_features(params, x)
        x = as_float(x, params["weight"].dtype)
        settings = MatmulSettings(relu=self.tail.relu, however_small=self.after_conv)
        y = matmul(x, params["weight"], params.get("bias"), settings)
        return self._saving((y, None), y.shape, x)

    def _backward(self, params: Params, saved: Any, dy: Array, tail: Tail) -> tuple[Params, Array]:
        x, dz = saved[-1], self.dz(saved, dy)
        dweight = summed_products(x, dz)
        dx = matmul(dz, params["weight"], None, MatmulSettings(transpose_b=True))
        return named(dweight, column_sums(dz, None) if "bias" in params else None), dx


class FusedTransposedDense(TransposedDense):
    def forward(self, params: Params, x: Array) -> tuple[Array, Array]:
        check_features({"weight": params["weight"].T}, x)
        x = as_float(x, params["weight"].dtype)
        return matmul(x, params["weight"], None, MatmulSettings(transpose_b=True)), x

    def backward(self, params: Params, x: Array, dy: Array) -> tuple[Params, Array]:
        dx = matmul(dy, params["weight"], None, MatmulSettings())
        return {"weight": summed_products(dy, x)}, dx


class FusedNorm(Fused):
    """Batch norm. On images it saves x in place of x̂, which is never stored."""

    mixes_rows = True

    def forward(
        self, params: Params, x: Array, training: Training | None = None
    ) -> tuple[Array, Any]:
        skip = self._skip(params, x.shape)
        if x.ndim == 3 and self.tail.pool is None:
            return OnColumn(self).forward(params, x, training)
        if x.ndim < 4 or x.size == x.shape[-1]:
            z, own = self.layer.forward(params, x, training)
            return self._saving(tail_forward(z, skip, self.tail), x.shape, own)
        return self._on_images(params, x, None, skip, training)

    def _on_images(self, params: Params, x: Array, known: Any, skip: Any, training: Any) -> Any:
        wide = widened(checked(params, x))
        if training is None:
            running = lax.stop_gradient(params[RUNNING])
            mean, var = (running[name].astype(wide.dtype) for name in ("mean", "var"))
        else:  # the variance within the images, and that between them
            means, variances = known or moments(wide, None)
            mean = sum_leading(means) / math.prod(x.shape[:-3])
            between = (means - spread(mean, means)) ** 2
            var = sum_leading(variances + between) / math.prod(x.shape[:-3])
        r = lax.rsqrt(var + self.layer.epsilon)
        gain, bias = params["scale"].astype(r.dtype) * r, params["bias"].astype(r.dtype)
        y, bits = normalise(
            wide, mean, gain, bias, None if skip is None else skip.astype(r.dtype), self.tail
        )
        return self._saving(
            (y.astype(as_float(x).dtype), bits), x.shape, (wide, r, mean, var, training)
        )

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        if dy.ndim == 3 and self.tail.pool is None:
            return OnColumn(self).backward(params, saved, dy)
        return super().backward(params, saved, dy)

    def dz(self, saved: Any, dy: Array) -> Array:
        if dy.ndim == 3 and self.tail.pool is None:
            return super().dz(saved, as_column(dy)).squeeze(-2)
        return super().dz(saved, dy)

    def _backward(self, params: Params, saved: Any, dy: Array, tail: Tail) -> tuple[Params, Array]:
        passed, _, (x, _, mean, _, _) = saved
        if x.ndim < 4 or x.size == x.shape[-1]:
            return self.layer.backward(
                params, saved[-1], tail_backward(passed, dy, (tail, x.shape))
            )
        wide = dy.astype(x.dtype)
        dparams, factors = self._from_sums(params, saved, *norm_sums(x, mean, passed, wide, tail))
        return dparams, norm_dx(*factors, passed, wide, tail).astype(dy.dtype)

    def _from_sums(self, params: Params, saved: Any, dbias: Array, weighted: Array) -> Any:
        """Return the parameters' gradients, and the first arguments of `norm_dx`."""
        x, r, mean, _, training = saved[-1]
        dscale = weighted * r
        share = 0 if training is None else len(r) / x.size
        shift, slope = (
            jnp.broadcast_to(share * each, (*x.shape[:-3], len(r))) for each in (dbias, dscale * r)
        )
        dparams = {"scale": dscale, "bias": dbias, RUNNING: zeros_like(params[RUNNING])}
        return cast_like(dparams, params), (
            x,
            mean,
            params["scale"].astype(r.dtype) * r,
            shift,
            slope,
        )

    def running(self, params: Params, saved: Any) -> Params:
        return self.layer.running(params, saved[-1])


class FusedMean(GlobalAvgPool):
    kind = "globalavgpool"

    def forward(self, params: Params, x: Value) -> tuple[Array, Value]:
        if self.axes > 2 or is_padded(x):
            return super().forward(params, x)
        check_images(x.shape, self.axes)
        return moments(as_float(x if self.axes == 2 else as_column(x)), None)[0], x


class FusedResidual(Residual):
    """A `Residual` whose last layer adds the shortcut, and may go on to a tail."""

    def forward(
        self, params: Params, x: Array, training: Training | None = None
    ) -> tuple[Array, Any]:
        skip, last, aside = as_value(x), self.names[-1], {}
        if self.shortcut:
            skip, aside["shortcut"] = self.forward_child("shortcut", params, skip, training)
        params = params | {last: params[last] | {SKIP: as_float(values_of(skip))}}
        y, saved = Sequential.forward(self, params, x, training)
        return y, saved | aside

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        dparams, dx = Sequential.backward(self, params, saved, dy)
        dparams[self.names[-1]] = own = dict(dparams[self.names[-1]])
        dskip = gradient_for(dy, own.pop(SKIP))
        if self.shortcut:
            part, dskip = self.backward_child("shortcut", params, saved["shortcut"], dskip)
            dparams = trees.add(dparams, part)
        return dparams, add_gradients(dskip, dx)


def summed_products(a: Array, b: Array) -> Array:
    """aᵀ b, over all the leading axes."""
    return matmul_over_rows(_matrix(a), _matrix(b), None, MatmulSettings(transpose_a=True))


def _matrix(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def named(dweight: Array, dbias: Array | None) -> Params:
    return {"weight": dweight} | ({} if dbias is None else {"bias": dbias})
