"""JAX's operations in ONNX's. Each function takes the graph, the operands and JAX's settings."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jnn.interop.onnx_graph import Graph, Tensor, element_type

SAME = """abs:Abs add:Add add_any:Add and:And ceil:Ceil copy:Identity cos:Cos div:Div eq:Equal
    erf:Erf exp:Exp floor:Floor ge:GreaterOrEqual gt:Greater le:LessOrEqual log:Log logistic:Sigmoid
    lt:Less max:Max min:Min mul:Mul neg:Neg not:Not or:Or pow:Pow sign:Sign sin:Sin
    sqrt:Sqrt stop_gradient:Identity sub:Sub tan:Tan tanh:Tanh"""
END = np.iinfo(np.int64).max


def _same(kind: str) -> Callable[..., str]:
    return lambda g, *operands, **_: g.add(kind, *operands)


def _reduction(kind: str) -> Callable[..., str]:
    return lambda g, x, axes, **_: g.add(kind, x, list(axes), keepdims=0, noop_with_empty_axes=1)


def _number(g: Graph, value: float, like: Tensor) -> str:
    return g.constant(value, like.dtype)


def _cast(g: Graph, x: Any, dtype: Any) -> str:
    return g.add("Cast", x, to=element_type(dtype))


def _turned(g: Graph, x: Any, axes: Any) -> str:
    return g.add("Transpose", x, perm=[int(axis) for axis in axes])


def _reshaped(g: Graph, x: Any, shape: Any) -> str:
    return g.add("Reshape", x, list(shape), allowzero=1)


def reshape(g: Graph, x: Tensor, out: Any, **_: Any) -> str:
    return _reshaped(g, x, out[0].aval.shape)


def broadcast_in_dim(g: Graph, x: Tensor, shape: Any, broadcast_dimensions: Any, **_: Any) -> str:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    spread = _reshaped(g, x, [sizes.get(axis, 1) for axis in range(len(shape))])
    return g.add("Expand", spread, list(shape))


def iota(g: Graph, shape: Any, dimension: int, dtype: Any, **_: Any) -> str:
    ends = (g.add("Squeeze", [n]) for n in (0, shape[dimension], 1))
    line = Tensor(_cast(g, g.add("Range", *ends), dtype), (shape[dimension],), dtype)
    return broadcast_in_dim(g, line, shape, [dimension])


def select_n(g: Graph, which: Tensor, otherwise: Tensor, chosen: Tensor, **_: Any) -> str:
    if chosen.dtype != bool:
        return g.add("Where", _cast(g, which, bool), chosen, otherwise)
    both = (_cast(g, each, "int32") for each in (chosen, otherwise))
    return _cast(g, g.add("Where", which, *both), bool)


def slice_(
    g: Graph, x: Tensor, start_indices: Any, limit_indices: Any, strides: Any, **_: Any
) -> str:
    rank = len(x.shape)
    bounds = list(start_indices), list(limit_indices)
    return g.add("Slice", x, *bounds, list(range(rank)), list(strides or [1] * rank))


def rev(g: Graph, x: Any, dimensions: Any, **_: Any) -> str:
    count = len(dimensions)
    return g.add("Slice", x, [-1] * count, [-END] * count, list(dimensions), [-1] * count)


def pad(g: Graph, x: Any, value: Any, padding_config: Any, **_: Any) -> str:
    before, after, between = zip(*padding_config, strict=True)
    if any(between):
        raise ValueError("jnn cannot write padding between values as ONNX")
    return g.add("Pad", x, [*before, *after], value)


def stack(g: Graph, *operands: Tensor, axis: int, **_: Any) -> str:
    return g.add("Concat", *(g.add("Unsqueeze", x, [axis]) for x in operands), axis=axis)


def dot_general(g: Graph, a: Tensor, b: Tensor, dimension_numbers: Any, out: Any, **_: Any) -> str:
    """As a product of stacks of matrices."""
    sides: list[str] = []
    for x, summed, stacked in zip((a, b), *dimension_numbers, strict=True):
        kept = [axis for axis in range(len(x.shape)) if axis not in (*summed, *stacked)]
        groups = (stacked, summed, kept) if sides else (stacked, kept, summed)
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        turned = _turned(g, x, [axis for group in groups for axis in group]) if x.shape else x
        sides.append(_reshaped(g, turned, sizes[not stacked :]))
    return _reshaped(g, g.add("MatMul", *sides), out[0].aval.shape)


def convolution(g: Graph, x: Tensor, weight: Tensor, **p: Any) -> str:
    inputs, kernel, outputs = p["dimension_numbers"]
    channels_first, options = _turned(g, x, inputs), {"dilations": p["rhs_dilation"]}
    if p["batch_group_count"] > 1:
        raise ValueError("jnn cannot write a convolution over groups of rows as ONNX")
    if max(p["lhs_dilation"]) == 1 and np.min(p["padding"]) >= 0:
        options |= {"strides": p["window_strides"], "pads": np.ravel(p["padding"], "F").tolist()}
        y = g.add(
            "Conv",
            channels_first,
            _turned(g, weight, kernel),
            group=p["feature_group_count"],
            **options,
        )
    elif max(p["window_strides"]) == p["feature_group_count"] == 1:
        # A transposed convolution pads each side by its kernel's span less one.
        flipped = _turned(g, rev(g, weight, kernel[2:]), (kernel[1], kernel[0], *kernel[2:]))
        y = g.add("ConvTranspose", channels_first, flipped, strides=p["lhs_dilation"], **options)
        spans = np.multiply([weight.shape[axis] - 1 for axis in kernel[2:]], p["rhs_dilation"])
        more = [(0, 0, 0)] * 2 + [
            (a - n, b - n, 0) for (a, b), n in zip(p["padding"], spans, strict=True)
        ]
        y = pad(g, y, _number(g, 0, x), more)
    else:
        raise ValueError("jnn cannot write a transposed convolution with groups or strides as ONNX")
    return _turned(g, y, np.argsort(outputs))


def _pool(kind: str) -> Callable[..., str]:
    def pool(
        g: Graph, x: Tensor, window_dimensions: Any, window_strides: Any, padding: Any, **_: Any
    ) -> str:
        """Over the axes between the first and the last."""
        axes, size = [0, len(x.shape) - 1, *range(1, len(x.shape) - 1)], window_dimensions[1:-1]
        if window_dimensions[0] * window_dimensions[-1] > 1:
            raise ValueError("jnn cannot write a pool over the rows or the channels as ONNX")
        options = {"strides": window_strides[1:-1], "pads": np.ravel(padding[1:-1], "F").tolist()}
        options |= {"count_include_pad": 1} if kind == "AveragePool" else {}
        y = g.add(kind, _turned(g, x, axes), kernel_shape=size, **options)
        y = g.add("Mul", y, _number(g, math.prod(size), x)) if kind == "AveragePool" else y
        return _turned(g, y, np.argsort(axes))

    return pool


def gather(g: Graph, x: Tensor, indices: Tensor, out: Any, **p: Any) -> str:
    """Whole slices along one axis. ONNX would count a negative index from the end: it must fail."""
    numbers = p["dimension_numbers"]
    axis, *others = numbers.start_index_map
    whole = tuple(1 if i == axis else n for i, n in enumerate(x.shape))
    if others or numbers.collapsed_slice_dims != (axis,) or tuple(p["slice_sizes"]) != whole:
        raise ValueError("jnn can write indexing as ONNX only along one axis")
    ids = _reshaped(g, indices, indices.shape[:-1])
    is_negative = g.add("Less", ids, _number(g, 0, indices))
    ids = g.add("Where", is_negative, _number(g, x.shape[axis], indices), ids)
    places, kept = (
        [i for i in range(out[0].aval.ndim) if i not in numbers.offset_dims],
        numbers.offset_dims,
    )
    return _turned(
        g, g.add("Gather", x, ids, axis=axis), np.argsort([*kept[:axis], *places, *kept[axis:]])
    )


def scan(g: Graph, *operands: Tensor, jaxpr: Any, reverse: bool, out: Any, **_: Any) -> list[str]:
    """The operands are constants, then the state, then what has an axis more than in the body."""
    inner, body = g.inner(), getattr(jaxpr, "jaxpr", jaxpr)
    scanned = sum(len(x.shape) > v.aval.ndim for x, v in zip(operands, body.invars, strict=True))
    carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(out, body.outvars, strict=True))
    fixed = len(operands) - scanned - carried
    inputs = [Tensor(g.new_name("step"), v.aval.shape, v.aval.dtype) for v in body.invars[fixed:]]
    names = inner.run(jaxpr, [x.name for x in (*operands[:fixed], *inputs)])
    outputs = [
        Tensor(n, v.aval.shape, v.aval.dtype) for n, v in zip(names, body.outvars, strict=True)
    ]
    options = {"num_scan_inputs": scanned, "scan_input_directions": [int(reverse)] * scanned}
    if len(out) > carried:
        options["scan_output_directions"] = [int(reverse)] * (len(out) - carried)
    return g.add(
        "Scan", *operands[fixed:], results=len(out), body=inner.finished(inputs, outputs), **options
    )


OPERATIONS: dict[str, Any] = {
    **{ours: _same(theirs) for ours, theirs in (pair.split(":") for pair in SAME.split())},
    **{
        f"reduce_{name}": _reduction(f"Reduce{name.title()}")
        for name in ("sum", "max", "min", "prod")
    },
    **{
        f.__name__: f
        for f in (
            broadcast_in_dim,
            dot_general,
            gather,
            iota,
            pad,
            reshape,
            rev,
            scan,
            select_n,
            stack,
        )
    },
    "argmax": lambda g, x, axes, index_dtype, **_: _cast(
        g, g.add("ArgMax", x, axis=axes[0], keepdims=0), index_dtype
    ),
    "concatenate": lambda g, *xs, dimension, **_: g.add("Concat", *xs, axis=dimension),
    "conv_general_dilated": convolution,
    "convert_element_type": lambda g, x, new_dtype, **_: _cast(g, x, new_dtype),
    "dim_as_value": lambda g, dim, out, **_: _cast(g, g.add("Squeeze", [dim]), out[0].aval.dtype),
    "erfc": lambda g, x, **_: g.add("Sub", _number(g, 1, x), g.add("Erf", x)),
    "expm1": lambda g, x, **_: g.add("Sub", g.add("Exp", x), _number(g, 1, x)),
    "integer_pow": lambda g, x, y, **_: g.add("Pow", x, _number(g, y, x)),
    "log1p": lambda g, x, **_: g.add("Log", g.add("Add", x, _number(g, 1, x))),
    "ne": lambda g, a, b, **_: g.add("Not", g.add("Equal", a, b)),
    "reduce_window_max": _pool("MaxPool"),
    "reduce_window_sum": _pool("AveragePool"),
    "rem": lambda g, a, b, **_: g.add("Mod", a, b, fmod=1),
    "clamp": lambda g, low, x, high, **_: g.add("Min", g.add("Max", x, low), high),
    "cumsum": lambda g, x, axis, reverse, **_: g.add(
        "CumSum", x, g.constant(axis), reverse=int(reverse)
    ),
    "is_finite": lambda g, x, **_: g.add("Less", g.add("Abs", x), _number(g, np.inf, x)),
    "rsqrt": lambda g, x, **_: g.add("Reciprocal", g.add("Sqrt", x)),
    "slice": slice_,
    "split": lambda g, x, sizes, axis, **_: g.add(
        "Split", x, list(sizes), results=len(sizes), axis=axis
    ),
    "square": lambda g, x, **_: g.add("Mul", x, x),
    "squeeze": reshape,
    "transpose": lambda g, x, permutation, **_: _turned(g, x, permutation),
}
