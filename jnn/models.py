"""Ready-made networks. Each ends in logits, and takes the number of outputs."""

from jnn.core.arrays import Shape
from jnn.core.containers import Sequential
from jnn.core.layer import Layer
from jnn.layers.activation import ReLU, Tanh
from jnn.layers.conv import Conv
from jnn.layers.dense import Dense
from jnn.layers.dropout import Dropout
from jnn.layers.flatten import Flatten
from jnn.layers.pool import MaxPool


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


def stack(shape: Shape, outputs: int = 10) -> Sequential:
    """As many blocks of convolution, ReLU and pool as halve ``shape`` to under 8 wide."""
    layers: list[Layer] = []
    height, width, features = shape[0], shape[1], 16
    while not layers or max(height, width) >= 8:
        window = (1 + (height >= 8), 1 + (width >= 8))
        layers += [Conv(features, 3, padding="same"), ReLU(), MaxPool(window)]
        height, width, features = height // window[0], width // window[1], min(2 * features, 64)
    return Sequential(*layers, Flatten(), Dense(128), ReLU(), Dense(outputs))
