"""Check a hand-coded backward against autodiff of its forward, and against differences."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jnn import trees
from jnn.gradients.hooks import Visit, hooked
from jnn.layers.base import Layer, Training, Wrapper, accelerated, forward
from jnn.layers.containers import Sequential
from jnn.losses import Loss
from jnn.text import table
from jnn.trees import Params

STEP = 1e-6
"""Of the central differences, as a share of the size of the values."""
NUDGE = 1e-2
"""How far the second point that is checked lies from the given one, likewise."""


class Row(NamedTuple):
    """One leaf's errors, as a share of the norm of its gradient, and the verdict."""

    layer: str
    leaf: str
    autodiff: float | None
    differences: float | None
    verdict: str  # "ok"; "kink", where there is no derivative but the rule is right nearby; a fault

    @property
    def ok(self) -> bool:
        return self.verdict in ("ok", "kink")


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
    rng = np.random.default_rng(seed)
    with _exactly():
        if isinstance(subject, Loss):
            as_layer = _LossLayer(subject, jnp.asarray(np.asarray(x)))
            return Report(_check("loss", as_layer, {}, _wide(params), None, rng, tolerance))
        params, x = jax.tree.map(_wide, params), _wide(x)
        if not trees.finite((params, x)):
            raise ValueError("gradcheck needs finite parameters and inputs")
        rows = []
        for path, layer, own, entering in _layers(subject, params, x):
            name = path or layer.kind
            modes: list[Training | None] = [training if layer.modal else None]
            if layer.modal and training is None:
                modes.append(Training(jax.random.key(seed)))
            for mode in modes:
                found = _check(name, layer, own, entering, mode, rng, tolerance)
                rows += [r._replace(leaf=f"{r.leaf} (training)") if mode else r for r in found]
            if x.ndim > 1 and len(x) > 1 and not layer.mixes_rows:
                rows += _check_rows(name, layer, own, entering, tolerance)
        if isinstance(subject, Sequential) and all(row.ok for row in rows):
            rows += _check("whole model", _Fast(subject), params, x, training, rng, tolerance)
        return Report(rows)


def _check(
    name: str,
    layer: Layer,
    params: Params,
    x: Array,
    training: Training | None,
    rng: np.random.Generator,
    tolerance: float,
) -> list[Row]:
    """Compare at the given point, and at one nearby, which is on no kink and has no 0s or 1s."""
    fixed = trees.select(params, trees.is_statistic)
    given = {
        f"params/{k}": v for k, v in trees.flatten(params).items() if not trees.is_statistic(k)
    }
    given["input"] = x
    sizes = {k: float(np.sqrt(np.mean(np.square(v)))) or 1.0 for k, v in given.items()}
    nearby = {k: v + NUDGE * sizes[k] * rng.normal(size=v.shape) for k, v in given.items()}

    def split(point: Params) -> tuple[Params, Array]:
        return trees.merge(fixed, trees.unflatten(point).get("params", {})), point["input"]

    def plain(point: Params) -> Array:
        return forward(layer, *split(point), training)[0]

    out = jax.eval_shape(plain, given)
    dy = rng.normal(size=out.shape).astype(out.dtype)

    def by_hand(point: Params) -> Params:
        own, x = split(point)
        dparams, dx = layer.backward(own, forward(layer, own, x, training)[1], dy)
        found = trees.flatten({"params": dparams, "input": dx})
        trees.check_like({k: found[k] for k in point if k in found}, point)
        return found

    both = jax.jit(lambda p: (by_hand(p), jax.grad(lambda p: (plain(p) * dy).sum())(p)))
    try:
        (hand, auto), (hand_nearby, auto_nearby) = both(given), both(nearby)
    except (TypeError, ValueError) as error:
        return [Row(name, "all", None, None, f"fails: {str(error).splitlines()[0]}")]
    if not trees.finite(auto_nearby):  # the nudge left the layer's domain
        nearby, hand_nearby, auto_nearby = given, hand, auto

    output, rows = jax.jit(plain), []
    floor = 1e-6 * trees.norm(auto_nearby) + 1e-30  # some gradients are zero but for rounding
    for leaf in given:
        scale = max(trees.norm(auto_nearby[leaf]), floor)
        here = trees.norm(np.subtract(hand[leaf], auto[leaf])) / scale
        near = trees.norm(np.subtract(hand_nearby[leaf], auto_nearby[leaf])) / scale
        probe = partial(_differences, output, dy, leaf, STEP * sizes[leaf], rng)
        miss, bend = probe(nearby, hand_nearby[leaf]) / max(scale, 1e3 * floor)
        kink = probe(given, hand[leaf])[1].max() > 1e-3 * max(scale, 1e3 * floor)
        if not near <= tolerance or not (here <= tolerance or (kink and np.isfinite(here))):
            verdict = "wrong"
        elif (miss - 2 * bend).min() > tolerance:
            verdict = "wrong: autodiff agrees, so the forward hides a rule of its own"
        else:
            verdict = "kink" if kink else "ok"
        worst = near if kink else float(np.max([here, near]))
        rows.append(Row(name, leaf.removeprefix("params/"), worst, float(miss.min()), verdict))
    return rows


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


def _check_rows(name: str, layer: Layer, params: Params, x: Array, tolerance: float) -> list[Row]:
    """Padding, devices and per-example gradients all need a row's output to depend on it alone."""
    output = jax.jit(lambda x: layer.forward(params, x)[0])
    whole = np.asarray(output(x))
    try:
        first = np.asarray(output(x[:1]))
    except ValueError:  # the leading axis is one that the layer acts on, so x is one example
        return []
    if len(whole) != len(x) or first.shape != whole[:1].shape:
        return []
    if trees.norm(first - whole[:1]) <= tolerance * trees.norm(whole):
        return []
    return [Row(name, "rows", None, None, "wrong: a row's output depends on the other rows")]


def _layers(model: Layer, params: Params, x: Array) -> list[tuple[str, Layer, Params, Array]]:
    """Each layer with its parameters and input. No layer's backward is called."""

    @jax.jit
    def inputs(params: Params, x: Array) -> dict[str, Array]:
        found = {}

        def step(visit: Visit) -> tuple[Params, Array]:
            found[visit.path] = visit.x
            return {}, visit.x

        spy = hooked(model, step)
        y, saved = spy.forward(params, x)
        spy.backward(params, saved, y)
        return found

    entering = inputs(params, x)
    return [(path, layer, trees.at(params, path), entering[path]) for path, layer in model.walk()]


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
    targets: Array

    def forward(self, params: Params, x: Array) -> tuple[Array, Any]:
        return self.loss.forward(x, self.targets)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        return {}, self.loss.backward(saved, dy)


@contextlib.contextmanager
def _exactly() -> Iterator[None]:
    """Float64 and full-precision products, in this thread only. TPUs have no float64."""
    device = "cpu" if jax.default_backend() == "tpu" else jax.default_device.value
    with jax.enable_x64(True), jax.default_matmul_precision("highest"), jax.default_device(device):
        yield


def _wide(x: Any) -> Any:
    return np.asarray(x).astype(np.float64)
