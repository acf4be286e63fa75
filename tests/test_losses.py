import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jnn
from tests.helpers import assert_close, labels, normal

LOGITS = normal(5, 3)
CHANCES = np.asarray(jax.nn.softmax(normal(5, 3, seed=1)))
ORACLES = [
    (jnn.cross_entropy, labels(5), optax.softmax_cross_entropy_with_integer_labels),
    (jnn.cross_entropy, CHANCES, optax.softmax_cross_entropy),
    (
        jnn.binary_cross_entropy,
        CHANCES,
        lambda z, t: optax.sigmoid_binary_cross_entropy(z, t).sum(1),
    ),
    (jnn.squared_error, CHANCES, lambda y, t: optax.l2_loss(y, t).sum(1)),
    (jnn.squared_error, labels(5), lambda y, t: optax.l2_loss(y, np.eye(3)[t]).sum(1)),
]


@pytest.mark.parametrize(("loss", "targets", "oracle"), ORACLES)
def test_against_optax(loss, targets, oracle):
    expected = jax.value_and_grad(lambda z: 3 * oracle(z, targets).mean())(LOGITS)
    assert_close(jax.value_and_grad(lambda z: 3 * loss(z, targets))(LOGITS), expected)
    assert_close(jax.vmap(loss)(LOGITS, targets), oracle(LOGITS, targets))
    assert jnn.gradcheck(loss, LOGITS, targets).ok


@pytest.mark.parametrize(
    ("loss", "outputs", "targets", "value", "gradient"),
    [
        (jnn.cross_entropy, [1000, 0, -1000], 1, 1000, [1, -1, 0]),
        (jnn.cross_entropy, [0, -np.inf], [1, 0], 0, [0, 0]),
        (jnn.binary_cross_entropy, [0], [1], np.log(2), [-0.5]),
        (jnn.binary_cross_entropy, [-100], [1], 100, [-1]),
        (jnn.binary_cross_entropy, [np.inf], [1], 0, [0]),
        (jnn.squared_error, [[1], [2], [3]], [1, 2, 3], 0, [[0], [0], [0]]),
    ],
)
def test_extremes(loss, outputs, targets, value, gradient):
    found = jax.value_and_grad(loss)(jnp.array(outputs, float), targets)
    assert_close(found, (value, np.array(gradient)), 1e-6)


@pytest.mark.parametrize("label", [3, -1, 1.5])
def test_a_label_that_is_no_class_is_refused_or_nan(label):
    targets = np.array([0, 1, label, 0, 0])
    with pytest.raises(ValueError, match="row 2"):
        jnn.cross_entropy(LOGITS, targets)
    assert np.isnan(jax.jit(jnn.cross_entropy)(LOGITS, targets))


@pytest.mark.parametrize("shape", [(3,), (5, 2), (1, 3), ()])
def test_targets_are_never_broadcast(shape):
    with pytest.raises(ValueError, match="do not fit"):
        jnn.squared_error(LOGITS, np.zeros(shape))


def test_integer_labels_under_jit_and_scan():
    def step(total, row):
        return total + jax.grad(jnn.cross_entropy)(*row), None

    with jax.checking_leaks():
        total, _ = jax.jit(lambda *rows: jax.lax.scan(step, jnp.zeros(3), rows))(LOGITS, labels(5))
    assert_close(total, (jax.nn.softmax(LOGITS) - np.eye(3)[labels(5)]).sum(0))
