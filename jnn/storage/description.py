"""A model as JSON: the class and the settings of each layer."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from jnn.core import functions
from jnn.core.layer import Layer
from jnn.core.named import NamedLayers
from jnn.core.reuse import is_ours
from jnn.core.tied import Tied
from jnn.rules import WithBackward

NAMING = "name", "names", "input_shape"


def describe(layer: Layer, path: str = "the model") -> dict[str, Any]:
    """A function is stored by its name, and an initializer not at all."""
    kind = type(layer)
    described: dict[str, Any] = {"type": _name(kind), "name": layer.name}
    settings = {f.name: getattr(layer, f.name) for f in dataclasses.fields(layer) if f.init}
    if isinstance(layer, NamedLayers):
        described |= {name: getattr(layer, name) for name in NAMING}
        described["layers"] = [describe(inner, name) for name, inner in layer.items()]
        settings = {k: v for k, v in vars(layer).items() if k not in settings and k != "left_out"}
    elif isinstance(layer, Tied):
        del settings["layer"]  # the container finds it again
    elif any(
        "__init__" in vars(k) and "__dataclass_fields__" not in vars(k) for k in kind.mro()[:-1]
    ):
        raise ValueError(f"cannot save {path}: make {kind.__name__} a frozen dataclass")
    kept = {k: _plain(v, path) for k, v in settings.items() if k not in ("name", "weight_init")}
    return described | {"settings": kept}


def build(described: dict[str, Any], own: Sequence[Any] = ()) -> Layer:
    """Undo `describe`. Only classes and functions that are already defined can be used."""
    kind = _find(described["type"], [each for each in own if isinstance(each, type)])
    given = described.get("settings", {})
    if kind is WithBackward and not functions.find(given["rule"], own):
        inner = build(given["layer"], own)
        return WithBackward(inner, MissingBackward(**given["rule"]), name=described["name"])
    settings = {name: _setting(value, own) for name, value in given.items()}
    if not issubclass(kind, NamedLayers):
        return kind(name=described["name"], **settings)
    layers = [build(inner, own) for inner in described["layers"]]
    naming = {name: described[name] for name in NAMING}
    if "settings" not in described or is_ours(kind):
        return kind(*layers, **naming, **settings)
    container = kind.__new__(kind)  # a subclass's __init__ may take anything
    vars(container).update(settings)
    NamedLayers.__init__(container, *layers, **naming)
    return container


@dataclasses.dataclass(frozen=True)
class MissingBackward:
    """Stands in for a swapped backward that was not found: the model predicts, and cannot train."""

    function: str
    module: str
    checksum: str | None = None

    def __call__(self, *arguments: Any) -> NoReturn:
        raise ValueError(f"this model cannot go backward: {_not_defined(self.function)}")


def _plain(value: Any, path: str) -> Any:
    if isinstance(value, tuple) or (
        isinstance(value, list) and all(isinstance(v, Layer) for v in value)
    ):
        return [_plain(item, path) for item in value]
    if isinstance(value, Layer):
        return describe(value, path)
    if isinstance(value, MissingBackward):
        return {name: text for name, text in vars(value).items() if text is not None}
    if callable(value) and not isinstance(value, type):
        return functions.describe(value)
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, bool | int | float | str | None):
        raise ValueError(
            f"cannot save {path}: its settings must be numbers, text, layers, functions or tuples "
            f"of those, and one is a {type(value).__name__}"
        )
    return value


def _setting(value: Any, own: Sequence[Any]) -> Any:
    if isinstance(value, list):
        return tuple(_setting(item, own) for item in value)
    if not isinstance(value, dict):
        return value
    found = functions.find(value, own) if "function" in value else build(value, own)
    if found is None:
        raise ValueError(_not_defined(value["function"]))
    return found


def _not_defined(function: str) -> str:
    return (
        f"it uses a function {function!r}, which is not defined. Before loading, import it or "
        "build the model that holds it; or pass it in layers=, or its file in --layers"
    )


def _find(name: str, own: Sequence[Any]) -> type[Layer]:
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


def _name(kind: type) -> str:
    return f"jnn.{kind.__name__}" if is_ours(kind) else kind.__name__
