import jax
import numpy as np
import pytest

import jnn
from tests.helpers import (
    CNN,
    EVERYTHING,
    MLP,
    SHAPE,
    assert_close,
    autodiff,
    labels,
    mean_loss,
    normal,
    random_params,
)


def test_matches_autodiff_under_jit():
    params, x, y = random_params(EVERYTHING, SHAPE), normal(5, *SHAPE), labels(5)
    record = jax.jit(lambda *batch: jnn.trace(EVERYTHING, *batch))(params, x, y)
    grads, items = autodiff(EVERYTHING, params, x, y)[1], EVERYTHING.items()

    @jax.jit
    def expected(x):
        found = {}
        for i, (name, layer) in enumerate(items):
            output, rest = (
                layer.forward(params.get(name, {}), x)[0],
                EVERYTHING.with_layers(items[i + 1 :]),
            )
            found[name] = (
                x,
                output,
                jax.grad(mean_loss, 2)(rest, params, output, y),
                grads.get(name, {}),
            )
            x = output
        return found

    for name, fields in expected(x).items():
        assert_close(tuple(record[name][:4]), fields)
    assert_close(record["residual1/gain1"].dparams, grads["residual1"]["gain1"])
    assert_close(record["residual1/dense1"].doutput, record["residual1"].doutput)
    assert record.first_nonfinite() is None


def test_tells_where_a_nan_starts():
    params, x, y = random_params(MLP, (4,)), normal(5, 4), labels(5)
    broken = jnn.merge(params, {"dense2": {"bias": np.float32([0, np.inf, 0])}})
    assert jnn.trace(MLP, broken, x, y).first_nonfinite() == ("dense2", "forward")
    spoilt = jnn.rules.WithBackward(jnn.Tanh(), lambda params, x, dy: ({}, dy / 0))
    model = jnn.Sequential(jnn.Dense(8), spoilt, jnn.Dense(3))
    assert "first NaN or infinity: tanh1, going backward" in str(jnn.trace(model, params, x, y))


def test_counts_dead_units():
    params = jnn.merge(random_params(CNN, SHAPE), {"conv1": {"bias": np.float32([-99, 0, 0, 0])}})
    record = jnn.trace(CNN, params, normal(5, *SHAPE), labels(5))
    assert str(record).splitlines()[2].endswith("25%")
    with pytest.raises(KeyError, match="there are conv1"):
        record["conv2"]


def test_saliency_is_the_gradient_of_the_logit():
    params, x, y = random_params(CNN, SHAPE), normal(5, *SHAPE), labels(5)
    jacobians = jax.jit(jax.vmap(jax.jacrev(lambda x: CNN.forward(params, x)[0])))(x)
    predicted = jnn.predict(CNN, params, x).argmax(1)
    assert_close(jnn.saliency(CNN, params, x), jacobians[np.arange(5), predicted])
    assert_close(jnn.saliency(CNN.grow(jnn.Softmax()), params, x, y), jacobians[np.arange(5), y])
