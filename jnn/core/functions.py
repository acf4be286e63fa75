"""The functions that layers hold. A model file keeps their names, by which they are found again."""

import collections
import functools
import hashlib
import sys
import sysconfig
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

_in_layers: collections.deque[Any] = collections.deque(maxlen=4096)


def remember(function: Any, holder: str) -> None:
    if not callable(function):
        raise TypeError(f"{holder} takes a function, got {function!r}")
    _in_layers.append(function)


def describe(function: Any) -> dict[str, str]:
    remember(function, "a layer")
    return _described(function)


def _described(function: Any) -> dict[str, str]:
    """A lambda or a closure is not known by its name alone, so it gets a checksum."""
    name = _name(function)
    described = {"function": name, "module": getattr(function, "__module__", None) or ""}
    if "<" in name or "." in name:
        described["checksum"] = hashlib.sha256(_words(function).encode()).hexdigest()[:16]
    return described


def _name(function: Any) -> str:
    return getattr(function, "__qualname__", None) or getattr(function, "__name__", "<function>")


def find(described: dict[str, str], given: Sequence[Any]) -> Callable[..., Any] | None:
    """Look among those given, those in layers, and those that are imported. Import nothing."""
    name = described["function"]
    given = [each for each in given if not isinstance(each, type)]
    for function in [*given, *reversed(_in_layers)]:
        if _name(function) == name and _described(function) == described:
            return function
    namesakes = [function for function in given if _name(function) == name]
    if len(namesakes) == 1:
        return namesakes[0]
    imported = vars(sys.modules.get(described["module"], types)).get(name)
    return imported if "checksum" not in described and _is_harmless(imported) else None


def _is_harmless(function: Any) -> bool:
    """A file may name the user's own functions and JAX's mathematics, and no other library's."""
    if any(function is each for module in (jax.nn, jax.lax) for each in vars(module).values()):
        return callable(function)
    if isinstance(function, type(jax.numpy.sin) | jax.numpy.ufunc):
        return True
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return isinstance(function, types.FunctionType) and (
        function.__module__.startswith("jnn.")
        or not function.__code__.co_filename.startswith((*libraries, "<frozen"))
    )


def _words(value: Any, depth: int = 0) -> str:
    parts: Any
    if isinstance(value, types.FunctionType):
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = value.__code__, value.__defaults__, value.__kwdefaults__, closure
    elif isinstance(value, types.CodeType):
        parts = value.co_code, value.co_names, value.co_consts
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, tuple | list | dict):
        parts = value.items() if isinstance(value, dict) else value
    else:
        return repr(np.asarray(value).tolist() if hasattr(value, "tolist") else value)
    return "" if depth > 8 else f"({', '.join(_words(part, depth + 1) for part in parts)})"
