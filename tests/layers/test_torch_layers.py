"""Layers against PyTorch's own on the same weights, and the presets that are made of them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jnn
from jnn.backends import gpu
from jnn.core import trees
from tests.helpers import KEY, ROOT, assert_close, labels, normal, random_params

GOLDEN = ROOT / "tests/golden/torch_layers.npz"
SEQUENCE, IMAGE, VOLUME = (5, 4), (4, 5, 4), (3, 3, 3, 2)
CASES = {
    "causal": (jnn.Conv(3, (3,), padding="causal", dilation=2), SEQUENCE),
    "groups": (jnn.Conv(6, 2, 2, ((0, 1), (2, 0)), dilation=(1, 2), groups=2), IMAGE),
    "volume": (jnn.Conv(2, (2, 3, 2), padding=1), VOLUME),
    "transposed": (jnn.ConvTranspose(2, 3, 2, 1), IMAGE),
    "max 1-d": (jnn.MaxPool((3,), 2, 1), SEQUENCE),
    "mean 3-d": (jnn.AvgPool((2, 2, 2), 1, 1), VOLUME),
    "upsample": (jnn.Upsample(2), IMAGE),
    "group norm": (jnn.GroupNorm(2), IMAGE),
    "rms norm": (jnn.RMSNorm(), SEQUENCE),
    "silu": (jnn.SiLU(), SEQUENCE),
    "leaky": (jnn.LeakyReLU(0.1), SEQUENCE),
    "tanh gelu": (jnn.GELU(approximate=True), SEQUENCE),
    "embedding": (jnn.Embedding(3, 2), (5,)),
    "attention": (jnn.Attention(2), SEQUENCE),
    "causal attention": (jnn.Attention(2, causal=True), SEQUENCE),
    "lstm": (jnn.LSTM(3), SEQUENCE),
    "gru": (jnn.GRU(3), SEQUENCE),
}


def arguments(name):
    layer, shape = CASES[name]
    x = labels(10).reshape(2, 5) if name == "embedding" else normal(2, *shape, dtype=float)
    return random_params(layer, shape, float), x


@pytest.mark.parametrize("name", CASES)
def test_against_pytorch(name, float64, monkeypatch):
    monkeypatch.setattr("jnn.layers.attention.SCORE_BYTES", 300 if "causal" in name else 10**6)
    layer = CASES[name][0]

    @jax.jit
    def run(params, x):
        y, saved = layer.forward(params, x)
        return dict(
            zip(
                ("y", "dparams", "dx"), (y, *layer.backward(params, saved, jnp.cos(y))), strict=True
            )
        )

    found = {
        path: a for path, a in trees.flatten({name: run(*arguments(name))}).items() if a is not None
    }
    assert_close(
        found, {k: a for k, a in np.load(GOLDEN).items() if k.startswith(f"{name}/")}, 1e-10
    )


@pytest.mark.parametrize(
    "model",
    [
        jnn.models.gpt(3, 6, layers=1, heads=2, features=4),
        jnn.Sequential(
            jnn.Embedding(3, 4),
            jnn.Conv(4, (2,), 1, "same", groups=2),
            jnn.GroupNorm(2),
            jnn.LSTM(3),
            jnn.GRU(3),
        ),
    ],
)
def test_sequence_models_have_each_examples_gradient(model):
    params, x, y = random_params(model, (5,)), *labels(40).reshape(2, 4, 5)

    def each_loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(model.forward(params, x)[0], y).mean(
            1
        )

    each = jax.device_get(jax.jit(jax.jacfwd(each_loss))(params))
    norms = np.sqrt(sum((g.reshape(4, -1) ** 2).sum(1) for g in jax.tree.leaves(each)))
    assert_close(jnn.per_example_norms(model, jnn.cross_entropy)(params, x, y), norms)
    grads = jnn.value_and_grad(model, jnn.cross_entropy)(params, x, y)[1]
    assert_close(grads, jax.tree.map(lambda g: g.mean(0), each))


def test_a_gpt_learns_to_count_and_refuses_an_unknown_id(tmp_path):
    ids, model = (np.arange(5)[:, None] + np.arange(5)) % 5, jnn.models.gpt(5, 4, 1, 2, 16)
    run = jnn.fit(model, (ids[:, :-1], ids[:, 1:]), optimizer=optax.adam(0.01), epochs=100)
    jnn.save(tmp_path / "gpt.safetensors", model, run.params)
    stored = jnn.load(tmp_path / "gpt.safetensors")
    assert jnn.models.sample(stored.model, stored.params, [3], 6, KEY, 0).tolist() == [
        3,
        4,
        0,
        1,
        2,
        3,
        4,
    ]
    with pytest.raises(ValueError, match="row 1 has the id 5.*from 0 to 4"):
        jnn.predict(model, run.params, [[0, 1], [5, 1]])


@pytest.mark.parametrize("implementation", ["xla", "cudnn"])
def test_the_call_to_a_vendors_attention_and_its_fallback(implementation, monkeypatch):
    monkeypatch.setattr(gpu, "IMPLEMENTATION", implementation)
    layer = jnn.Attention(2, causal=True)
    params, x = random_params(layer, SEQUENCE, "bfloat16"), normal(2, *SEQUENCE, dtype="bfloat16")

    def both(layer):
        y, saved = layer.forward(params, {"values": x, "lengths": jnp.array([5, 3])})
        return y, layer.backward(params, saved, y)[1]

    found = jax.jit(both, static_argnums=0)
    assert_close(found(gpu.with_vendors_attention(layer)), found(layer), 0.05)


def test_a_recurrent_program_does_not_grow_with_the_sequence():
    model = jnn.Sequential(jnn.LSTM(8), jnn.GRU(8), jnn.Last())
    gradient, params = jnn.value_and_grad(model, jnn.cross_entropy), random_params(model, SEQUENCE)
    short, long = (jax.jit(gradient).lower(params, normal(4, n, 4), labels(4)) for n in (900, 3000))
    assert short.as_text().count("\n") == long.as_text().count("\n")


def test_resnet_20_has_the_published_size():
    """He and others give 0.27 million; the two projections and their norms add 2,752."""
    assert jnn.models.resnet(10).summary((32, 32, 3)).split()[-1] == f"{269_722 + 2_752:,}"


@pytest.mark.parametrize("padding", ["causal", ((0, 2), (1, 0))])
def test_uneven_padding_on_the_kernels(padding):
    model = jnn.Sequential(jnn.Conv(16, 3, padding=padding), jnn.MaxPool(3, 2, padding))
    params, x = random_params(model, (9, 9, 16)), normal(2, 9, 9, 16)
    fast, plain = (
        jax.jit(jax.grad(lambda *both, f=f: jnp.sin(f(*both)).sum(), (0, 1)))(params, x)
        for f in (model.apply, lambda *both: model.forward(*both)[0])
    )
    assert_close(fast, plain)
