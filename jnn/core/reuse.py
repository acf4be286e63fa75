"""When may a compiled program be used again? Only if it is the same program.

`compiled` goes by the settings of layers, losses and rules, which is quick. `digest` goes by what
a function does when it is traced, which also notices a changed closure or global.
"""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jnn.core.arrays import is_key


def settings_of(value: Any, users: list[Any] | None = None) -> Hashable:
    """The type and the attributes of a value, all the way down.

    ``users`` collects each object that is, or that holds, something which jnn did not write.
    """
    if isinstance(value, tuple | list):
        return tuple(settings_of(item, users) for item in value)
    if isinstance(value, dict):
        return tuple((key, settings_of(item, users)) for key, item in value.items())
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        attributes = getattr(value, "__dict__", {}) | {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
        if users is not None and not all(map(is_ours, [type(value), *_functions(value)])):
            users.append(value)
        return type(value), settings_of(attributes, users)
    return value if isinstance(value, Hashable) else ("object", id(value))


def is_ours(code: Any) -> bool:
    """Whether a class or a function is a part of jnn."""
    return (getattr(code, "__module__", None) or "").startswith("jnn.")


def _functions(holder: Any) -> Iterator[Any]:
    for value in jax.tree.leaves(getattr(holder, "__dict__", {})):
        if callable(value) and not dataclasses.is_dataclass(value):
            yield value


class Snapshot:
    """Some values as they are now, as a static argument of `jax.jit` or the key of a cache.

    A function's closure may have changed, so two objects that hold a user's function are never
    taken for each other.
    """

    def __init__(self, value: Any) -> None:
        users: list[Any] = []
        settings = settings_of(value, users)
        self.value, self.has_users_code = value, bool(users)
        self._key = settings, tuple(id(each) for each in users if any(_functions(each)))
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        return self is other or (isinstance(other, Snapshot) and self._key == other._key)


_known: dict[int, Snapshot] = {}


def snapshot(value: Any) -> Snapshot:
    """jnn's own layers and losses never change, so theirs are made once."""
    found = _known.get(id(value)) or Snapshot(value)
    if not found.has_users_code and dataclasses.is_dataclass(value):
        if len(_known) > 1024:
            _known.clear()
        _known[id(value)] = found
    return found


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` of a function whose first argument, such as a model, is static."""
    named = functools.wraps(function)
    jitted = jax.jit(named(lambda fixed, *rest: function(fixed.value, *rest)), static_argnums=0)
    return named(lambda fixed, *rest: jitted(snapshot(fixed), *rest))


def cached(function: Callable[..., Any]) -> Callable[..., Any]:
    """Remember a function of a model and of trees of shapes, which are `jax.ShapeDtypeStruct`."""

    @functools.lru_cache(maxsize=512)
    def remembered(model: Snapshot, structure: Any, leaves: Any, has_float64: bool) -> Any:
        shapes = [jax.ShapeDtypeStruct(*leaf) for leaf in leaves]
        return function(model.value, *jax.tree.unflatten(structure, shapes))

    def lookup(model: Any, *arrays: Any) -> Any:
        leaves, structure = jax.tree.flatten(arrays)
        kinds = tuple([(a.shape, a.dtype) if hasattr(a, "dtype") else ((), float) for a in leaves])
        return remembered(snapshot(model), structure, kinds, jax.enable_x64.value)

    return functools.wraps(function)(lookup)


def digest(program: Any) -> str:
    """A checksum of a traced program, with its constants. Names and addresses do not count."""
    checksum = hashlib.sha256()

    def add(*parts: Any) -> None:
        checksum.update(re.sub(r"0x[0-9a-f]{6,}", "", repr(parts)).encode())

    def add_constant(value: Any) -> None:
        checksum.update(
            np.asarray(jax.random.key_data(value) if is_key(value) else value).tobytes()
        )

    def add_program(closed: Any) -> None:
        jaxpr = getattr(closed, "jaxpr", closed)
        numbers = {v: i for i, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def add_operands(operands: Any) -> None:
            for v in operands:
                add(v.aval.str_short(), None if isinstance(v, Literal) else numbers[v])
                if isinstance(v, Literal):
                    add_constant(v.val)

        for constant in getattr(closed, "consts", ()):
            add_constant(constant)
        for equation in jaxpr.eqns:
            add(equation.primitive.name)
            add_operands(equation.invars)
            for name, value in equation.params.items():
                if any(True for _ in jaxprs_in_params({name: value})):
                    for inner in value if isinstance(value, tuple) else [value]:
                        add_program(inner)
                elif name not in ("name", "precision") and not name.endswith(("fun", "thunk")):
                    add(name, value)
            numbers.update(zip(equation.outvars, range(len(numbers), 1 << 62), strict=False))
        add_operands(jaxpr.outvars)

    add_program(program)
    return checksum.hexdigest()[:16]


def calls_python(program: Any) -> bool:
    """Whether a traced program has a callback, whose code its `digest` cannot see."""
    return any(
        re.search("callback|debug", equation.primitive.name)
        or any(map(calls_python, jaxprs_in_params(equation.params)))
        for equation in getattr(program, "jaxpr", program).eqns
    )
