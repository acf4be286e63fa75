"""Ways in which training could give a wrong result and not say so."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jnn
from tests.helpers import (
    KEY,
    MLP,
    NOISY,
    Centred,
    Noise,
    assert_close,
    autodiff,
    blobs,
    contrastive,
    finished,
    labels,
    normal,
    python,
    random_params,
)

SGD = optax.sgd(0.1)


@pytest.mark.parametrize(
    "whole",
    [
        lambda: jnn.datasets.load("xor"),
        jnn.datasets.xor,
        lambda: (blobs(9), blobs(5)),
        lambda: (blobs(9), blobs(5), blobs(3)),
    ],
)
def test_training_and_test_sets_together_are_refused(whole):
    model = jnn.Sequential(jnn.Dense(3))
    with pytest.raises(ValueError, match=r"\.train"):
        jnn.fit(model, whole())
    with pytest.raises(ValueError, match=r"\.train"):
        jnn.evaluate(model, random_params(model, (2,)), whole())


def test_rows_in_tuples_are_one_input():
    x, y = blobs(9)
    assert_close(
        jnn.fit(MLP, tuple(zip(*zip(x, y, strict=True), strict=True))).params,
        jnn.fit(MLP, (x, y)).params,
    )


def test_no_layer_or_loss_sees_padding():
    model, (x, y) = jnn.Sequential(jnn.Dense(3), Centred()), blobs(11)
    params = random_params(model, (4,))
    run = jnn.fit(
        model, (x, y), contrastive, optax.sgd(0), batch_size=8, shuffle=False, params=params
    )
    expected = [
        contrastive.value(model.forward(params, rows)[0], None).mean() for rows in (x[:8], x[8:], x)
    ]
    assert_close(
        [*run.step_losses, jnn.evaluate(model, params, (x, y), contrastive)["loss"]], expected
    )


def test_every_row_gets_its_own_noise():
    model, x = jnn.Sequential(Noise()), np.zeros((256, 1), "f4")
    assert (
        len(np.unique(model.apply({"noise1": {"scale": np.ones(1)}}, x, jnn.Training(KEY)))) == 256
    )


def test_a_users_running_statistics():
    class Mean(jnn.Layer):
        def init(self, key, shape):
            return {"running": {"mean": jnp.zeros(())}}

        def forward(self, params, x):
            return x, x.mean()

        def running(self, params, mean):
            return {"running": {"mean": mean}}

    run = jnn.fit(jnn.Sequential(Mean(), jnn.Dense(3)), (np.ones((300, 2)), labels(300)))
    assert run.params["mean1"]["running"]["mean"] == 1


@pytest.mark.parametrize("as_batches", [False, True])
def test_a_row_left_over_does_not_spoil_batch_norm(as_batches):
    x, model = normal(129, 4), jnn.Sequential(jnn.BatchNorm(), jnn.Dense(1))
    y = x.sum(1)
    data = [(x[:128], y[:128]), (x[128:], y[128:])] if as_batches else (x, y)
    run = jnn.fit(model, data, jnn.squared_error, SGD, epochs=100)
    assert_close(run.params["batchnorm1"]["running"], {"mean": x.mean(0), "var": x.var(0)}, 1e-3)
    assert jnn.evaluate(model, run.params, (x, y), jnn.squared_error)["loss"] < 1e-4
    with pytest.raises(ValueError, match="batchnorm1: one vector has no variance"):
        jnn.fit(model, (x, y), jnn.squared_error, batch_size=1)


def test_a_weight_of_three_is_three_copies():
    (x, y), weight = blobs(6), np.array([3, 0, 1, 2, 1, 1])
    copies, options = (x.repeat(weight, 0), y.repeat(weight)), {"optimizer": SGD, "epochs": 2}
    weighted, expected = (
        jnn.fit(MLP, d, validation=d, **options) for d in ((x, y, weight), copies)
    )
    assert_close((weighted.params, weighted.history), (expected.params, expected.history))
    by_batch = jnn.fit(
        MLP, (x, y, weight), optimizer=optax.sgd(0), batch_size=4, params=expected.params
    )
    assert_close(by_batch.history["loss"][0], expected.history["val_loss"][-1])
    assert [len(part[2]) for part in jnn.datasets.hold_out(({"x": x}, None, weight), 0.5)] == [3, 3]
    for wrong, message in (-weight, "row 0 has the weight -3"), (weight[:5], "but 5 weights"):
        with pytest.raises(ValueError, match=message):
            jnn.fit(MLP, (x, y, wrong))


class Leaky(jnn.ReLU):
    def __init__(self, slope):
        self.slope = slope

    def forward(self, params, x):
        return jnp.where(x > 0, x, self.slope * x), x

    def backward(self, params, x, dy):
        return {}, jnp.where(x > 0, dy, self.slope * dy)


def test_a_setting_that_is_no_field_has_its_own_program():
    assert Leaky(0.1) == Leaky(0.1) != Leaky(0.5)
    for slope in 0.1, 0.5, -1, -2:
        model = jnn.Sequential(jnn.Dense(3), Leaky(slope))
        params, (x, y) = random_params(model, (4,)), blobs()
        loss = -jax.nn.log_softmax(y_out := model.forward(params, x)[0])[np.arange(50), y].mean()
        assert_close((model.apply(params, x), jnn.predict(model, params, x)), (y_out, y_out))
        assert_close(jnn.fit(model, (x, y), params=params).step_losses[0], loss)


def test_a_changed_closure_has_its_own_program():
    def value(y, t):
        return scale * y[:, 0]

    def update(grads, state, params=None):
        return jax.tree.map(lambda g: -scale * g, grads), state

    model, params, data = (
        jnn.Dense(1, bias=False),
        {"weight": np.ones((1, 1), "f4")},
        ([[1.0]], [0]),
    )
    loss, optimizer = jnn.Loss(value), optax.GradientTransformation(lambda _: (), update)
    scaled = jnn.Sequential(model, jnn.Lambda(lambda x: scale * x))
    for scale in 1.0, 2.0, 3.0:
        assert jnn.fit(model, data, loss, optimizer, params=params).params["weight"] == 1 - scale**2
        run = jnn.fit(scaled, data, loss, optax.sgd(0), params={"dense1": params}, validation=data)
        assert run.history["val_loss"] == scale**2
        assert jnn.evaluate(model, params, data, jnn.Loss(value))["loss"] == scale
        assert jnn.value_and_grad(model, jnn.Loss(value))(params, *data)[0] == scale


def test_an_optimizers_table_counts_however_jax_keeps_constants():
    code = """if True:
        import jax.numpy as jnp, numpy as np, optax, jnn
        for rate in 0.0, 0.25:
            optimizer = optax.sgd(lambda step: jnp.asarray(np.full(99, rate))[step])
            model, params = jnn.Dense(1, bias=False), {"weight": [[1.0]]}
            run = jnn.fit(model, ([[1.0]], [0.0]), jnn.squared_error, optimizer, params=params)
            print(run.params["weight"].item())"""
    env = {"JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS": "1"}
    assert finished(python("-c", code, env=env)).split() == ["1.0", "0.75"]


@pytest.mark.parametrize("loss", [jnn.cross_entropy, jnn.binary_cross_entropy, jnn.squared_error])
def test_a_softmax_of_one_output_is_refused(loss):
    with pytest.raises(ValueError, match="Sigmoid"):
        jnn.fit(jnn.Sequential(jnn.Dense(1), jnn.Softmax()), (normal(4, 2), [0, 1, 1, 0]), loss)


def test_the_presets_end_in_logits():
    presets = [getattr(jnn.models, name) for name in jnn.recipes.PRESETS if name != "stack"]
    for model in jnn.models.stack((9, 9, 1)), *(preset() for preset in presets):
        assert type(model[-1]) is jnn.Dense


def test_a_subclass_of_softmax_is_kept():
    class LogSoftmax(jnn.Softmax):
        backward = jnn.Layer.backward

        def forward(self, params, x):
            return jax.nn.log_softmax(x / 4), None

    arguments = MLP.grow(LogSoftmax()), random_params(MLP, (4,)), *blobs()
    assert_close(
        jnn.value_and_grad(arguments[0], jnn.cross_entropy)(*arguments[1:]), autodiff(*arguments)
    )


def by_hand(optimizer, params, steps, extras=lambda loss: {}):
    state = optimizer.init(params)
    for _ in range(steps):
        extra = extras(lambda params: autodiff(MLP, params, *blobs())[0])
        updates, state = optimizer.update(
            autodiff(MLP, params, *blobs())[1], state, params, **extra
        )
        params = optax.apply_updates(params, updates)
    return params, state


def test_a_schedule_free_optimizer_returns_its_evaluation_point():
    optimizer, params = optax.contrib.schedule_free_sgd(0.5), random_params(MLP, (4,))
    run = jnn.fit(MLP, blobs(), optimizer=optimizer, epochs=3, params=params, validation=blobs())
    expected = optax.contrib.schedule_free_eval_params(*by_hand(optimizer, params, 3)[::-1])
    assert_close(
        (run.params, run.history["val_loss"][-1]), (expected, autodiff(MLP, expected, *blobs())[0])
    )


@pytest.mark.parametrize(
    ("optimizer", "extras"),
    [
        (optax.contrib.sophia(0.01), lambda loss: {"obj_fn": loss}),
        (optax.contrib.sam(SGD, SGD), lambda loss: {}),
        (
            optax.contrib.sam(SGD, SGD, opaque_mode=True),
            lambda loss: {"grad_fn": lambda p, _: jax.grad(loss)(p)},
        ),
    ],
)
def test_optimizers_that_ask_for_more(optimizer, extras, tmp_path):
    params = random_params(MLP, (4,))
    run = jnn.fit(
        MLP, blobs(), optimizer=optimizer, epochs=2, params=params, checkpoint=tmp_path / "run"
    )
    assert_close(run.params, jax.jit(lambda: by_hand(optimizer, params, 2, extras)[0])())


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        (optax.lookahead(SGD, 2, 0.5), "two sets"),
        (optax.contrib.dpsgd(0.1, 1, 1, 0), "each example"),
    ],
)
def test_optimizers_that_cannot_work_are_refused_at_once(optimizer, reason):
    with pytest.raises(ValueError, match=reason):
        jnn.fit(MLP, blobs(), optimizer=optimizer)


def test_labels_built_from_parameters_that_hold_statistics():
    params = random_params(NOISY, (4,))
    kinds = jax.tree.map(lambda leaf: "matrix" if leaf.ndim == 2 else "vector", params)
    optimizer = optax.multi_transform({"matrix": SGD, "vector": optax.set_to_zero()}, kinds)
    expected = jnn.fit(NOISY, blobs(), optimizer=SGD, params=params, frozen=["*/bias", "*/scale"])
    assert_close(
        jnn.fit(NOISY, blobs(), optimizer=optimizer, params=params).params, expected.params
    )


def test_many_classes_are_evaluated_in_bounded_memory():
    model, params = jnn.Dense(10_000, bias=False), {"weight": np.zeros((1, 10_000), "f4")}
    tracemalloc.start()
    scores = jnn.evaluate(model, params, (np.ones((10_000, 1), "f4"), np.arange(10_000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(scores, {"loss": np.log(10_000), "accuracy": 1e-4})
    assert peak < 300e6  # all the outputs would take 400 MB


@pytest.mark.filterwarnings("error")
def test_one_hot_targets_on_the_device_and_an_empty_batch():
    x, y = blobs()
    params = jnn.fit(MLP, (x, jax.nn.one_hot(y, 3))).params
    jnn.value_and_grad(MLP, jnn.cross_entropy)(params, x, jax.nn.one_hot(y, 3))
    grads = jax.grad(lambda params: MLP.apply(params, x[:0]).sum())(params)
    assert_close(grads, jax.tree.map(np.zeros_like, params))
    assert jnn.per_example_norms(MLP, jnn.cross_entropy)(params, x[:0], y[:0]).shape == (0,)
