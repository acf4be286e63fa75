"""Outputs and scores for any number of rows, in bounded memory."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jnn import losses
from jnn.backends.folding import folded
from jnn.backends.fusion import accelerated, on_cpu
from jnn.backprop.objective import Batch, losses_of, up_to_loss
from jnn.core.arrays import Value, as_value, count_rows
from jnn.core.checks import outputs_for, own_params
from jnn.core.layer import Layer, forward
from jnn.core.padding import values_of
from jnn.core.reuse import Snapshot, cached, compiled, snapshot
from jnn.core.trees import Params
from jnn.losses import Loss, cross_entropy
from jnn.targets import counted
from jnn.training import inputs
from jnn.training.batches import prefetched
from jnn.training.hooks import Metrics, check_metrics, metric_values
from jnn.training.workload import workload

CPU_CHUNK_BYTES, ACCELERATOR_CHUNK_BYTES = 64 << 20, 4 << 30
"""The most that all the layers' outputs may take, for the rows that go to the device at once."""
WIDEST_SHARE = 4
"""So many of one layer's output must fit. From 32 MB on, the C library maps each chunk anew."""
LOSS_ROWS, LOSS_BYTES = 1 << 13, 64 << 20
"""The most rows, and the most outputs, that a loss is given at once."""
FOLDING_ROWS = 4
"""For fewer rows, scaling the weights takes longer than the batch norm that it saves."""


def predict(model: Layer, params: Params, x: Any) -> Any:
    """Return the model's outputs for the rows of ``x``, or for those of an iterable of batches."""
    if hasattr(x, "__array__") or isinstance(x, Mapping) or _is_inputs(model, params, x):
        x = inputs.numbers(x, "x")
    elif isinstance(x, list | tuple) and _are_rows(model, params, x):
        x = inputs.numbers(list(x), "x")
    else:
        each = (item[0] if _has_targets(item) else item for item in x)
        batches = _one_ahead(Batch(inputs.numbers(item, "x"), None) for item in each)
        return _joined([y for b, first in batches for y in _outputs(model, params, b.x, first)])
    if getattr(x, "shape", ()) == getattr(model, "input_shape", None) != (1,):
        return jax.tree.map(lambda y: y[0], predict(model, params, x[None]))
    return _joined(list(_outputs(model, params, x)))


def evaluate(
    model: Layer,
    params: Params,
    data: Any,
    loss: Loss = cross_entropy,
    metrics: Metrics | None = None,
) -> dict[str, float]:
    """Return the mean ``"loss"`` over ``(x, y)``, ``(x, y, weight)`` or an iterable of such.

    Where the targets are classes there is ``"accuracy"`` too. ``metrics`` adds the mean of each
    ``f(outputs, y)``, which gives a value for each row.
    """
    check_metrics(metrics)
    sums: Counter[str] = Counter()
    model, params = up_to_loss(model, loss), own_params(model, params)
    totals: Counter[str] = Counter()
    given = (
        [(inputs.unpack(data), 0)]
        if inputs.is_arrays(data)
        else _one_ahead(map(inputs.unpack, data))
    )
    for batch, first_row in given:
        checker = _predictor(model, params, batch.x).checker
        batch = replace(checker, loss=loss).all_but_inputs(batch, first_row)
        row_bytes = sum(4 * a.size for a in jax.tree.leaves(checker.outputs))
        size = max(1, min(LOSS_ROWS, LOSS_BYTES // max(1, row_bytes)))
        for start in range(0, count_rows(batch), size):
            x, y, weight = rows_of(batch, start, size)
            outputs = _joined(list(_outputs(model, params, x, first_row + start)))
            weight = np.ones(count_rows(x)) if weight is None else weight.astype(float)
            tokens = losses.row_weights(loss, outputs, y)
            share = weight if tokens is None else weight * np.asarray(tokens)
            totals.update(weight=share.sum(), loss=share @ np.asarray(_losses(loss, outputs, y)))
            for name, values in (
                metric_values(metrics, *as_value((outputs, y))).items() if metrics else ()
            ):
                sums.update({name: share @ np.where(share > 0, values, 0)})
            right = _correct(values_of(outputs), values_of(y), loss)
            if right is None:
                totals.update(["not classes"])
            else:
                right, asked = _among_counted(right, outputs, y)
                totals.update(right=weight @ right, asked=weight @ asked)
    if not totals["weight"]:
        raise ValueError("there are no rows to evaluate, or none has any weight")
    scores = {"loss": float(totals["loss"] / totals["weight"])}
    if not totals["not classes"]:
        scores["accuracy"] = float(totals["right"] / totals["asked"])
    return scores | {name: float(total / totals["weight"]) for name, total in sums.items()}


def _among_counted(right: np.ndarray, outputs: Value, y: Value) -> tuple[np.ndarray, np.ndarray]:
    """How many of each row's answers are right, and how many count."""
    counts = counted(outputs, y) if right.ndim > 1 else None
    counts = True if counts is None else counts if counts.ndim == right.ndim else counts[..., 0]
    asked = np.broadcast_to(counts, right.shape).reshape(len(right), -1)
    return (right.reshape(asked.shape) & asked).sum(1), asked.sum(1)


_losses = compiled(losses_of)


def _zeros(outputs: Value, y: Value) -> Array:
    return jnp.zeros(count_rows(outputs))


NO_LOSS = Loss(_zeros)


def probabilities(logits: np.ndarray, loss: Loss) -> np.ndarray:
    """What the logits of `cross_entropy` or `binary_cross_entropy` stand for."""
    if loss == cross_entropy:
        return np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))
    return np.exp(-np.logaddexp(0, -logits))


def _correct(outputs: Any, y: Any, loss: Loss) -> np.ndarray | None:
    """Whether each prediction is right, or None if the targets are not classes."""
    if not (isinstance(outputs, np.ndarray) and isinstance(y, np.ndarray) and outputs.ndim > 1):
        return None
    if y.shape != outputs.shape and y.size * outputs.shape[-1] == outputs.size:
        y = y.reshape(*outputs.shape[:-1], 1)
        if outputs.shape[-1] > 1:
            return outputs.argmax(-1) == y[..., 0] if (y % 1 == 0).all() else None
    if y.shape != outputs.shape:
        return None
    is_binary = ((y == 0) | (y == 1)).all()
    if loss == losses.binary_cross_entropy:
        return (outputs > 0) == (y > 0.5)
    if loss == cross_entropy or (is_binary and y.shape[-1] > 1 and (y.sum(-1) == 1).all()):
        return outputs.argmax(-1) == y.argmax(-1)
    return (outputs > 0.5) == (y == 1) if is_binary else None


def _is_inputs(model: Layer, params: Params, given: Any) -> bool:
    """Whether this is a tuple of inputs that the model takes together."""
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        return inputs.is_several(given) and outputs_for(model, params, given) is not None
    return False


def _are_rows(model: Layer, params: Params, items: Any) -> bool:
    """Whether a list holds examples. A batch has targets, or gives a row of outputs per row."""
    if not items or getattr(items[0], "ndim", 0) < 2:
        return not (items and (_has_targets(items[0]) or isinstance(items[0], Mapping)))
    try:
        return jax.tree.leaves(outputs_for(model, params, items[0]))[0].ndim != 2
    except ValueError:
        return True


def _has_targets(item: Any) -> bool:
    return not inputs.is_arrays([item, item])


def _one_ahead(batches: Iterator[Batch]) -> Iterator[tuple[Batch, int]]:
    """Each batch and the number of its first row. It is copied: a loader may reuse its buffers."""
    seen = 0
    for batch in prefetched(jax.tree.map(lambda a: a.copy(), batch) for batch in batches):
        yield batch, seen
        seen += count_rows(batch)


def _outputs(model: Layer, params: Params, x: Value, first_row: int = 0) -> Iterator[Value]:
    """Yield the outputs, a chunk at a time.

    Few programs are compiled, since sizes are powers of two: the last chunk goes back over some
    rows. A user's layer, which might look across the rows, gets them all at once if they fit.
    """
    params = own_params(model, params)
    predictor, rows = _predictor(model, params, x), count_rows(x)
    size = min(rows, predictor.most_rows)
    if size and not (predictor.model.has_users_code and size == rows):
        size = 1 << (size.bit_length() - 1)
    leaves, waiting = jax.tree.leaves(params), None
    for new in range(0, rows or 1, size or 1):
        start = min(new, rows - size)
        chunk = predictor.checker.inputs(
            x if size == rows else rows_of(x, start, size), first_row + start
        )
        running = predictor.run(leaves, chunk), new - start
        if waiting:  # the device works on this chunk while the last is collected
            yield _collected(*waiting)
        waiting = running
    yield _collected(*running)


@dataclass(frozen=True)
class _Predictor:
    """All that does not depend on the values."""

    model: Snapshot
    checker: inputs.Checker
    most_rows: int
    run: Any


def _predictor(model: Layer, params: Params, x: Value) -> _Predictor:
    return _prepared(model, params, rows_of(x, 0, 0))


@cached
def _prepared(model: Layer, params: Params, x: Value) -> _Predictor:
    checker, structure = inputs.Checker.of(model, None, params, x), jax.tree.structure(params)
    load = workload(model, checker.example)
    # Each chunk reads every weight, so large weights want large chunks.
    budget = max(CPU_CHUNK_BYTES if on_cpu() else ACCELERATOR_CHUNK_BYTES, 8 * load.parameter_bytes)
    run = jax.jit(lambda leaves, x: _chunk(model, jax.tree.unflatten(structure, leaves), x))
    row_bytes = max(1, load.row_bytes, WIDEST_SHARE * load.widest_bytes)
    return _Predictor(snapshot(model), checker, max(1, budget // row_bytes), run)


def _chunk(model: Layer, params: Params, x: Value) -> Value:
    if count_rows(x) >= FOLDING_ROWS:
        model, params = folded(model, params)
    return forward(accelerated(model, forward_only=True), params, as_value(x), None)[0]


def rows_of(value: Value, start: int, count: int) -> Value:
    if type(value) is np.ndarray:  # a few microseconds count when one row is predicted
        return value[start : start + count]
    return jax.tree.map(lambda array: array[start : start + count], value)


def _collected(outputs: Value, repeated: int) -> Value:
    if isinstance(outputs, Array):
        return np.asarray(outputs)[repeated:].copy()
    return jax.tree.map(lambda array: _collected(array, repeated), outputs)


def _joined(chunks: list[Value]) -> Value:
    if not chunks:
        raise ValueError("there are no batches to predict")
    return chunks[0] if len(chunks) == 1 else jax.tree.map(lambda *a: np.concatenate(a), *chunks)
