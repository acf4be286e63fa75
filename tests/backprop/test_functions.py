"""Batch and per-example gradients against autodiff of the plain forward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnn
from tests.helpers import (
    CNN,
    EVERYTHING,
    KEY,
    MLP,
    NOISY,
    SHAPE,
    assert_close,
    autodiff,
    labels,
    mean_loss,
    normal,
    random_params,
)

LOSS = jnn.cross_entropy
DROPPY = jnn.Sequential(jnn.Dense(16), jnn.Dropout(0.5), jnn.Dense(3))


def batch(model, shape, n=7):
    return random_params(model, shape), normal(n, *shape), labels(n)


def each_by_autodiff(model, params, x, y):
    grads = jax.jit(jax.vmap(lambda x, y: autodiff(model, params, x, y)[1]))(x, y)
    return grads, np.sqrt(sum((g.reshape(len(x), -1) ** 2).sum(1) for g in jax.tree.leaves(grads)))


@pytest.mark.parametrize("mode", [(), (jnn.Training(KEY),)])
def test_value_and_grad(mode):
    arguments = batch(EVERYTHING, SHAPE) + mode
    assert_close(jnn.value_and_grad(EVERYTHING, LOSS)(*arguments), autodiff(EVERYTHING, *arguments))


@pytest.mark.parametrize(("model", "shape"), [(EVERYTHING, SHAPE), (MLP, (4,))])
def test_per_example_gradients_norms_and_clipped_mean(model, shape):
    arguments = batch(model, shape)
    grads, norms = each_by_autodiff(model, *arguments)
    assert_close(jnn.per_example_grads(model, LOSS)(*arguments), grads)
    assert_close(jnn.per_example_norms(model, LOSS)(*arguments), norms)
    limit = float(np.median(norms))
    shares = np.minimum(1, limit / norms) / len(norms)
    clipped = jax.tree.map(lambda g: np.tensordot(shares, g, 1), grads)
    assert_close(jnn.value_and_grad(model, LOSS, clip=limit)(*arguments)[1], clipped)


def test_each_example_has_the_mask_that_it_has_in_the_batch():
    arguments = (*batch(DROPPY, (4,), 37), jnn.Training(KEY))
    expected = autodiff(DROPPY, *arguments)
    assert_close(jnn.value_and_grad(DROPPY, LOSS)(*arguments), expected)
    each = jnn.per_example_grads(DROPPY, LOSS)(*arguments)
    assert_close(jax.tree.map(lambda g: g.mean(0), each), expected[1])


def test_a_loss_sees_the_whole_batch():
    model = jnn.Sequential(jnn.Conv(32, 3), jnn.Conv(32, 3), jnn.GlobalAvgPool())
    count = jnn.Loss(lambda y, t: jnp.full(len(y), float(len(y))), lambda y, t: 0 * y)
    params, x = random_params(model, (28, 28, 1)), normal(256, 28, 28, 1)
    assert jnn.value_and_grad(model, count)(params, x, labels(256))[0] == 256


def test_one_example_under_vmap():
    params, x, y = batch(CNN, SHAPE)
    _, grads = jax.vmap(jnn.value_and_grad(CNN, LOSS), (None, 0, 0))(params, x, y)
    assert_close(grads, each_by_autodiff(CNN, params, x, y)[0])


def test_a_gradient_of_a_gradient_through_apply():
    params, x, y = batch(CNN, SHAPE)

    def penalty(loss):
        return jax.jit(jax.grad(lambda p: (jax.grad(lambda x: loss(p, x))(x) ** 2).sum()))(params)

    assert_close(
        penalty(lambda p, x: LOSS(CNN.apply(p, x), y)),
        penalty(lambda p, x: mean_loss(CNN, p, x, y)),
    )


def test_batch_norm_in_training_has_no_per_example_gradient():
    arguments = (*batch(NOISY, (4,)), jnn.Training(KEY))
    for function in jnn.per_example_norms(NOISY, LOSS), jnn.value_and_grad(NOISY, LOSS, clip=1):
        with pytest.raises(ValueError, match="batchnorm1: in training mode.*mix the examples"):
            function(*arguments)


@pytest.mark.parametrize("last", [jnn.Softmax(), jnn.Sequential(jnn.Softmax())])
def test_softmax_is_never_applied_twice(last):
    arguments = batch(MLP, (4,))
    assert_close(jnn.value_and_grad(MLP.grow(last), LOSS)(*arguments), autodiff(MLP, *arguments))


def test_a_plain_function_is_no_loss():
    with pytest.raises(TypeError, match=r"jnn.Loss\(value\)"):
        jnn.value_and_grad(MLP, lambda y, t: jnp.mean(y))
