"""The networks, as plain data from which every contestant builds its own."""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

Spec = tuple[Any, ...]
RELU, SIGMOID, NORM, FLATTEN, MEAN = ("relu",), ("sigmoid",), ("norm",), ("flatten",), ("mean",)
POOL = ("max", 2, 2)  # window, stride


def conv(
    features: int,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    bias: bool = True,
    groups: int = 1,
) -> Spec:
    return "conv", features, kernel, stride, padding, bias, groups


def same(features: int, kernel: int = 3, stride: int = 1, bias: bool = True) -> Spec:
    return conv(features, kernel, stride, kernel // 2, bias)


def head(*sizes: int, activation: Spec = RELU) -> list[Spec]:
    return [layer for size in sizes for layer in (("dense", size), activation)][:-1]


@dataclass(frozen=True)
class Case:
    """One job: ``epochs`` over ``rows`` examples, from MNIST where the shape allows."""

    layers: list[Spec]
    batch: int
    shape: tuple[int, ...] = (28, 28, 1)
    rows: int = 12_800
    epochs: int = 1
    adam: bool = False  # or else SGD
    labels: tuple[int, ...] = ()  # the shape of one row's

    @property
    def rate(self) -> float:
        return 1e-3 if self.adam else 1e-2

    @property
    def is_xor(self) -> bool:
        """XOR has squared error; all else cross-entropy."""
        return self.shape == (2,)

    @property
    def has_tiling_pool(self) -> bool:
        pools = (sizes for kind, *sizes in _leaves(self.layers) if kind in ("max", "avg"))
        return len(self.shape) == 3 and any(window == stride for window, stride in pools)

    @property
    def ids(self) -> int:
        """How many there are, if the inputs are ids."""
        return self.layers[0][1] if self.layers[0][0] == "embed" else 0

    @property
    def steps(self) -> int:
        return self.rows // self.batch * self.epochs

    def batches(self) -> Iterator[np.ndarray]:
        """For the peers: each epoch's batches of row numbers, shuffled, for many epochs at once."""
        rng, rows = np.random.default_rng(0), np.arange(self.rows, dtype=np.int32)
        epochs = np.tile(rows, (max(1, 65_536 // self.rows), 1))
        while True:
            yield rng.permuted(epochs, axis=1).reshape(-1, self.batch)

    def weights(self) -> Iterator[tuple[np.ndarray, tuple[int, ...]]]:
        """Each weight in jnn's layout and order, and its layer's input shape before any Flatten."""
        rng = np.random.default_rng(0)
        for size, shape in _sizes(self.layers, self.shape):
            yield (rng.normal(size=size) / math.prod(size[:-1]) ** 0.5).astype("f4"), shape


def _sizes(layers: list[Spec], shape: tuple[int, ...]) -> Generator[Any, None, tuple[int, ...]]:
    """Yield the shapes of each weight and of its layer's input, and return the output's."""
    for kind, *sizes in layers:
        *space, channels = after = shape
        weights: list[tuple[int, ...]] = []
        if kind in ("residual", "beside"):
            after = yield from _sizes(sizes[0], shape)
            yield from _sizes(sizes[1] if sizes[1:] else [], shape)
            after = (*space, channels + after[-1]) if kind == "beside" else after
        elif kind == "conv":
            features, kernel, stride, padding, _, groups = sizes
            weights = [(*[kernel] * len(space), channels // groups, features)]
            after = *((n + 2 * padding - kernel) // stride + 1 for n in space), features
        elif kind == "up":
            weights, after = [(2, 2, sizes[0], channels)], (*(2 * n for n in space), sizes[0])
        elif kind == "dense":
            weights, after = [(math.prod(shape), sizes[0])], (sizes[0],)
        elif kind == "linear":  # on each step
            weights, after = [(channels, sizes[0])], (*space, sizes[0])
        elif kind == "embed":
            weights, after = [tuple(sizes), (*shape, sizes[1])], (*shape, sizes[1])
        elif kind == "attention":
            weights = [(channels, channels)] * 4
        elif kind == "lstm":
            weights, after = [(n, 4 * sizes[0]) for n in (channels, *sizes)], (*space, sizes[0])
        elif kind in ("max", "avg"):
            after = *((n - sizes[0]) // sizes[1] + 1 for n in space), channels
        elif kind in ("mean", "last"):
            after = (channels,)
        yield from ((size, shape) for size in weights)
        shape = after
    return shape


def _leaves(layers: list[Spec]) -> Iterator[Spec]:
    for layer in layers:
        is_container = layer[0] in ("residual", "beside")
        yield from _leaves(sum(layer[1:], [])) if is_container else [layer]


def examples(case: Case, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """MNIST's rows where the shapes allow, and otherwise random ones."""
    rng, x, y = np.random.default_rng(0), x[: case.rows], y[: case.rows]
    if math.prod(case.shape) != x[0].size:
        x = rng.random((case.rows, *case.shape), np.float32)
    if case.labels:
        y = rng.integers(10, size=(case.rows, *case.labels), dtype=np.int32)
    x = (x * case.ids).astype(np.int32) if case.ids else x
    return x.reshape(case.rows, *case.shape), y


def _two(first: Spec, second: Spec, *sizes: int) -> list[Spec]:
    return [first, RELU, POOL, second, RELU, POOL, FLATTEN, *head(*sizes)]


_CNN = Case([conv(16, 3, bias=False), POOL, FLATTEN, *head(10)], 128, rows=51_200)
MAIN = {
    "cnn-1": replace(_CNN, batch=1, rows=12_800),
    "cnn-32": replace(_CNN, batch=32),
    "cnn-128": _CNN,
    "convnet": Case(_two(conv(32, 3), conv(64, 3), 10), 128),
    "lenet": Case(_two(same(6, 5), conv(16, 5), 120, 84, 10), 128),
    "fast": Case(_two(conv(24, 5), conv(32, 3), 256, 10), 256, adam=True),
    "784-30-10": Case(head(30, 10, activation=SIGMOID), 10, (784,), 60_000, epochs=3),
    "784-256-10": Case(head(256, 10), 128, (784,), 51_200, epochs=3),
    "xor": Case([*head(3, 1, activation=SIGMOID), SIGMOID], 1, (2,), 4, epochs=10_000),
}

_COLOUR, _LARGE = (32, 32, 3), (64, 64, 3)
_BLOCK = "residual", [same(32, bias=False), NORM, RELU, same(32, bias=False), NORM]
_PAIRS = [same(32), RELU, same(32), RELU, POOL, same(64), RELU, same(64), RELU, POOL]
_STRIDES = [same(24, 3, 2), RELU, same(48, 3, 2), RELU, same(96, 3, 2), RELU]
_STEM = [same(32, 7, 2), RELU, ("max", 3, 2), conv(48, 1), RELU, same(48), RELU]
_AVERAGES = [conv(12, 5), RELU, ("avg", 2, 2), conv(20, 5), RELU, ("avg", 2, 2)]
_NORMED = [same(16, bias=False), NORM, RELU, POOL, same(40, bias=False), NORM, RELU, POOL]
COLOUR = {
    "pairs": Case([*_PAIRS, FLATTEN, *head(128, 10)], 64, _COLOUR, 1024),
    "strides": Case([*_STRIDES, FLATTEN, *head(10)], 256, _COLOUR, 8192),
    "stem": Case([*_STEM, MEAN, *head(10)], 32, _LARGE, 2048),
    "averages": Case([*_AVERAGES, FLATTEN, *head(64, 10)], 1024, _COLOUR, 8192),
    "normed": Case([*_NORMED, FLATTEN, *head(10)], 128, _COLOUR, 4096),
    "residual": Case([same(32), RELU, POOL, _BLOCK, RELU, MEAN, *head(10)], 16, _COLOUR, 2048),
    "large": Case(_two(same(16), same(32), 10), 512, _LARGE, 2048),
}

_VGG = [same(48), RELU, same(48), RELU, POOL, same(96), RELU, POOL]
_DOWN = [same(20, 5, 2), RELU, same(40, 3, 2), RELU, same(80, 3, 2), RELU]
_WIDE = [same(24, 7), RELU, ("max", 3, 3), conv(64, 1), RELU, same(64), RELU, POOL]
_SMOOTH = [same(32, 5), RELU, ("avg", 2, 2), same(64), RELU, ("avg", 2, 2)]
_SCALED = [same(32, 3, 2), NORM, RELU, same(64), NORM, RELU, POOL]
_NECK = "residual", [conv(24, 1), RELU, same(24), RELU, conv(64, 1)]
COLOUR |= {
    "vgg": Case([*_VGG, FLATTEN, *head(10)], 32, _COLOUR, 1024),
    "down": Case([*_DOWN, MEAN, *head(10)], 128, _LARGE, 4096),
    "wide": Case([*_WIDE, FLATTEN, *head(10)], 256, _COLOUR, 4096),
    "smooth": Case([*_SMOOTH, FLATTEN, *head(10)], 1024, _COLOUR, 4096),
    "scaled": Case([*_SCALED, MEAN, *head(10)], 64, _LARGE, 1024),
    "neck": Case([same(64), RELU, POOL, _NECK, RELU, POOL, FLATTEN, *head(10)], 16, _COLOUR, 2048),
}

# The cases above were profiled while the kernels were tuned. These were written after: keep it so.
_QUICK = [same(32, 5), RELU, ("max", 3, 2), same(32, 5), RELU, ("avg", 3, 2), same(64, 5), RELU]
_ALL = [same(36), RELU, same(36, 3, 2), RELU, same(72), RELU, same(72, 3, 2), RELU, conv(10, 1)]
_ATARI = [conv(32, 8, 4), RELU, conv(64, 4, 2), RELU, conv(64, 3), RELU]
_SIGNS = [conv(28, 7), RELU, POOL, conv(44, 4), RELU, POOL, conv(60, 4), RELU, POOL]
_DIGITS = [conv(32, 3), RELU, conv(64, 3), RELU, POOL]


def _stage(features: int, stride: int) -> list[Spec]:
    block = [same(features, bias=False), NORM, RELU, same(features, bias=False), NORM]
    return [same(features, 3, stride, False), NORM, RELU, ("residual", block), RELU]


UNTUNED = {
    "quick": Case([*_QUICK, ("avg", 3, 2), FLATTEN, *head(64, 10)], 100, _COLOUR, 2000),
    "poolless": Case([*_ALL, MEAN], 64, _COLOUR, 1024),
    "stages": Case([*_stage(16, 1), *_stage(32, 2), MEAN, *head(10)], 128, _COLOUR, 1024),
    "atari": Case([*_ATARI, FLATTEN, *head(512, 10)], 32, (84, 84, 4), 1024, adam=True),
    "signs": Case([*_SIGNS, FLATTEN, *head(100, 10)], 48, (48, 48, 3), 1920),
    "digits": Case([*_DIGITS, FLATTEN, *head(128, 10)], 64, rows=3200, adam=True),
}
BATCHED_CNNS = [
    name
    for name, case in (MAIN | COLOUR | UNTUNED).items()
    if len(case.shape) == 3 and case.batch > 1
]


def _normed(features: int, kernel: int = 3, stride: int = 1, groups: int = 1) -> list[Spec]:
    return [conv(features, kernel, stride, kernel // 2, False, groups), NORM]


def _block(features: int, stride: int = 1) -> list[Spec]:
    body = [*_normed(features, 3, stride), RELU, *_normed(features)]
    return [("residual", body, _normed(features, 1, stride) if stride > 1 else []), RELU]


def _separable(channels: int, features: int, stride: int) -> list[Spec]:
    return [*_normed(channels, 3, stride, channels), RELU, *_normed(features, 1), RELU]


def _u(features: int, levels: int) -> list[Spec]:
    twice = [same(features), RELU] * 2
    if levels == 1:
        return twice
    return [*twice, ("beside", [POOL, *_u(2 * features, levels - 1), ("up", features)]), *twice]


def _gpt(vocabulary: int, layers: int) -> list[Spec]:
    attend = "residual", [("layernorm",), ("attention", 4)]
    mix = "residual", [("layernorm",), ("linear", 512), ("gelu",), ("linear", 128)]
    return [("embed", vocabulary, 128), *[attend, mix] * layers, ("layernorm",), ("tied",)]


_RESNET = [layer for f in (16, 32, 64) for s in (1 + (f > 16), 1, 1) for layer in _block(f, s)]
_MOBILE = [(32, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2), (256, 256, 1)]
_SEPARABLE = [layer for sizes in _MOBILE for layer in _separable(*sizes)]
_SIGNAL = [layer for f, k in ((32, 7), (64, 5), (128, 3)) for layer in (same(f, k), RELU, POOL)]
FAMILIES = {
    "resnet-20": Case([*_normed(16), RELU, *_RESNET, MEAN, *head(10)], 128, _COLOUR, 1536),
    "separable": Case([*_normed(32), RELU, *_SEPARABLE, MEAN, *head(10)], 64, _COLOUR, 512),
    "u-net": Case([*_u(16, 3), conv(10, 1)], 16, _LARGE, 256, adam=True, labels=(64, 64)),
    "signal": Case([*_SIGNAL, MEAN, *head(10)], 64, (512, 6), 2048),
    "transformer": Case(_gpt(65, 4), 12, (64,), 384, adam=True, labels=(64,)),
    "short": Case(_gpt(114, 1), 512, (3,), 16_384, adam=True, labels=(3,)),
    "lstm": Case([("lstm", 128), ("last",), *head(10)], 64, (28, 28), 6400, adam=True),
}
CASES = MAIN | COLOUR | UNTUNED | FAMILIES
