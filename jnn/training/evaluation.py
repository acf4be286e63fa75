"""Outputs and scores for any number of rows, in bounded memory."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jnn import losses
from jnn.backends.folding import folded
from jnn.gradients.objective import up_to_loss
from jnn.layers.base import Layer, Shape, accelerated
from jnn.layers.containers import output_shape
from jnn.layers.workload import workload
from jnn.losses import Loss, cross_entropy
from jnn.training import data as inputs
from jnn.training.batches import prefetched
from jnn.trees import Params

CPU_CHUNK_BYTES, ACCELERATOR_CHUNK_BYTES = 64 << 20, 4 << 30
"""The most that all the layers' outputs may take, for the rows that go to the device at once."""
FOLDING_ROWS = 4
"""For fewer rows, scaling the weights takes longer than the batch norm that it saves."""


def predict(model: Layer, params: Params, x: Any) -> np.ndarray:
    """Return the model's outputs for the rows of ``x``, or for those of an iterable of batches."""
    if hasattr(x, "__array__") or (isinstance(x, list | tuple) and _are_rows(model, params, x)):
        x = inputs.numbers(x, "x")
        if x.shape == getattr(model, "input_shape", None) != (1,):
            return predict(model, params, x[None])[0]
        results = _run(model, None, params, x, None, 0)
    else:
        results = _stream(model, None, params, x)
    outputs = [outputs for outputs, _, _ in results]
    if not outputs:
        raise ValueError("there are no batches to predict")
    return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)


def evaluate(
    model: Layer, params: Params, data: Any, loss: Loss = cross_entropy
) -> dict[str, float]:
    """Return the mean ``"loss"`` over ``(x, y)`` or an iterable of such batches.

    Where the targets are classes there is ``"accuracy"`` too.
    """
    model = up_to_loss(model, loss)
    totals: Counter[str] = Counter()
    for outputs, values, y in _stream(
        model, loss, params, [data] if inputs.is_pair(data) else data
    ):
        right = _correct(outputs, y, loss)
        totals.update(rows=len(y), loss=values.sum(dtype=np.float64))
        totals.update({"not classes": 1} if right is None else {"accuracy": right.mean() * len(y)})
    if not totals:
        raise ValueError("there are no batches to evaluate")
    names = ["loss"] if totals["not classes"] else ["loss", "accuracy"]
    return {name: float(totals[name] / totals["rows"]) for name in names}


def probabilities(logits: np.ndarray, loss: Loss) -> np.ndarray:
    """What the logits of `cross_entropy` or `binary_cross_entropy` stand for."""
    if loss == cross_entropy:
        return np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))
    return np.exp(-np.logaddexp(0, -logits))


def _correct(outputs: np.ndarray, y: np.ndarray, loss: Loss) -> np.ndarray | None:
    """Whether each prediction is right, or None if the targets are not classes."""
    if y.shape != outputs.shape and y.size * outputs.shape[-1] == outputs.size:
        y = y.reshape(*outputs.shape[:-1], 1)
        if outputs.shape[-1] > 1:
            return outputs.argmax(-1) == y[..., 0]
    if y.shape != outputs.shape:
        return None
    is_binary = ((y == 0) | (y == 1)).all()
    if loss == losses.binary_cross_entropy:
        return (outputs > 0) == (y > 0.5)
    if loss == cross_entropy or (is_binary and y.shape[-1] > 1 and (y.sum(-1) == 1).all()):
        return outputs.argmax(-1) == y.argmax(-1)
    return (outputs > 0.5) == (y == 1) if is_binary else None


def _are_rows(model: Layer, params: Params, items: Any) -> bool:
    """Whether a list holds examples. A batch has targets, or gives a row of outputs per row."""
    if not items or _is_batch(items[0]) or getattr(items[0], "ndim", 0) < 2:
        return not (items and _is_batch(items[0]))
    try:
        return len(output_shape(model, params, tuple(items[0].shape))) != 2
    except (ValueError, KeyError):
        return True


def _is_batch(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and getattr(item[0], "ndim", 0) > 1


def _stream(model: Layer, loss: Loss | None, params: Params, batches: Any) -> Iterator[Any]:
    def arrays(batch: Any) -> tuple[np.ndarray, Any]:
        x, y = inputs.unpack(batch) if loss or _is_batch(batch) else (inputs.numbers(batch, "x"), 0)
        # A loader may reuse its buffers for the next batch.
        return (x, y) if isinstance(batches, list) else (x.copy(), np.copy(y))

    seen = 0
    for x, y in prefetched(map(arrays, batches)):
        yield from _run(model, loss, params, x, y, seen)
        seen += len(x)


def _run(
    model: Layer, loss: Loss | None, params: Params, x: np.ndarray, y: Any, first_row: int
) -> Iterator[tuple[np.ndarray, Any, Any]]:
    """Yield outputs, losses and targets by chunk. Sizes are powers of two, so few are compiled."""
    leaves, structure = jax.tree.flatten(params)
    kinds = tuple((np.shape(leaf), getattr(leaf, "dtype", float)) for leaf in leaves)
    checker, most, compiled = _prepared(
        model, loss, structure, kinds, x.shape[1:], jax.enable_x64.value
    )
    y = checker.targets(y, len(x), first_row) if loss else None
    size = min(1 << max(len(x) - 1, 0).bit_length(), 1 << (most.bit_length() - 1))
    waiting = None
    for start in range(0, max(len(x), 1), size):
        chunk = checker.inputs(x[start : start + size], first_row + start)
        count, targets = len(chunk), None if y is None else y[start : start + size]
        full = _filled(chunk, size), None if targets is None else _filled(targets, size)
        running = compiled(leaves, *full), count, targets
        if waiting:  # the device works on this chunk while the last is collected
            yield _collected(*waiting)
        waiting = running
    yield _collected(*running)


@functools.lru_cache(maxsize=256)
def _prepared(
    model: Layer, loss: Loss | None, structure: Any, kinds: Any, row: Shape, has_float64: bool
) -> tuple[inputs.Checker, int, Any]:
    """All that does not depend on the values: a checker, the rows in a chunk, and the program."""
    shape = inputs.example_shape(model, (1, *row))
    params = structure.unflatten([jax.ShapeDtypeStruct(*kind) for kind in kinds])
    checker = inputs.Checker(model, loss, shape, inputs.checked_dtype(model, params, shape))
    load = workload(model, shape)
    budget = CPU_CHUNK_BYTES if jax.default_backend() == "cpu" else ACCELERATOR_CHUNK_BYTES
    # Each chunk reads every weight, so large weights want large chunks.
    most = max(1, max(budget, 8 * load.parameter_bytes) // max(1, load.row_bytes))
    return (
        checker,
        most,
        jax.jit(lambda leaves, x, y: _chunk(model, loss, structure.unflatten(leaves), x, y)),
    )


def _collected(results: Any, count: int, y: Any) -> tuple[np.ndarray, Any, Any]:
    outputs, values = (None if a is None else np.asarray(a)[:count].copy() for a in results)
    return outputs, values, y  # type: ignore[return-value]


def _filled(x: np.ndarray, size: int) -> Any:
    if len(x) == size:
        return x
    if inputs.on_accelerator(x):
        return jnp.pad(x, [(0, size - len(x))] + [(0, 0)] * (x.ndim - 1))
    full = np.zeros((size, *x.shape[1:]), x.dtype)
    full[: len(x)] = x
    return full


def _chunk(model: Layer, loss: Loss | None, params: Params, x: Array, y: Any) -> Any:
    if len(x) >= FOLDING_ROWS:
        model, params = folded(model, params)
    outputs = accelerated(model, forward_only=True).forward(params, x)[0]
    if loss is None:
        return outputs, None
    outputs = outputs.astype(jnp.float32) if outputs.dtype.itemsize < 4 else outputs
    return outputs, loss.value(outputs, y)
