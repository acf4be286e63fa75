"""Conv and the pools, plain and on the kernels, fused and not, against JAX's own operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jnn
from jnn.backends.fusion import accelerated
from tests.helpers import assert_close, normal, random_params


def oracle(model, params, x):
    for name, layer in model.items():
        padding = getattr(layer, "padding", "valid")
        padding = padding.upper() if isinstance(padding, str) else [(p, p) for p in padding]
        if isinstance(layer, jnn.Conv):
            own, layout = params[name], ("NHWC", "HWIO", "NHWC")
            x = lax.conv_general_dilated(
                x, own["weight"], layer.stride, padding, dimension_numbers=layout
            )
            x += own.get("bias", 0)
        elif isinstance(layer, jnn.ReLU):
            x = jax.nn.relu(x)
        else:
            padding = padding if isinstance(padding, str) else [(0, 0), *padding, (0, 0)]
            window = (1, *layer.window, 1), (1, *layer.stride, 1), padding
            if isinstance(layer, jnn.MaxPool):
                x = lax.reduce_window(x, -np.inf, lax.max, *window)
            else:
                x = lax.reduce_window(x, 0.0, lax.add, *window) / lax.reduce_window(
                    jnp.ones_like(x), 0.0, lax.add, *window
                )
    return x


def both_lowerings(model, params, x, dy=None):
    def run(variant, params, x):
        y, saved = variant.forward(params, x)
        return y, variant.backward(params, saved, normal(*y.shape, seed=3) if dy is None else dy)

    return jax.jit(
        lambda *both: [
            run(variant, *both) for variant in (model, accelerated(model, exact_ties=True))
        ]
    )(params, x)


def check(model, shape, whole):
    """With ``whole`` numbers every sum is exact, so ties are many and the same everywhere."""
    params, x = random_params(model, shape[1:]), normal(*shape)
    if whole:
        params, x = jax.tree.map(np.sign, params), x.round()

    @jax.jit
    def expected(params, x):
        y, back = jax.vjp(lambda *both: oracle(model, *both), params, x)
        return y, back(normal(*y.shape, seed=3))

    for found in both_lowerings(model, params, x):
        assert_close(found, expected(params, x))


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes(seed, cpu):
    rng = np.random.default_rng(seed)

    def pair(low, high):
        return tuple(rng.integers(low, high + 1, 2).tolist())

    def padding(size):
        return ["valid", "same", (int(rng.integers(size[0])), int(rng.integers(size[1])))][
            rng.integers(3)
        ]

    window, features = pair(1, 3), int(rng.choice([1, 5, 30]))
    loose = window, pair(1, 3), padding(window)
    pool = [jnn.MaxPool(window), jnn.MaxPool(window), jnn.MaxPool(*loose), jnn.AvgPool(*loose)][
        seed % 4
    ]
    tail = [[pool], [jnn.ReLU(), pool], [pool, jnn.ReLU()]][seed % 3]
    first = jnn.Conv(features, pair(1, 4), pair(1, 3), padding((5, 5)), bias=bool(rng.integers(2)))
    check(
        jnn.Sequential(first, *tail),
        (rng.integers(1, 4), *pair(11, 14), rng.integers(1, 5)),
        seed % 5 < 3,
    )


@pytest.mark.parametrize(
    ("layers", "channels"),
    [
        ([jnn.Conv(17, 3, padding="same"), jnn.ReLU()], 16),
        ([jnn.Conv(6, 5, padding="same"), jnn.ReLU(), jnn.MaxPool(2)], 1),
        ([jnn.Conv(3, (2, 4), (2, 1), "same"), jnn.MaxPool((3, 2))], 2),
    ],
)
def test_each_example_has_its_own_gradient_on_the_fast_path(layers, channels, cpu):
    model, x = jnn.Sequential(*layers), normal(5, 11, 12, channels)
    params = random_params(model, x.shape[1:])
    y = normal(*jax.eval_shape(model.apply, params, x).shape, seed=1)
    own = jax.grad(lambda params, x, y: 0.5 * ((oracle(model, params, x[None]) - y) ** 2).sum())
    expected = jax.jit(jax.vmap(own, (None, 0, 0)))(params, x, y)
    assert_close(jnn.per_example_grads(model, jnn.squared_error)(params, x, y), expected)


@pytest.mark.parametrize("kind", [jnn.MaxPool, jnn.AvgPool])
@pytest.mark.parametrize("settings", [(8,), (14, 1), ((9, 3), (2, 1), "same"), (28,)])
def test_large_windows_do_not_make_large_programs(kind, settings):
    model, x = jnn.Sequential(kind(*settings)), normal(2, 28, 28, 2)
    check(model, x.shape, whole=True)
    program = jax.make_jaxpr(lambda x: model.backward({}, *model.forward({}, x)[::-1]))(x)
    assert len(program.eqns) < 150


def test_the_global_mean():
    x = np.arange(12.0).reshape(1, 2, 3, 2)
    for y, (_, dx) in both_lowerings(jnn.GlobalAvgPool(), {}, x, np.float32([[6, 12]])):
        assert (y.tolist(), dx.reshape(6, 2).tolist()) == ([[5, 6]], [[1, 2]] * 6)


def row(values):
    return np.array(values, np.float32).reshape(1, 1, -1, 1)


@pytest.mark.parametrize(
    ("layer", "x", "y", "dx"),
    [
        (jnn.MaxPool(2), np.full((1, 2, 2, 1), 5.0), [5], [1, 0, 0, 0]),
        (jnn.MaxPool(2, ties="all"), np.full((1, 2, 2, 1), 5.0), [5], [1, 1, 1, 1]),
        (jnn.MaxPool((1, 2), 1), row([1, 9, 2]), [9, 9], [0, 2, 0]),
        (jnn.MaxPool((1, 2), 2, "same"), row([-3, -1, -2]), [-1, -2], [0, 1, 1]),
        (
            jnn.Conv(1, (1, 3), 2, bias=False),
            row(range(1, 7)),
            [321, 543],
            [1, 10, 101, 10, 100, 0],
        ),
        (jnn.ReLU(), row([-1, 0, 2]), [0, 0, 2], [0, 0, 1]),
    ],
)
def test_by_arithmetic(layer, x, y, dx):
    params = {"weight": row([1, 10, 100]).reshape(1, 3, 1, 1)} if layer.linear else {}
    ones = np.ones((1, 1, len(y), 1), np.float32)
    for found, (_, found_dx) in both_lowerings(layer, params, x, ones):
        assert (found.ravel().tolist(), found_dx.ravel().tolist()) == (y, dx)


@pytest.mark.parametrize("layer", [jnn.MaxPool(2), jnn.ReLU()])
def test_a_nan_in_any_position_comes_out(layer):
    x = np.where(np.eye(4), np.nan, [1, -2, 3, 0]).reshape(4, 2, 2, 1)
    for y, _ in both_lowerings(layer, {}, x):
        assert np.isnan(y).reshape(4, -1).sum(1).tolist() == [1, 1, 1, 1]


def test_padding_as_wide_as_the_window_is_refused():
    with pytest.raises(ValueError, match="narrower than its window"):
        jnn.MaxPool(2, padding=2)
