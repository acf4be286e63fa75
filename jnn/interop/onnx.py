"""A model as an ONNX file, in float32 and for any size of batch."""

import itertools
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jnn.core import trees
from jnn.core.checks import check_params
from jnn.core.layer import Layer, forward
from jnn.core.padding import is_padded
from jnn.core.shapes import as_example, batch_of, on_floats_or_ids
from jnn.core.trees import Params
from jnn.core.wrapper import Wrapper
from jnn.layers.pool import AvgPool, MaxPool, averaged
from jnn.training.inputs import id_counts
from jnn.version import VERSION

OPSET, FILE_VERSION = 18, 8
MOST_BYTES = 2**31 - 2**24


def to_onnx(model: Layer, params: Params, shape: Any, notes: dict[str, str]) -> bytes:
    try:
        from onnx import helper
    except ImportError:
        raise ValueError("writing ONNX needs the onnx package: pip install onnx") from None
    from jnn.interop.onnx_graph import Graph, Tensor, element_type
    from jnn.interop.onnx_operations import OPERATIONS

    params = jax.tree.map(lambda a: np.asarray(a, np.float32), params)
    if sum(a.nbytes for a in jax.tree.leaves(params)) > MOST_BYTES:
        raise ValueError("an ONNX file holds at most 2 GB")
    model = model.map(lambda _, x: _NativePool(x) if type(x) in (MaxPool, AvgPool) else x)
    with jax.enable_x64(False):
        (batch,) = jax.export.symbolic_shape("batch")
        x = batch_of(_example(model, params, shape), batch)
        trace = jax.make_jaxpr(lambda p, x: forward(model, p, x, None)[0], return_shape=True)
        try:
            program, y = trace(params, x)
        except (TypeError, jax.errors.InconclusiveDimensionOperation) as error:
            raise ValueError(
                "a layer needs the batch's size as a number, and ONNX leaves it free. "
                f"Use x.shape[0] in place of len(x): {error}"
            ) from error

    # Whole numbers come in as 64 bits, as ONNX's users expect.
    graph = Graph(OPERATIONS, batch, "batch_size", itertools.count())
    inputs = [
        Tensor(name, a.shape, a.dtype if a.dtype.kind == "f" else np.dtype("i8"))
        for name, a in _named(x, "x")
    ]
    graph.nodes.append(helper.make_node("Shape", [inputs[0].name], [graph.rows], end=1))
    given = [graph.constant(a, name=f"params/{path}") for path, a in _named(params, "")]
    given += [
        a.name if a.dtype.kind == "f" else graph.add("Cast", a, to=element_type("i4"))
        for a in inputs
    ]
    outputs = [Tensor(name, a.shape, a.dtype) for name, a in _named(y, "y")]
    for found, output in zip(graph.run(program, given), outputs, strict=True):
        graph.nodes.append(helper.make_node("Identity", [found], [output.name]))
    file = helper.make_model(
        graph.finished(inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=FILE_VERSION,
        producer_name="jnn",
        producer_version=VERSION,
    )
    helper.set_model_props(file, notes)
    return file.SerializeToString()


def _example(model: Layer, params: Params, shape: Any) -> Any:
    """Floats, but for lengths and for what an embedding reads."""

    def whole(a: ShapeDtypeStruct) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(a.shape, np.int32)

    def with_lengths(x: Any) -> Any:
        return x | {"lengths": whole(x["lengths"])} if is_padded(x) else x

    example = on_floats_or_ids(lambda x, p: forward(model, p, x, None), as_example(shape), params)
    example = jax.tree.map(with_lengths, example, is_leaf=is_padded)
    check_params(model, params, example)
    leaves, structure = jax.tree.flatten(example)
    ids = dict(id_counts(model, params, jax.tree.map(whole, example)))
    return jax.tree.unflatten(
        structure, (whole(a) if i in ids else a for i, a in enumerate(leaves))
    )


def _named(tree: Any, stem: str) -> list[tuple[str, Any]]:
    """Each leaf with its path, in JAX's order."""
    paths = jax.tree.leaves_with_path(tree)
    return [
        (trees.join(stem, jax.tree_util.keystr(p, simple=True, separator="/")), leaf)
        for p, leaf in paths
    ]


class _NativePool(Wrapper):
    """As the one operation that ONNX has for it."""

    def forward(self, params: Params, x: Array, training: Any = None) -> tuple[Array, None]:
        window = self.over(x.shape)
        images = x.astype("f4").reshape(-1, *window.image, x.shape[-1])
        geometry = (1, *window.size, 1), (1, *window.stride, 1), ((0, 0), *window.pads, (0, 0))
        if isinstance(self.layer, MaxPool):
            y = lax.reduce_window(images, -np.inf, lax.max, *geometry)
        else:
            y = averaged(lax.reduce_window(images, 0.0, lax.add, *geometry), window)
        return y.reshape(*x.shape[: x.ndim - y.ndim + 1], *y.shape[1:]), None
