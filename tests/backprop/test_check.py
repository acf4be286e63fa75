"""The checker, on rules that are wrong on purpose."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnn
from tests.helpers import CNN, EVERYTHING, SHAPE, Centred, Noise, contrastive, normal, random_params

FAULTS = {
    "transposed weight": ("input", lambda p, g, dx, dy: (g, dy @ p["weight"])),
    "factor of 2": ("input", lambda p, g, dx, dy: (g, 2 * dx)),
    "dropped term": ("bias", lambda p, g, dx, dy: (g | {"bias": dy[1:].sum(0)}, dx)),
    "ignored cotangent": (
        "bias",
        lambda p, g, dx, dy: (g | {"bias": jnp.ones_like(dy).sum(0)}, dx),
    ),
    "one per cent": ("weight", lambda p, g, dx, dy: (g | {"weight": 1.01 * g["weight"]}, dx)),
    "not a number": ("input", lambda p, g, dx, dy: (g, dx * jnp.nan)),
    "wrong shape": ("all", lambda p, g, dx, dy: (g | {"bias": dy}, dx)),
    "missing leaf": ("all", lambda p, g, dx, dy: ({"weight": g["weight"]}, dx)),
}


@dataclass(frozen=True)
class Faulty(jnn.Dense):
    fault: str = ""

    def backward(self, params, x, dy):
        return FAULTS[self.fault][1](params, *jnn.Dense.backward(params, x, dy), dy)


@pytest.mark.parametrize("fault", FAULTS)
def test_names_the_layer_and_leaf_at_fault_and_no_other(fault):
    model = jnn.Sequential(jnn.Dense(4), jnn.Residual(Faulty(4, fault=fault)))
    report = jnn.gradcheck(model, random_params(model, (4,)), normal(3, 4))
    assert [(r.layer, r.leaf) for r in report.rows if not r.ok] == [
        ("residual1/faulty1", FAULTS[fault][0])
    ]
    assert not report.ok
    assert str(report).endswith("at fault: residual1/faulty1")


def test_passes_a_float32_model_and_leaves_settings_alone():
    before = dict(jax.config.values)
    report = jnn.gradcheck(EVERYTHING, random_params(EVERYTHING, SHAPE), normal(3, *SHAPE))
    assert report.ok, report
    assert {"residual1/gain1", "whole model"} < {row.layer for row in report.rows}
    assert jax.config.values == before
    assert jnp.ones(1).dtype == np.float32


def test_tells_a_kink_from_a_wrong_rule():
    x = np.array([-1.0, 0, 2])
    assert [row.verdict for row in jnn.gradcheck(jnn.ReLU(), {}, x).rows] == ["kink"]
    assert not jnn.gradcheck(jnn.rules.straight_through(jnn.ReLU()), {}, x).ok
    assert jnn.gradcheck(CNN, random_params(CNN, SHAPE), np.zeros((2, *SHAPE))).ok


def test_differences_catch_a_forward_that_hides_the_wrong_rule():
    wrong = Faulty(4, fault="factor of 2")

    class Circular(jnn.Layer):
        def forward(self, params, x):
            return wrong.apply(params, x), x

        backward = wrong.backward

    report = jnn.gradcheck(Circular(), random_params(wrong, (4,)), normal(3, 4))
    assert [row.verdict[:22] for row in report.rows if not row.ok] == ["wrong: autodiff agrees"]


def test_catches_a_term_that_is_one_at_the_start():
    def forgets_the_scale(params, x, dy):
        layer, ones = jnn.LayerNorm(), params | {"scale": jnp.ones(4)}
        return layer.backward(ones, layer.forward(params, x)[1], dy)

    layer = jnn.rules.WithBackward(jnn.LayerNorm(), forgets_the_scale)
    assert not jnn.gradcheck(layer, {"scale": np.ones(4), "bias": np.zeros(4)}, normal(3, 4)).ok


def test_catches_a_layer_that_mixes_rows_in_either_mode():
    class InTraining(jnn.Layer):
        def forward(self, params, x, training=None):
            return (x - x.mean(0) if training else x), None

    for layer, leaf in (Centred(), "rows"), (InTraining(), "rows (training)"):
        assert [r.leaf for r in jnn.gradcheck(layer, {}, normal(3, 4)).rows if not r.ok] == [leaf]
    assert jnn.gradcheck(Noise(), {"scale": np.ones(4)}, normal(3, 4)).ok
    assert jnn.Sequential(jnn.BatchNorm()).mixes_rows


def test_says_where_autodiff_gave_the_gradient():
    model = jnn.Sequential(jnn.Dense(2), jnn.Lambda(jnp.sin))
    verdicts = {
        r.layer: r.verdict
        for r in jnn.gradcheck(model, random_params(model, (4,)), normal(3, 4)).rows
    }
    assert verdicts == {"dense1": "ok", "lambda1": "ok (autodiff)", "whole model": "ok"}
    assert [r.verdict for r in jnn.gradcheck(contrastive, normal(3, 2), None).rows] == [
        "ok (autodiff)"
    ]


def test_integers_are_numbers_to_a_layer_that_gives_them_a_gradient():
    assert not jnn.gradcheck(jnn.rules.straight_through(jnn.Tanh()), {}, [-1, 0, 2]).ok


def test_a_containers_own_fault_is_charged_to_it():
    class Forgetful(jnn.Residual):
        backward = jnn.Sequential.backward

    model = jnn.Sequential(Forgetful(jnn.Dense(4)))
    assert jnn.gradcheck(model, random_params(model, (4,)), normal(3, 4)).failed == ["forgetful1"]


@pytest.mark.parametrize(("factor", "ok"), [(4, True), (3, False)])
def test_checks_a_users_loss(factor, ok):
    loss = jnn.Loss(lambda y, t: ((y - t) ** 4).sum(1), lambda y, t: factor * (y - t) ** 3)
    assert jnn.gradcheck(loss, normal(3, 2), normal(3, 2, seed=1)).ok == ok
