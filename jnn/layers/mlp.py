"""A stack of dense layers, from a list of sizes."""

from collections.abc import Sequence

from jnn.core.containers import Sequential
from jnn.layers.activation import activation_named
from jnn.layers.dense import Dense


def mlp(
    sizes: Sequence[int], activation: str = "sigmoid", output: str | None = "same"
) -> Sequential:
    """Build dense layers from ``sizes``, the first of which is the input's.

    The activation follows every layer. ``output`` names another for the last, or None for logits.

    >>> mlp([2, 3, 1], "tanh", output=None).names
    ('dense1', 'tanh1', 'dense2')
    """
    if len(sizes) < 2:
        raise ValueError(f"mlp needs an input size and at least one more, got {list(sizes)}")
    layers = [layer for n in sizes[1:] for layer in (Dense(n), activation_named(activation))]
    if output != "same":
        layers[-1:] = [] if output is None else [activation_named(output)]
    return Sequential(*layers, input_shape=sizes[:1])
