"""Random nested, branching and tied models, against autodiff of their plain forward."""

import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnn
from jnn.core import trees
from tests.helpers import KEY, Gain, assert_close, assert_same, labels, normal, random_params

SHAPE = (4, 4, 3)


@dataclass(frozen=True)
class Twice(jnn.Layer):
    """A user's container with no backward, a parameter of its own, and a child that runs twice."""

    body: jnn.Layer

    def init(self, key, shape):
        return self.init_children(key, shape, {"gate": jnp.ones(())})

    def forward(self, params, x, training=None):
        y = self.forward_child("body", params, x, training)[0]
        return params["gate"] * self.forward_child("body", params, jnp.tanh(y), training)[0], None


def random_model(rng):
    """Every piece keeps the shape, so any may go anywhere."""
    numbers, owners = itertools.count(), []

    def named(kind, *settings, **more):
        return kind(*settings, **more, name=f"layer{next(numbers)}")

    def piece(depth, path, may_tie):
        choice = int(rng.integers(7 if depth == 0 else 13))
        if choice < 2 and owners and may_tie:
            path, owner = owners[rng.integers(len(owners))]
            return jnn.Tied(path, isinstance(owner, jnn.Dense) and bool(rng.integers(2)))
        if choice < 5:
            makers = [(jnn.Dense, 3), (jnn.Conv, 3, 3, 1, "same"), (jnn.LayerNorm,), (Gain,)]
            layer = named(*makers[rng.integers(4)])
            owners.extend([(trees.join(path, layer.name), layer)] * may_tie)
            return layer
        if choice < 7:
            return [jnn.ReLU(), jnn.Lambda(jnp.sin), jnn.Dropout(0.2), jnn.Tanh()][rng.integers(4)]
        name = f"layer{next(numbers)}"
        inner = [piece(depth - 1, trees.join(path, name), may_tie and choice < 12) for _ in "ab"]
        if choice < 9:
            return jnn.Residual(*inner, shortcut=jnn.Conv(3, 1) if choice == 8 else None, name=name)
        if choice < 11:
            return jnn.Parallel(*inner, merge=["add", "multiply"][choice - 9], name=name)
        if choice == 11:
            return jnn.Sequential(*inner, name=name)
        return Twice(jnn.Sequential(*inner), name=name)

    body = [piece(2, "", True) for _ in range(4)]
    heads = jnn.Parallel(jnn.Flatten(), jnn.GlobalAvgPool())
    return jnn.Sequential(*body, heads, jnn.Dense(3))


@pytest.mark.parametrize("seed", range(8))
def test_gradients_examples_norms_and_files(seed, tmp_path):
    model, mode = random_model(np.random.default_rng(seed)), jnn.Training(KEY)
    params, x, y = random_params(model, SHAPE), normal(5, *SHAPE), labels(5)

    def each_loss(params):
        logits = model.forward(params, x, mode)[0]
        return -jax.nn.log_softmax(logits)[np.arange(5), y]

    each = jax.jit(jax.jacfwd(each_loss))(params)  # forward mode passes through no backward
    norms = np.sqrt(
        sum((g.reshape(5, -1) ** 2).sum(1) for g in jax.tree.leaves(jax.device_get(each)))
    )
    arguments, loss = (params, x, y, mode), jnn.cross_entropy
    mean = jax.tree.map(lambda g: np.mean(np.asarray(g), 0), each)
    assert_close(jnn.value_and_grad(model, loss)(*arguments)[1], mean)
    assert_close(jnn.per_example_grads(model, loss)(*arguments), each)
    assert_close(jnn.per_example_norms(model, loss)(*arguments), norms)

    jnn.save(tmp_path / "model.safetensors", model, params)
    stored = jnn.load(tmp_path / "model.safetensors", [Twice])
    assert stored.model == model
    assert_same(stored.params, params)
