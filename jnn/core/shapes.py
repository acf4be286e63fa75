"""Shapes, found by tracing a model's forward with no arithmetic: for `init`, and for checks.

The shape of an example is a tuple of sizes or, for several inputs, a dict or tuple of such shapes.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jnn.core import trees
from jnn.core.arrays import Value
from jnn.core.errors import ShapeError
from jnn.core.layer import Layer, Training, forward, key_of
from jnn.core.reuse import cached
from jnn.core.trees import Params
from jnn.core.visits import Pass
from jnn.core.wrapper import Wrapper


@dataclass(frozen=True)
class Site:
    """A layer in its place in a model: the shapes of its parameters and of one example there."""

    path: str
    layer: Layer
    params: Params
    input: Any
    output: Any


def as_example(shape: Any) -> Any:
    """Put a `ShapeDtypeStruct` of floats in place of each shape."""

    def is_shape(node: Any) -> bool:
        return isinstance(node, tuple | list) and all(isinstance(n, Integral) for n in node)

    def typed(node: Any) -> ShapeDtypeStruct:
        if not is_shape(node) and not isinstance(node, ShapeDtypeStruct):
            raise ValueError(
                f"the shape of one example is a tuple such as (28, 28, 1), got {shape}"
            )
        floats = jax.dtypes.canonicalize_dtype(float)
        return ShapeDtypeStruct(tuple(node), floats) if is_shape(node) else node

    return jax.tree.map(typed, shape, is_leaf=is_shape)


def example_of(batch: Value) -> Any:
    return jax.tree.map(lambda a: ShapeDtypeStruct(a.shape[1:], a.dtype), batch)


def batch_of(example: Any, rows: Any = 2) -> Any:
    return jax.tree.map(lambda a: ShapeDtypeStruct((rows, *a.shape), a.dtype), example)


def shapes_of(value: Value) -> Any:
    return jax.tree.map(lambda a: tuple(a.shape), value)


def declared_or(model: Any, shape: Any) -> Any:
    """The shape given, which must agree with any that the model declares; or else that one."""
    if shape is None and model.input_shape is None:
        raise ValueError("init needs the shape of one example, such as (28, 28, 1)")
    given = model.input_shape if shape is None else shapes_of(as_example(shape))
    if model.input_shape not in (None, given):
        raise ShapeError(f"the model takes examples of shape {model.input_shape}, got {given}")
    return given


def init_children(container: Layer, key: Array, shape: Any, own: Params) -> Params:
    """Trace the forward to see what each layer gets, then `init` each for that."""
    inputs: dict[str, tuple[Layer, Any]] = {}

    def probe(layer: Layer, path: str) -> tuple[Layer, Params]:
        """The layer with probes for those inside it, and an empty dict for each to fill."""
        children, init = layer.children(), type(layer).init
        if path and not (children and (init is Layer.init or hasattr(init, "only_children"))):
            return _Probe(layer, functools.partial(inputs.setdefault, path)), {}
        each = {name: probe(child, trees.join(path, name)) for name, child in children.items()}
        probed = layer.with_children({name: child for name, (child, _) in each.items()})
        return probed, {name: empty for name, (_, empty) in each.items()}

    def run(x: Value, own: Params) -> None:
        inputs.clear()
        probed, empty = probe(container, "")
        forward(probed, empty | own, x, None)

    on_floats_or_ids(run, as_example(shape), own)
    made = (
        (path, layer.init(functools.reduce(key_of, path.split("/"), key), entering))
        for path, (layer, entering) in inputs.items()
    )
    return trees.merge(trees.assemble(made), own)


@dataclass(frozen=True)
class _Probe(Wrapper):
    """Reports the shape that a layer gets, and goes on with zeros for its parameters."""

    report: Callable[[Any], Any]

    def forward(
        self, params: Params, x: Value, training: Training | None = None
    ) -> tuple[Value, Any]:
        example = example_of(x)
        self.report((self.layer, shapes_of(example)))
        # Filled in place, where a Tied layer will find them.
        params.update(trees.merge(trees.zeros_like(parameter_shapes(self.layer, example)), params))
        return forward(self.layer, params, x, training)

    def apply(self, params: Params, x: Value, training: Any = None) -> Value:  # type: ignore[override]
        return forward(self, params, x, training)[0]


def parameter_shapes(model: Layer, shape: Any) -> Params:
    """Return what ``model.init`` would, with shapes in place of arrays."""
    return _parameter_shapes(model, as_example(shape))


@cached
def _parameter_shapes(model: Layer, example: Any) -> Params:
    return jax.eval_shape(lambda: model.init(jax.random.key(0), shapes_of(example)))


def sites(model: Layer, shape: Any) -> tuple[Site, ...]:
    """List the layers as they run, each container after its children. The last is the model."""
    return _sites(model, as_example(shape))


@cached
def _sites(model: Layer, example: Any) -> tuple[Site, ...]:
    layers, found = dict(model.walk(containers=True)), {}

    def run(x: Value, params: Params) -> None:
        traced = Pass(model, params, x)
        for visit in *traced.enclosed, *traced.visits:
            own = jax.tree.map(lambda a: ShapeDtypeStruct(a.shape, a.dtype), visit.params)
            ends = (shapes_of(example_of(value)) for value in (visit.x, visit.y))
            found[visit.path] = Site(visit.path, layers[visit.path], own, *ends)

    on_floats_or_ids(run, example, parameter_shapes(model, example))
    return tuple(found.values())


def on_floats_or_ids(function: Callable[..., Any], example: Any, params: Params) -> Any:
    """A shape does not say what it holds. If a layer refuses floats, it may index with them.

    Returns the example that served.
    """
    try:
        jax.eval_shape(function, batch_of(example), params)
        return example
    except (TypeError, ValueError, IndexError) as error:
        ids = jax.tree.map(lambda a: ShapeDtypeStruct(a.shape, np.int32), batch_of(example))
        try:
            jax.eval_shape(lambda *both: function(*both), ids, params)
        except (TypeError, ValueError, IndexError):
            raise error from None
        return example_of(ids)
