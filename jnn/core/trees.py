"""Parameters: nested dicts of arrays, addressed by paths such as ``residual1/conv1/weight``.

In a path, item 0 of a list is ``[0]``, and of a tuple ``(0)``.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

Params = dict[str, Any]

RUNNING = "running"
"""The key under which a layer keeps statistics: they have no gradient, and are not optimised."""
_SEQUENCES: dict[Any, str] = {list: "[{}]", tuple: "({})"}


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Return ``{path: leaf}``."""
    flat = {}
    for key, value in (_branches(tree) or {}).items():
        is_leaf = _branches(value) is None
        flat.update({prefix + key: value} if is_leaf else flatten(value, f"{prefix}{key}/"))
    return flat


def unflatten(flat: Mapping[str, Any]) -> Params:
    """Undo `flatten`."""
    tree: Params = {}
    for path, leaf in flat.items():
        put(tree, path, leaf)
    return _with_sequences(tree)


def put(tree: Params, path: str, value: Any) -> None:
    *parents, key = path.split("/")
    for parent in parents:
        tree = tree.setdefault(parent, {})
    tree[key] = value


def join(path: str, name: str) -> str:
    return f"{path}/{name}" if path and name else path or name


def is_inside(path: str, branch: str) -> bool:
    """Whether ``path`` is ``branch`` or lies under it."""
    return not branch or f"{path}/".startswith(f"{branch}/")


def at(tree: Params, path: str) -> Params:
    """Return the branch at ``path``, which is empty if the tree has none."""
    for name in filter(None, path.split("/")):
        tree = tree.get(name, {})
    return tree


def assemble(branches: Iterable[tuple[str, Params]]) -> Params:
    """Build a tree from ``(path, branch)`` pairs."""
    tree: Params = {}
    for path, branch in branches:
        if jax.tree.leaves(branch):
            tree = merge(tree, nested(path, branch))
    return tree


def nested(path: str, branch: Params) -> Params:
    """A tree that holds only ``branch``, at ``path``."""
    for name in filter(None, reversed(path.split("/"))):
        branch = {name: branch}
    return branch


def merge(params: Params, changes: Params) -> Params:
    """Return ``params`` with the leaves of ``changes`` put in.

    >>> merge({"a": {"x": 1, "y": 2}}, {"a": {"y": 3}})
    {'a': {'x': 1, 'y': 3}}
    """
    return _combine(params, changes, lambda old, new: new)


def add(first: Params, second: Params) -> Params:
    """Return the leaves of both, summed where both have one."""
    return _combine(first, second, jnp.add)


def select(params: Params, keep: Callable[[str], bool]) -> Params:
    """Return the part of ``params`` whose paths satisfy ``keep``."""
    return unflatten({path: leaf for path, leaf in flatten(params).items() if keep(path)})


def is_statistic(path: str) -> bool:
    return RUNNING in path.split("/")


def cast_like(tree: Any, template: Any) -> Any:
    """Give each leaf the type of its twin in ``template``."""
    return jax.tree.map(
        lambda leaf, twin: jnp.asarray(leaf, jax.typeof(twin).dtype), tree, template
    )


def zeros_like(tree: Any) -> Any:
    """Zeros in the shape of a tree of arrays or of `jax.ShapeDtypeStruct`."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)


def _branches(node: Any) -> Mapping[str, Any] | None:
    """What a node holds, by key; or None for an array, which may be typed as a list of numbers."""
    if isinstance(node, Mapping):
        return node
    if type(node) not in _SEQUENCES or all(
        isinstance(leaf, int | float) for leaf in jax.tree.leaves(node)
    ):
        return None
    return {_SEQUENCES[type(node)].format(i): item for i, item in enumerate(node)}


def _with_sequences(node: Any, deep: bool = True) -> Any:
    if deep and isinstance(node, dict):
        node = {key: _with_sequences(value) for key, value in node.items()}
    for kind, pattern in _SEQUENCES.items() if node.__class__ is dict and node else ():
        if node.keys() == set(keys := [pattern.format(i) for i in range(len(node))]):
            return kind(node[key] for key in keys)
    return node


def _combine(first: Any, second: Any, both: Callable[[Any, Any], Any]) -> Any:
    ours, theirs = _branches(first), _branches(second)
    if ours is None or theirs is None:
        return both(first, second)
    new = {key: _combine(ours[key], v, both) if key in ours else v for key, v in theirs.items()}
    return _with_sequences({**ours, **new}, deep=False)
