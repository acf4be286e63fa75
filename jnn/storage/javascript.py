"""The JSON of neuralNet.js's snapshots and of cnn.js's models."""

from typing import Any

import numpy as np

from jnn.core.containers import Sequential
from jnn.core.errors import positive
from jnn.core.layer import Layer
from jnn.core.trees import Params
from jnn.layers.activation import ACTIVATIONS, Softmax, activation_named
from jnn.layers.conv import Conv
from jnn.layers.dense import Dense
from jnn.layers.flatten import Flatten
from jnn.layers.pool import MaxPool
from jnn.layers.window import sizes

CNN_TYPES = ["ConvolutionLayer", "MaxPoolingLayer", "SoftMaxLayer"]


def from_json(value: Any) -> tuple[Sequential, Params]:
    """Return the model and its float64 parameters, or raise a ValueError with the fault's place."""
    if isinstance(value, list):
        return _read_cnn(value)
    return _read_snapshot(_field(value, "layers", "the snapshot", list))


def to_json(model: Layer, params: Params) -> Any:
    """A model with a convolution becomes cnn.js's list, any other a neuralNet.js snapshot."""
    if type(model) is not Sequential or not model.layers:
        raise ValueError(f"only a Sequential with layers can be written as JSON, not {model!r}")
    is_cnn = any(isinstance(layer, Conv) for layer in model.layers)
    return (_write_cnn if is_cnn else _write_snapshot)(model, params)


def _read_snapshot(described: list[Any]) -> tuple[Sequential, Params]:
    if len(described) < 2:
        raise ValueError("a snapshot needs an input layer and at least one more")
    size = inputs = len(_field(described[0], "nodes", "layers[0]", list))
    layers: list[Layer] = []
    params = {}
    for i, layer in enumerate(described[1:], 1):
        weights, biases = [], []
        for j, node in enumerate(_field(layer, "nodes", f"layers[{i}]", list)):
            place = f"layers[{i}].nodes[{j}]"
            given = _field(node, "weights", place, list)
            if len(given) != size:
                raise ValueError(
                    f"{place} has {len(given)} weights, but the layer before has {size} nodes"
                )
            weights.append(_numbers(given, (size,), f"{place}.weights"))
            biases.append(_numbers(node.get("bias"), (), f"{place}.bias"))
        size = positive(len(weights), f"the number of nodes in layers[{i}]")
        activation = str(layer.get("activation") or "sigmoid").strip().lower()
        layers += [Dense(size)] + ([] if activation == "linear" else [activation_named(activation)])
        params[f"dense{i}"] = {"weight": np.array(weights).T, "bias": np.array(biases)}
    return Sequential(*layers, input_shape=(inputs,)), params


def _write_snapshot(model: Sequential, params: Params) -> dict[str, Any]:
    layers: list[dict[str, Any]] = []
    for name, layer in model.items():
        if type(layer) is Dense:
            weight = _floats(params[name]["weight"])
            bias = _floats(params[name].get("bias", np.zeros(layer.features)))
            layers = layers or [{"nodes": [{"weights": None, "bias": None}] * len(weight)}]
            nodes = [
                {"weights": w.tolist(), "bias": b} for w, b in zip(weight.T, bias, strict=True)
            ]
            layers.append({"nodes": nodes, "activation": "linear"})
        elif _is_plain_activation(layer) and layers and layers[-1]["activation"] == "linear":
            layers[-1]["activation"] = layer.kind
        else:
            raise ValueError(
                f"{name}: a neuralNet.js snapshot holds only Dense layers, each with at most one "
                "activation. Save as .safetensors"
            )
    return {"layers": layers}


def _read_cnn(described: list[Any]) -> tuple[Sequential, Params]:
    types = [_field(layer, "type", f"layer {i}", str) for i, layer in enumerate(described)]
    if types != CNN_TYPES:
        raise ValueError(f"a cnn.js model is {', '.join(CNN_TYPES)}; this is {', '.join(types)}")
    conv, pool, last = described
    count, size = (positive(conv.get(key), key) for key in ("kernelNum", "kernelSize"))
    kernels = _numbers(conv.get("kernels"), (count, size, size), "kernels")
    rows, classes = (len(_field(last, key, "SoftMaxLayer", list)) for key in ("weight", "bias"))
    if not rows or rows % count:
        raise ValueError(f"weight has {rows} rows, which is no multiple of the {count} kernels")
    dense = {"weight": _numbers(last["weight"], (rows, classes), "weight")}
    dense["bias"] = _numbers(last["bias"], (classes,), "bias")
    model = Sequential(
        Conv(count, size, bias=False),
        MaxPool(positive(pool.get("kernelSize"), "kernelSize"), ties=pool.get("ties", "first")),
        Flatten(),
        Dense(classes),
        *([] if last.get("logits") else [Softmax()]),
    )
    return model, {"conv1": {"weight": kernels.transpose(1, 2, 0)[:, :, None]}, "dense1": dense}


def _write_cnn(model: Sequential, params: Params) -> list[dict[str, Any]]:
    order = [Conv, MaxPool, Flatten, Dense, Softmax]
    for i, (name, layer) in enumerate(model.items()):
        if i >= len(order) or type(layer) is not order[i] or not _fits_cnn(layer, params.get(name)):
            raise ValueError(
                f"{name}: a cnn.js model is one square Conv (one channel, stride 1, no padding or "
                "bias), one square MaxPool that tiles its input, Flatten and Dense. "
                "Save as .safetensors"
            )
    if len(model.layers) < 4:
        raise ValueError(f"{model.names[-1]}: a cnn.js model must end with Flatten and Dense")
    kernels = _floats(params[model.names[0]]["weight"])[:, :, 0].transpose(2, 0, 1)
    pool, dense = model.layers[1], params[model.names[3]]
    assert isinstance(pool, MaxPool)
    weight = _floats(dense["weight"])
    bias = _floats(dense.get("bias", np.zeros(weight.shape[1])))
    parts: list[dict[str, Any]] = [
        {"kernelNum": len(kernels), "kernelSize": kernels.shape[1], "kernels": kernels.tolist()},
        {"kernelSize": sizes(pool.window, "window")[0]}
        | ({"ties": "all"} if pool.ties == "all" else {}),
        {"weight": weight.tolist(), "bias": bias.tolist()}
        | ({"logits": True} if len(model.layers) == 4 else {}),
    ]
    return [{"type": kind} | part for kind, part in zip(CNN_TYPES, parts, strict=True)]


def _is_plain_activation(layer: Layer) -> bool:
    """A snapshot holds an activation's name, and no setting of it."""
    return type(layer) in ACTIVATIONS.values() and layer == type(layer)(name=layer.name)


def _fits_cnn(layer: Layer, params: Any) -> bool:
    if isinstance(layer, Conv):
        height, *others, _ = np.shape(params["weight"])
        plain = layer.stride == (1, 1) and layer.padding in ("valid", (0, 0)) and not layer.bias
        return plain and others == [height, 1] and (layer.dilation, layer.groups) == (1, 1)
    if isinstance(layer, MaxPool):
        height, *others = sizes(layer.window, "window")
        return (
            others == [height]
            and layer.stride == layer.window
            and layer.padding in ("valid", (0, 0))
        )
    return True


def _field(holder: Any, key: str, place: str, kind: type) -> Any:
    if not isinstance(holder, dict) or not isinstance(holder.get(key), kind):
        raise ValueError(f"{place} needs {key!r}, a {kind.__name__}")
    return holder[key]


def _numbers(value: Any, shape: tuple[int, ...], place: str) -> np.ndarray:
    def check(value: Any, shape: tuple[int, ...], place: str) -> None:
        if not shape:
            if (
                isinstance(value, bool)
                or not isinstance(value, int | float)
                or not abs(value) < 3e38
            ):
                raise ValueError(
                    f"{place} must be a finite number, "
                    f"got {'null' if value is None else repr(value)[:40]}"
                )
        elif not isinstance(value, list) or len(value) != shape[0]:
            found = len(value) if isinstance(value, list) else "no list"
            raise ValueError(f"{place} must list {shape[0]} entries, got {found}")
        else:
            for i, item in enumerate(value):
                check(item, shape[1:], f"{place}[{i}]")

    check(value, shape, place)
    return _floats(value)


def _floats(array: Any) -> np.ndarray:
    return np.asarray(array).astype(np.float64)
