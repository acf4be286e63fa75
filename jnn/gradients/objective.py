"""A model joined to a loss: the one place where a batch goes forward and comes back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jnn import losses, trees
from jnn.gradients.examples import refuse_mixed_rows, squared_norms
from jnn.gradients.hooks import Rule, Visit, hooked
from jnn.layers.activation import Sigmoid, Softmax
from jnn.layers.base import Layer, Training, accelerated, forward
from jnn.layers.containers import Sequential
from jnn.losses import Loss
from jnn.trees import Params


class Pass(NamedTuple):
    """A forward pass over some rows, ready to run backward any number of times."""

    model: Layer
    params: Params
    saved: Any
    training: Training | None
    rule: Rule
    feedback: Params
    outputs: Array
    losses: Array  # (N,)
    error: Array  # each example's gradient of its own loss, for its outputs

    def backward(self, shares: Array | None = None) -> tuple[Params, list[Visit]]:
        """Return the gradient of Σ shares · losses, and the visit to each layer, first to last."""
        error, visits = self.error, []
        if shares is not None:
            error *= lax.expand_dims(shares, range(1, error.ndim))
        error = error.astype(self.outputs.dtype)

        def step(visit: Visit) -> tuple[Params, Array]:
            dparams, dx = self.rule.step(self.feedback, error, visit)
            visits.append(visit._replace(dx=dx))
            return dparams, dx

        return hooked(self.model, step).backward(self.params, self.saved, error)[0], visits[::-1]

    def norms(self, trains: Callable[[str], bool] = lambda path: True) -> Array:
        """Return the norm of each example's gradient, over the parameters that train."""
        total = jnp.zeros_like(self.losses)
        for visit in self.backward()[1]:
            counts = {k for k in visit.params if k != trees.RUNNING and trains(f"{visit.path}/{k}")}
            if counts:
                total += squared_norms(visit, self.training, counts).astype(total.dtype)
        return jnp.sqrt(total)


@dataclass(frozen=True)
class Objective:
    """The loss of a batch, and the direction that the backward pass gives for lowering it."""

    model: Layer
    loss: Loss
    rule: Rule | None = None
    clip: float | None = None
    compute_dtype: Any = None
    frozen: frozenset[str] = frozenset()  # paths of parameters

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", up_to_loss(self.model, self.loss))
        if self.clip is not None and not self.clip > 0:
            raise ValueError(f"clip must be a positive norm, got {self.clip!r}")
        if not isinstance(self.rule, Rule | None):
            raise TypeError(f"rule must be like jnn.rules.FeedbackAlignment(), got {self.rule!r}")

    def trains(self, path: str) -> bool:
        return path not in self.frozen and not trees.is_statistic(path)

    def gradient(
        self,
        params: Params,
        x: Array,
        y: Array,
        training: Training | None = None,
        feedback: Params | None = None,
        shares: Array | None = None,
    ) -> tuple[Array, Params, Params]:
        """Return the loss, the gradients and the new running statistics.

        ``shares`` is each row's weight in the loss: 1/N unless given, and 0 for padding.
        """
        if self.clip is not None:
            refuse_mixed_rows(self.model, training)
        done = self.forward(accelerated(self.model), params, x, y, training, feedback)
        dtype = done.losses.dtype
        shares = jnp.full(len(x), 1 / len(x), dtype) if shares is None else shares.astype(dtype)
        value = (done.losses * shares).sum()
        if self.clip is not None:
            shares *= jnp.minimum(1, self.clip / done.norms(self.trains))
        grads = trees.cast_like(done.backward(shares)[0], params)
        return value, grads, hooked(done.model).running(done.params, done.saved) if training else {}

    def forward(
        self,
        model: Layer,
        params: Params,
        x: Array,
        y: Array,
        training: Training | None = None,
        feedback: Params | None = None,
    ) -> Pass:
        """Go forward through ``model``, which is this objective's model or an accelerated copy."""
        if self.compute_dtype is not None:
            weights = trees.select(params, lambda path: not trees.is_statistic(path))
            x, weights = jax.tree.map(lambda a: a.astype(self.compute_dtype), (x, weights))
            params = trees.merge(params, weights)
        outputs, saved = forward(hooked(model), params, x, training)
        wide = outputs.astype(jnp.float32) if outputs.dtype.itemsize < 4 else outputs
        judged = self.loss.value(wide, y), self.loss.gradient(wide, y)
        if judged[0].shape != (len(x),):
            raise ValueError(f"a loss's value must be one number a row, got {judged[0].shape}")
        rule = self.rule or Rule()
        return Pass(model, params, saved, training, rule, feedback or {}, outputs, *judged)


def up_to_loss(model: Layer, loss: Loss) -> Layer:
    """Drop a last Softmax or Sigmoid that the loss, which takes logits, would apply again."""
    if not isinstance(model, Layer):
        raise TypeError(f"the model must be a jnn layer, got {type(model).__name__}")
    if not isinstance(loss, Loss):
        raise TypeError(
            "the loss must bring its own gradient: use jnn.cross_entropy, "
            "jnn.binary_cross_entropy, jnn.squared_error or jnn.Loss(value, gradient); "
            f"got {loss!r}"
        )
    if type(model) is not Sequential or not model.layers:
        return model
    *rest, (name, last) = model.items()
    built_in = {losses.cross_entropy: Softmax, losses.binary_cross_entropy: Sigmoid}.get(loss)
    if built_in and isinstance(last, built_in):
        return model.with_layers(rest)
    if type(last) is Sequential:
        return model.with_layers([*rest, (name, up_to_loss(last, loss))])
    return model
