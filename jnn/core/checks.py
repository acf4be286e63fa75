"""Whether parameters and inputs fit a model."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jnn import host
from jnn.core import trees
from jnn.core.arrays import Value, as_float
from jnn.core.layer import Layer, forward
from jnn.core.reuse import cached
from jnn.core.shapes import batch_of, example_of, parameter_shapes
from jnn.core.trees import Params


@cached
def outputs_for(model: Layer, params: Params, x: Value) -> Any:
    """The shapes and types of a model's outputs. Raises if the parameters or the input misfit."""
    try:
        return jax.eval_shape(lambda params, x: forward(model, params, x, None)[0], params, x)
    except KeyError:
        check_like(params, parameter_shapes(model, example_of(x)))
        raise


def is_one_example(model: Layer, params: Params, x: Value) -> bool:
    """Whether x lacks the batch's axis: the outputs are then single vectors."""
    return max(len(a.shape) for a in jax.tree.leaves(outputs_for(model, params, x))) <= 1


def own_params(model: Layer, params: Params) -> Params:
    """A slice of a model takes the whole model's parameters. Return its own."""
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict as from model.init, got {type(params).__name__}")
    left_out = getattr(model, "left_out", ())
    return {k: v for k, v in params.items() if k not in left_out} if left_out else params


@cached
def check_params(model: Layer, params: Params, example: Any) -> None:
    """Raise unless these are the parameters of this model, for examples like this."""
    expected = parameter_shapes(model, example)
    if trees.flatten(params).keys() == trees.flatten(expected).keys():
        outputs_for(model, params, batch_of(example))  # a layer has the best words for a misfit
    check_like(params, expected)


def check_finite(params: Params) -> None:
    if broken := [path for path, leaf in trees.flatten(params).items() if not host.finite(leaf)]:
        raise ValueError(f"{', '.join(broken)} holds NaN or infinity")


def as_floats(params: Params) -> Params:
    flat = {path: as_float(leaf) for path, leaf in trees.flatten(params).items()}
    return trees.merge(params, trees.unflatten(flat))


def check_like(params: Params, expected: Params, partial: bool = False) -> None:
    """Raise unless ``params`` has the paths and shapes of ``expected``, or else some of them."""
    given, wanted = trees.flatten(params), trees.flatten(expected)
    for path, leaf in given.items():
        if path not in wanted:
            raise ValueError(f"{path}: the model has no such parameter; it has {', '.join(wanted)}")
        if np.shape(leaf) != wanted[path].shape:
            raise ValueError(
                f"{path}: this model and input need shape {wanted[path].shape}, got "
                f"{np.shape(leaf)}. Use inputs of the shape that the parameters were made for"
            )
    if not partial and (missing := [path for path in wanted if path not in given]):
        raise ValueError(
            f"params lacks {', '.join(missing)}. "
            "model.init(key, shape, given=params) fills in what is missing"
        )
