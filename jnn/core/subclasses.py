"""What each subclass of `Layer` is given when it is defined, so that its author need not ask."""

import copy
import functools
import inspect
from typing import Any

from jnn.core.reuse import is_ours, settings_of


def adopt(kind: Any, base: Any) -> None:
    own = vars(kind)
    # A dataclass compares its fields alone, and would miss what a subclass sets in __init__.
    if "__eq__" not in own:
        kind.__eq__ = lambda self, other: settings_of(self) == settings_of(other)
        kind.__hash__ = own.get("__hash__") or (lambda self: hash(settings_of(self)))
    if ("forward" in own or "backward" in own) and "factors" not in own and not is_ours(kind):
        kind.factors = None  # those that it would inherit are of other mathematics
    if "forward" in own and "stepwise" not in own and not is_ours(kind):
        kind.stepwise = False
    if "forward" in own:
        takes_mode = list(inspect.signature(kind.forward).parameters)[-1:] == ["training"]
        if takes_mode and not kind.modal and "modal" not in own:
            kind.modal = True
        if kind.backward is base.backward:
            kind.forward = _saving_arguments(own["forward"], base)
        if takes_mode and not is_ours(kind):
            kind.forward = _counting_calls(own["forward"])


def computes_as(layer: Any, *kinds: Any) -> bool:
    """Whether a layer is of one of these classes, or of a subclass that changes no mathematics."""
    own = type(layer)
    return any(
        isinstance(layer, kind) and own.forward is kind.forward and own.backward is kind.backward
        for kind in kinds
    )


def _counting_calls(forward: Any) -> Any:
    """Give a forward a `Training` of its own, in which it counts how often each child has run."""

    @functools.wraps(forward)
    def method(self: Any, params: Any, x: Any, *mode: Any, **named: Any) -> Any:
        training = copy.copy(mode[0] if mode else named.pop("training", None))
        counts = getattr(training, "__dict__", {})
        counts["calls"] = dict(counts.get("calls", {}))
        try:
            return forward.__get__(self, type(self))(params, x, training, *mode[1:], **named)
        finally:
            del counts["calls"]  # a backward that runs a child again must get its first key

    return method


def _saving_arguments(forward: Any, base: Any) -> Any:
    """Make a forward save its arguments as well, from which autodiff gives the backward."""

    @functools.wraps(forward)
    def method(self: Any, params: Any, x: Any, *mode: Any, **named: Any) -> Any:
        results = forward.__get__(self, type(self))(params, x, *mode, **named)
        if not isinstance(results, tuple) or len(results) != 2:
            raise TypeError(
                f"{type(self).__name__}.forward must return the output and what it saves: "
                "return y, None"
            )
        if type(self).backward is not base.backward:  # a subclass has added one
            return results
        return results[0], {"x": x, "mode": (*mode, *named.values()), "own": results[1]}

    return method
