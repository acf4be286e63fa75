"""Save a model, and load it."""

import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jnn.core import trees
from jnn.core.checks import check_finite, check_like, own_params
from jnn.core.containers import Parallel, Residual, Sequential
from jnn.core.layer import Layer
from jnn.core.shapes import parameter_shapes
from jnn.core.subclasses import computes_as
from jnn.core.trees import Params
from jnn.datasets.preprocessing import Preprocessing
from jnn.files import write_atomically
from jnn.interop.onnx import to_onnx
from jnn.layers.conv import Conv
from jnn.layers.dense import Dense
from jnn.storage import description, javascript, tensors
from jnn.storage.trained import Stored

KIND = "model"
OTHER_FORMATS = r"\.(csv|gguf|h5|hdf5|joblib|keras|mat|msgpack|np[yz]|pb|pickle|pkl|pth?|tflite)"
MOST_JSON_BYTES = 1 << 30


def save(
    path: str | Path,
    model: Layer,
    params: Params,
    preprocessing: Preprocessing | None = None,
    *,
    shape: Any = None,
) -> None:
    """Write a model, whole or not at all: as safetensors, .onnx, or .json for the JS programs.

    ONNX needs the ``shape`` of one example, unless the model or the preprocessing has it.
    """
    if re.fullmatch(OTHER_FORMATS, suffix := Path(path).suffix.lower()):
        raise ValueError(f"jnn cannot write {suffix}. Save as .safetensors, .onnx or .json")
    if not isinstance(model, Layer):
        raise TypeError(f"save takes (path, model, params); the model is a {type(model).__name__}")
    params = own_params(model, params)
    flat = {path: np.asarray(leaf) for path, leaf in trees.flatten(params).items()}
    params = trees.merge(params, trees.unflatten(flat))
    _check(model, params, preprocessing)
    if suffix == ".onnx":
        shape = (
            shape or getattr(model, "input_shape", None) or (preprocessing and preprocessing.shape)
        )
        if not shape:
            raise ValueError(
                "ONNX needs the shape of one example: give shape=, such as (28, 28, 1)"
            )
        notes = (
            {"preprocessing": json.dumps(dataclasses.asdict(preprocessing))}
            if preprocessing
            else {}
        )
        write_atomically(path, to_onnx(model, params, shape, notes))
    elif suffix != ".json":
        header = {
            "model": description.describe(model),
            "preprocessing": preprocessing and dataclasses.asdict(preprocessing),
            "empty": _empty_branches(params),
        }
        tensors.write(path, KIND, header, params)
    elif preprocessing:
        raise ValueError("the JSON formats cannot hold preprocessing. Save as .safetensors")
    else:
        write_atomically(path, json.dumps(javascript.to_json(model, params)).encode())


def load(source: str | Path | dict[str, Any] | list[Any], layers: Sequence[Any] = ()) -> Stored:
    """Read a model file, a run's folder, or either JSON format from a file or already parsed.

    No code in or named by the file is run. A user's own layers and functions must be imported
    first, or given.
    """
    preprocessing, version = None, 1
    model: Layer
    if isinstance(source, dict | list):
        model, params = javascript.from_json(source)
    elif Path(source).suffix.lower() == ".json":
        try:
            if Path(source).stat().st_size > MOST_JSON_BYTES:
                raise ValueError("it is over 1 GB")
            model, params = javascript.from_json(json.loads(Path(source).read_bytes()))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{source} cannot be read as a JSON model: {error}") from None
    else:
        path = Path(source) / "model.safetensors" if Path(source).is_dir() else source
        header, params = tensors.read(path, KIND)
        try:
            model = description.build(header["model"], layers)
            for branch in header.get("empty", ()):
                params = trees.merge(params, trees.nested(branch, {}))
            version, fields = header["version"], header["preprocessing"]
            preprocessing = fields and Preprocessing(
                **(_migrated(fields) if version == 1 else fields)
            )
            _check(model, params, preprocessing)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} cannot be loaded: {error}") from None
    # JAX would round float64 to float32 unless told otherwise, so such arrays stay NumPy's.
    held = jax.tree.map(
        lambda a: jax.device_put(a) if jax.typeof(a).dtype == a.dtype else a, params
    )
    return Stored(model, held, preprocessing, is_version_1=version == 1)


def _migrated(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 named a table's columns by place if it had no header, and left EMNIST sideways."""
    names = fields.get("columns") or [""]
    are_places = all(name.isdecimal() and int(name) < len(names) + 100 for name in names)
    return fields | {"header": not are_places, "turns_emnist": False}


def _check(model: Layer, params: Params, preprocessing: Preprocessing | None) -> None:
    """Raise unless the parameters are finite and, as far as can be told, this model's."""
    check_finite(params)
    if shape := getattr(model, "input_shape", None) or (
        preprocessing and tuple(preprocessing.shape)
    ):
        check_like(params, parameter_shapes(model, shape))
        return
    _check_names(model, params, "")


def _check_names(layer: Any, params: Params, path: str) -> None:
    """With no shape to go by. How a user's own layer arranges its parameters is not known."""
    if computes_as(layer, Sequential, Residual, Parallel):
        children = layer.children()
        if stray := params.keys() - children.keys():
            place = trees.join(path, min(stray))
            raise ValueError(f"{place}: the model has no such layer; it has {', '.join(children)}")
        for name, child in children.items():
            _check_names(child, params.get(name, {}), trees.join(path, name))
    elif type(layer) in (Dense, Conv) and np.shape(params.get("weight", 0))[-1:] != (
        layer.features,
    ):
        raise ValueError(f"{path}: params has no weight that fits {layer!r}")


def _empty_branches(params: Params, path: str = "") -> list[str]:
    """A user's container may look up a child that has no parameters, and so no tensor."""
    branches = {trees.join(path, k): v for k, v in params.items() if isinstance(v, dict)}
    return [p for at, v in branches.items() for p in (_empty_branches(v, at) if v else [at])]
