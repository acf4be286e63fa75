import contextlib
import errno
import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jnn
from jnn.files import write_csv
from jnn.storage import tensors
from tests.helpers import (
    CNN,
    EVERYTHING,
    MLP,
    ROOT,
    SHAPE,
    assert_close,
    assert_same,
    finished,
    golden,
    normal,
    python,
    random_params,
)

V1 = ROOT / "tests/storage/v1-model.safetensors"


def test_a_version_1_file_opens(tmp_path):
    """It holds logits = [z, -z] for z = (size - 20) / 10 + 3 [colour is red]."""
    (tmp_path / "new.csv").write_text("colour,size\nred,10\nblue,0\n")
    sure = pytest.approx(1 / (1 + np.exp(-4)))
    assert jnn.load(V1).predict(tmp_path / "new.csv") == [
        {"prediction": "cat", "confidence": sure},
        {"prediction": "dog", "confidence": sure},
    ]


def test_a_users_layer_comes_back_and_an_unknown_one_is_named(tmp_path):
    path, params = tmp_path / "model.safetensors", random_params(EVERYTHING, SHAPE)
    jnn.save(path, EVERYTHING, params)
    assert jnn.load(path).model == EVERYTHING
    for name in "Unknown", "os.system":
        model = {"type": name, "name": None, "settings": {}}
        tensors.write(path, "model", {"model": model, "preprocessing": None}, {})
        with pytest.raises(ValueError, match=f"'{name}', which is not defined"):
            jnn.load(path)


@given(st.integers(0, V1.stat().st_size - 1), st.integers(0, 255), st.booleans())
def test_any_damage_is_refused_or_harmless(tmp_path_factory, place, byte, cut):
    content, path = bytearray(V1.read_bytes()), tmp_path_factory.getbasetemp() / "damaged"
    content[place] = byte
    path.write_bytes(content[:place] if cut else content)
    try:
        stored = jnn.load(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        assert_same(stored.params, jnn.load(V1).params)
        assert (stored.model, stored.preprocessing) == (
            jnn.load(V1).model,
            jnn.load(V1).preprocessing,
        )


def test_a_later_version_asks_for_an_upgrade(tmp_path):
    tensors.write(tmp_path / "later", "model", {"version": 99}, {})
    with pytest.raises(ValueError, match="version 99.*Upgrade"):
        jnn.load(tmp_path / "later")


def test_a_full_disk_or_bad_parameters_lose_nothing(tmp_path, monkeypatch):
    path, params = tmp_path / "model.safetensors", random_params(MLP, (4,))
    jnn.save(path, MLP, params)
    for wrong, message in (
        ([np.nan] * 3, "dense2/bias holds NaN"),
        ([0.0], "dense2/bias.*need shape"),
    ):
        with pytest.raises(ValueError, match=message):
            jnn.save(path, MLP, jnn.merge(params, {"dense2": {"bias": wrong}}))

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left.*model.safetensors"):
        jnn.save(path, jnn.ReLU(), {})
    assert list(tmp_path.iterdir()) == [path]
    assert_same(jnn.load(path).params, params)


def test_a_transposed_array_is_saved_by_its_values(tmp_path):
    params = {"weight": normal(3, 4).T}
    jnn.save(tmp_path / "model.safetensors", jnn.Dense(3, bias=False), params)
    assert_same(jnn.load(tmp_path / "model.safetensors").params, params)


def snapshot(**node):
    found = golden("mlp_xor_sigmoid")["start_snapshot"]
    found["layers"][1]["nodes"][2] |= node
    return found


def test_snapshots_keep_zeros_and_activations(tmp_path):
    assert jnn.load(snapshot(bias=0)).params["dense1"]["bias"][2] == 0
    jnn.save(tmp_path / "mlp.JSON", MLP, params := random_params(MLP, (4,)))
    written = json.loads((tmp_path / "mlp.JSON").read_text())
    written["layers"][1]["activation"] = "TanH"
    assert jnn.load(written).model == MLP
    assert_close(jnn.load(written).params, params, 0)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"weights": [0.5] * 784}, r"layers\[1\].nodes\[2\] has 784 weights.* has 2 nodes"),
        (
            {"weights": [0.5, None]},
            r"layers\[1\].nodes\[2\].weights\[1\] must be a finite number, got null",
        ),
        ({"bias": "1"}, r"nodes\[2\].bias"),
    ],
)
def test_broken_snapshots_are_named(node, message):
    with pytest.raises(ValueError, match=message):
        jnn.load(snapshot(**node))


@pytest.mark.parametrize(
    ("model", "shape", "name"),
    [
        (CNN, SHAPE, "conv1"),
        (MLP.grow(jnn.LeakyReLU(0.5)), (4,), "leakyrelu1"),
        (MLP.grow(jnn.LayerNorm()), (4,), "layernorm1"),
    ],
)
def test_what_json_cannot_hold_is_refused(model, shape, name, tmp_path):
    with pytest.raises(ValueError, match=f"{name}: .*Save as .safetensors"):
        jnn.save(tmp_path / "model.json", model, random_params(model, shape))
    assert not list(tmp_path.iterdir())


CNN_JSON = [
    {"type": "ConvolutionLayer", "kernelNum": 1, "kernelSize": 1, "kernels": [[[2]]]},
    {"type": "MaxPoolingLayer", "kernelSize": 2},
    {"type": "SoftMaxLayer", "weight": [[1, 0]], "bias": [0, 0]},
]
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


@given(
    st.sampled_from([CNN_JSON, snapshot()]),
    st.lists(st.integers(0, 9), max_size=6),
    ANYTHING,
    st.none() | st.integers(0, 200),
)
def test_any_changed_json_is_refused_or_valid(tmp_path_factory, original, route, value, length):
    def put(tree, route):
        if not route or not isinstance(tree, dict | list) or not tree:
            return value
        key = list(tree if isinstance(tree, dict) else range(len(tree)))[route[0] % len(tree)]
        tree = tree.copy()
        tree[key] = put(tree[key], route[1:])
        return tree

    path, stored = tmp_path_factory.getbasetemp() / "changed.json", None
    path.write_text(json.dumps(put(original, route))[:length])
    with contextlib.suppress(ValueError):
        stored = jnn.load(path)
    assert stored is None or jnn.host.finite(stored.params)


def test_text_never_becomes_a_formula(tmp_path):
    write_csv(tmp_path / "out.csv", ["=A1", "b"], [["@cmd", -1.5], ["-x", "plain"]])
    assert (tmp_path / "out.csv").read_text().split() == ["'=A1,b", "'@cmd,-1.5", "'-x,plain"]


def test_a_swapped_backward_is_restored_or_else_refuses_to_train(tmp_path):
    code = """if True:
        import sys, numpy as np, jnn
        def surrogate(params, x, dy):
            return {}, 7 * dy
        swapped = jnn.rules.WithBackward(jnn.ReLU(), surrogate)
        model = jnn.Sequential(jnn.rules.straight_through(jnn.Tanh()), swapped)
        jnn.save(sys.argv[1], model, {})"""
    finished(python("-c", code, path := tmp_path / "model.safetensors"))
    x, lost = np.float32([[-1, 0]]), jnn.load(path).model
    assert jnn.predict(lost, {}, x).tolist() == [[0, 0]]
    with pytest.raises(ValueError, match="function 'surrogate', which is not defined"):
        jnn.value_and_grad(lost, jnn.squared_error)({}, x, x)

    def surrogate(params, x, dy):
        return {}, 7 * dy

    surrogate.__qualname__ = "surrogate"
    jnn.save(path, lost, {})  # saving again loses nothing
    found = jnn.load(path, [surrogate]).model
    assert jnn.trace(found, {}, x, cotangent=[[1, 2]])["tanh1"].dinput.tolist() == [[7, 14]]


def test_closures_are_told_apart_and_no_librarys_function_is_called(tmp_path):
    path, layers = (
        tmp_path / "model.safetensors",
        [jnn.Lambda(lambda x, k=k: k * x) for k in (2, 3)],
    )
    jnn.save(path, layers[0], {})
    assert jnn.load(path).model.apply({}, [1.0]) == 2
    for module, name in ("os", "abort"), ("shutil", "rmtree"), ("builtins", "eval"):
        settings = {"function": {"function": name, "module": module}}
        model = {"type": "jnn.Lambda", "name": None, "settings": settings}
        tensors.write(path, "model", {"model": model, "preprocessing": None}, {})
        with pytest.raises(ValueError, match=f"'{name}', which is not defined"):
            jnn.load(path)
