"""Each quantity against the dense matrices that autodiff gives for the plain forward."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jnn
from jnn import Conv, Dense, Sequential, Tanh, curvature
from jnn.core import trees
from tests.helpers import KEY, Gain, assert_close, labels, normal, random_params

pytestmark = pytest.mark.usefixtures("float64")
MODELS = {
    "mlp": (jnn.mlp([4, 5, 3], "tanh", output=None), (4,)),
    "strided": (
        Sequential(
            Conv(3, 3, 2, 1),
            jnn.ReLU(),
            jnn.MaxPool(2, 1),
            Conv(3, 2, groups=3),
            jnn.BatchNorm(),
            jnn.Flatten(),
        ),
        (5, 5, 2),
    ),
    "tied": (
        Sequential(Dense(3), jnn.Residual(Gain(), jnn.Tied("dense1")), jnn.Tied("dense1", True)),
        (3,),
    ),
    "transformer": (jnn.models.gpt(3, 6, 1, 2, 4), (6,)),
    "lstm": (Sequential(jnn.LSTM(3), jnn.Last()), (4, 2)),
}


def flat(tree):
    return np.asarray(ravel_pytree(trees.select(tree, lambda p: "running" not in p))[0])


def entropy(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def dense(model, params, x, y, loss=entropy):
    """The Jacobian by row, the Gauss-Newton matrix and the Hessian."""
    point, tree = ravel_pytree(trees.select(params, lambda p: "running" not in p))

    def outputs(point):
        return model.forward(trees.merge(params, tree(point)), x)[0]

    @jax.jit
    def matrices(point):
        z, jacobian = outputs(point), jax.jacfwd(outputs)(point).reshape(-1, len(point))
        inner = jax.hessian(loss)(z, y).reshape(z.size, z.size)
        hessian = jax.hessian(lambda point: loss(outputs(point), y))(point)
        return jacobian.reshape(len(x), -1, len(point)), jacobian.T @ inner @ jacobian, hessian

    return jax.device_get(matrices(point))


@pytest.mark.parametrize("name", MODELS)
def test_against_dense_matrices(name, monkeypatch):
    (model, shape), rows = MODELS[name], 4
    monkeypatch.setattr("jnn.curvature.rows.CHUNK_BYTES", 1 if name == "mlp" else 1 << 20)
    params, x, y = random_params(model, shape, float), normal(rows, *shape, dtype=float), labels(4)
    if name == "transformer":
        x, y = labels(48).reshape(2, rows, 6)
    jacobian, ggn, hessian = dense(model, params, x, y)
    arguments = model, params, x, y, jnn.cross_entropy
    assert_close(flat(curvature.ggn_diagonal(*arguments)), ggn.diagonal(), 1e-9)
    assert_close(flat(curvature.ggn_product(*arguments, params)), ggn @ flat(params), 1e-9)
    assert_close(curvature.sharpness(*arguments), np.linalg.eigvalsh(hessian)[-1], 1e-9)
    kernel = np.einsum("nkp,mkp->nm", jacobian, jacobian)
    assert_close(curvature.ntk(model, params, x), kernel, 1e-9)
    if name in ("mlp", "strided"):
        assert_close(curvature.ntk(model, params, x[:1], x[1:]), kernel[:1, 1:], 1e-9)
    found = curvature.kfac(*arguments)
    assert flat(found.solve(params, 0.1)) @ flat(params) > 0
    expected = trees.flatten(curvature.ggn_diagonal(*arguments))
    assert_close(found.diagonal, {path: expected[path] for path in found.diagonal}, 1e-9)


def half_squares(z, y):
    return ((z - y) ** 2).sum() / 2 / len(z)


@pytest.mark.parametrize("case", ["one row", "linear", "pointwise", "transposed"])
def test_kfac_is_exact_where_theory_says(case, monkeypatch):
    monkeypatch.setattr("jnn.curvature.rows.AT_ONCE", 2)
    model, shape, rows = {
        "one row": (Sequential(Dense(4), Tanh(), Dense(3, bias=False)), (2,), 1),
        "linear": (Sequential(Dense(4), Dense(3)), (2,), 6),
        "pointwise": (Sequential(Conv(2, 2, 2), Conv(3, 1)), (4, 4, 2), 3),
        "transposed": (Sequential(Dense(2, bias=False), Tanh(), Dense(2)), (3,), 1),
    }[case]
    params, x = random_params(model, shape, float), normal(rows, *shape, dtype=float)
    if case == "transposed":  # the first use gets no gradient
        stop = jnn.Lambda(lambda a: jnp.ones_like(a).cumsum(-1))
        model = Sequential(model[0], stop, jnn.Tied("dense1", True), Tanh(), model[2])
        params = random_params(model, shape, float)
    y = np.zeros(jax.eval_shape(model.forward, params, x)[0].shape)
    _, ggn, _ = dense(model, params, x, y, half_squares)
    layers = np.concatenate([[name] * len(flat(params[name])) for name in sorted(params)])
    blocks = ggn * (layers[:, None] == layers) + 0.1 * np.eye(len(ggn))
    found = curvature.kfac(model, params, x, y, jnn.squared_error).solve(params, 0.1)
    assert_close(flat(found), np.linalg.solve(blocks, flat(params)), 1e-9)


def test_other_losses_and_the_sampled_diagonal():
    model, x, y = MODELS["mlp"][0], normal(3, 4, dtype=float), normal(3, 3, dtype=float) > 0
    params = random_params(model, (4,), float)
    diagonal = functools.partial(curvature.ggn_diagonal, model, params)
    _, ggn, _ = dense(
        model, params, x, y, lambda z, y: optax.sigmoid_binary_cross_entropy(z, y).sum(1).mean()
    )
    own = jnn.Loss(lambda z, y: (jnp.logaddexp(0, z) - y * z).sum(1))
    for loss in jnn.binary_cross_entropy, own:
        assert_close(flat(diagonal(x, y, loss)), ggn.diagonal(), 1e-9)
    sampled = diagonal(x.repeat(4000, 0), y.repeat(4000, 0), jnn.binary_cross_entropy, key=KEY)
    assert 1e-6 < abs(flat(sampled) - ggn.diagonal()).max() < 0.05 * ggn.max()
    with pytest.raises(ValueError, match="not convex"):
        diagonal(x, y, jnn.Loss(lambda z, y: -(z**2).sum(1)))


def test_padding_and_layers_without_factors():
    model = Sequential(jnn.GRU(3), jnn.LayerNorm())
    params, x, y = random_params(model, (3, 2), float), normal(2, 3, 2, dtype=float), labels(6)
    padded = jnn.pad(x, 5), jnn.pad(y.reshape(2, 3), 5)
    expected = dense(model, params, x, y.reshape(2, 3))[1].diagonal()
    assert_close(flat(curvature.ggn_diagonal(model, params, *padded)), expected, 1e-9)
    with pytest.raises(ValueError, match="padding"):
        curvature.kfac(model, params, *padded)
    with pytest.raises(KeyError, match="layernorm1/scale .*its diagonal: the layer has no factors"):
        curvature.kfac(model, params, x, y.reshape(2, 3))["layernorm1"]


def test_a_swapped_backward_has_no_hessian():
    model = Sequential(Dense(3), jnn.rules.straight_through(Tanh()))
    with pytest.raises(ValueError, match="tanh1: sharpness has no meaning"):
        curvature.sharpness(model, random_params(model, (2,)), normal(2, 2), labels(2))
