"""Everything that flows through a model, forward and back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jnn import host
from jnn.backends.fusion import accelerated
from jnn.backprop.functions import as_batch, checked_batch
from jnn.backprop.objective import Batch, Objective
from jnn.backprop.rule import Rule
from jnn.core import trees
from jnn.core.arrays import Value, gradient_like
from jnn.core.checks import outputs_for
from jnn.core.layer import Layer, Training, changed
from jnn.core.reuse import compiled
from jnn.core.shapes import shapes_of
from jnn.core.trees import Params
from jnn.core.visits import Pass, Visit
from jnn.losses import Loss, as_targets, cross_entropy, squared_error
from jnn.text import table

FLAT = {
    "relu": lambda y: y <= 0,
    "sigmoid": lambda y: abs(y - 0.5) > 0.49,
    "tanh": lambda y: abs(y) > 0.98,
}
"""Where each activation's slope is zero, or under 4% of its steepest."""


class Record(NamedTuple):
    """One layer's part in a batch. The gradients are None if nothing went backward."""

    input: Value
    output: Value
    doutput: Value
    dparams: Any
    dinput: Value


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, repr=False)
class Trace(Mapping[str, Record]):
    """A `Record` for each layer, by path: ``"conv1"``, ``"residual1/conv1"`` or ``"residual1"``."""

    records: dict[str, Record]
    kinds: dict[str, str]  # of the layers that are not containers, in order
    loss: Array | None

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
            *(("input", "forward", record.input) for _, record in layers[:1]),
            *((path, "forward", record.output) for path, record in layers),
            ("loss", "forward", self.loss),
            *(("loss", "backward", record.doutput) for _, record in layers[-1:]),
            *((path, "backward", (r.dparams, r.dinput)) for path, r in reversed(layers)),
        ]
        return next((place[:2] for place in places if not host.finite(place[2])), None)

    def stuck(self, path: str) -> float | None:
        """The share of an activation's units that are dead or saturated for every example."""
        if self.kinds.get(path) not in FLAT:
            return None
        y = np.asarray(self[path].output, np.float32)
        return float(FLAT[self.kinds[path]](y).reshape(-1, y.shape[-1]).all(0).mean())

    def __repr__(self) -> str:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self)):
            return f"Trace({', '.join(self)})"
        rows = []
        for path in self.kinds:
            r, stuck = self[path], self.stuck(path)
            values = r.output, r.doutput, r.dparams
            norms = (host.norm(value) if jax.tree.leaves(value) else None for value in values)
            share = "" if stuck is None else f"{stuck:.0%}"
            rows.append((path, str(shapes_of(r.output)), *norms, share))
        header = ["layer", "shape", "|output|", "|doutput|", "|dparams|", "dead or saturated"]
        fault = self.first_nonfinite()
        note = f"\nfirst NaN or infinity: {fault[0]}, going {fault[1]}" if fault else ""
        loss = "" if self.loss is None else f"\nloss {float(self.loss):.4g}"
        return table(header, rows) + loss + note

    def tree_flatten(self) -> tuple[Any, Any]:
        return (list(self.records.values()), self.loss), (tuple(self), tuple(self.kinds.items()))

    @classmethod
    def tree_unflatten(cls, names: Any, children: Any) -> "Trace":
        return cls(dict(zip(names[0], children[0], strict=True)), dict(names[1]), children[1])


def trace(
    model: Layer,
    params: Params,
    x: Any,
    y: Any = None,
    loss: Loss = cross_entropy,
    *,
    cotangent: Any = None,
    training: Training | None = None,
    rule: Rule | None = None,
    feedback: Params | None = None,
) -> Trace:
    """Record each layer's input, output and gradients for a batch. Works under `jax.jit`.

    With ``y`` the gradients are those of the mean loss, and a last Softmax that `cross_entropy`
    would repeat counts as a part of the loss. A ``cotangent``, in the shape of the outputs, goes
    backward in its place. With neither, only the forward pass is recorded.
    One example is traced as a batch of one.
    """
    if y is not None and cotangent is not None:
        raise ValueError("trace takes the targets y or a cotangent, not both")
    if y is not None:
        objective = Objective(model, loss, rule)
        batch = checked_batch(objective, params, x, y, feedback=feedback)
        return traced(objective, params, batch, training, feedback)
    x, cotangent = as_batch(model, params, x, as_targets(cotangent))
    wanted = shapes_of(outputs_for(model, params, x))
    if cotangent is not None and shapes_of(cotangent) != wanted:
        raise ValueError(f"the cotangent must have shape {wanted}, got {shapes_of(cotangent)}")
    return _traced_from(
        Objective(model, squared_error, rule), params, x, cotangent, training, feedback
    )


@compiled
def traced(
    objective: Objective, params: Params, batch: Batch, training: Training | None, feedback: Any
) -> Trace:
    forward = forward_apart(objective, params, batch.x, training)
    losses = objective.losses(forward, batch.y)
    shares = objective.shares(forward, batch, losses)
    backward = objective.backward(
        forward, objective.doutputs(forward, batch.y, shares), feedback, shares
    )
    return recorded(forward, *backward, (losses * shares).sum())


@compiled
def _traced_from(
    objective: Objective, params: Params, x: Value, cotangent: Value, training: Any, feedback: Any
) -> Trace:
    forward = forward_apart(objective, params, x, training)
    if cotangent is None:
        return recorded(forward, None, [], None)
    doutputs = gradient_like(cotangent, forward.outputs)
    return recorded(forward, *objective.backward(forward, doutputs, feedback), None)


def forward_apart(objective: Objective, params: Params, x: Value, training: Any) -> Pass:
    """On the kernels, with each layer's own values, and with ties as the plain layers have them."""
    model = accelerated(objective.model, exact_ties=True, apart=True)
    return changed(objective, model=model).forward(params, x, training)


def recorded(forward: Pass, grads: Params | None, returns: list[Visit], loss: Any) -> Trace:
    """A layer that ran twice is shown as it first ran, and with the whole of its dparams."""
    back, flat = {visit.path: visit for visit in returns}, trees.flatten(grads)
    records: dict[str, Record] = {}
    kinds: dict[str, str] = {}
    for visit in forward.visits:
        name, is_container = visit.path or visit.layer.kind, bool(visit.layer.children())
        if name in records or (is_container and not visit.path):
            continue
        returned, own = back.get(visit.path, visit), forward.places(visit).items()
        dparams = trees.unflatten({k: flat[place] for k, place in own if place in flat})
        dparams = dparams or returned.dparams
        records[name] = Record(visit.x, visit.y, returned.dy, dparams, returned.dx)
        kinds |= {} if is_container else {name: visit.layer.kind}
    return Trace(records, kinds, loss)
