"""A model, a loss and optimizer settings that suit a data set. The commands' defaults."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import optax
from jax import Array

from jnn import losses, models
from jnn.backprop.objective import up_to_loss
from jnn.core.containers import Sequential
from jnn.core.layer import Layer
from jnn.core.shapes import sites
from jnn.datasets.preprocessing import Preprocessing
from jnn.layers.flatten import Flatten
from jnn.layers.norm import Standardise
from jnn.training.inputs import example_shape

OPTIMIZERS: dict[str, tuple[Callable[..., optax.GradientTransformation], float]] = {
    "adam": (lambda rate, _: optax.adam(rate, b1=0.8, b2=0.95), 1),
    "adamw": (lambda rate, decay: optax.adamw(rate, b1=0.8, b2=0.95, weight_decay=decay), 1),
    "rmsprop": (lambda rate, _: optax.rmsprop(rate), 0.3),
    "sgd": (lambda rate, _: optax.sgd(rate), 30),
    "momentum": (lambda rate, _: optax.sgd(rate, momentum=0.9), 10),
}
"""Each optimizer, and its usual learning rate as a multiple of Adam's."""

PRESETS = {
    # name: (learning rate, batch size, epochs on MNIST)
    "fast": (0.007, 64, 2),
    "cnn": (0.02, 64, 3),
    "lenet": (0.006, 128, 4),
    "convnet": (0.012, 128, 4),
    "stack": (0.005, 128, 4),
    "resnet": (0.004, 128, 4),
    "mlp": (0.006, 128, 8),
    "xor": (0.1, 4, 500),
}
LONG_EPOCH = 100
"""The fewest steps in an epoch for which the learning rate rises and falls within each."""
FEW_ROWS = 5000
"""Fewer get small batches and, against overfitting, an mlp with dropout and more weight decay."""
FEW_ROWS_AN_INPUT = 200
"""A larger table with fewer gets that dropout and decay too, and a lower learning rate."""


@dataclass(frozen=True)
class Recipe:
    """Settings for `jnn.fit`. Change them with `dataclasses.replace`."""

    model: Layer
    optimizer: str
    learning_rate: float
    batch_size: int
    epochs: int
    weight_decay: float = 0.1  # of AdamW

    def build_optimizer(
        self, rows: int, learning_rate: float | Array | None = None
    ) -> optax.GradientTransformation:
        """The schedule depends on the rows but not on the epochs, so a run can be made longer."""
        peak = self.learning_rate if learning_rate is None else learning_rate
        steps = math.ceil(rows / self.batch_size)

        def rate(step: Array) -> Array:
            if steps < LONG_EPOCH:
                return peak / (1 + step / 200)
            epoch, part = step // steps, (step % steps + 0.5) / steps
            return peak * jnp.minimum(part / 0.1, (1 - part) / 0.9) / (1 + epoch)

        return OPTIMIZERS[self.optimizer][0](rate, self.weight_decay)


def recipe(
    preprocessing: Preprocessing,
    rows: int,
    model: str | Layer | None = None,
    optimizer: str = "adamw",
) -> Recipe:
    """Choose for ``rows`` examples. ``model`` is a preset's name, a model, or None."""
    shape = tuple(preprocessing.shape)
    if optimizer not in OPTIMIZERS:
        raise ValueError(f"unknown optimizer {optimizer!r}; choose from {', '.join(OPTIMIZERS)}")
    usual = "xor" if preprocessing.bundled == "xor" else "mlp" if len(shape) == 1 else "stack"
    usual = "fast" if shape == (28, 28, 1) else usual
    name = (
        model if isinstance(model, str) else usual if model is None or usual != "fast" else "stack"
    )
    if name not in PRESETS:
        raise ValueError(
            f"unknown model {name!r}; choose from {', '.join(PRESETS)}, or give FILE.py:NAME"
        )
    rate, batch_size, epochs = PRESETS["xor" if preprocessing.bundled == "xor" else name]
    if not preprocessing.bundled:  # other data may be harder, or too little to fill so many steps
        batch_size = batch_size if rows >= FEW_ROWS else 32
        epochs = max(5, min(200, math.ceil(1000 / math.ceil(rows / batch_size))))
    overfits = name == "mlp" and rows < FEW_ROWS and not preprocessing.bundled
    if (
        name == "mlp"
        and preprocessing.width
        and FEW_ROWS <= rows < FEW_ROWS_AN_INPUT * shape[0]
        and len(shape) == 1
    ):
        overfits, rate = True, rate / 8
    model = model if isinstance(model, Layer) else _preset(name, preprocessing, overfits)
    rate *= OPTIMIZERS[optimizer][1]
    return Recipe(model, optimizer, rate, batch_size, epochs, 0.5 if overfits else 0.1)


def outputs_of(model: Layer, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of the model's output for one example of ``shape``."""
    return sites(model, example_shape(model, (1, *shape)))[-1].output


def loss_for(model: Layer, preprocessing: Preprocessing) -> losses.Loss:
    """The loss for a model on data that was prepared like this."""
    outputs = outputs_of(model, preprocessing.shape)
    if outputs != (preprocessing.outputs,) and (outputs, len(preprocessing.classes or ())) != (
        (1,),
        2,
    ):
        wanted = (
            f"{preprocessing.outputs} classes"
            if preprocessing.classes
            else f"{preprocessing.outputs} values to predict"
        )
        raise ValueError(f"the model's output has shape {outputs}, and the data has {wanted}")
    if preprocessing.classes is None:
        return losses.squared_error
    ends_in_sigmoid = up_to_loss(model, losses.binary_cross_entropy) != model
    return (
        losses.binary_cross_entropy if outputs == (1,) or ends_in_sigmoid else losses.cross_entropy
    )


def _preset(name: str, preprocessing: Preprocessing, dropout: bool) -> Sequential:
    shape, outputs = tuple(preprocessing.shape), preprocessing.outputs
    for_vectors = name in ("mlp", "xor")
    if len(shape) == 1 and not for_vectors:
        raise ValueError(f"the {name} model takes images, and this data has vectors: use mlp")
    arguments = {"stack": (shape, outputs), "mlp": (outputs, 0.5 * dropout)}.get(name, (outputs,))
    layers = getattr(models, name)(*arguments).layers
    flatten = [Flatten()] if for_vectors and len(shape) > 1 else []
    # On a bright, even background the first steps would otherwise shut every ReLU for good.
    moments = preprocessing.pixel_mean, preprocessing.pixel_std
    first = [Standardise(*(tuple(each or ()) for each in moments))] if all(moments) else []
    return Sequential(*first, *flatten, *layers, input_shape=shape)
