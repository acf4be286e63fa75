"""A model as JSON: the class and the settings of each layer."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jnn.layers.base import Layer, Wrapper
from jnn.layers.containers import Sequential


def describe(layer: Layer, path: str = "the model") -> dict[str, Any]:
    """Functions are not stored: neither an initializer, nor a backward that was swapped in."""
    if isinstance(layer, Wrapper) and _is_ours(type(layer)):
        return describe(layer.layer, path)
    described: dict[str, Any] = {"type": _name(type(layer)), "name": layer.name}
    if isinstance(layer, Sequential):
        layers = [describe(inner, name) for name, inner in layer.items()]
        return described | {
            "layers": layers,
            "names": layer.names,
            "input_shape": layer.input_shape,
        }
    fields = [f.name for f in dataclasses.fields(layer) if f.init and f.name != "weight_init"]
    if "__init__" in vars(type(layer)) and "__dataclass_fields__" not in vars(type(layer)):
        raise ValueError(f"cannot save {path}: make {type(layer).__name__} a frozen dataclass")
    return described | {
        "settings": {k: _plain(getattr(layer, k), path) for k in fields if k != "name"}
    }


def build(described: dict[str, Any], own: Sequence[type[Layer]] = ()) -> Layer:
    """Undo `describe`. Only subclasses of `Layer` that are already defined can be made."""
    kind = _find(described["type"], own)
    if issubclass(kind, Sequential):
        layers = [build(inner, own) for inner in described["layers"]]
        return kind(*layers, **{k: described[k] for k in ("name", "names", "input_shape")})
    settings = {name: _setting(value, own) for name, value in described["settings"].items()}
    return kind(name=described["name"], **settings)


def _plain(value: Any, path: str) -> Any:
    if isinstance(value, tuple):
        return [_plain(item, path) for item in value]
    if isinstance(value, Layer):
        return describe(value, path)
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, bool | int | float | str | None):
        raise ValueError(
            f"cannot save {path}: its settings must be numbers, text, layers or tuples of those, "
            f"and one is a {type(value).__name__}"
        )
    return value


def _setting(value: Any, own: Sequence[type[Layer]]) -> Any:
    if isinstance(value, list):
        return tuple(_setting(item, own) for item in value)
    return build(value, own) if isinstance(value, dict) else value


def _find(name: str, own: Sequence[type[Layer]]) -> type[Layer]:
    given = [kind for kind in own if _name(kind) == name]
    found = given or [kind for kind in _subclasses(Layer) if _name(kind) == name]
    if not found:
        raise ValueError(
            f"it has a layer of type {name!r}, which is not defined. Import its class before "
            "loading or, with a command, pass --layers FILE.py"
        )
    if len({kind.__module__ for kind in found}) > 1:
        raise ValueError(f"several modules define a layer {name!r}: pass layers=[the right class]")
    return found[-1]  # in a notebook, the latest definition


def _subclasses(kind: type[Layer]) -> Iterator[type[Layer]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("jnn.")


def _name(kind: type) -> str:
    return f"jnn.{kind.__name__}" if _is_ours(kind) else kind.__name__
