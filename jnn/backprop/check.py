"""Check a hand-coded backward against autodiff of its forward, and against differences."""

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jnn import host
from jnn.backends.fusion import accelerated
from jnn.backprop.objective import parameter_gradients
from jnn.core import trees
from jnn.core.arrays import Value, as_float, as_value, count_rows, gradient_like, is_float
from jnn.core.autodiff import uses_autodiff
from jnn.core.containers import Parallel, Residual, Sequential
from jnn.core.layer import Layer, Training, forward
from jnn.core.reuse import snapshot
from jnn.core.shapes import batch_of, example_of, shapes_of
from jnn.core.subclasses import computes_as
from jnn.core.tied import Tied
from jnn.core.trees import Params
from jnn.core.visits import Pass
from jnn.core.wrapper import Wrapper
from jnn.losses import Loss, as_targets
from jnn.text import table

STEP = 1e-6
"""Of the central differences, as a share of the size of the values."""
NUDGE = 1e-2
"""How far the second point that is checked lies from the given one, likewise."""
BY_AUTODIFF = " (autodiff)"
"""Ends the verdict of a layer or a loss that has no backward of its own."""


class Row(NamedTuple):
    """One leaf's errors, as a share of the norm of its gradient, and the verdict."""

    layer: str
    leaf: str
    autodiff: float | None
    differences: float | None
    verdict: str
    """Either "ok"; "kink", where there is no derivative but the rule is right nearby; or a fault."""

    @property
    def ok(self) -> bool:
        return self.verdict.removesuffix(BY_AUTODIFF) in ("ok", "kink")


@dataclass(frozen=True, repr=False)
class Report:
    rows: list[Row]

    @property
    def failed(self) -> list[str]:
        """The layers at fault."""
        return list(dict.fromkeys(row.layer for row in self.rows if not row.ok))

    @property
    def ok(self) -> bool:
        return not self.failed

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        header = ["layer", "leaf", "vs autodiff", "vs differences", "verdict"]
        end = "every rule is right" if self.ok else f"at fault: {', '.join(self.failed)}"
        return f"{table(header, self.rows)}\n{end}"


def gradcheck(
    subject: Layer | Loss,
    params: Any,
    x: Any,
    training: Training | None = None,
    *,
    seed: int = 0,
    tolerance: float = 1e-5,
) -> Report:
    """Check ``(layer or model, params, x)``, or ``(loss, outputs, targets)``, in float64.

    Each layer is checked alone, on the input that it gets in the model and a random cotangent, so
    a fault is charged to no other. Layers with a training mode are checked in both modes, unless
    ``training`` is given. If all pass, the whole model is checked too, on the fast path.
    """
    with _exactly():
        checker, x = _Checker(np.random.default_rng(seed), tolerance), _in_float64(x)
        if isinstance(subject, Loss):
            as_layer, outputs = _LossLayer(subject, x), _in_float64(params)
            note = "" if subject.hand_coded else BY_AUTODIFF
            return Report(checker.gradients("loss", as_layer, {}, outputs, None, note))
        flat = {path: jnp.asarray(np.asarray(a, np.float64)) for path, a in trees.flatten(params).items()}
        params = trees.merge(params, trees.unflatten(flat))
        if not host.finite((params, x)):
            raise ValueError("gradcheck needs finite parameters and inputs")
        rows: list[Row] = []
        for path, layer, own, entering in _layers(subject, params, x):
            if not all(
                row.ok for row in rows if f"/{row.layer}".startswith(f"/{path}".rstrip("/") + "/")
            ):
                continue  # a container whose child is at fault
            modes = [training if layer.modal else None]
            modes += [Training(jax.random.key(seed))] if layer.modal and training is None else []
            name, note = path or layer.kind, BY_AUTODIFF * uses_autodiff(layer)
            for mode in modes:
                found = checker.gradients(name, layer, own, entering, mode, note)
                found += checker.independence(name, layer, own, entering, mode)
                rows += [r._replace(leaf=f"{r.leaf} (training)") if mode else r for r in found]
        if subject.children() and all(row.ok for row in rows):
            rows += checker.gradients("whole model", _Fast(subject), params, x, training)
        return Report(rows)


@dataclass(frozen=True)
class _Checker:
    rng: np.random.Generator
    tolerance: float

    def gradients(
        self, name: str, layer: Layer, params: Params, x: Value, training: Any, note: str = ""
    ) -> list[Row]:
        """Compare at the given point, and at one nearby, which is on no kink and has no 0s or 1s."""
        try:
            function = _Function(layer, params, x, training, self.rng)
            given = function.point
            sizes = {k: float(np.sqrt(np.mean(np.square(v)))) or 1.0 for k, v in given.items()}
            nearby = {
                k: v + NUDGE * sizes[k] * self.rng.normal(size=v.shape) for k, v in given.items()
            }
            both = jax.jit(lambda point: (function.by_hand(point), jax.grad(function.total)(point)))
            (hand, auto), (hand_nearby, auto_nearby) = both(given), both(nearby)
        except (TypeError, ValueError) as error:
            return [Row(name, "all", None, None, f"fails: {str(error).splitlines()[0]}")]
        if not host.finite(auto_nearby):  # the nudge left the layer's domain
            nearby, hand_nearby, auto_nearby = given, hand, auto

        output, rows = jax.jit(function.output), []
        floor = 1e-6 * host.norm(auto_nearby) + 1e-30  # some gradients are zero but for rounding
        for leaf in given:
            scale = max(host.norm(auto_nearby[leaf]), floor)
            here = host.norm(np.subtract(hand[leaf], auto[leaf])) / scale
            near = host.norm(np.subtract(hand_nearby[leaf], auto_nearby[leaf])) / scale
            probe = partial(_differences, output, function.dy, leaf, STEP * sizes[leaf], self.rng)
            miss, bend = probe(nearby, hand_nearby[leaf]) / max(scale, 1e3 * floor)
            kink = probe(given, hand[leaf])[1].max() > 1e-3 * max(scale, 1e3 * floor)
            if not near <= self.tolerance or not (
                here <= self.tolerance or (kink and np.isfinite(here))
            ):
                verdict = "wrong"
            elif (miss - 2 * bend).min() > self.tolerance:
                verdict = "wrong: autodiff agrees, so the forward hides a rule of its own"
            else:
                verdict = ("kink" if kink else "ok") + note
            worst = None if note else near if kink else float(np.max([here, near]))
            rows.append(Row(name, leaf.removeprefix("params/"), worst, float(miss.min()), verdict))
        return rows

    def independence(
        self, name: str, layer: Layer, params: Params, x: Value, training: Any
    ) -> list[Row]:
        """Per-example gradients need a row's output to depend on that row alone, or to be told."""
        if (
            layer.mixes_rows
            or not snapshot(layer).has_users_code
            or not _is_batch(layer, params, x)
        ):
            return []

        def others_changed(a: Any) -> Any:
            others = a[1:] + self.rng.normal(size=a[1:].shape) if is_float(a) else a[:-1]
            return np.concatenate([a[:1], others])

        first_row = jax.jit(
            lambda x: _vector(jax.tree.map(lambda y: y[0], forward(layer, params, x, training)[0]))
        )
        before, after = first_row(x), first_row(jax.tree.map(others_changed, x))
        if not host.norm(after - before) > self.tolerance * host.norm(before):
            return []
        verdict = "wrong: a row's output depends on the other rows. If it should, set mixes_rows"
        return [Row(name, "rows", None, None, verdict)]


class _Function:
    """A layer as a function from one flat dict, of all that has a gradient, to one vector."""

    def __init__(self, layer: Layer, params: Params, x: Value, training: Any, rng: Any) -> None:
        self.layer, self.params, self.training = layer, params, training
        self.x = _with_numbers_as_floats(layer, params, x, training)
        flat = trees.flatten({"params": params, "input": self.x})
        self.point = {k: v for k, v in flat.items() if is_float(v) and not trees.is_statistic(k)}
        self.dy = rng.normal(size=jax.eval_shape(self.output, self.point).shape)

    def output(self, point: Params) -> Array:
        return _vector(forward(self.layer, *self._arguments(point), self.training)[0])

    def total(self, point: Params) -> Array:
        return (self.output(point) * self.dy).sum()

    def by_hand(self, point: Params) -> Params:
        params, x = self._arguments(point)
        y, saved = forward(self.layer, params, x, self.training)
        dy = ravel_pytree(gradient_like(y, y))[1](jnp.asarray(self.dy, _vector(y).dtype))
        dparams, dx = (
            self.layer.backward(params, saved, dy)
            if self.dy.size
            else (trees.zeros_like(params), None)
        )
        if dx is not None and shapes_of(gradient_like(dx, x)) != shapes_of(gradient_like(x, x)):
            raise ValueError(f"dx has shape {shapes_of(dx)}, and x has {shapes_of(x)}")
        found = {"params": parameter_gradients(dparams, params), "input": gradient_like(dx, x)}
        return {path: d for path, d in trees.flatten(found).items() if path in point}

    def _arguments(self, point: Params) -> tuple[Params, Value]:
        both = trees.merge({"params": self.params, "input": self.x}, trees.unflatten(point))
        return both["params"], as_value(both["input"])


def _vector(y: Value) -> Array:
    return ravel_pytree(gradient_like(y, y))[0]


def _with_numbers_as_floats(layer: Layer, params: Params, x: Value, training: Any) -> Value:
    """Integers to which a layer gives a gradient are numbers to it, and not ids."""
    if all(map(is_float, jax.tree.leaves(x))):
        return x

    def dx(x: Value) -> Value:
        y, saved = forward(layer, params, x, training)
        return layer.backward(params, saved, jax.tree.map(lambda a: a * 1.0, y))[1]

    def typed(da: Any, a: Any) -> Any:
        return a.astype(np.float64) if da is not None and is_float(da) else a

    floats = jax.tree.map(typed, jax.eval_shape(dx, x), x, is_leaf=lambda node: node is None)
    try:
        jax.eval_shape(dx, floats)
    except (TypeError, ValueError):  # it indexes with them all the same
        return x
    return floats


def _is_batch(layer: Layer, params: Params, x: Value) -> bool:
    """False for one example, whose first axis is one that the layer acts on."""
    if max(a.ndim for a in jax.tree.leaves(x)) < 2 or count_rows(x) < 2:
        return False
    try:
        y = jax.eval_shape(lambda x: layer.forward(params, x)[0], batch_of(example_of(x), 1))
    except (TypeError, ValueError):
        return False
    return all(a.shape[:1] == (1,) for a in jax.tree.leaves(y))


def _differences(
    output: Any,
    dy: np.ndarray,
    leaf: str,
    step: float,
    rng: np.random.Generator,
    point: Params,
    gradient: Array,
) -> np.ndarray:
    """Along three random directions: how far the rule is from the central difference, and how far
    the two one-sided differences are from each other, which tells of a kink within the step."""
    value, centre, found = np.asarray(point[leaf]), np.asarray(output(point)), []
    for direction in rng.normal(size=(3, *value.shape)):
        ahead, behind = (
            ((np.asarray(output(point | {leaf: value + h * direction})) - centre) * dy).sum() / h
            for h in (step, -step)
        )
        slope = (np.asarray(gradient) * direction).sum()
        found.append((abs((ahead + behind) / 2 - slope), abs(ahead - behind)))
    return np.array(found).T


def _layers(model: Layer, params: Params, x: Value) -> list[tuple[Any, ...]]:
    """Each layer, and each container that jnn did not write, with its parameters and input."""

    def arguments(params: Params, x: Value) -> Any:
        visits = Pass(model, params, x).visits
        return collections.OrderedDict((v.path, (v.params, v.x)) for v in visits)

    def is_trusted(layer: Layer) -> bool:
        while type(layer) is Tied:
            layer = layer.layer
        return bool(layer.children()) and computes_as(layer, Sequential, Residual, Parallel)

    layers, found = dict(model.walk(containers=True)), jax.jit(arguments)(params, x)
    return [(p, layers[p], *found[p]) for p in found if not is_trusted(layers[p])]


class _Fast(Wrapper):
    """A model's backward as training runs it."""

    def forward(self, params: Params, x: Array, training: Any = None) -> tuple[Array, Any]:
        return forward(self.layer, params, x, training)[0], (x, training)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        model = accelerated(self.layer)
        return model.backward(params, forward(model, params, *saved)[1], dy)


@dataclass(frozen=True, eq=False)
class _LossLayer(Layer):
    loss: Loss
    targets: Value

    def forward(self, params: Params, x: Value) -> tuple[Array, Any]:
        both = jax.tree.map(as_float, x), as_value(self.targets)
        both = jax.tree.map(lambda a: a[None], both) if getattr(x, "ndim", 0) == 1 else both
        return self.loss.value(*both).sum(), (x, both)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Value]:
        x, both = saved
        return {}, jax.tree.map(
            lambda d, a: (d * dy).reshape(a.shape), self.loss.gradient(*both), x
        )


@contextlib.contextmanager
def _exactly() -> Iterator[None]:
    """Float64 and full-precision products, in this thread only. TPUs have no float64."""
    device = "cpu" if jax.default_backend() == "tpu" else jax.default_device.value
    with jax.enable_x64(True), jax.default_matmul_precision("highest"), jax.default_device(device):
        yield


def _in_float64(x: Any) -> Value:
    arrays = jax.tree.map(np.asarray, as_targets(x))
    return jax.tree.map(lambda a: a.astype(np.float64) if is_float(a) else a, arrays)
