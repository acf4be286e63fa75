"""Whole models on the kernels, under JAX's transformations, against the plain forward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jnn
from jnn.backends import seam
from jnn.backends.cpu import library, machine, plan
from jnn.backends.fusion import accelerated
from tests.helpers import (
    KEY,
    assert_close,
    assert_same,
    autodiff,
    labels,
    mean_loss,
    normal,
    random_params,
)

pytestmark = pytest.mark.usefixtures("cpu")

SHAPE = (12, 12, 3)
MODEL = jnn.Sequential(
    *(jnn.Conv(16, 3, padding="same"), jnn.ReLU()),
    *(jnn.Residual(jnn.Conv(16, 3, padding="same")), jnn.ReLU(), jnn.MaxPool(2)),
    jnn.Residual(jnn.Conv(16, 1, bias=False), jnn.BatchNorm()),
    *(jnn.ReLU(), jnn.AvgPool(2), jnn.Flatten(), jnn.Dense(40), jnn.ReLU(), jnn.Dense(3)),
)
PARAMS, X, Y = random_params(MODEL, SHAPE), normal(8, *SHAPE), labels(8)


def gradient(function):
    return jax.grad(lambda params, x: (function(params, x) ** 2).sum())


def sharded(function, kind):
    mesh = jax.make_mesh((2,), ("rows",), (kind,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        return jax.jit(function)(PARAMS, jax.device_put(X, NamedSharding(mesh, P("rows"))))


def by_shard(function):
    def part(params, x):
        return jax.lax.psum(
            gradient(function)(jax.lax.pcast(params, "rows", to="varying"), x), "rows"
        )

    return jax.shard_map(part, in_specs=(P(), P("rows")), out_specs=P())


USES = {
    "vmap over examples": lambda f: jax.jit(jax.vmap(gradient(f), (None, 0)))(PARAMS, X[:, None]),
    "vmap over weights": lambda f: jax.jit(jax.vmap(gradient(f), (0, None)))(
        jax.tree.map(lambda leaf: np.stack([leaf, 2 * leaf]), PARAMS), X
    ),
    "grad of grad": lambda f: jax.jit(
        jax.grad(lambda params: (gradient(f)(params, X)["conv1"]["weight"] ** 2).sum())
    )(PARAMS),
    "jvp of grad": lambda f: jax.jit(
        lambda params: jax.jvp(lambda params: gradient(f)(params, X), (params,), (params,))
    )(PARAMS),
    "automatic sharding": lambda f: sharded(gradient(f), AxisType.Auto),
    "jvp": lambda f: jax.jit(lambda *point: jax.jvp(f, point, point))(PARAMS, X),
    "jacfwd": lambda f: jax.jit(jax.jacfwd(lambda shift: f(PARAMS, X + shift)))(
        np.float32([0, 1, 2])
    ),
    "grad of vmap": lambda f: jax.jit(gradient(jax.vmap(f, (None, 0))))(PARAMS, X[:, None]),
    "grad of jvp": lambda f: jax.jit(gradient(lambda *p: jax.jvp(f, p, p)[1]))(PARAMS, X),
    "checkpoint": lambda f: jax.jit(gradient(jax.checkpoint(f)))(PARAMS, X),
    "shard_map, with shared weights": lambda f: sharded(
        jax.shard_map(gradient(f), in_specs=(P(), P("rows")), out_specs=P()), AxisType.Auto
    ),
    "shard_map": lambda f: sharded(by_shard(f), AxisType.Auto),
}


@pytest.mark.parametrize("use", USES)
def test_transformations(use):
    assert_close(USES[use](MODEL.apply), USES[use](lambda *both: MODEL.forward(*both)[0]))


@pytest.mark.parametrize("shape", [(), (1,), (10, 16), (10, 1), (8, 1, 1, 16)])
@pytest.mark.parametrize("layer", [jnn.Dense(16), jnn.Conv(16, 3), jnn.BatchNorm()])
def test_a_bias_that_broadcasts(layer, shape):
    x = normal(8, 12, 12 if isinstance(layer, jnn.Conv) else 10, 16)
    params = random_params(layer, x.shape[1:]) | {"bias": normal(*shape)}
    assert_close(layer.apply(params, x), layer.forward(params, x)[0])


def test_explicit_sharding_where_autodiff_itself_fails():
    expected = jax.jit(gradient(lambda *both: MODEL.forward(*both)[0]))(PARAMS, X)
    assert_close(sharded(gradient(MODEL.apply), AxisType.Explicit), expected)


def test_a_cotangent_that_broadcasts():
    class Mean(jnn.GlobalAvgPool):
        def backward(self, params, x, dy):
            return {}, dy[:, None, None] / 100

    model = jnn.Sequential(jnn.Conv(3, 3), jnn.ReLU(), Mean())
    params = random_params(model, SHAPE)
    grads = jnn.value_and_grad(model, jnn.cross_entropy)(params, X, Y)
    assert_close(grads, autodiff(model, params, X, Y))


def test_a_symbolic_batch_size():
    model = jnn.mlp([32, 64, 10], "relu")
    params, x = random_params(model, (32,)), normal(500, 32)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 32"), "float32")
    exported = jax.export.export(jax.jit(model.apply))(params, rows)
    assert_close(exported.call(params, x), model.forward(params, x)[0])


def test_prediction():
    assert_close(jnn.predict(MODEL, PARAMS, X), MODEL.forward(PARAMS, X)[0])


def test_prediction_does_not_rebuild_a_users_container():
    class Block(jnn.Sequential):
        def __init__(self, features):
            super().__init__(jnn.Dense(features), jnn.ReLU())

    model = jnn.Sequential(jnn.Conv(4, 3), jnn.Flatten(), Block(3))
    params = random_params(model, SHAPE)
    assert_close(jnn.predict(model, params, X), model.forward(params, X)[0])


def test_a_tail_joins_the_layer_before_it():
    names = [path for path, _ in accelerated(MODEL).walk()]
    assert [name for name in names if "relu" in name or "pool" in name] == []


def test_training_mode_and_its_statistics():
    mode = jnn.Training(KEY)
    (loss, running), grads = jnn.value_and_grad(MODEL, jnn.cross_entropy, running=True)(
        PARAMS, X, Y, mode
    )
    assert_close((loss, grads), autodiff(MODEL, PARAMS, X, Y, mode))
    z = MODEL["residual2"]["conv1"].forward(
        PARAMS["residual2"]["conv1"], MODEL[:5].forward(PARAMS, X)[0]
    )[0]
    old = PARAMS["residual2"]["batchnorm1"]["running"]
    new = {name: 0.9 * old[name] + 0.1 * getattr(z, name)((0, 1, 2)) for name in old}
    assert_close(running, {"residual2": {"batchnorm1": {"running": new}}})
    assert_close(MODEL.apply(PARAMS, X, mode, running=True)[1], running)


def test_norms_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr("jnn.backprop.examples.GRADIENT_BYTES", 20_000)
    own = jax.grad(lambda params, x, y: mean_loss(MODEL, params, x[None], y[None]))
    each = jax.jit(jax.vmap(own, (None, 0, 0)))(PARAMS, X, Y)
    norms = np.sqrt(sum((leaf**2).reshape(8, -1).sum(1) for leaf in jax.tree.leaves(each)))
    assert_close(jnn.per_example_norms(MODEL, jnn.cross_entropy)(PARAMS, X, Y), norms)
    assert_close(jnn.per_example_grads(MODEL, jnn.cross_entropy)(PARAMS, X, Y), each)


@pytest.mark.parametrize("name", ["lenet", "fast"])
def test_a_new_model_on_a_blank_background(name):
    """Its biases are zero, so every ReLU over the background sits exactly on its kink."""
    model, (x, y) = getattr(jnn.models, name)(), (a[:32] for a in jnn.datasets.mnist()[1])
    params = jax.tree.map(lambda a: a * (a.ndim > 1), random_params(model, (28, 28, 1)))
    grads = jnn.value_and_grad(model, jnn.cross_entropy)(params, x, y)
    assert_close(grads, autodiff(model, params, x, y))


@pytest.mark.parametrize(
    "function",
    [
        lambda: MODEL.apply(PARAMS, X),
        lambda: jax.vmap(MODEL.apply, (None, 0))(PARAMS, X),
        lambda: jnn.value_and_grad(MODEL, jnn.cross_entropy)(PARAMS, X, Y, jnn.Training(KEY)),
        lambda: jnn.per_example_norms(MODEL, jnn.cross_entropy)(PARAMS, X, Y),
        lambda: jnn.value_and_grad(MODEL, jnn.cross_entropy, rule=jnn.rules.SignSymmetry())(
            PARAMS, X, Y
        ),
        lambda: MODEL.apply(*jax.tree.map(jnp.bfloat16, (PARAMS, X))),
    ],
)
def test_only_a_program_for_a_cpu_has_kernels(function):
    traced = jax.jit(function).trace()
    for platform in "cpu", "cuda", "tpu":
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert (library.TARGET in text) == (platform == "cpu")
        assert ("stablehlo.convolution" in text) == (platform != "cpu")


@pytest.fixture
def seven_cores(monkeypatch):
    """More threads than XLA may have, each with work to do."""
    own = machine.this_machine()
    monkeypatch.setattr(machine, "this_machine", lambda: own._replace(cores=7))
    monkeypatch.setattr(plan, "PART_WORK", 1)
    seam._staged.cache_clear()
    yield
    seam._staged.cache_clear()


def test_every_run_has_the_same_bits(seven_cores):
    arguments = PARAMS, normal(61, *SHAPE), labels(61), jnn.Training(KEY)
    function = jnn.value_and_grad(MODEL, jnn.cross_entropy)
    first = function(*arguments)
    assert_close(first, autodiff(MODEL, *arguments))
    for _ in range(100):
        assert_same(function(*arguments), first)


@pytest.mark.parametrize("bias", [True, False])
def test_prediction_with_folded_batch_norms_gives_the_plain_outputs(bias):
    conv = jnn.Conv(4, 3, padding="same", bias=bias)
    block = jnn.Residual(conv, jnn.BatchNorm(), jnn.BatchNorm(epsilon=0.5))
    model = jnn.Sequential(conv, jnn.BatchNorm(epsilon=0.1), jnn.ReLU(), block, jnn.MaxPool(2))
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda a: rng.uniform(0.2, 1, a.shape).astype("f4"),
        model.init(jax.random.key(0), (6, 6, 4)),
    )
    x = rng.normal(size=(8, 6, 6, 4)).astype("f4")
    np.testing.assert_allclose(jnn.predict(model, params, x), model.forward(params, x)[0], 1e-4)
