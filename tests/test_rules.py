import jax
import numpy as np
import optax
import pytest

import jnn
from jnn import rules
from tests.helpers import CNN, KEY, SHAPE, assert_close, assert_same, labels, normal, random_params

LOSS = jnn.cross_entropy
DEEP = jnn.mlp([4, 5, 6, 3], "tanh", output=None)


def test_the_true_weights_as_feedback_give_backprop_exactly(cpu):
    model = jnn.Sequential(jnn.Conv(2, 1), *CNN.layers)
    params, x, y = random_params(model, SHAPE), normal(5, *SHAPE), labels(5)
    aligned = jnn.value_and_grad(model, LOSS, rule=rules.FeedbackAlignment())
    assert_same(
        aligned(params, x, y, feedback=params), jnn.value_and_grad(model, LOSS)(params, x, y)
    )
    with pytest.raises(ValueError, match="needs feedback="):
        aligned(params, x, y)


@pytest.mark.parametrize(
    ("rule", "sent"),
    [
        (rules.FeedbackAlignment(), lambda w, b, dy, error: dy @ b["weight"].T),
        (rules.DirectFeedbackAlignment(), lambda w, b, dy, error: error @ b["projection"]),
        (rules.SignSymmetry(), lambda w, b, dy, error: dy @ np.sign(w).T * abs(w).mean()),
    ],
)
def test_by_arithmetic(rule, sent):
    params, y, feedback = random_params(DEEP, (4,)), labels(5), rule.feedback(KEY, DEEP, (4,))
    inputs = [normal(5, 4)]
    for own in params.values():
        logits = inputs[-1] @ own["weight"] + own["bias"]
        inputs.append(np.tanh(logits))
    dy = error = (jax.nn.softmax(logits) - np.eye(3)[y]) / 5
    _, grads = jnn.value_and_grad(DEEP, LOSS, rule=rule)(params, inputs[0], y, feedback=feedback)
    for name, x in zip(reversed(params), inputs[-2::-1], strict=True):
        assert_close(grads[name], {"weight": x.T @ dy, "bias": dy.sum(0)})
        dy = sent(params[name]["weight"], feedback.get(name), dy, error) * (1 - x * x)


@pytest.mark.parametrize("direct", [False, True])
def test_through_convolutions_by_autodiff_of_the_pieces(direct):
    rule = rules.DirectFeedbackAlignment() if direct else rules.FeedbackAlignment()
    model = jnn.Sequential(jnn.Conv(2, 2), jnn.Conv(3, 2), jnn.GlobalAvgPool())
    params, x, y = random_params(model, SHAPE), normal(5, *SHAPE), labels(5)
    feedback = rule.feedback(KEY, model, SHAPE)
    hidden, to_weights = jax.vjp(lambda own: model[0].forward(own, x)[0], params["conv1"])
    error = (jax.nn.softmax(model.forward(params, x)[0]) - np.eye(3, dtype="f4")[y]) / 5
    if direct:
        sent = (error @ feedback["conv2"]["projection"]).reshape(hidden.shape)
    else:
        (sent,) = jax.vjp(lambda hidden: model[1:].forward(feedback, hidden)[0], hidden)[1](error)
    _, fused = jnn.value_and_grad(model, LOSS, rule=rule)(params, x, y, feedback=feedback)
    plain = jnn.trace(model, params, x, y, rule=rule, feedback=feedback)["conv1"].dparams
    assert_close((fused["conv1"], plain), to_weights(sent) * 2, 1e-5)


@pytest.mark.parametrize("rule", [rules.FeedbackAlignment(), rules.DirectFeedbackAlignment()])
def test_alignment_learns_and_beats_frozen_layers(rule):
    x, y = jnn.datasets.bundled.mnist_split("test")
    model, train, held = (
        jnn.mlp([784, 32, 10], "tanh", None),
        (x[:8000], y[:8000]),
        (x[8000:], y[8000:]),
    )
    run, control = (
        jnn.fit(model, train, LOSS, optax.adam(3e-3), 3, **how)
        for how in ({"rule": rule}, {"frozen": ["dense1"]})
    )
    scores = [jnn.evaluate(model, r.params, held)["accuracy"] for r in (run, control)]
    assert scores[0] > max(0.88, scores[1] + 0.05)
    angles = rules.angles(
        model, LOSS, run.params, x[:500].reshape(500, -1), y[:500], rule, run.feedback
    )
    assert 0 < angles["dense1"] < 70
    assert angles["dense2"] == pytest.approx(0, abs=0.01)


def test_straight_through():
    layer = rules.straight_through(jnn.ReLU())
    y, back = jax.vjp(lambda x: layer.apply({}, x), np.float32([-1, 2]))
    assert (y.tolist(), back(np.float32([3, 4]))[0].tolist()) == ([0, 2], [3, 4])
