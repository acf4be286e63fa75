"""Ready-made networks. Each ends in logits, and takes the number of outputs."""

import itertools
from typing import Any

import jax
import numpy as np
from jax import Array

from jnn.core.arrays import Shape
from jnn.core.containers import Residual, Sequential
from jnn.core.layer import Layer
from jnn.core.tied import Tied
from jnn.core.trees import Params
from jnn.layers.activation import GELU, ReLU, Tanh
from jnn.layers.attention import Attention
from jnn.layers.conv import Conv
from jnn.layers.dense import Dense
from jnn.layers.dropout import Dropout
from jnn.layers.embedding import Embedding, Positions
from jnn.layers.flatten import Flatten
from jnn.layers.norm import BatchNorm, LayerNorm
from jnn.layers.pool import GlobalAvgPool, MaxPool
from jnn.training.evaluation import predict


def mlp(outputs: int = 10, dropout: float = 0) -> Sequential:
    """One hidden layer of 256 units, for vectors."""
    return Sequential(Dense(256), ReLU(), *([Dropout(dropout)] if dropout else []), Dense(outputs))


def xor(outputs: int = 2) -> Sequential:
    """One hidden layer of 8 units: enough that no start gets stuck."""
    return Sequential(Dense(8), Tanh(), Dense(outputs))


def cnn(outputs: int = 10) -> Sequential:
    """cnn.js's network: 16 kernels with no bias and no nonlinearity, a pool and a dense layer."""
    return Sequential(Conv(16, 3, bias=False), MaxPool(2), Flatten(), Dense(outputs))


def lenet(outputs: int = 10) -> Sequential:
    """LeNet-5 as it is built today, with ReLU and max-pooling."""
    return Sequential(
        *(Conv(6, 5, padding="same"), ReLU(), MaxPool(2)),
        *(Conv(16, 5), ReLU(), MaxPool(2)),
        *(Flatten(), Dense(120), ReLU(), Dense(84), ReLU(), Dense(outputs)),
    )


def convnet(outputs: int = 10) -> Sequential:
    """Keras's "Simple MNIST convnet"."""
    return Sequential(
        *(Conv(32, 3), ReLU(), MaxPool(2)),
        *(Conv(64, 3), ReLU(), MaxPool(2)),
        *(Flatten(), Dropout(0.5), Dense(outputs)),
    )


def fast(outputs: int = 10) -> Sequential:
    """The network of tuomaso's train_mnist_fast, and the default for MNIST."""
    return Sequential(
        *(Conv(24, 5), ReLU(), MaxPool(2)),
        *(Conv(32, 3), ReLU(), MaxPool(2)),
        *(Flatten(), Dense(256), ReLU(), Dense(outputs)),
    )


def resnet(outputs: int = 10, depth: int = 20) -> Sequential:
    """He and others' network for CIFAR, with a 1x1 projection where the shape changes."""
    if depth < 8 or depth % 6 != 2:
        raise ValueError(f"depth must be 6n + 2, such as 20, 32 or 56; got {depth}")

    def normed(features: int, kernel: int, stride: int) -> list[Layer]:
        return [Conv(features, kernel, stride, kernel // 2, bias=False), BatchNorm()]

    layers = [*normed(16, 3, 1), ReLU()]
    for features, block in itertools.product((16, 32, 64), range(depth // 6)):
        stride = 2 if block == 0 and features > 16 else 1
        shortcut = Sequential(*normed(features, 1, stride)) if stride > 1 else None
        body = *normed(features, 3, stride), ReLU(), *normed(features, 3, 1)
        layers += [Residual(*body, shortcut=shortcut), ReLU()]
    return Sequential(*layers, GlobalAvgPool(), Dense(outputs))


def gpt(
    vocabulary: int, context: int, layers: int = 4, heads: int = 4, features: int = 128
) -> Sequential:
    """GPT-2's blocks, from ids (..., T) to the logits of each next id, with a tied output."""
    attend = Residual(LayerNorm(), Attention(heads, causal=True))
    mix = Residual(LayerNorm(), Dense(4 * features), GELU(approximate=True), Dense(features))
    return Sequential(
        *(Embedding(vocabulary, features, weight_init=_small), Positions(context)),
        *[attend, mix] * layers,
        *(LayerNorm(), Tied("embedding1", transposed=True)),
    )


def _small(key: Array, shape: Any, *others: Any, **more: Any) -> Array:
    """A tied output starts near an even guess only if the embedding starts small."""
    return 0.02 * jax.random.normal(key, shape)


def sample(
    model: Layer, params: Params, prompt: Any, count: int, key: Array, temperature: float = 1.0
) -> np.ndarray:
    """Return the ids of ``prompt`` and ``count`` more, each drawn from a `gpt`'s next logits.

    A temperature of 0 takes the likeliest.
    """
    ids = np.asarray(prompt).tolist()
    context = next(layer.length for _, layer in model.walk() if isinstance(layer, Positions))
    if not ids or temperature < 0:
        raise ValueError("sample needs a prompt of one id or more, and a temperature of 0 or more")
    rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,))))
    for _ in range(count):
        recent = ids[-context:]  # the model is causal, so zeros after these change nothing
        logits = predict(model, params, np.array([recent + [0] * (context - len(recent))]))
        last = logits[0, len(recent) - 1]
        ids.append(int((last + temperature * rng.gumbel(size=len(last))).argmax()))
    return np.array(ids)


def stack(shape: Shape, outputs: int = 10) -> Sequential:
    """As many blocks of convolution, ReLU and pool as halve ``shape`` to under 8 wide."""
    layers: list[Layer] = []
    height, width, features = shape[0], shape[1], 16
    while not layers or max(height, width) >= 8:
        window = (1 + (height >= 8), 1 + (width >= 8))
        layers += [Conv(features, 3, padding="same"), ReLU(), MaxPool(window)]
        height, width, features = height // window[0], width // window[1], min(2 * features, 64)
    return Sequential(*layers, Flatten(), Dense(128), ReLU(), Dense(outputs))
