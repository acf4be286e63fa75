"""Check users' data on the host, where an error can still name the row."""

import math
import mmap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jnn import host
from jnn.backprop.objective import Batch
from jnn.core.arrays import Shape, Value, count_rows, is_float
from jnn.core.checks import check_params, outputs_for
from jnn.core.layer import Layer
from jnn.core.padding import is_padded, padded_like, real_steps
from jnn.core.reuse import cached
from jnn.core.shapes import batch_of, example_of, parameter_shapes, shapes_of
from jnn.core.trees import Params
from jnn.core.visits import Pass
from jnn.core.wrapper import unwrapped
from jnn.layers.embedding import Embedding
from jnn.losses import Loss
from jnn.memory import OneHotRows

LARGE_BYTES = 1 << 30
"""A larger array is copied whole only to an accelerator with four times its size."""
WHOLE_SET = (
    "this looks like several sets of (x, y), such as (train, test). Pass one of them: the first "
    "of mnist(), or the .train of what jnn.datasets.load returns. Batches go in a list"
)


def is_arrays(data: Any) -> bool:
    """Whether ``data`` is ``(x, y)`` or ``(x, y, weight)``, and not an iterable of such batches."""
    if hasattr(data, "train") and hasattr(data, "test"):
        raise ValueError(WHOLE_SET)
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        return False
    first = data[0]
    is_batch = isinstance(first, tuple | list) and len(first) in (2, 3) and _is_inputs(first[0])
    return isinstance(data, tuple) or not is_batch


def _is_inputs(item: Any) -> bool:
    return isinstance(item, Mapping) or is_several(item) or getattr(item, "ndim", 0) > 1


def is_several(given: Any) -> bool:
    """Whether this may be a tuple of inputs, or of targets. A list is always the rows of one."""
    return (
        isinstance(given, tuple)
        and len(given) > 0
        and all(isinstance(a, Mapping) or is_several(a) or getattr(a, "ndim", 0) for a in given)
    )


def unpack(data: Any) -> Batch:
    """Make arrays of ``(x, y)`` or ``(x, y, weight)``, with no copy of what is one already."""
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise ValueError(
            "data must be (x, y), (x, y, weight) or an iterable of such batches; "
            f"got a {type(data).__name__} where (x, y) belongs"
        )
    batch = Batch(*(numbers(*each) for each in zip(data, ("x", "y", "weight"), strict=False)))
    if len({len(array) for array in jax.tree.leaves(batch)}) > 1 and is_several(data[0]):
        if all(
            is_several(part) and len(part) == 2 and len({*map(len, part)}) == 1 for part in data
        ):
            raise ValueError(WHOLE_SET)
        if data[1] is not None and len(data[0]) == len(data[1]):  # rows, as zip(*pairs) gives them
            return unpack([list(part) if isinstance(part, tuple) else part for part in data])
    rows = count_rows(batch.x)
    for what, part in ("targets", batch.y), ("weights", batch.weight), ("other inputs", batch.x):
        for array in jax.tree.leaves(part):
            if len(array) != rows:
                raise ValueError(f"there are {rows} rows of inputs but {len(array)} {what}")
    if not rows:
        raise ValueError("the data has no rows")
    return Batch(batch.x, *jax.tree.map(np.asarray, batch[1:]))


def numbers(given: Any, what: str) -> Value:
    """Return an array of rows of real numbers, or a dict or a tuple of such."""
    if type(given) is np.ndarray and given.ndim and given.dtype.kind in "biuf":
        return given
    if isinstance(given, OneHotRows) or (given is None and what != "x"):
        return given
    if isinstance(given, Mapping) and given:
        return {key: numbers(part, f"{what}[{key!r}]") for key, part in given.items()}
    if is_several(given):
        parts = (numbers(part, f"{what}[{i}]") for i, part in enumerate(given))
        return getattr(given, "_make", tuple)(parts)
    try:
        array = given if on_accelerator(given) else np.asarray(given)
    except ValueError:
        raise ValueError(f"the rows of {what} differ in length") from None
    if array.dtype.kind not in "biufV" or array.dtype.names or array.ndim == 0:
        raise ValueError(
            f"{what} must be rows of numbers, got {array.dtype} of shape {array.shape}. "
            "jnn.datasets.load turns text labels and columns into numbers"
        )
    return array


def on_accelerator(array: Any) -> bool:
    """Whether an array is on one GPU or TPU, where inputs are checked and used in place."""
    devices = list(array.devices()) if isinstance(array, jax.Array) else []
    return len(devices) == 1 and devices[0].platform != "cpu"


def stays_on_host(x: Value) -> bool:
    """Whether to read inputs a block at a time: they are views of a file, or too large to copy."""
    arrays = [array for array in jax.tree.leaves(x) if isinstance(array, np.ndarray)]
    if (size := sum(array.nbytes for array in arrays)) > LARGE_BYTES:
        room = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
        if size > room // 4:
            return True
    return isinstance(x, OneHotRows) or any(map(_is_mapped, arrays))


def _is_mapped(array: Any) -> bool:
    return _is_mapped(array.base) if isinstance(array, np.ndarray) else isinstance(array, mmap.mmap)


def example_shape(model: Layer, rows: Shape) -> Shape:
    """The shape of one row as the model takes it: flat, if the model says that it takes vectors."""
    flat = (math.prod(rows[1:]),)
    return flat if len(rows) == 1 or getattr(model, "input_shape", None) == flat else rows[1:]


@dataclass(frozen=True)
class Checker:
    """Makes batches fit for one model and loss, or says what is wrong with which row."""

    model: Layer
    loss: Loss | None
    example: Any  # the shapes and types of one row of inputs
    dtype: np.dtype  # of the parameters, and so of all floats
    outputs: Any  # likewise, for one row
    id_counts: tuple[tuple[int, int], ...]  # each input that an embedding reads, and its ids

    @staticmethod
    def of(model: Layer, loss: Loss | None, params: Params | None, x: Value) -> "Checker":
        """Raises unless the inputs, and the parameters if there are any, fit the model."""
        floats = [a.dtype for a in jax.tree.leaves(x if params is None else params) if is_float(a)]
        is_narrow = params is None and {*floats} == {np.dtype(np.float32)}
        dtype = floats[0] if params and floats else np.float32 if is_narrow else float
        dtype = jax.dtypes.canonicalize_dtype(dtype)

        def typed(array: Any) -> ShapeDtypeStruct:
            shape = example_shape(model, array.shape) if array is x else array.shape[1:]
            return ShapeDtypeStruct(
                shape, {"b": bool, "i": "i4", "u": "i4"}.get(array.dtype.kind, dtype)
            )

        example = jax.tree.map(typed, x)
        try:
            if params is None:
                params = parameter_shapes(model, example)
            check_params(model, params, example)
        except (AttributeError, TypeError, ValueError) as error:
            if hasattr(x, "shape") or is_padded(x):
                raise
            hint = f"If not, {WHOLE_SET}" if is_several(x) and len(x) == 2 else ""
            raise ValueError(
                f"the model cannot take inputs of shapes {shapes_of(example)}: {error}. "
                f"Are these several inputs? jnn.Select picks one. {hint}"
            ) from error
        params = jax.tree.map(lambda a: ShapeDtypeStruct(a.shape, dtype), params)
        outputs = example_of(outputs_for(model, params, batch_of(example)))
        return Checker(model, loss, example, dtype, outputs, id_counts(model, params, example))

    def batch(self, data: Any, first_row: int = 0) -> Batch:
        batch = self.all_but_inputs(unpack(data), first_row)
        return batch._replace(x=self.inputs(batch.x, first_row))

    def inputs(self, x: Value, rows: Any = 0) -> Value:
        """``rows`` is the number of the first row, or of each."""
        _check_lengths(x, rows)
        for number, count in self.id_counts:
            real = jax.tree.map(_without_padding, x, is_leaf=is_padded)
            _check_ids(np.asarray(jax.tree.leaves(real)[number]), count, rows)
        if not isinstance(self.example, ShapeDtypeStruct) or not hasattr(x, "shape"):
            self._check_shapes(shapes_of(example_of(x)))
            return jax.tree.map(lambda array: _typed(array, self.dtype, "the inputs", rows), x)
        if x.shape[1:] != self.example.shape:
            self._check_shapes(example_shape(self.model, x.shape))
            x = x.reshape(len(x), *self.example.shape)
        return _typed(x, self.dtype, "the inputs", rows)

    def _check_shapes(self, found: Any) -> None:
        if found != shapes_of(self.example):
            raise ValueError(f"expected rows of shape {shapes_of(self.example)}, got {found}")

    def all_but_inputs(self, batch: Batch, first_row: int = 0) -> Batch:
        _check_lengths(batch.y, first_row)
        _check_paired(batch.x, batch.y, first_row)
        wide = np.promote_types("f4", self.dtype)
        y = jax.tree.map(lambda array: _typed(array, wide, "the targets", first_row), batch.y)
        try:
            if self.loss:
                self.loss.check_targets(y, batch_of(self.outputs, count_rows(batch.x)))
        except ValueError as error:
            where = f"in the batch that starts at row {first_row}, " if first_row else ""
            raise ValueError(f"{where}{error}") from None
        y = jax.tree.map(lambda a: a.astype("i4", copy=False) if a.dtype.kind in "iu" else a, y)
        return Batch(batch.x, y, _weights(batch.weight, wide, first_row))


@cached
def id_counts(model: Layer, params: Params, example: Any) -> tuple[tuple[int, int], ...]:
    found = []

    def look(params: Params, x: Value) -> None:
        numbers = {id(array): number for number, array in enumerate(jax.tree.leaves(x))}
        for visit in Pass(model, params, x).visits:
            if isinstance(layer := unwrapped(visit.layer), Embedding) and id(visit.x) in numbers:
                found.append((numbers[id(visit.x)], layer.count))

    if any(isinstance(unwrapped(layer), Embedding) for _, layer in model.walk()):
        jax.eval_shape(look, params, batch_of(example))
    return tuple(found)


def _without_padding(x: Value) -> Value:
    return padded_like(x, np.where(real_steps(x), x["values"], 0)) if is_padded(x) else x


def _check_lengths(value: Value, rows: Any) -> None:
    if not isinstance(value, dict | tuple):
        return
    for each in filter(is_padded, jax.tree.leaves(value, is_leaf=is_padded)):
        lengths, shape = np.asarray(each["lengths"]), each["values"].shape
        if len(shape) < 2 or lengths.shape != shape[:1]:
            raise ValueError(f"values of shape {shape} need a length a row, got {lengths.shape}")
        if (wrong := (lengths < 1) | (lengths > shape[1]) | (lengths % 1 != 0)).any():
            raise ValueError(
                f"row {_number(wrong.argmax(), rows)} has the length {lengths[wrong][0]}, and "
                f"lengths are whole numbers from 1 to {shape[1]}"
            )


def _check_paired(x: Value, y: Value, first_row: int) -> None:
    """Inputs and targets that are padded to one length have a target for each step."""
    if is_padded(x) and is_padded(y) and x["values"].shape[:2] == y["values"].shape[:2]:
        for row in np.flatnonzero(np.asarray(x["lengths"]) != y["lengths"])[:1]:
            raise ValueError(
                f"row {first_row + row} has {x['lengths'][row]} steps and {y['lengths'][row]} "
                "targets. To leave a step out, give it the label -100"
            )


def _number(row: Any, rows: Any) -> Any:
    return rows[row] if np.ndim(rows) else rows + row


def _check_ids(ids: np.ndarray, count: int, rows: Any) -> None:
    if (wrong := (ids < 0) | (ids >= count) | (ids % 1 != 0)).any():
        row, *place = np.argwhere(wrong)[0]
        raise ValueError(
            f"row {_number(row, rows)} has the id {ids[row, *place]}, and "
            f"the embedding takes whole numbers from 0 to {count - 1}"
        )


def _weights(weight: Any, dtype: np.dtype, first_row: int) -> np.ndarray | None:
    if weight is None:
        return None
    if getattr(weight, "ndim", None) != 1:
        raise ValueError(f"the weights must be one number a row, got shape {shapes_of(weight)}")
    weight = _typed(weight.astype(float), dtype, "the weights", first_row)
    if (weight < 0).any():
        row = (weight < 0).argmax()
        raise ValueError(f"row {first_row + row} has the weight {weight[row]:g}, which is negative")
    return weight


def _typed(values: Any, dtype: Any, what: str, rows: Any) -> Any:
    """Floats get ``dtype``, and must be finite. Integers stay, if JAX's 32 bits can hold them."""
    if not is_float(values) and values.dtype.kind != "V":
        if values.dtype.itemsize < 4 or values.dtype == np.int32:
            return values
        if not values.size or -(2**31) <= int(values.min()) <= int(values.max()) < 2**31:
            return values.astype(np.int32)
    if on_accelerator(values) and values.dtype == dtype and _all_finite(values):
        return values
    values = np.asarray(values)
    floats = values
    if values.dtype != dtype:
        with np.errstate(over="ignore"):
            floats = values.astype(dtype)
    for start, part in host.pieces(floats):
        if not np.isfinite(part).all():
            row, *place = np.argwhere(~np.isfinite(part))[0]
            number = _number(start + row, rows)
            raise ValueError(
                f"row {number} of {what} holds {values[start + row, *place]}, which is not a "
                f"finite {floats.dtype}. Fill it in, or remove the row"
            )
    return floats


@jax.jit
def _all_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()
