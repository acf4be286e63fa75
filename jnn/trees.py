"""Nested dicts of arrays, addressed by paths such as ``residual1/conv1/weight``."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Params = dict[str, Any]

RUNNING = "running"
"""The key under which a layer keeps statistics: they have no gradient and meet no optimizer."""


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return ``{path: leaf}``."""
    flat = {}
    for key, value in tree.items():
        is_branch = isinstance(value, Mapping)
        flat.update(flatten(value, f"{prefix}{key}/") if is_branch else {prefix + key: value})
    return flat


def unflatten(flat: Mapping[str, Any]) -> Params:
    """Undo `flatten`."""
    tree: Params = {}
    for path, leaf in flat.items():
        *parents, key = path.split("/")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[key] = leaf
    return tree


def join(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def at(tree: Params, path: str) -> Params:
    """Return the branch at ``path``, which is empty if the tree has none."""
    for name in filter(None, path.split("/")):
        tree = tree.get(name, {})
    return tree


def assemble(branches: Iterable[tuple[str, Params]]) -> Params:
    """Build a tree from ``(path, branch)`` pairs."""
    return unflatten(
        {join(at, k): v for at, branch in branches for k, v in flatten(branch).items()}
    )


def merge(params: Params, changes: Params) -> Params:
    """Return ``params`` with the leaves of ``changes`` put in.

    >>> merge({"a": {"x": 1, "y": 2}}, {"a": {"y": 3}})
    {'a': {'x': 1, 'y': 3}}
    """
    return unflatten(flatten(params) | flatten(changes))


def select(params: Params, keep: Callable[[str], bool]) -> Params:
    """Return the part of ``params`` whose paths satisfy ``keep``."""
    return unflatten({path: leaf for path, leaf in flatten(params).items() if keep(path)})


def is_statistic(path: str) -> bool:
    return RUNNING in path.split("/")[:-1]


def cast_like(tree: Any, template: Any) -> Any:
    """Give each leaf the type of its twin in ``template``."""
    return jax.tree.map(lambda leaf, twin: leaf.astype(jnp.result_type(twin)), tree, template)


def zeros_like(tree: Any) -> Any:
    """Zeros in the shape of a tree of arrays or of `jax.ShapeDtypeStruct`."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)


def finite(tree: Any) -> bool:
    return all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(tree))


def norm(tree: Any) -> float:
    """The Euclidean norm of all the leaves together."""
    return math.hypot(*(np.linalg.norm(np.asarray(x, np.float64)) for x in jax.tree.leaves(tree)))


def check_like(params: Params, expected: Params, *, partial: bool = False) -> None:
    """Raise unless ``params`` has the paths and shapes of ``expected`` (or some, if partial)."""
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict as from model.init, got {type(params).__name__}")
    given, wanted = flatten(params), flatten(expected)
    for path, leaf in given.items():
        if path not in wanted:
            raise ValueError(f"{path}: the model has no such parameter; it has {', '.join(wanted)}")
        if np.shape(leaf) != wanted[path].shape:
            raise ValueError(
                f"{path}: this model and input need shape {wanted[path].shape}, got "
                f"{np.shape(leaf)}. Use inputs of the shape that the parameters were made for"
            )
    if not partial and (missing := [path for path in wanted if path not in given]):
        raise ValueError(
            f"params lacks {', '.join(missing)}. "
            "model.init(key, shape, given=params) fills in what is missing"
        )


def pieces(x: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the rows about a megabyte at a time, each piece with its first row's number."""
    step = max(1, 2**20 // max(1, x[:1].nbytes))
    return ((start, x[start : start + step]) for start in range(0, len(x), step))


def fingerprint(*arrays: Any) -> str:
    digest = hashlib.sha256()
    for array in map(np.atleast_1d, arrays):
        for _, piece in pieces(array):
            digest.update(np.ascontiguousarray(piece).view(np.uint8).data)
    return digest.hexdigest()[:12]
