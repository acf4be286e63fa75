"""Containers, names, modes and the messages for mistakes."""

import jax
import numpy as np
import pytest

import jnn
from tests.helpers import CNN, KEY, MLP, SHAPE, assert_close, assert_same, normal, random_params


def test_names_and_shapes():
    params = jax.eval_shape(lambda: jnn.models.convnet().init(KEY, (28, 28, 1)))
    assert {name: own["weight"].shape for name, own in params.items()} == {
        "conv1": (3, 3, 1, 32),
        "conv2": (3, 3, 32, 64),
        "dense1": (1600, 10),
    }
    assert jnn.models.convnet().summary((28, 28, 1)).split()[-1] == "34,826"
    assert str(jnn.mlp([2, 3, 1])).splitlines()[2].split()[-2:] == ["(3,)", "9"]


def test_growing_keeps_trained_weights():
    params = random_params(MLP, (4,))
    grown = MLP.grow(jnn.Dense(8), jnn.Tanh(), before="dense2").grow(jnn.Dense(2))
    assert grown.names == ("dense1", "tanh1", "dense3", "tanh2", "dense2", "dense4")
    more = grown.init(KEY, given=params)
    assert_same({name: more[name] for name in params}, params)
    assert grown.apply(more, normal(5, 4)).shape == (5, 2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: CNN.init(KEY, (8, 8)), r"conv1: expected images.*x\[..., None\]"),
        (lambda: CNN.init(KEY, (3, 3, 1)), "maxpool1: a 2x2 window does not fit a 1x1 image"),
        (
            lambda: CNN.apply(random_params(CNN, SHAPE), normal(2, 8, 8, 3)),
            "conv1: expected 2 chan",
        ),
        (lambda: CNN.apply(random_params(CNN, SHAPE), normal(2, 12, 8, 2)), "dense1: expected 36"),
        (
            lambda: jnn.Sequential(jnn.Residual(jnn.Dense(2))).init(KEY, (3,)),
            "residual1: the layers",
        ),
        (lambda: jnn.Sequential(jnn.Flatten()).init(KEY, (3, 3)), r"flatten1.*Flatten\(2\)"),
        (lambda: MLP.init(KEY, given={"dense1": {"bias": np.zeros(3)}}), r"dense1/bias.*\(8,\)"),
        (lambda: jnn.Sequential(jnn.ReLU(name="a"), jnn.ReLU(name="a")), "cannot name a layer 'a'"),
        (lambda: jnn.Sequential(jnn.ReLU), "one by one"),
        (lambda: jnn.Dense(0), "at least 1"),
        (lambda: jnn.Conv(4, 3, padding="full"), "valid"),
        (lambda: jnn.Dropout(1), "below 1"),
        (lambda: jnn.mlp([2, 3], "mish"), "unknown activation"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


def test_dropout_masks():
    layer, x = jnn.Dropout(0.25), np.ones((200, 500), np.float32)
    first, second = (
        np.asarray(layer.apply({}, x, jnn.Training(jax.random.key(i)))) for i in (0, 1)
    )
    assert_close(np.unique(first), [0, 4 / 3])
    assert first.mean() == pytest.approx(1, abs=0.01)
    for a, b in (first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1]):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.015
    assert_same(layer.apply({}, x), x)


def test_norms_and_gelu_match_jax():
    x = 3 * normal(6, 5, 4) + 1
    batch, layer = jnn.BatchNorm(momentum=0.75), jnn.LayerNorm()
    params = batch.init(KEY, (5, 4))
    y, saved = batch.forward(params, x, jnn.Training(KEY))
    assert_close(y, jax.nn.standardize(x, (0, 1)))
    running = {"mean": 0.25 * x.mean((0, 1)), "var": 0.75 + 0.25 * x.var((0, 1))}
    assert_close(batch.running(params, saved), {"running": running})
    assert_close(batch.apply(params, x[0, 0]), x[0, 0])
    assert_close(layer.apply(layer.init(KEY, (4,)), x), jax.nn.standardize(x))
    assert_close(jnn.GELU().apply({}, x), jax.nn.gelu(x, approximate=False))
