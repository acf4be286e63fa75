"""The public API against the numbers of neuralNet.js and cnn.js, in float64."""

import jax
import numpy as np
import optax
import pytest

import jnn
from tests.helpers import golden

pytestmark = pytest.mark.usefixtures("float64")
MLPS = ["mlp_xor_sigmoid", "mlp_4532_sigmoid"]


def matches(actual, expected, tolerance=1e-10):
    actual = np.asarray(actual)
    if isinstance(expected, dict):
        assert list(actual.shape) == expected["shape"]
        matches(actual.ravel()[:: expected["stride"]], expected["sample"])
        matches([actual.sum(), (actual**2).sum()], [expected["sum"], expected["sum_sq"]])
    else:
        assert actual.shape == np.shape(expected)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", MLPS)
def test_mlp_outputs_and_gradients(name):
    data = golden(name)
    model, params = jnn.mlp(data["sizes"]), jnn.load(data["start_snapshot"]).params
    for x, y, sample in zip(data["inputs"], data["targets"], data["per_sample"], strict=True):
        loss, grads = jnn.value_and_grad(model, jnn.squared_error)(params, x, y)
        record = jnn.trace(model, params, x, y, jnn.squared_error)
        matches(model.apply(params, x), sample["output"])
        matches(loss, sample["loss"])
        for i, layer in enumerate(grads):
            matches(record[layer].output[0], sample["weighted_inputs"][i])
            matches(grads[layer]["weight"].T, sample["grad_weights"][i])
            matches(grads[layer]["bias"], sample["grad_bias"][i])


@pytest.mark.parametrize("name", MLPS)
@pytest.mark.parametrize(("variant", "frozen"), [("bias_fixed", []), ("seed", ["*/bias"])])
def test_mlp_training(name, variant, frozen, tmp_path):
    data = golden(name)
    start, rows = jnn.load(data["start_snapshot"]), (data["inputs"], data["targets"])
    for epochs, expected in data[variant].items():
        tolerance = 1e-8 if epochs == "10000" else 1e-10
        run = jnn.fit(
            start.model,
            rows,
            jnn.squared_error,
            optax.sgd(data["learning_rate"]),
            int(epochs),
            data["batch_size"],
            shuffle=False,
            params=start.params,
            frozen=frozen,
        )
        jax.tree.map(
            lambda a, b, t=tolerance: matches(a, b, t),
            run.params,
            jnn.load(expected["snapshot"]).params,
        )
        jnn.save(tmp_path / "snapshot.json", start.model, run.params)
        again = jnn.load(tmp_path / "snapshot.json")
        matches(jnn.predict(again.model, again.params, rows[0]), expected["outputs"], tolerance)


def network(source, ties):
    given = {name: source.get(name) for name in ("kernels", "weight", "bias")}
    for name in given if "init" in source else ():
        start = source["init"][name]
        i = np.arange(np.prod(start["shape"]))
        given[name] = start["scale"] * np.sin(i * i + start["b"]).reshape(start["shape"])
    kernels = np.array(given.pop("kernels"), float)
    layers = jnn.Conv(len(kernels), 3, bias=False), jnn.MaxPool(2, ties=ties), jnn.Flatten()
    dense = {name: np.array(value, float) for name, value in given.items()}
    params = {"conv1": {"weight": kernels.transpose(1, 2, 0)[:, :, None]}, "dense1": dense}
    return jnn.Sequential(*layers, jnn.Dense(10), jnn.Softmax()), params


def kernels_of(tree):
    return np.asarray(tree["conv1"]["weight"])[:, :, 0].transpose(2, 0, 1)


def cases():
    mnist, odd = golden("cnn_mnist_grad"), golden("cnn_odd")
    own = [golden("cnn_ties")["network"], odd["network"], odd["network_29x29"]]
    return [case | {"init": mnist["init"]} for case in mnist["cases"]] + own


def test_the_preset_is_the_reference_network():
    assert jnn.models.cnn().layers == network(cases()[0], "first")[0].layers[:-1]


@pytest.mark.parametrize("ties", ["first", "all"])
@pytest.mark.parametrize("case", cases())
def test_cnn_step(case, ties, tmp_path, cpu):
    model, params = network(case, ties)
    x, y = np.array([case["image"]])[..., None] / 255, np.array([case["label"]])
    expected = case | case["first_tie"] if ties == "first" else case
    jnn.save(tmp_path / "cnn.json", model, params)
    stored = jnn.load(tmp_path / "cnn.json")
    assert stored.model == model
    matches(jnn.predict(model, stored.params, x)[0], case["probabilities"])
    assert jnn.evaluate(model, params, (x, y))["accuracy"] == case["accuracy"]

    loss, fused = jnn.value_and_grad(model, jnn.cross_entropy)(params, x, y)
    record = jnn.trace(model, params, x, y)
    matches(loss, case["loss"])
    for grads in fused, {name: record[name].dparams for name in params}:
        matches(kernels_of(grads), expected["grad_kernels"])
        matches(grads["dense1"]["weight"], case["grad_weight"])
        matches(grads["dense1"]["bias"], case["grad_bias"])
    matches(record["conv1"].output[0], case["conv_output"])
    matches(record["maxpool1"].output[0], case["pool_output"])
    matches(record["dense1"].output[0], case["logits"])
    matches(record["maxpool1"].doutput[0], case["grad_pool_output"])
    if ties == "all" or "grad_conv_output" in case["first_tie"]:
        matches(record["conv1"].doutput[0], expected["grad_conv_output"])
    indices, values = jnn.strongest_features(model, params, x[0])
    assert indices.tolist() == case["top25"]
    matches(values, case["top25_values"])


@pytest.mark.parametrize(("variant", "ties"), [("seed", "all"), ("first_tie", "first")])
def test_cnn_training(variant, ties, cpu):
    data = golden("cnn_mnist_train")
    model, params = network(data, ties)
    x, y = np.array(data["images"])[..., None] / 255, np.array(data["labels"])
    for steps, after in data[variant]["after"].items():
        rows = x[: int(steps)], y[: int(steps)]
        run = jnn.fit(
            model, rows, optimizer=optax.sgd(0.05), batch_size=1, shuffle=False, params=params
        )
        matches(run.step_losses, data[variant]["losses"][: int(steps)])
        matches(kernels_of(run.params), after["kernels"])
        matches(run.params["dense1"]["weight"], after["weight"])
        matches(run.params["dense1"]["bias"], after["bias"])


@pytest.mark.parametrize(
    "case", [golden("cnn_ties")["pool_layer"], *golden("cnn_odd")["pool_layer"]]
)
def test_pool_layer(case):
    pool = jnn.MaxPool(case["pool_size"], ties="all")
    y, back = jax.vjp(lambda x: pool.apply({}, x), np.array(case["input"], float))
    matches(y, case["output"])
    matches(back(np.array(case["grad_output"], float))[0], case["grad_input"])


@pytest.mark.parametrize("case", golden("cnn_odd")["conv_layer"])
def test_conv_layer(case):
    weight = np.array(case["kernels"], float).transpose(1, 2, 0)[:, :, None]
    conv = jnn.Conv(weight.shape[-1], weight.shape[0], bias=False)
    y, saved = conv.forward({"weight": weight}, np.array(case["input"], float)[..., None])
    grads, _ = conv.backward({"weight": weight}, saved, np.array(case["grad_output"], float))
    matches(y, case["output"])
    matches(kernels_of({"conv1": grads}), case["grad_kernels"])
