"""What the tests share: random values, comparisons, the autodiff oracle and a user's own layer."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jnn
from jnn.core import trees

ROOT = Path(__file__).parent.parent
KEY = jax.random.PRNGKey(0)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def labels(n, classes=3):
    return np.random.default_rng(1).integers(classes, size=n).astype(np.int32)


def random_params(model, shape, dtype=np.float32):
    """No zeros or ones, which hide mistakes; and variances above zero."""
    shapes = trees.flatten(jax.eval_shape(lambda: model.init(KEY, shape)))
    rng, flat = np.random.default_rng(2), {}
    for path, leaf in shapes.items():
        value = rng.normal(size=leaf.shape) / np.sqrt(np.prod(leaf.shape[:-1]))
        flat[path] = (abs(value) + 0.5 if path.endswith("var") else value).astype(dtype)
    return trees.unflatten(flat)


def assert_close(actual, expected, tolerance=1e-4):
    """Leaf by leaf: the same structure and shapes, and values equal to a share of the largest."""

    def compare(a, b):
        assert np.shape(a) == np.shape(b)
        a, b = np.asarray(a).astype(float), np.asarray(b).astype(float)
        scale = max(np.abs(b[np.isfinite(b)]).max(initial=0), 0.1)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)

    if isinstance(expected, list):
        compare(actual, expected)
    else:
        jax.tree.map(compare, actual, expected)


def assert_same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def mean_loss(model, params, x, y, *mode):
    """Cross-entropy of the plain forward, written with no part of jnn's losses or backward."""
    logits = model.forward(params, x, *mode)[0]
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(y, logits.shape[-1])).sum(-1).mean()


autodiff = jax.jit(jax.value_and_grad(mean_loss, 1), static_argnums=0)


def golden(name):
    return json.loads((ROOT / "tests" / "golden" / f"{name}.json").read_text())


def run_onnx(path, **inputs):
    import onnx
    import onnxruntime

    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def python(*arguments, env=(), **options):
    """Start Python as a user would, on the CPU."""
    own = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
        **dict(env),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=own, **pipes | options)


def finished(process):
    out, err = process.communicate(timeout=280)
    assert process.returncode == 0, err
    return out


@dataclass(frozen=True)
class Gain(jnn.Layer):
    """A layer from outside the package: y = g sin(power x)."""

    power: float = 1.0

    def init(self, key, shape):
        return {"gain": 1 + 0.1 * jax.random.normal(key, shape[-1:])}

    def forward(self, params, x):
        return params["gain"] * jnp.sin(self.power * x), x

    def backward(self, params, x, dy):
        dgain = (dy * jnp.sin(self.power * x)).reshape(-1, x.shape[-1]).sum(0)
        return {"gain": dgain}, dy * params["gain"] * self.power * jnp.cos(self.power * x)


class Noise(jnn.Layer):
    """y = x + scale · noise, in training."""

    def init(self, key, shape):
        return {"scale": jnp.ones(shape[-1])}

    def forward(self, params, x, training=None):
        noise = jax.random.normal(training.key, x.shape, x.dtype) if training else 0 * x
        return x + params["scale"] * noise, noise

    def backward(self, params, noise, dy):
        return {"scale": (noise * dy).sum(0)}, dy


class Centred(jnn.Layer):
    """Mixes the rows, and does not say so."""

    def forward(self, params, x):
        return x - x.mean(0), None

    def backward(self, params, saved, dy):
        return {}, dy - dy.mean(0)


contrastive = jnn.Loss(lambda y, _: jax.nn.logsumexp(y @ y.T, 1) - (y * y).sum(1) / 2)

SHAPE = (8, 8, 2)
CNN = jnn.Sequential(jnn.Conv(4, 3), jnn.ReLU(), jnn.MaxPool(2), jnn.Flatten(), jnn.Dense(3))
MLP = jnn.mlp([4, 8, 3], "tanh", output=None)
NOISY = jnn.Sequential(
    jnn.Dense(8, bias=False), jnn.BatchNorm(), jnn.Tanh(), jnn.Dropout(0.3), jnn.Dense(3)
)
EVERYTHING = jnn.Sequential(
    *(jnn.Conv(4, 3, padding="same"), jnn.MaxPool(2), jnn.ReLU(), jnn.BatchNorm()),
    jnn.Residual(jnn.Conv(4, 1), Gain(0.5), jnn.Dense(4)),
    *(jnn.AvgPool(2), jnn.Flatten(), jnn.LayerNorm(), jnn.Dropout(0.2), jnn.Dense(3)),
)


def blobs(n=50):
    x = normal(n, 4)
    return x, x[:, :3].argmax(1).astype(np.int32)
