"""Check a hand-coded backward against autodiff of its forward, and against differences."""

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jnn import host
from jnn.backends.fusion import accelerated
from jnn.backprop.comparisons import BY_AUTODIFF, Comparer, Row
from jnn.core import trees
from jnn.core.arrays import Value, as_float, as_value, is_float
from jnn.core.autodiff import uses_autodiff
from jnn.core.containers import Parallel, Residual, Sequential
from jnn.core.layer import Layer, Training, forward
from jnn.core.subclasses import computes_as
from jnn.core.tied import Tied
from jnn.core.trees import Params
from jnn.core.visits import Pass
from jnn.core.wrapper import Wrapper
from jnn.losses import Loss, as_targets
from jnn.text import table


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
        compare, x = Comparer(np.random.default_rng(seed), tolerance), _in_float64(x)
        if isinstance(subject, Loss):
            as_layer, outputs = _LossLayer(subject, x), _in_float64(params)
            note = "" if subject.hand_coded else BY_AUTODIFF
            return Report(compare.gradients("loss", as_layer, {}, outputs, None, note))
        flat = {
            path: jnp.asarray(np.asarray(a, np.float64))
            for path, a in trees.flatten(params).items()
        }
        params = trees.merge(params, trees.unflatten(flat))
        if not host.finite((params, x)):
            raise ValueError("gradcheck needs finite parameters and inputs")
        rows: list[Row] = []
        for path, layer, own, entering in _layers(subject, params, x):
            if not all(row.ok for row in rows if trees.is_inside(row.layer, path)):
                continue  # a container whose child is at fault
            modes = [training if layer.modal else None]
            modes += [Training(jax.random.key(seed))] if layer.modal and training is None else []
            name, note = path or layer.kind, BY_AUTODIFF * uses_autodiff(layer)
            for mode in modes:
                found = compare.gradients(name, layer, own, entering, mode, note)
                found += compare.independence(name, layer, own, entering, mode)
                rows += [r._replace(leaf=f"{r.leaf} (training)") if mode else r for r in found]
        if subject.children() and all(row.ok for row in rows):
            rows += compare.gradients("whole model", _Fast(subject), params, x, training)
        return Report(rows)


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
