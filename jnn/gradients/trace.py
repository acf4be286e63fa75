"""Everything that flows through a model, forward and back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jnn import trees
from jnn.gradients.functions import checked_batch
from jnn.gradients.hooks import Rule, Visit
from jnn.gradients.objective import Objective
from jnn.layers.base import Layer, Training
from jnn.layers.containers import Sequential
from jnn.losses import Loss, cross_entropy
from jnn.text import table
from jnn.trees import Params

FLAT = {
    "relu": lambda y: y <= 0,
    "sigmoid": lambda y: abs(y - 0.5) > 0.49,
    "tanh": lambda y: abs(y) > 0.98,
}
"""Where each activation's slope is zero, or under 4% of its steepest."""


class Record(NamedTuple):
    """One layer's part in a batch. The gradients are those of the mean loss."""

    input: Array
    output: Array
    doutput: Array
    dparams: Params
    dinput: Any


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, repr=False)
class Trace(Mapping[str, Record]):
    """A `Record` for each layer, by path: ``"conv1"``, ``"residual1/conv1"`` or ``"residual1"``."""

    records: dict[str, Record]
    kinds: dict[str, str]  # of the layers that are not containers, in order
    loss: Array

    def __getitem__(self, path: str) -> Record:
        if path not in self.records:
            raise KeyError(f"no layer is named {path!r}; there are {', '.join(self)}")
        return self.records[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    def first_nonfinite(self) -> tuple[str, str] | None:
        """Return where a NaN or infinity first appears, as ``(path, "forward" or "backward")``.

        The path may also be ``"input"`` or ``"loss"``. None means that all is finite.
        """
        layers = [(path, self[path]) for path in self.kinds]
        places = [
            ("input", "forward", layers[0][1].input),
            *((path, "forward", record.output) for path, record in layers),
            ("loss", "forward", self.loss),
            ("loss", "backward", layers[-1][1].doutput),
            *((path, "backward", (r.dparams, r.dinput)) for path, r in reversed(layers)),
        ]
        return next(((path, way) for path, way, tree in places if not trees.finite(tree)), None)

    def stuck(self, path: str) -> float | None:
        """The share of an activation's units that are dead or saturated for every example."""
        if self.kinds.get(path) not in FLAT:
            return None
        y = np.asarray(self[path].output, np.float32)
        return float(FLAT[self.kinds[path]](y).reshape(-1, y.shape[-1]).all(0).mean())

    def __repr__(self) -> str:
        if isinstance(self.loss, jax.core.Tracer):
            return f"Trace({', '.join(self)})"
        rows = []
        for path in self.kinds:
            r, stuck = self[path], self.stuck(path)
            norms = (
                trees.norm(r.output),
                trees.norm(r.doutput),
                trees.norm(r.dparams) if r.dparams else None,
            )
            rows.append(
                (path, str(r.output.shape), *norms, "" if stuck is None else f"{stuck:.0%}")
            )
        header = ["layer", "shape", "|output|", "|doutput|", "|dparams|", "dead or saturated"]
        fault = self.first_nonfinite()
        note = f"\nfirst NaN or infinity: {fault[0]}, going {fault[1]}" if fault else ""
        return f"{table(header, rows)}\nloss {float(self.loss):.4g}{note}"

    def tree_flatten(self) -> tuple[Any, Any]:
        return (list(self.records.values()), self.loss), (tuple(self), tuple(self.kinds.items()))

    @classmethod
    def tree_unflatten(cls, names: Any, children: Any) -> "Trace":
        return cls(dict(zip(names[0], children[0], strict=True)), dict(names[1]), children[1])


def trace(
    model: Layer,
    params: Params,
    x: Any,
    y: Any,
    loss: Loss = cross_entropy,
    *,
    training: Training | None = None,
    rule: Rule | None = None,
    feedback: Params | None = None,
) -> Trace:
    """Record each layer's input, output and gradients for a batch. Works under `jax.jit`.

    One example is traced as a batch of one. A last Softmax that `cross_entropy` would repeat counts
    as a part of the loss.
    """
    objective = Objective(model, loss, rule)
    return traced(objective, params, *checked_batch(objective, params, x, y), training, feedback)


@partial(jax.jit, static_argnums=0)
def traced(
    objective: Objective,
    params: Params,
    x: Array,
    y: Array,
    training: Training | None = None,
    feedback: Params | None = None,
) -> Trace:
    done = objective.forward(_marked(objective.model), params, x, y, training, feedback)
    grads, visits = done.backward(jnp.full(len(x), 1 / len(x), done.losses.dtype))
    records = {}
    kinds: dict[str, str] = {}
    entries: dict[str, Visit] = {}
    for v in visits:
        path, _, end = v.path.rpartition(".") if isinstance(v.layer, _Mark) else (v.path, "", "")
        entries.setdefault(path, v)
        if end != "start":
            name, first = path or v.layer.kind, entries[path]
            records[name] = Record(first.x, v.y, v.dy, trees.at(grads, path), first.dx)
            kinds |= {} if end else {name: v.layer.kind}
    return Trace(records, kinds, done.losses.mean())


@dataclass(frozen=True)
class _Mark(Layer):
    """Does nothing. The hooks see no containers, so one of these stands at each end of each."""

    def forward(self, params: Params, x: Array) -> tuple[Array, None]:
        return x, None

    def backward(self, params: Params, saved: None, dy: Array) -> tuple[Params, Array]:
        return {}, dy


def _marked(model: Layer) -> Layer:
    if not isinstance(model, Sequential):
        return model
    named: list[tuple[str, Layer]] = []
    for name, layer in model.items():
        if isinstance(layer, Sequential):
            named += [(f"{name}.start", _Mark()), (name, _marked(layer)), (f"{name}.end", _Mark())]
        else:
            named.append((name, layer))
    return model.with_layers(named)
