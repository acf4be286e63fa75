"""One list of layers, crossed with all that each must do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnn
from tests.helpers import KEY, assert_close, assert_same, normal, random_params, run_onnx

SHAPE = (6, 5, 3)
LAYERS = [
    jnn.Dense(4),
    jnn.Conv(4, (3, 2), stride=(2, 1), padding="same"),
    jnn.MaxPool(2),
    jnn.AvgPool(3, 2, "same"),
    jnn.GlobalAvgPool(),
    jnn.Flatten(),
    jnn.Sigmoid(),
    jnn.Tanh(),
    jnn.ReLU(),
    jnn.GELU(),
    jnn.Softmax(),
    jnn.Dropout(0.4),
    jnn.BatchNorm(),
    jnn.LayerNorm(),
    jnn.GroupNorm(3),
    jnn.Standardise((0.5, 0, 1), (2, 1, 0.25)),
    jnn.Sequential(
        jnn.Conv(2, 2), jnn.ReLU(), jnn.MaxPool(2), jnn.Dense(2, bias=False, name="head")
    ),
    jnn.Residual(jnn.Dense(2), jnn.Tanh(), shortcut=jnn.Conv(2, 1)),
    jnn.Parallel(jnn.Dense(3), jnn.Tanh(), merge="multiply"),
    jnn.Lambda(jnp.sin),
    jnn.Sequential(
        jnn.Conv(6, 2, padding="causal", dilation=2, groups=3), jnn.ConvTranspose(2, 3, 2)
    ),
    jnn.Sequential(jnn.RMSNorm(), jnn.SiLU(), jnn.LeakyReLU(), jnn.GELU(approximate=True)),
    jnn.Sequential(jnn.Upsample((2, 1)), jnn.Reshape((4, 15, 3)), jnn.Positions(20), jnn.Last()),
    jnn.Sequential(jnn.Conv(4, (2,)), jnn.AvgPool((2,)), jnn.GlobalAvgPool(1)),
    jnn.Attention(3, causal=True, bias=False),  # the keys' bias has a gradient of only rounding
    jnn.Sequential(jnn.LSTM(2), jnn.GRU(2)),
    jnn.Sequential(jnn.Parallel(jnn.Tanh(), jnn.Dense(2), merge=None), jnn.Select(1)),
    jnn.Sequential(jnn.Dense(3), jnn.Tied("dense1"), jnn.Tied("dense1", transposed=True)),
]
every = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)


def test_no_public_layer_is_missing():
    elsewhere = [jnn.Embedding]  # of ids: in test_torch_layers.py
    public = (getattr(jnn, name) for name in jnn.__all__)
    kinds = {kind for kind in public if isinstance(kind, type) and issubclass(kind, jnn.Layer)}
    assert kinds - {type(x) for layer in LAYERS for _, x in layer.walk(containers=True)} == {
        jnn.Layer,
        *elsewhere,
    }


@every
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-11), ("float32", 1e-5), ("bfloat16", 0.04)]
)
def test_backward_and_apply_match_autodiff_and_keep_the_type(layer, dtype, tolerance):
    dtype = jnp.dtype(dtype)
    modes = [(), (jnn.Training(KEY),)] if layer.modal else [()]
    with jax.enable_x64(dtype == np.float64):
        params, x = random_params(layer, SHAPE, dtype), normal(4, *SHAPE, dtype=dtype)
        dy = normal(*jax.eval_shape(layer.forward, params, x)[0].shape, seed=1, dtype=dtype)

        @jax.jit
        def three_ways(params, x, mode):
            with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
                y, saved = layer.forward(params, x, *mode)
                by_hand = y, layer.backward(params, saved, dy)
                y, back = jax.vjp(lambda *both: layer.apply(*both, *mode), params, x)
            plain, oracle = jax.vjp(lambda *both: layer.forward(*both, *mode)[0], params, x)
            return by_hand, (y, back(dy)), (plain, oracle(dy))

        for mode in modes:
            *ours, expected = three_ways(params, x, mode)
            assert_close(tuple(ours), (expected, expected), tolerance)
            assert {leaf.dtype for leaf in jax.tree.leaves(ours)} == {dtype}


@every
def test_one_example_a_batch_and_vmap_agree(layer):
    params, x = random_params(layer, SHAPE), normal(4, *SHAPE)

    def both(x):
        y, back = jax.vjp(lambda x: layer.apply(params, x), x)
        return y, back(jnp.cos(y))[0], layer.backward(params, layer.forward(params, x)[1], y)[1]

    batch, mapped, one = jax.jit(lambda x: (both(x), jax.vmap(both)(x), both(x[2])))(x)
    assert_close(mapped, batch)
    assert_close(one, jax.tree.map(lambda a: a[2], batch))


@every
def test_apply_has_a_jvp_and_its_backward_has_one(layer, float64):
    params, x, v = random_params(layer, SHAPE, float), *normal(2, *SHAPE, dtype=float)

    def along(t):
        return jnp.sin(layer.apply(params, x + t * v)).sum()

    slope, curve = jax.jit(lambda t: (jax.jvp(along, (t,), (1.0,))[1], jax.hessian(along)(t)))(0.0)
    low, middle, high = map(jax.jit(along), (-1e-4, 0.0, 1e-4))
    assert_close((slope, curve), ((high - low) / 2e-4, (high - 2 * middle + low) / 1e-8), 1e-3)


@pytest.mark.parametrize("layer", [x for x in LAYERS if x.factors], ids=lambda x: x.kind)
def test_factors_multiply_to_autodiffs_gradient(layer):
    params, x = random_params(layer, SHAPE), normal(4, *SHAPE)
    y, back, saved = jax.vjp(lambda params: layer.forward(params, x), params, has_aux=True)
    inputs, cotangents = layer.factors(saved, jnp.cos(y))
    weight = np.einsum("ntc,ntf->cf", inputs, cotangents).reshape(params["weight"].shape)
    assert_close({"weight": weight, "bias": cotangents.sum((0, 1))}, back(jnp.cos(y))[0])


@every
def test_the_checker_passes_it(layer):
    report = jnn.gradcheck(layer, random_params(layer, SHAPE), normal(3, *SHAPE))
    assert report.ok, report


@every
def test_onnx_runtime_gives_the_same(layer, tmp_path):
    params, x = random_params(layer, SHAPE), normal(4, *SHAPE)
    jnn.save(tmp_path / "model.onnx", layer, params, shape=SHAPE)
    expected = jax.jit(layer.forward)(params, x)[0]
    for rows in 1, 4:
        assert_close(run_onnx(tmp_path / "model.onnx", x=x[:rows])["y"], expected[:rows])


@every
@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_saving(layer, dtype, tmp_path):
    params = random_params(layer, SHAPE, jnp.dtype(dtype))
    jnn.save(tmp_path / "model.safetensors", layer, params)
    stored = jnn.load(tmp_path / "model.safetensors")
    assert stored.model == layer
    assert hash(stored.model) == hash(layer)
    assert_same(stored.params, params)
    assert all(leaf.dtype == dtype for leaf in jax.tree.leaves(stored.params))
