"""The host: its cores, and what is best asked of arrays there."""

import hashlib
import math
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jnn.memory import OneHotRows


def finite(tree: Any) -> bool:
    return all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(tree))


def norm(tree: Any) -> float:
    """The Euclidean norm of all the leaves together."""
    return math.hypot(*(np.linalg.norm(np.asarray(x, np.float64)) for x in jax.tree.leaves(tree)))


def pieces(x: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the rows about a megabyte at a time, each piece with its first row's number."""
    step = max(1, 2**20 // max(1, x[:1].nbytes))
    return ((start, x[start : start + step]) for start in range(0, len(x), step))


def fingerprint(*arrays: Any) -> str:
    digest = hashlib.sha256()
    for array in (a if isinstance(a, OneHotRows) else np.atleast_1d(a) for a in arrays):
        for _, piece in pieces(array):
            digest.update(np.ascontiguousarray(piece).view(np.uint8).data)
    return digest.hexdigest()[:12]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
