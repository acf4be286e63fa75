"""Sequences of unequal length travel as ``{"values": (N, T, ...), "lengths": (N,)}``.

The padding follows the real steps. A `stepwise` layer never sees the lengths: it gets the values
with zeros in the padding, and what it makes of those is put back to zero.
"""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jnn.core.arrays import Value


def pad(sequences: Iterable[Any], length: int | None = None) -> dict[str, np.ndarray]:
    """Make a batch of sequences, with zeros after each up to ``length`` or else to the longest.

    >>> pad([[5, 6], [7]])
    {'values': array([[5, 6],
           [7, 0]]), 'lengths': array([2, 1], dtype=int32)}
    """
    rows = [np.asarray(sequence) for sequence in sequences]
    if not rows:
        raise ValueError("there are no sequences to pad")
    for number, row in enumerate(rows):
        too_long = length is not None and row.ndim and len(row) > length
        if not row.ndim or not len(row) or too_long or row.shape[1:] != rows[0].shape[1:]:
            raise ValueError(
                f"row {number} has shape {row.shape}. Each sequence needs a step or more, all of "
                "one shape" + f", and at most {length}" * bool(length)
            )
    lengths = np.array([len(row) for row in rows], np.int32)
    joined = np.concatenate(rows)
    values = np.zeros((len(rows), length or lengths.max(), *joined.shape[1:]), joined.dtype)
    values[np.arange(values.shape[1]) < lengths[:, None]] = joined
    return {"values": values, "lengths": lengths}


def is_padded(x: Any) -> bool:
    return isinstance(x, dict) and x.keys() == {"values", "lengths"}


def values_of(x: Any) -> Any:
    return x["values"] if is_padded(x) else x


def padded_like(x: Value, values: Any) -> Value:
    """Other values for the same steps."""
    return {"values": values, "lengths": x["lengths"]} if is_padded(x) else values


def gradient_for(x: Value, dvalues: Array | None) -> Value:
    """A gradient in the form of x. Lengths have none."""
    return {"values": dvalues, "lengths": None} if is_padded(x) else dvalues


def real_steps(x: Value) -> Any:
    """True before each sequence's end, with an axis for each of the values'."""
    values, lengths = x["values"], x["lengths"]
    after = (1,) * (values.ndim - lengths.ndim - 1)
    steps = np.arange(values.shape[lengths.ndim], dtype=np.int32)
    ends = lengths.astype(np.int32).reshape(*lengths.shape, 1, *after)
    return ends > steps.reshape(*(1,) * lengths.ndim, -1, *after)


def blanked(x: Value, values: Array | None = None) -> Array:
    """The values of x, or others for the same steps, with zeros in the padding."""
    return jnp.where(real_steps(x), x["values"] if values is None else values, 0)
