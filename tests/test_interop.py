"""Against lax, against PyTorch's own outputs, and against ONNX Runtime."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax import lax

import jnn
from jnn import Conv, Dense, Sequential
from jnn.cli import main
from tests.helpers import CNN, ROOT, SHAPE, assert_close, normal, random_params, run_onnx

GOLDEN = np.load(ROOT / "tests/golden/torch_models.npz")
MODELS = {
    "images": Sequential(
        *(Conv(4, 3, groups=2), jnn.BatchNorm(), jnn.ReLU(), jnn.Flatten(), jnn.BatchNorm()),
        *(Dense(8), Dense(8), jnn.Tanh(), jnn.Reshape((2, 2, 2)), jnn.GroupNorm(2)),
        *(Conv(2, 1), jnn.ConvTranspose(3, 2)),
    ),
    "text": Sequential(
        *(jnn.Embedding(5, 4), jnn.Positions(3), jnn.Attention(2), jnn.LSTM(4), jnn.LSTM(4)),
        *(jnn.GRU(4), jnn.LayerNorm(), jnn.Tied("embedding1", transposed=True)),
    ),
}


@pytest.mark.parametrize(
    ("shapes", "settings", "on_kernels"),
    [
        (
            ((2, 7, 6, 4), (3, 3, 2, 6)),
            ((2, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 2),
            True,
        ),
        (((2, 3, 9), (5, 3, 2)), ((1,), [(2, 0)], None, (2,)), True),
        (
            ((3, 5, 2, 4), (2, 4, 3, 2)),
            ((1, 1), "SAME_LOWER", None, None, ("CHNW", "WOIH", "HCWN")),
            True,
        ),
        (((2, 3, 9), (5, 3, 2)), ((1,), [(1, 1)], (2,)), False),
        (((2, 3, 9), (5, 3, 2)), ((1,), [(-1, 1)]), False),
    ],
)
def test_the_convolution_is_laxs(shapes, settings, on_kernels, cpu):
    def both(convolve):
        def total(*arrays):
            return jnp.sin(y := convolve(*arrays, *settings)).sum(), y

        return jax.jit(jax.grad(total, (0, 1), has_aux=True))

    arrays, ours = [normal(*shape) for shape in shapes], both(jnn.conv_general_dilated)
    assert_close(ours(*arrays), both(lax.conv_general_dilated)(*arrays))
    assert ("jnn_kernel" in ours.lower(*arrays).as_text()) == on_kernels


def state_of(name):
    return {key.partition("/")[2]: a for key, a in GOLDEN.items() if key.startswith(f"{name}/")}


@pytest.mark.parametrize("name", MODELS)
def test_pytorchs_weights_give_its_outputs(name, tmp_path):
    model, x = MODELS[name], GOLDEN[f"{name} x"]
    params = jnn.from_torch(model, state_of(name), x.shape[1:])
    assert_close(jnn.predict(model, params, x), GOLDEN[f"{name} y"])
    safetensors.numpy.save_file(state_of(name), path := tmp_path / "sorted.safetensors")
    order = ["embed", "attention", "lstm", "gru"] if name == "text" else None
    assert_close(jnn.from_torch(model, path, x.shape[1:], order), params, 0)


def test_an_order_that_a_file_has_lost_is_not_guessed():
    state = {f"{name}.weight": normal(2, 2, seed=len(name)) for name in ("head", "trunk")}
    model = Sequential(Dense(2, False), Dense(2, False))
    with pytest.raises(ValueError, match="whether head or trunk comes first"):
        jnn.from_torch(model, state, (2,))
    params = jnn.from_torch(model, state, (2,), ["trunk", "head"])
    assert_close(params["dense1"]["weight"], state["trunk.weight"].T)


def test_names_settle_what_the_order_of_definition_would_mistake():
    names = "head", "emb", "a.k_proj", "a.v_proj", "a.q_proj", "a.out_proj"
    state = {f"{name}.weight": normal(4, 4, seed=i) for i, name in enumerate(names)}
    model = Sequential(jnn.Embedding(4, 4), Dense(4, False), jnn.Attention(2, bias=False))
    params = jnn.from_torch(model, state, (3,))
    assert_close(params["embedding1"]["weight"], state["emb.weight"])
    assert_close(params["attention1"]["query"]["weight"], state["a.q_proj.weight"].T)
    for names in ("fc2", "fc1"), ("up1", "up2"):
        state = {f"{name}.weight": normal(2, 2, seed=i) for i, name in enumerate(names)}
        with pytest.raises(ValueError, match="comes first"):
            jnn.from_torch(Sequential(Dense(2, False), Dense(2, False)), state, (2,))


def test_only_what_pytorch_has_with_its_channels_first_is_reordered():
    state = {
        "z.weight": normal(2, 1, 1),
        "b.weight": normal(2, 2),
        "a.weight": np.arange(6.0)[None],
    }
    head = jnn.Flatten(2), Dense(1, False, name="head")
    conv = Conv(2, (1,), bias=False)
    params = jnn.from_torch(Sequential(conv, Dense(2, False), *head), state, (3, 1))
    assert params["head"]["weight"].ravel().tolist() == [0, 1, 2, 3, 4, 5]
    state = {"z.weight": normal(2, 1, 1, 1), "a.weight": state["a.weight"]}
    params = jnn.from_torch(Sequential(Conv(2, 1, bias=False), *head), state, (4, 3, 1))
    assert params["head"]["weight"].ravel().tolist() == [0, 3, 1, 4, 2, 5]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"extra.weight": np.ones(7)}, r"no place for extra.weight of shape \(7,\)"),
        ({"5.bias": None}, "dense1 needs 5.bias"),
        ({"1.running_var": None}, "needs 1.running_var"),
        ({"5.weight": None}, "dense1: no tensor fits.*5 has no weight"),
        ({"5.weight": np.ones((8, 25))}, r"dense1: .*5.weight of shape \(8, 25\)"),
        ({"0.bias": np.ones(5)}, r"conv1 needs a bias of \(4,\), not 0.bias"),
    ],
)
def test_a_misfit_is_named(change, words):
    state = {key: a for key, a in (state_of("images") | change).items() if a is not None}
    with pytest.raises(ValueError, match=words):
        jnn.from_torch(MODELS["images"], state, (4, 5, 2))


def test_onnx_of_padded_ids(tmp_path):
    model = Sequential(
        *MODELS["text"].layers[:-1],
        Conv(2, (2,), 2, 1),
        jnn.Parallel(jnn.Last(), jnn.GlobalAvgPool(1)),
    )
    params, x = random_params(model, (3,)), jnn.pad([[1, 2, 4], [3]])
    jnn.save(path := tmp_path / "text.onnx", model, params, shape={"values": (3,), "lengths": ()})
    inputs = {f"x/{name}": a.astype("i8") for name, a in x.items()}
    assert_close(run_onnx(path, **inputs)["y"], jnn.predict(model, params, x))


def test_export_and_names_of_other_formats(tmp_path, capsys):
    params, x = random_params(CNN, SHAPE), normal(3, *SHAPE)
    jnn.save(saved := tmp_path / "model.safetensors", CNN, params)
    assert main(["export", str(saved)]) == 1 and "pass --shape" in capsys.readouterr().err
    assert main(["export", str(saved), "--shape", "8,8,2", "--json"]) == 0
    assert_close(
        run_onnx(json.loads(capsys.readouterr().out)["out"], x=x)["y"], CNN.forward(params, x)[0]
    )
    assert main(["export", str(saved), "--shape", "8,8,2"]) == 1
    with pytest.raises(ValueError, match="cannot write .pt"):
        jnn.save(tmp_path / "model.PT", CNN, params)
    with pytest.raises(ValueError, match="lambda1: jnn cannot write JAX's sort"):
        jnn.save(tmp_path / "sort.onnx", Sequential(jnn.Lambda(lax.sort)), {}, shape=(3,))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.safetensors"]
