"""Padded sequences against the same sequences one at a time, unpadded, under autodiff."""

import jax
import numpy as np
import optax
import pytest

import jnn
from jnn import Conv, Dense, Residual, Sequential
from tests.helpers import KEY, Gain, assert_close, labels, normal, random_params

LENGTHS = [9, 4, 7]
ROWS = [labels(9 + i, 5)[i : i + n] for i, n in enumerate(LENGTHS)]
EMBED = jnn.Embedding(5, 4)
MODELS = {
    "gpt": jnn.models.gpt(5, 12, 1, 2, 4),
    "attention": Sequential(EMBED, Residual(jnn.Attention(2)), jnn.GlobalAvgPool(1), Dense(5)),
    "recurrent": Sequential(EMBED, jnn.Parallel(jnn.LSTM(3), jnn.GRU(2)), jnn.Last(), Dense(5)),
    "windows": Sequential(
        *(EMBED, Residual(Conv(4, (3,), 1, "same", dilation=2)), Conv(6, (2,)), jnn.ReLU()),
        *(jnn.MaxPool((2,)), jnn.Upsample((2,)), jnn.ConvTranspose(3, (3,), 2, 1)),
        *(Conv(5, (3,), 2, "causal"), jnn.GlobalAvgPool(1)),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_padding_changes_no_output_loss_accuracy_or_gradient(name):
    model, per_token = MODELS[name], name == "gpt"
    params, x = random_params(model, (9,)), jnn.pad(ROWS, 12)
    x["values"][1, 4:] = -1
    targets = [(row + 1) % 5 if per_token else row[0] for row in ROWS]
    y = jnn.pad(targets, 12) if per_token else np.array(targets)

    def alone(params):
        logits = jax.numpy.vstack([model.forward(params, row[None])[0][0] for row in ROWS])
        each = optax.softmax_cross_entropy_with_integer_labels(logits, np.hstack(targets))
        return each.mean(), logits

    (loss, logits), grads = jax.jit(jax.value_and_grad(alone, has_aux=True))(params)
    found = jnn.value_and_grad(model, jnn.cross_entropy)(params, x, y, jnn.Training(KEY))
    assert_close(found, (loss, grads))
    accuracy = (logits.argmax(1) == np.hstack(targets)).mean()
    assert_close(jnn.evaluate(model, params, (x, y)), {"loss": loss, "accuracy": accuracy})
    run = jnn.fit(model, (x, y), optimizer=optax.sgd(1.0), params=params)
    assert_close(run.params, jax.tree.map(np.subtract, params, grads))


def test_norms_traces_rules_and_the_checker_take_padded_rows():
    model = Sequential(Dense(4), jnn.Attention(2), jnn.GRU(3), jnn.Last())
    rows, y = [normal(n, 2, seed=n) for n in LENGTHS], labels(3)
    params, x = random_params(model, (9, 2)), jnn.pad(rows)
    norms = jnn.per_example_norms(model, jnn.cross_entropy)
    assert_close(norms(params, x, y)[1:2], norms(params, rows[1][None], y[1:2]))
    traced = jnn.trace(model, params, x, y, rule=jnn.rules.SignSymmetry())["dense1"].doutput
    assert traced[1, :4].all() and not traced[1, 4:].any()
    assert jnn.gradcheck(model, params, x).ok


def test_ignored_tokens_do_not_count():
    logits, y = normal(3, 4, 5), labels(12, 5).reshape(3, 4)
    y[0, :3] = y[2] = -100

    def kept(z):
        return optax.softmax_cross_entropy_with_integer_labels(z[y >= 0], y[y >= 0]).mean()

    found = jax.jit(jax.value_and_grad(lambda z: jnn.cross_entropy(z, y)))(logits)
    assert_close(found, jax.jit(jax.value_and_grad(kept))(logits))
    scores = jnn.evaluate(Sequential(), {}, (logits, y))
    assert_close(scores["accuracy"], (logits.argmax(-1) == y)[y >= 0].mean())
    with pytest.raises(ValueError, match="row 0 has the target -100"):
        jnn.cross_entropy(logits[:, 0], y[:, 0])


def test_a_sum_over_steps_leaves_out_the_padding():
    x = jnn.pad([[[1.0], [2.0]], [[3.0]]])
    assert jnn.squared_error(x, np.full((2, 2), 5.0)) == (16 + 9 + 4) / 4


@pytest.mark.parametrize(
    "layer",
    [
        jnn.BatchNorm(),
        jnn.GroupNorm(1),
        jnn.Flatten(2),
        jnn.MaxPool((3,), 1, "same"),
        Conv(2, (3,), 2, "same"),
        Gain(),
    ],
)
def test_a_layer_that_padding_would_change_is_refused(layer):
    with pytest.raises(ValueError, match=f"{layer.kind}1: padding would change"):
        jnn.fit(Sequential(EMBED, layer), (jnn.pad(ROWS), labels(3)))


def test_bad_lengths_are_refused_by_row():
    with pytest.raises(ValueError, match="row 1 has shape"):
        jnn.pad([[1], []])
    x = jnn.pad(ROWS) | {"lengths": np.array([9, 4, 10])}
    with pytest.raises(ValueError, match="row 2 has the length 10.*1 to 9"):
        jnn.predict(MODELS["gpt"], random_params(MODELS["gpt"], (9,)), x)
    with pytest.raises(ValueError, match="row 0 has 9 steps and 7 targets"):
        jnn.fit(MODELS["gpt"], (jnn.pad(ROWS), jnn.pad(ROWS[::-1])))


def test_an_epochs_loss_is_the_mean_over_its_tokens():
    model, data = Sequential(EMBED, Dense(5)), (jnn.pad(ROWS), jnn.pad(ROWS))
    run = jnn.fit(model, data, optimizer=optax.sgd(0.0), batch_size=1)
    logits = model.forward(jax.device_get(run.params), np.hstack(ROWS))[0]
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, np.hstack(ROWS)).mean()
    assert_close(run.history["loss"][0], expected)


def test_a_stored_sequence_model_predicts_for_an_array(tmp_path):
    model, x = Sequential(EMBED, jnn.Last(), Dense(2)), labels(6).reshape(2, 3)
    jnn.save(tmp_path / "model.safetensors", model, params := random_params(model, (3,)))
    found = jnn.load(tmp_path / "model.safetensors").predict(x)
    assert_close(np.array([row["prediction"] for row in found]), model.forward(params, x)[0])


def test_images_layers_refuse_sequences():
    with pytest.raises(ValueError, match=r"give sizes as \(3,\)"):
        jnn.predict(Sequential(jnn.Upsample(2)), {}, normal(3, 6, 2))
