"""Containers of the user's own, ties, slices, and values that are no single float array."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jnn
from jnn.backends.cpu import library
from tests.helpers import (
    CNN,
    KEY,
    MLP,
    SHAPE,
    Noise,
    assert_close,
    assert_same,
    autodiff,
    blobs,
    labels,
    normal,
    random_params,
)

LOSS, SGD = jnn.cross_entropy, optax.sgd(0.1)
CONV, HEAD = jnn.Conv(2, 3, padding="same"), (jnn.Flatten(), jnn.Dense(3))
IMAGES = normal(32, *SHAPE), labels(32)


@dataclass(frozen=True)
class Block(jnn.Layer):
    conv: jnn.Layer = CONV
    norm: jnn.Layer = jnn.BatchNorm()

    def forward(self, params, x, training=None):
        z, first = self.forward_child("conv", params, x, training)
        z, second = self.forward_child("norm", params, z, training)
        return x + z, (first, second)

    def backward(self, params, saved, dy):
        dnorm, dz = self.backward_child("norm", params, saved[1], dy)
        dconv, dx = self.backward_child("conv", params, saved[0], dz)
        return dconv | dnorm, dx + dy


@dataclass(frozen=True)
class ForwardOnly(jnn.Layer):
    conv: jnn.Layer = CONV
    norm: jnn.Layer = jnn.BatchNorm()

    def forward(self, params, x, training=None):
        z = self.conv.apply(params["conv"], x)
        return x + self.norm.forward(params["norm"], z, training)[0], None


@dataclass(frozen=True)
class OwnLayout(jnn.Layer):
    """Keeps its child's parameters under no name."""

    inner: jnn.Layer = jnn.Sequential(CONV, jnn.BatchNorm(), names=["conv", "norm"])

    def init(self, key, shape):
        return self.inner.init(key, shape)

    def forward(self, params, x, training=None):
        y, saved = self.inner.forward(params, x, training)
        return x + y, saved

    def backward(self, params, saved, dy):
        dparams, dx = self.inner.backward(params, saved, dy)
        return dparams, dx + dy


class OwnInit(jnn.Residual):
    def __init__(self, features=2):
        conv = jnn.Conv(features, 3, padding="same")
        super().__init__(conv, jnn.BatchNorm(), names=["conv", "norm"])


def around(block):
    return jnn.Sequential(block, *HEAD, names=["block", None, None])


@pytest.mark.parametrize("kind", [Block, ForwardOnly, OwnLayout, OwnInit])
def test_a_users_container_is_as_good_as_jnns(kind, tmp_path, cpu):
    model, twin = (
        around(kind()),
        around(jnn.Residual(CONV, jnn.BatchNorm(), names=["conv", "norm"])),
    )
    run, expected = (
        jnn.fit(m, IMAGES, optimizer=SGD, epochs=2, batch_size=16) for m in (model, twin)
    )
    assert_close(run.params, expected.params)
    arguments, inner = (run.params, *IMAGES), "block/inner" if kind is OwnLayout else "block"
    text = jax.jit(jnn.value_and_grad(model, LOSS)).lower(*arguments).as_text()
    assert library.TARGET in text and "stablehlo.convolution" not in text
    assert_close(
        jnn.trace(model, *arguments)[f"{inner}/conv"], jnn.trace(twin, *arguments)["block/conv"]
    )
    assert_close(*(jnn.per_example_norms(m, LOSS)(*arguments) for m in (model, twin)))
    signs = (jnn.trace(m, *arguments, rule=jnn.rules.SignSymmetry()) for m in (model, twin))
    assert_close(*(record["block"].dinput for record in signs))
    jnn.save(tmp_path / "model.safetensors", model, run.params)
    assert jnn.load(tmp_path / "model.safetensors", [kind]).model == model


def test_statistics_that_nothing_updates_are_refused():
    class Deaf(OwnLayout):
        modal = False

    with pytest.raises(ValueError, match="nothing updates the statistics block/norm/running/mean"):
        jnn.fit(around(Deaf()), IMAGES)


@dataclass(frozen=True)
class Odd(jnn.Layer):
    """Uses its child in ways that hide a part of the gradient from that child's own backward."""

    use: str
    dense: jnn.Layer = jnn.Dense(4)

    def init(self, key, shape):
        return {"dense": self.dense.init(key, shape)}

    def forward(self, params, x):
        own = params["dense"]
        if self.use == "scan":
            return jax.lax.scan(lambda h, _: self.dense.forward(own, h), x, length=2)[0], None
        if self.use == "rows":
            return self.dense.forward(own, x.repeat(2, 0))[0][::2], None
        if self.use == "time first":  # of the batch's length, by chance
            steps = jnp.stack([jnp.sin(t * x) for t in range(6)])
            return self.dense.forward(own, steps)[0].sum(0), None
        if self.use == "computed":
            return self.dense.forward(own | {"weight": jnp.sin(own["weight"])}, x)[0], None
        return self.dense.forward(own, x)[0] @ own["weight"].T, None


class Listed(jnn.Layer):
    def init(self, key, shape):
        return {"weights": [jnp.eye(4), jnp.eye(4)], "nothing": {}}

    def forward(self, params, x):
        return jnp.tanh(x @ params["weights"][0]) @ params["weights"][1], params["nothing"]


@pytest.mark.parametrize(
    "layer",
    [*map(Odd, ["scan", "rows", "time first", "computed", "direct"]), Noise(), Listed()],
    ids=repr,
)
def test_each_examples_gradient_in_unusual_layers(layer, tmp_path):
    model, (x, y), mode = jnn.Sequential(layer, jnn.Dense(3)), blobs(6), jnn.Training(KEY)
    params = jnn.fit(model, (x, y), clip=1.0).params
    each = jax.jit(
        jax.jacfwd(lambda p: -jax.nn.log_softmax(model.forward(p, x, mode)[0])[np.arange(6), y])
    )(params)
    assert_close(jnn.per_example_grads(model, LOSS)(params, x, y, mode), each)
    assert jnn.gradcheck(model, params, x).ok
    assert jnn.trace(model, params, x, y).first_nonfinite() is None
    jnn.save(tmp_path / "model.safetensors", model, params)
    assert_same(jnn.load(tmp_path / "model.safetensors").params, params)


def test_a_rule_that_cannot_reach_a_layer_is_refused():
    with pytest.raises(ValueError, match="odd1/dense: a learning rule cannot reach inside a scan"):
        jnn.fit(jnn.Sequential(Odd("scan")), blobs(), rule=jnn.rules.FeedbackAlignment())


def test_a_child_that_runs_twice_draws_twice():
    @dataclass(frozen=True)
    class Again(jnn.Layer):
        body: jnn.Layer

        def forward(self, params, x, training=None):
            x = self.forward_child("body", params, x, training)[0]
            return self.forward_child("body", params, x, training)[0], None

    layer, x, mode = Again(jnn.Dropout(0.5)), np.ones((100, 100), "f4"), jnn.Training(KEY)
    y, saved = layer.forward({}, x, mode)
    assert (y > 0).mean() == pytest.approx(0.25, abs=0.02)
    assert_same((layer.backward({}, saved, x)[1], layer.forward({}, x, mode)[0]), (y, y))


def test_a_tied_autoencoder_by_arithmetic():
    model = jnn.Sequential(
        jnn.Dense(2), jnn.Residual(jnn.Tanh()), jnn.Tied("dense1", transposed=True)
    )
    params, x = random_params(model, (4,)), normal(5, 4)
    assert list(params) == ["dense1"] and model.summary((4,)).split()[-1] == "10"

    def by_hand(params):
        hidden = x @ params["dense1"]["weight"] + params["dense1"]["bias"]
        return (((hidden + jnp.tanh(hidden)) @ params["dense1"]["weight"].T - x) ** 2).sum() / 10

    expected = jax.value_and_grad(by_hand)(params)
    assert_close(jnn.value_and_grad(model, jnn.squared_error)(params, x, x), expected)
    assert_close(
        jnn.trace(model, params, x, x, jnn.squared_error)["dense1"].dparams, expected[1]["dense1"]
    )
    rule = jnn.rules.FeedbackAlignment()
    assert set(jnn.fit(model, (x, x), jnn.squared_error, rule=rule).feedback) == {"dense1", "tied1"}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jnn.Sequential(jnn.Tied("dense1"), jnn.Dense(2)).init(KEY, (2,)), "tied1: no Seq"),
        (lambda: jnn.Sequential(jnn.LayerNorm(), jnn.Tied("layernorm1", True)), "be transposed"),
        (
            lambda: jnn.Sequential(jnn.Dense(2), jnn.Residual(jnn.Dense(2), jnn.Tied("dense1"))),
            "may mean",
        ),
        (lambda: jnn.Sequential(jnn.Dense(2), jnn.Tied("dense1"))[1:], "which the slice lacks"),
        (
            lambda: jnn.Parallel(jnn.Dense(2), jnn.Dense(3), merge="add").init(KEY, (2,)),
            "cannot add",
        ),
        (
            lambda: jnn.Sequential(jnn.Select("a")).init(KEY, {"b": (2,)}),
            r"no input 'a' among \['b'\]",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_a_slice_takes_the_whole_models_parameters(tmp_path):
    params, (x, y) = random_params(CNN, SHAPE), IMAGES
    record = jnn.trace(CNN, params, x)
    assert record.loss is None and record["conv1"].doutput is None and "conv1" in str(record)
    assert_close(jnn.predict(CNN[:3], params, x), record["maxpool1"].output)
    grads = jax.grad(lambda p: LOSS(CNN[3:].apply(p, CNN[:3].apply(p, x)), y))(params)
    assert_close(grads, autodiff(CNN, params, x, y)[1])
    jnn.save(tmp_path / "model.safetensors", CNN[:3], params)
    assert list(jnn.load(tmp_path / "model.safetensors").params) == ["conv1"]


def test_a_trace_takes_a_cotangent():
    params, x, cotangent = random_params(MLP, (4,)), normal(5, 4), normal(5, 3)
    dparams, dx = jax.vjp(lambda *both: MLP.forward(*both)[0], params, x)[1](cotangent)
    first = jnn.trace(MLP, params, x, cotangent=cotangent)["dense1"]
    assert_close((first.dparams, first.dinput), (dparams["dense1"], dx))


@dataclass(frozen=True)
class Table(jnn.Layer):
    count: int

    def init(self, key, shape):
        return {"table": jax.random.normal(key, (self.count, 2))}

    def forward(self, params, ids):
        return params["table"][ids], None


def test_token_ids_stay_whole_under_bfloat16():
    ids, model = np.arange(1000)[:, None], jnn.Sequential(Table(1000), jnn.Flatten(2))
    data = ids, ids[:, 0] % 2
    run = jnn.fit(model, data, optimizer=optax.adam(0.3), epochs=9, compute_dtype="bfloat16")
    assert jnn.evaluate(model, run.params, data)["accuracy"] == 1
    assert jnn.trace(model, run.params, *data)["table1"].dinput is None
    report = jnn.gradcheck(model, run.params, ids[:4])
    assert report.ok and "table" in [row.leaf for row in report.rows]


def test_bytes_are_numbers_to_the_kernels_and_do_not_wrap():
    pixels = np.random.default_rng(0).integers(256, size=(4, *SHAPE), dtype=np.uint8)
    for model in CNN, jnn.Sequential(jnn.Lambda(lambda x: x - 128), CNN):
        params = random_params(model, SHAPE)
        expected = autodiff(model, params, pixels.astype("f4"), labels(4))
        assert_close(jnn.value_and_grad(model, LOSS)(params, pixels, labels(4)), expected)


@pytest.mark.parametrize("keys", [("ids", "numbers"), (0, 1)])
def test_inputs_outputs_and_targets_may_be_trees(keys, tmp_path):
    both = labels(12, 5), normal(12, 4)
    x, y = (
        both if keys[0] == 0 else dict(zip(keys, both, strict=True)),
        {"class": labels(12), "size": normal(12, 1)},
    )
    model = jnn.Sequential(
        jnn.Parallel(jnn.Sequential(jnn.Select(keys[0]), Table(5)), jnn.Select(keys[1])),
        jnn.Parallel(jnn.Dense(3), jnn.Dense(1), merge=None),
    )
    loss = jnn.Loss(lambda y, t: LOSS.value(y[0], t["class"]) + abs(y[1] - t["size"])[:, 0])
    params = model.init(KEY, jax.tree.map(lambda a: a.shape[1:], x))
    value, grads = jax.value_and_grad(lambda p: loss.value(model.forward(p, x)[0], y).mean())(
        params
    )
    for data in (x, y), [(x, y)]:
        run = jnn.fit(model, data, loss, SGD, params=params, validation=data)
        assert_close(run.params, jax.tree.map(lambda p, g: p - 0.1 * g, params, grads))
    assert_close(jnn.evaluate(model, params, (x, y), loss), {"loss": value})
    assert_close(jax.grad(lambda p: loss(model.apply(p, x), y))(params), grads)
    assert_close(jnn.predict(model, params, x), model.forward(params, x)[0])
    assert_close(
        jax.tree.map(lambda g: g.mean(0), jnn.per_example_grads(model, loss)(params, x, y)), grads
    )
    assert jnn.gradcheck(model, params, x).ok
    assert "parallel1/sequential1/table1" in str(jnn.trace(model, params, x, y, loss))
    jnn.fit(
        model, (x, y), loss, rule=jnn.rules.DirectFeedbackAlignment(), checkpoint=tmp_path / "run"
    )
