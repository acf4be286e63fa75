"""A pass through a model that notes what each layer gets and gives, forward and back.

Shapes, statistics, traces, per-example gradients and learning rules are all read from these notes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.extend.core import get_opaque_trace_state

from jnn.core import trees
from jnn.core.arrays import Value, scale_rows
from jnn.core.autodiff import uses_autodiff
from jnn.core.layer import Layer, Training, backward, forward
from jnn.core.trees import Params
from jnn.core.wrapper import Wrapper


class Visit(NamedTuple):
    """One call of one layer, which may be a container. dy and the rest come on the way back."""

    path: str
    layer: Layer
    params: Params
    x: Value
    y: Value
    saved: Any
    training: Training | None
    dy: Value = None
    dparams: Any = None
    dx: Value = None
    shares: Any = None  # for a learning rule: each row's part in the batch's mean

    def dparams_for(self, signal: Value) -> Params:
        """The batch's mean gradient if each row's dy were ``signal``: for a weight, xᵀ signal."""
        return self.layer.backward(self.params, self.saved, scale_rows(signal, self.shares))[0]


def backpropagate(visit: Visit) -> tuple[Params, Value]:
    """The usual step back: the layer's own backward."""
    return visit.layer.backward(visit.params, visit.saved, visit.dy)


class Pass:
    """Goes forward when it is made, and can then go backward any number of times."""

    def __init__(
        self, model: Layer, params: Params, x: Value, training: Training | None = None
    ) -> None:
        self.params, self._scope = params, get_opaque_trace_state()
        self.step: Callable[[Visit], Any] = backpropagate
        self._noted: list[Visit] = []
        self.enclosed: list[Visit] = []  # inside a scan or a vmap: only their shapes may be read
        self.arguments = model, params, x, training
        self._model = model.map(lambda path, layer: _Watched(layer, path, self))
        self.outputs, self._saved = forward(self._model, params, x, training)
        self.visits = tuple(self._noted)  # each container after its children
        self._paths = {id(leaf): path for path, leaf in trees.flatten(params).items()}

    def backward(
        self, doutputs: Value, step: Callable[[Visit], Any] = backpropagate
    ) -> tuple[Params, list[Visit]]:
        """Take ``step`` at each layer. Returns the gradients, and the visits from last to first."""
        self.step, self._noted, self._scope = step, [], get_opaque_trace_state()
        grads, _ = backward(self._model, self.params, self._saved, doutputs)
        return grads, [visit for visit in self._noted if visit.dparams is not None]

    def places(self, visit: Visit) -> dict[str, str]:
        """The path in the model's parameters of each of a layer's, unless it was computed."""
        flat = trees.flatten(visit.params)
        return {name: self._paths[id(a)] for name, a in flat.items() if id(a) in self._paths}

    def running(self) -> Params:
        """The running statistics after this batch. A layer that ran twice gets the mean of both."""
        found: dict[str, list[Any]] = {}
        for visit in self.visits:
            if visit.training or not visit.layer.modal:
                saved = visit.saved["own"] if uses_autodiff(visit.layer) else visit.saved
                new = trees.flatten(visit.layer.running(visit.params, saved))
                for name, place in self.places(visit).items() if new else ():
                    if name in new:
                        found.setdefault(place, []).append(new[name])
        return trees.unflatten({path: sum(each) / len(each) for path, each in found.items()})

    @property
    def is_current(self) -> bool:
        """False inside a user's `lax.scan` or `jax.vmap`, from which no value may be taken out."""
        return get_opaque_trace_state() == self._scope

    def note(self, visit: Visit) -> None:
        (self._noted if self.is_current else self.enclosed).append(visit)


@dataclass(frozen=True)
class _Watched(Wrapper):
    path: str
    watcher: Pass

    def forward(
        self, params: Params, x: Value, training: Training | None = None
    ) -> tuple[Value, Any]:
        y, saved = forward(self.layer, params, x, training)
        self.watcher.note(Visit(self.path, self.layer, params, x, y, saved, training))
        return y, (x, y, saved, training)

    def backward(self, params: Params, saved: Any, dy: Value) -> tuple[Params, Value]:
        visit = Visit(self.path, self.layer, params, *saved, dy)  # type: ignore[call-arg]
        dparams, dx = self.watcher.step(visit)
        self.watcher.note(visit._replace(dparams=dparams, dx=dx))
        return dparams, dx

    def running(self, params: Params, saved: Any) -> Params:
        return {}  # the pass asks each layer itself

    def apply(self, params: Params, x: Value, training: Any = None, **options: Any) -> Any:
        if self.watcher.is_current and not options:
            return forward(self, params, x, training)[0]
        return self.layer.apply(params, x, training, **options)
