"""A model joined to a loss: the one place where a batch goes forward and comes back."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jnn import losses
from jnn.backprop.examples import example_norms, refuse_mixed_rows
from jnn.backprop.rule import Rule
from jnn.core import trees
from jnn.core.arrays import Value, as_value, count_rows, gradient_like, is_float, widened
from jnn.core.containers import Sequential
from jnn.core.layer import Layer, Training, changed
from jnn.core.padding import is_padded
from jnn.core.subclasses import computes_as
from jnn.core.trees import Params
from jnn.core.visits import Pass, Visit
from jnn.core.wrapper import Wrapper
from jnn.layers.activation import Sigmoid, Softmax
from jnn.losses import Loss


class Batch(NamedTuple):
    """Inputs and targets, with the rows on their first axis; and each row's weight, or None."""

    x: Value
    y: Value
    weight: Any = None


class Gradient(NamedTuple):
    loss: Array  # the batch's mean
    grads: Params
    running: Params  # the new statistics
    outputs: Value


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
        vars(self)["model"] = up_to_loss(self.model, self.loss)
        if self.clip is not None and not self.clip > 0:
            raise ValueError(f"clip must be a positive norm, got {self.clip!r}")
        if not isinstance(self.rule, Rule | None):
            raise TypeError(f"rule must be like jnn.rules.FeedbackAlignment(), got {self.rule!r}")
        if self.clip and self.rule and self.rule.changes_updates:
            raise ValueError(
                "clip measures each example's gradient, and this rule's update is none"
            )

    def gradient(
        self, params: Params, batch: Batch, training: Training | None, feedback: Params | None
    ) -> Gradient:
        forward = self.forward(params, batch.x, training)
        each_loss = self.losses(forward, batch.y)
        shares = self.shares(forward, batch, each_loss)
        doutputs = self.doutputs(forward, batch.y, self._clipped(shares, forward, batch, feedback))
        grads, _ = self.backward(forward, doutputs, feedback, shares)
        running = forward.running() if training else {}
        loss = (each_loss * shares).sum()
        return Gradient(loss, parameter_gradients(grads, params), running, forward.outputs)

    def forward(self, params: Params, x: Value, training: Training | None) -> Pass:
        if self.compute_dtype is not None:
            weights = trees.select(params, lambda path: not trees.is_statistic(path))
            x, weights = jax.tree.map(self._in_compute_dtype, (x, weights))
            params = trees.merge(params, weights)
        return Pass(_at_rest(self.model, self.frozen), params, as_value(x), training)

    def losses(self, forward: Pass, y: Value) -> Array:
        return losses_of(self.loss, forward.outputs, y)

    def shares(self, forward: Pass, batch: Batch, each_loss: Array) -> Array:
        """Each row's part in the mean loss."""
        tokens = losses.row_weights(self.loss, for_loss(forward.outputs), batch.y)
        return losses.shares_of(each_loss, batch.weight, tokens)

    def doutputs(self, forward: Pass, y: Value, shares: Array | None = None) -> Value:
        """The gradient of Σ shares · losses for the outputs."""
        doutputs = self.loss.gradient(for_loss(forward.outputs), y, shares)
        return gradient_like(doutputs, forward.outputs)

    def backward(
        self, forward: Pass, doutputs: Value, feedback: Params | None = None, shares: Any = None
    ) -> tuple[Params, list[Visit]]:
        if self.rule is None:
            return forward.backward(doutputs)
        for visit in forward.enclosed:
            if visit.layer.linear:
                raise ValueError(
                    f"{visit.path}: a learning rule cannot reach inside a scan or vmap"
                )
        if self.rule.changes_updates and any(is_padded(visit.x) for visit in forward.visits):
            raise ValueError("a rule with an update of its own would learn from the padding")
        rows = count_rows(doutputs)
        shares = jnp.full(rows, 1 / max(rows, 1)) if shares is None else shares
        shares = shares.astype(jax.tree.leaves(doutputs)[0].dtype)
        return forward.backward(doutputs, self.rule.stepper(feedback or {}, doutputs, shares))

    def trains(self, path: str) -> bool:
        return path not in self.frozen and not trees.is_statistic(path)

    def _clipped(self, shares: Array, forward: Pass, batch: Batch, feedback: Any) -> Array:
        """Scaling an example's share of the loss scales its gradient."""
        if self.clip is None:
            return shares
        refuse_mixed_rows(forward)
        _, visits = self.backward(forward, self.doutputs(forward, batch.y), feedback)
        norms = example_norms(forward, visits, self.trains).astype(shares.dtype)
        return shares * jnp.minimum(1, self.clip / norms)

    def _in_compute_dtype(self, array: Array) -> Array:
        return array.astype(self.compute_dtype) if is_float(array) else array


def for_loss(outputs: Value) -> Value:
    return jax.tree.map(lambda a: widened(a) if is_float(a) else a, outputs)


def losses_of(loss: Loss, outputs: Value, y: Value) -> Array:
    values = loss.value(for_loss(outputs), y)
    if jnp.shape(values) != (count_rows(outputs),):
        raise ValueError(f"a loss's value must be one number a row, got shape {jnp.shape(values)}")
    return values


def parameter_gradients(dparams: Params, params: Params) -> Params:
    """What a backward returned, in the structure and the types of the parameters."""
    found, wanted = trees.flatten(dparams), trees.flatten(params)
    for path, leaf in wanted.items():
        if trees.is_statistic(path):
            found.setdefault(path, jnp.zeros_like(leaf))
        if path not in found or jnp.shape(found[path]) != jnp.shape(leaf):
            got = f"one of shape {jnp.shape(found[path])}" if path in found else "none"
            raise ValueError(f"{path} needs a gradient of shape {leaf.shape}; backward gave {got}")
    return gradient_like(
        trees.merge(params, trees.unflatten({p: found[p] for p in wanted})), params
    )


def up_to_loss(model: Any, loss: Loss) -> Layer:
    """Drop a last Softmax or Sigmoid that the loss, which takes logits, would apply again."""
    if not isinstance(model, Layer):
        raise TypeError(f"the model must be a jnn layer, got {type(model).__name__}")
    if not isinstance(loss, Loss):
        raise TypeError(
            "the loss must be jnn.cross_entropy, jnn.binary_cross_entropy, jnn.squared_error, "
            f"or jnn.Loss(value) of a function that gives each row's loss; got {loss!r}"
        )
    repeated = {losses.cross_entropy: Softmax, losses.binary_cross_entropy: Sigmoid}.get(loss)
    if not (repeated and isinstance(model, Sequential) and computes_as(model, Sequential)):
        return model
    *rest, last = model.layers or [Layer()]
    if computes_as(last, repeated):
        return changed(model, layers=tuple(rest), names=model.names[:-1])
    inner = up_to_loss(last, loss)
    return model if inner is last else changed(model, layers=(*rest, inner))


class _AtRest(Wrapper):
    modal = False
    mixes_rows = False

    def running(self, params: Params, saved: Any) -> Params:
        return {}


def _at_rest(model: Layer, frozen: frozenset[str]) -> Layer:
    """A layer whose statistics are frozen uses them in training too."""
    if not any(map(trees.is_statistic, frozen)):
        return model
    resting = {
        path.rpartition(trees.RUNNING)[0].rstrip("/") for path in frozen if trees.is_statistic(path)
    }
    for path, layer in model.walk(containers=True):
        for tie in getattr(layer, "tied", ()):
            owner, borrower = (trees.join(path, each) for each in (tie.owner, tie.borrower))
            resting |= {borrower + p[len(owner) :] for p in resting if trees.is_inside(p, owner)}
    return model.map(lambda path, layer: _AtRest(layer) if path in resting else layer)
