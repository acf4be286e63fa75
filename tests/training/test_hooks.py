"""The hooks of `fit` and `sweep`, against loops written out with autodiff."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jnn
from jnn import augment
from tests.helpers import (
    KEY,
    MLP,
    NOISY,
    assert_close,
    assert_same,
    blobs,
    labels,
    mean_loss,
    normal,
    random_params,
)

X, Y = blobs(12)
SGD = optax.sgd(0.1, 0.9)


def watch(step):
    return {
        "a/grads": optax.tree.norm(step.grads["dense1"]),
        "a": optax.tree.norm(step.updates),
        "dy": abs(step.trace["dense1"].doutput).sum(),
    }


def jitter(key, x, y):
    return x + 0.1 * jax.random.normal(key, x.shape), y


HOOKS = {"metrics": {"first": lambda z, y: z[:, 0]}, "monitor": watch, "ema": 0.9}


def test_against_a_loop():
    params, weight = random_params(MLP, (4,)), np.arange(12.0) % 3
    run = jnn.fit(
        *(MLP, (X, Y, weight), jnn.cross_entropy, SGD, 3),
        **{"params": params, "validation": (X, Y), "augment": lambda key, x, y: (2 * x, y)},
        **HOOKS,
    )
    x, y = (a.repeat(weight.astype(int), 0) for a in (2 * X, Y))  # a weight of 2 is two copies
    state, average, found = SGD.init(params), optax.ema(0.9), []
    kept = average.init(params)
    for _ in range(3):
        grads, first = jax.grad(mean_loss, 1)(MLP, params, x, y), MLP.forward(params, x)[0][:, 0]
        updates, state = SGD.update(grads, state)
        params = optax.apply_updates(params, updates)
        ema, kept = average.update(params, kept)
        found.append([optax.tree.norm(grads["dense1"]), optax.tree.norm(updates), first.mean()])
    assert_close((run.params, run.ema, run.optimizer_state), (params, ema, state))
    assert_close(
        [run.monitored["a/grads"], run.history["a"], run.history["first"]], [*np.transpose(found)]
    )
    assert_close(run.history["val_first"][-1], MLP.forward(params, X)[0][:, 0].mean())
    assert len(jnn.plots.learning_curves(run).axes) == 6


def everything(run):
    return run.params, run.ema, run.history, run.monitored, run.optimizer_state


def test_a_resume_devices_and_a_sweep_change_nothing(tmp_path, cpu):
    options = {"optimizer": SGD, "batch_size": 6, "augment": jitter, **HOOKS}
    train = partial(jnn.fit, NOISY, (X, Y), **options)
    whole = train(epochs=3)
    train(epochs=1, checkpoint=tmp_path / "run")
    assert_same(
        everything(train(epochs=3, checkpoint=tmp_path / "run", resume=True)), everything(whole)
    )
    for change in {"ema": 0.5}, {"augment": [jitter] * 2}:
        with pytest.raises(ValueError, match="cannot resume.*(ema|augment)"):
            train(epochs=4, checkpoint=tmp_path / "run", resume=True, **change)
    assert_close(everything(train(epochs=3, devices=jax.devices("cpu")[:2])), everything(whole))
    swept = jnn.sweep(NOISY, (X, Y), seeds=range(4), epochs=3, **options)
    assert_close(everything(swept.runs[0]), everything(whole))
    swept.to_csv(tmp_path / "runs.csv")
    assert "epoch,loss,a,a/grads,dy,first" in (tmp_path / "runs.csv").read_text()


def test_an_objective_trains_as_the_loss_with_a_penalty_would():
    strength = [0.5]

    def objective(params, batch, training):
        loss = jnn.cross_entropy(NOISY.apply(params, batch.x, training), batch.y)
        return loss + strength[0] / 2 * (params["dense2"]["weight"] ** 2).sum()

    def decayed(params):
        return jax.tree.map_with_path(
            lambda path, _: "dense2']['weight" in jax.tree_util.keystr(path), params
        )

    train = partial(jnn.fit, NOISY, (X, Y), epochs=2, validation=(X, Y))
    for strength[0] in 0.5, 0.25:  # a changed closure counts
        run = train(optimizer=SGD, objective=objective)
        plain = train(optimizer=optax.chain(optax.add_decayed_weights(strength[0], decayed), SGD))
        assert_close(run.params, plain.params)
        penalty = strength[0] / 2 * (run.params["dense2"]["weight"] ** 2).sum()
        assert_close(run.history["val_loss"][-1], plain.history["val_loss"][-1] + penalty)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"metrics": {"m": lambda z, y: z.mean()}}, "'m' must give one number a row"),
        ({"monitor": lambda step: {"g": step.grads}}, "'g' must be one number"),
        ({"monitor": lambda step: {"loss": 1}}, "cannot record 'loss'"),
        ({"objective": lambda params, batch, training: batch.x}, "objective must give one number"),
        ({"objective": min, "clip": 1}, "takes no rule, clip"),
        ({"augment": augment.flip}, "take a batch of images"),
        ({"augment": augment.mixup}, "classes="),
        ({"ema": 1}, "below 1"),
    ],
)
def test_mistakes_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        jnn.fit(MLP, (X, Y), **options)


def test_the_average_goes_with_the_parameters_that_are_returned(tmp_path):
    options = {"optimizer": optax.contrib.schedule_free_sgd(0.5), "ema": 0.0, "patience": 2}
    options |= {"validation": (X, (Y + 1) % 3), "checkpoint": tmp_path / "run", "resume": True}
    for epochs in 2, 9:
        run = jnn.fit(MLP, (X, Y), epochs=epochs, **options)
        assert_close(run.ema, run.params)
    assert run.epochs == 3


def test_mixup_of_a_label_for_each_pixel():
    data, model = (normal(4, 2, 2, 1), labels(16).reshape(4, 2, 2)), jnn.Conv(3, 1)
    mixup, zeros = (
        partial(augment.mixup, classes=3),
        {"weight": np.zeros((1, 1, 1, 3)), "bias": np.zeros(3)},
    )
    assert_close(jnn.fit(model, data, params=zeros, augment=mixup).history["loss"][0], np.log(3))
    with pytest.raises(ValueError, match="weights"):
        jnn.fit(model, (*data, np.arange(4)), augment=mixup)


def test_augmentations():
    x, y = np.zeros((200, 5, 5, 1), "f4"), np.zeros((200, 5, 5), "i4")
    x[:, 2, 1], y[:, 2, 1] = 1, 1
    for function, places in [
        (partial(augment.shift, pixels=1), {(i, j) for i in (1, 2, 3) for j in (0, 1, 2)}),
        (augment.flip, {(2, 1), (2, 3)}),
    ]:
        moved, targets = jax.jit(function)(KEY, x, y)
        assert {tuple(each[1:3]) for each in np.argwhere(moved)} == places and moved.sum() == 200
        assert_same(targets, moved[..., 0])
    y = labels(9)
    mixed, targets = jax.jit(partial(augment.mixup, classes=3, alpha=9))(KEY, np.eye(3)[y], y)
    assert_close(mixed, targets)
    assert np.allclose(targets.sum(1), 1) and 0.5 <= targets.max(1).min() < 0.9


@dataclass(frozen=True)
class Hebb(jnn.rules.Rule):
    def update(self, visit, error, feedback):
        return visit.dparams_for(-visit.y)


def test_a_rule_may_change_the_update():
    model = jnn.Sequential(jnn.Conv(2, 1), jnn.ReLU(), jnn.GlobalAvgPool())
    params, x = random_params(model, (3, 3, 4)), normal(5, 3, 3, 4)
    _, grads = jnn.value_and_grad(model, jnn.cross_entropy, rule=Hebb())(
        params, x, labels(5, 2), weight=np.arange(5)
    )
    y = x @ params["conv1"]["weight"][0, 0] + params["conv1"]["bias"]
    assert_close(
        grads["conv1"]["weight"][0, 0], -jnp.einsum("n,nhwc,nhwf->cf", np.arange(5) / 10, x, y)
    )
