"""The user's functions that run inside the compiled step, and the moving average."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jnn.augment import mixup
from jnn.backprop.apply import fast_path
from jnn.backprop.functions import gradient_on_kernels
from jnn.backprop.objective import Batch, Gradient, Objective, for_loss
from jnn.backprop.trace import Trace, forward_apart, recorded
from jnn.core import trees
from jnn.core.arrays import Value, as_value, count_rows, widened
from jnn.core.layer import Training, changed
from jnn.core.trees import Params
from jnn.losses import shares_of

Metrics = Mapping[str, Callable[[Value, Value], Array]]


@dataclass(frozen=True, eq=False)
class Watched:
    """What a monitor gets. What it does not read is never computed."""

    number: Array
    """Of steps before this one."""
    params: Params
    """Before the step."""
    batch: Batch
    loss: Array
    grads: Params
    updates: Params
    """What the optimizer adds to the parameters."""
    _trace: Callable[[], Trace]

    @functools.cached_property
    def trace(self) -> Trace:
        """Reading any of it but ``dparams`` takes another pass through the model."""
        return self._trace()


@dataclass(frozen=True)
class Hooks:
    augment: Any = None
    metrics: Metrics | None = field(default=None, hash=False)
    monitor: Callable[[Watched], Mapping[str, Any]] | None = None
    objective: Callable[[Params, Batch, Training | None], Array] | None = None
    ema: float | None = None

    def __post_init__(self) -> None:
        several = isinstance(self.augment, Sequence) and not isinstance(self.augment, str)
        given = self.augment if several else [] if self.augment is None else [self.augment]
        vars(self)["augment"] = tuple(given)
        for name in "augment", "monitor", "objective":
            for function in given if name == "augment" else filter(None, [getattr(self, name)]):
                if not callable(function):
                    raise TypeError(f"{name} must be a function, got {function!r}")
        check_metrics(self.metrics)
        if self.ema is not None and not (isinstance(self.ema, Real) and 0 <= float(self.ema) < 1):
            raise ValueError(f"ema must be at least 0 and below 1, such as 0.999; got {self.ema!r}")

    @property
    def names(self) -> list[str]:
        """Of the functions that were given."""
        return [n for n in ("augment", "metrics", "monitor", "objective") if getattr(self, n)]

    def augmented(self, batch: Batch, training: Training) -> Batch:
        for number, function in enumerate(self.augment):
            if batch.weight is not None and getattr(function, "func", function) is mixup:
                raise ValueError(
                    "mixup would blend rows whatever their weights: use one or the other"
                )
            key = training.of_child(f"(augment {number})").key
            found = function(key, batch.x, batch.y)
            if not isinstance(found, tuple) or len(found) != 2:
                raise TypeError("augment must return (x, y)")
            if batch.weight is not None and count_rows(found) != len(batch.weight):
                raise ValueError("rows with weights must keep their number through augment")
            batch = Batch(*found, batch.weight)
        return batch

    def gradient(
        self, objective: Objective, params: Params, batch: Batch, training: Training, feedback: Any
    ) -> Gradient:
        """Of the loss; or of the user's objective, in which `Layer.apply` has its own backward."""
        if self.objective is None:
            return gradient_on_kernels(objective, params, batch, training, feedback)
        value, grads = jax.value_and_grad(self.scalar)(params, batch, training)
        if not self.metrics and not any(map(trees.is_statistic, trees.flatten(params))):
            return Gradient(value, grads, {}, None)
        # XLA merges this pass with the objective's own, if that gave the model the same inputs.
        fast = changed(objective, model=fast_path(objective.model, params, batch.x, training))
        forward = fast.forward(params, batch.x, training)
        return Gradient(value, grads, forward.running(), forward.outputs)

    def scalar(self, params: Params, batch: Batch, training: Training | None) -> Array:
        assert self.objective
        value = self.objective(params, batch._replace(x=as_value(batch.x)), training)
        if getattr(value, "shape", None) != ():
            raise ValueError(
                f"objective must give one number, got {jax.tree.map(jnp.shape, value)}"
            )
        return value

    def measured(self, outputs: Value, batch: Batch, tokens: Any) -> dict[str, Array]:
        """The batch's mean of each metric, in which the rows count as they do in the loss."""
        each = metric_values(self.metrics or {}, outputs, batch.y)
        shares = {name: shares_of(own, batch.weight, tokens) for name, own in each.items()}
        return {name: jnp.where(shares[name] > 0, each[name], 0) @ shares[name] for name in each}

    def monitored(
        self, objective: Objective, state: Any, batch: Batch, found: Gradient, updates: Params
    ) -> dict[str, Array]:
        def trace() -> Trace:
            forward = forward_apart(objective, state.params, batch.x, state.training())
            visits: list[Any] = []
            if self.objective is None:
                shares = objective.shares(forward, batch, objective.losses(forward, batch.y))
                doutputs = objective.doutputs(forward, batch.y, shares)
                _, visits = objective.backward(forward, doutputs, state.feedback, shares)
            return recorded(forward, found.grads, visits, found.loss)

        if self.monitor is None:
            return {}
        updates = trees.merge(trees.zeros_like(state.params), updates)
        step = Watched(state.step, state.params, batch, found.loss, found.grads, updates, trace)
        if not isinstance(values := self.monitor(step), Mapping):
            raise TypeError(f"monitor must return a dict of numbers, got {type(values).__name__}")
        for name, value in values.items():
            _check_name(name, self.metrics or ())
            if value is None or isinstance(value, Mapping) or jnp.shape(value) != ():
                got = jax.tree.map(jnp.shape, value)
                raise ValueError(f"monitor's {name!r} must be one number, got shape {got}")
        return {name: widened(jnp.asarray(value)) for name, value in values.items()}

    def averaged(self, ema: Params, params: Params, steps: Array) -> Params:
        """The mean of the parameters after each step, with weights that fall by ``ema`` a step."""

        def moved(mean: Array, new: Array) -> Array:
            rest = jnp.asarray(1 - (self.ema or 0), mean.dtype)
            return mean + (new - mean) * rest / -jnp.expm1(steps * jnp.log1p(-rest))

        return jax.tree.map(moved, ema, params)


def check_metrics(metrics: Any) -> None:
    if metrics is not None and not (
        isinstance(metrics, Mapping) and all(map(callable, metrics.values()))
    ):
        raise TypeError(f'metrics must be like {{"name": f}}, for f(outputs, y); got {metrics!r}')
    for name in metrics or ():
        _check_name(name, ())


def metric_values(metrics: Metrics, outputs: Value, y: Value) -> dict[str, Array]:
    found = {}
    for name, metric in metrics.items():
        try:
            found[name] = values = jnp.asarray(metric(for_loss(outputs), y))
        except (TypeError, ValueError) as error:
            shapes = jax.tree.map(jnp.shape, (outputs, y))
            raise ValueError(
                f"the metric {name!r} fails on outputs and targets of {shapes}: {error}"
            ) from error
        if values.shape != (count_rows(outputs),):
            raise ValueError(f"the metric {name!r} must give one number a row, got {values.shape}")
    return jax.tree.map(widened, found)


def _check_name(name: Any, others: Any) -> None:
    if not isinstance(name, str) or name in ("", "loss", "epoch", *others) or name[:4] == "val_":
        raise ValueError(
            f"cannot record {name!r}: a name is text, is used once, is not 'loss' or 'epoch', and "
            "does not start with 'val_'"
        )
