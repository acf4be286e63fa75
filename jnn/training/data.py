"""Check users' data on the host, where an error can still name the row."""

import functools
import math
import mmap
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jnn import trees
from jnn.layers.base import Layer, Shape
from jnn.layers.containers import parameter_shapes, sites
from jnn.losses import Loss
from jnn.trees import Params

LARGE_BYTES = 1 << 30
"""A larger array is copied whole only to an accelerator with four times its size."""


def is_pair(data: Any) -> bool:
    """Whether ``data`` is ``(x, y)``, rather than an iterable of such batches."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    first = data[0]
    return not (isinstance(first, tuple | list) and first and getattr(first[0], "ndim", 0) > 1)


def on_accelerator(array: Any) -> bool:
    """Whether an array is on one GPU or TPU, where inputs are checked and used in place."""
    devices = list(array.devices()) if isinstance(array, jax.Array) else []
    return len(devices) == 1 and devices[0].platform != "cpu"


def numbers(values: Any, what: str) -> np.ndarray:
    """Return an array of rows of real numbers, with no copy if it is one already."""
    try:
        array = values if on_accelerator(values) else np.asarray(values)
    except ValueError:
        raise ValueError(f"the rows of {what} differ in length") from None
    if array.dtype.kind not in "biufV" or array.dtype.names or array.ndim == 0:
        raise ValueError(
            f"{what} must be rows of numbers, got {array.dtype} of shape {array.shape}. "
            "jnn.datasets.load turns text labels and columns into numbers"
        )
    return array


def stays_on_host(array: Any) -> bool:
    """Whether to read an array a block at a time: it is a view of a file, or too large to copy."""
    if isinstance(array, np.ndarray) and array.nbytes > LARGE_BYTES:
        room = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
        if array.nbytes > room // 4:
            return True
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def example_shape(model: Layer, rows: Shape) -> Shape:
    """The shape of one row as the model takes it: flat, if the model says that it takes vectors."""
    flat = (math.prod(rows[1:]),)
    return flat if len(rows) == 1 or getattr(model, "input_shape", None) == flat else rows[1:]


def checked_dtype(model: Layer, params: Params, shape: Shape) -> np.dtype:
    """Raise unless the parameters fit the model and this input. Returns the type to compute in."""
    leaves, structure = jax.tree.flatten(params)
    _check_params(model, structure, tuple(np.shape(leaf) for leaf in leaves), shape)
    return jax.dtypes.canonicalize_dtype(leaves[0].dtype if leaves else np.float32)


@functools.lru_cache(maxsize=256)
def _check_params(model: Layer, structure: Any, shapes: tuple[Shape, ...], shape: Shape) -> None:
    given = structure.unflatten([jax.ShapeDtypeStruct(each, np.float32) for each in shapes])
    if isinstance(given, dict) and trees.flatten(given).keys() == _paths(model, shape):
        # The layers have the best words for an input that does not fit their parameters.
        jax.eval_shape(model.forward, given, jax.ShapeDtypeStruct((2, *shape), np.float32))
    trees.check_like(given, parameter_shapes(model, shape))


def _paths(model: Layer, shape: Shape) -> Any:
    return trees.flatten(parameter_shapes(model, shape)).keys()


@dataclass(frozen=True)
class Checker:
    """Makes batches fit for one model and loss, or says what is wrong with which row."""

    model: Layer
    loss: Loss | None
    shape: Shape
    dtype: np.dtype

    def inputs(self, x: np.ndarray, rows: Any = 0) -> np.ndarray:
        """``rows`` is the number of the first row, or of each."""
        if example_shape(self.model, x.shape) != self.shape:
            raise ValueError(f"expected rows of shape {self.shape}, got {x.shape[1:]}")
        if not (on_accelerator(x) and x.dtype == self.dtype and _all_finite(x)):
            x = self._floats(np.asarray(x), "the inputs", rows)
        return x.reshape(len(x), *self.shape)

    def targets(self, y: np.ndarray, count: int, first_row: int = 0) -> np.ndarray:
        if len(y) != count:
            raise ValueError(f"there are {count} rows of inputs but {len(y)} targets")
        if y.dtype.kind in "fV":
            y = self._floats(y, "the targets", first_row, np.promote_types("f4", self.dtype))
        if self.loss and self.loss.check:
            places = sites(self.model, self.shape)
            try:
                self.loss.check(y, (len(y), *(places[-1].output if places else self.shape)))
            except ValueError as error:
                where = f"in the batch that starts at row {first_row}, " if first_row else ""
                raise ValueError(f"{where}{error}") from None
        fits = y.dtype.kind in "iu" and (y.size == 0 or -(2**31) <= y.min() <= y.max() < 2**31)
        return y.astype(np.int32 if fits else np.promote_types("f4", self.dtype), copy=False)

    def batch(self, batch: Any, first_row: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = unpack(batch)
        return self.inputs(x, first_row), self.targets(y, len(x), first_row)

    def _floats(self, values: np.ndarray, what: str, rows: Any, dtype: Any = None) -> np.ndarray:
        with np.errstate(over="ignore"):
            floats = values.astype(dtype or self.dtype, copy=False)
        for start, part in trees.pieces(floats) if values.dtype.kind in "fV" else ():
            if not np.isfinite(part).all():
                row, *place = np.argwhere(~np.isfinite(part))[0]
                number = rows[start + row] if np.ndim(rows) else rows + start + row
                raise ValueError(
                    f"row {number} of {what} holds {values[start + row, *place]}, which is not a "
                    f"finite {floats.dtype}. Fill it in, or remove the row"
                )
        return floats


@jax.jit
def _all_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()


def unpack(pair: Any) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(
            "data must be a pair (x, y) or an iterable of such batches; "
            f"got a {type(pair).__name__} where a pair belongs"
        )
    x, y = numbers(pair[0], "x"), np.asarray(numbers(pair[1], "y"))
    if not len(x):
        raise ValueError("the data has no rows")
    return x, y
