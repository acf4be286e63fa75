"""Each kernel against its plain function, at each vector width, between guard pages."""

import itertools
import signal

import jax
import numpy as np
import pytest

import jnn
from jnn.backends import plain
from jnn.backends.cpu import KERNELS, conv, direct, lines, machine, plan, winograd
from jnn.backends.plain import ConvSettings, MatmulSettings, Tail
from jnn.layers import attention, recurrent
from jnn.layers.window import Window
from tests.backends.guarded import run_guarded
from tests.helpers import normal, python

WIDTHS = {"AVX-512": machine.AVX512, "AVX2": machine.AVX2, "NEON": machine.NEON}
METHODS = ["Direct", "Winograd", "Lines", "Banded Direct", "Banded Lines"]
PLAIN = vars(plain) | vars(attention) | vars(recurrent)
pytestmark = pytest.mark.usefixtures("cpu")


@pytest.fixture(params=list(itertools.product(WIDTHS, ["float32", "float64"])), ids="-".join)
def dtype(request, monkeypatch):
    """A machine of three cores, with blocks so small that these arrays have several."""
    width, dtype = request.param
    monkeypatch.setattr(machine, "this_machine", lambda: machine.Machine(*WIDTHS[width], 3))
    monkeypatch.setattr(plan.Plan, "run", run_guarded)
    monkeypatch.setattr(plan, "PART_WORK", 1)
    monkeypatch.setattr(direct, "BLOCK_PIXELS", 200)
    monkeypatch.setattr(lines, "CHUNK_PIXELS", 20)
    monkeypatch.setattr(winograd, "TILES", 7)
    with jax.enable_x64(dtype == "float64"):
        yield np.dtype(dtype)


def rng_for(dtype, *seeds):
    """Other shapes for each width and type."""
    return np.random.default_rng([dtype.itemsize, machine.this_machine().vector_bytes, *seeds])


def both(name, *arguments):
    """The kernel's arrays and the plain function's."""
    *arrays, settings = arguments
    expected = jax.jit(lambda *arrays: PLAIN[name](*arrays, settings))(*arrays)
    expected = [np.asarray(leaf) for leaf in jax.tree.leaves(expected)]
    found = KERNELS[name](*arguments)
    return [a.reshape(b.shape) for a, b in zip(found, expected, strict=False)], expected


def check(name, *arguments):
    found, expected = both(name, *arguments)
    assert len(found) == len(expected)
    for a, b in zip(found, expected, strict=True):
        assert a.dtype == b.dtype
        if a.dtype.kind == "u":  # rounding may turn a near tie in float32
            assert (a != b).mean() <= (1e-3 if found[0].dtype == np.float32 else 0)
        else:
            tolerance = 1e-4 if a.dtype == np.float32 else 1e-10
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * abs(b).max())
    return expected


def force(monkeypatch, kind, rng):
    """Use one method, with a random size of tile and of cell. dx has no banded methods."""
    pick = rng.integers(100)

    def chosen(x, weight, settings, result):
        wanted = kind.split()[-1:] if result == "dx" else kind.split()
        found = [
            each
            for each in conv.methods(x, weight, settings, result)
            if [type(m).__name__ for m in (each, getattr(each, "wide", None)) if m] == wanted
        ]
        return found[pick % len(found)]

    monkeypatch.setattr(conv, "cheapest", chosen)


def random_tail(rng):
    pools = [None, None, jnn.MaxPool(2), jnn.AvgPool(2), jnn.MaxPool(3, 2, "same")]
    pools += [jnn.MaxPool((1, 4), (2, 3)), jnn.AvgPool(2, 1)]
    return Tail(bool(rng.integers(2)), pools[rng.integers(len(pools))])


def passed_by(tail, results):
    return results[1] if tail.pool else results[0] if tail.relu else None


@pytest.mark.parametrize(("seed", "kind"), list(enumerate([*METHODS, "Direct"])))
def test_convolutions(seed, kind, dtype, monkeypatch):
    rng = rng_for(dtype, seed)
    force(monkeypatch, kind, rng)
    size, stride = rng.integers(1, 6, 2), rng.integers(1, 4, 2)
    size[0] += stride[0] * ("Lines" in kind)
    if kind == "Winograd":
        size, stride = [max(size[0], 2)] * 2, [1, 1]
    features = rng.choice([6, 10, 3] if "Banded" in kind else [1, 16, 21, 48, 70])
    padding = ["valid", "same", tuple(rng.integers(0, 5, 2).tolist())][rng.integers(3)]
    tail, has_bias = random_tail(rng), bool(rng.integers(2))
    settings = ConvSettings(tuple(map(int, stride)), padding, has_bias, tail, False)

    x = normal(
        rng.integers(1, 9), *rng.integers(16, 21, 2), rng.choice([1, 3, 16, 19]), dtype=dtype
    )
    weight = normal(*size, x.shape[-1], features, seed=1, dtype=dtype)
    bias = normal(features, seed=2, dtype=dtype) if has_bias else None
    z = jax.eval_shape(lambda: plain.conv(x, weight, None, None, settings._replace(tail=Tail())))[0]
    skip = normal(*z.shape, seed=3, dtype=dtype) if rng.integers(3) == 0 else None
    results = check("conv", x, weight, bias, skip, settings)
    dy = normal(*results[0].shape, seed=4, dtype=dtype)
    check("conv", x, weight, bias, skip, settings._replace(tail=tail._replace(forward_only=True)))
    for name in "conv_dx", "conv_dparams", "conv_image_dparams":
        check(name, x, weight, passed_by(tail, results), dy, settings)


@pytest.mark.parametrize("ties", ["first", "all"])
def test_ties_are_exact(ties, dtype):
    """With few distinct values many windows are equal, though their sums are rounded."""
    x = (normal(5, 12, 12, 2) > 1.5).astype(dtype) / 3
    weight, bias = normal(3, 3, 2, 20, dtype=dtype), normal(20, dtype=dtype)
    settings = ConvSettings(1, "same", True, Tail(True, jnn.MaxPool(2, ties=ties)), True)
    (_, passed), (y, expected) = both("conv", x, weight, bias, None, settings)
    np.testing.assert_array_equal(passed, expected)
    assert (np.bitwise_count(passed).max() == 4) == (ties == "all")
    check("conv_dx", x, weight, passed, normal(*y.shape, dtype=dtype), settings)


@pytest.fixture
def native(monkeypatch):
    monkeypatch.setattr(plan.Plan, "run", run_guarded)


@pytest.mark.parametrize("kind", METHODS)
def test_a_nan_is_never_lost_and_stays_in_its_example(kind, native, monkeypatch):
    force(monkeypatch, kind, np.random.default_rng(0))
    settings = ConvSettings(1, "same", True, Tail(True, jnn.MaxPool(2)), False)
    x, weight, dy = normal(5, 6, 6, 3), normal(3, 3, 3, 6), normal(5, 3, 3, 6)
    x[1, -1, -1, -1] = x[3, 0, 0, 0] = dy[1, -1, -1] = dy[3, 0, 0] = np.nan
    forward = both("conv", x, weight, normal(6), None, settings)
    backward = x, weight, forward[1][1], dy, settings
    for name, (found, expected) in {
        "conv": forward,
        **{n: both(n, *backward) for n in ("conv_dx", "conv_dparams", "conv_image_dparams")},
    }.items():
        assert np.isnan(expected[0]).any() and np.isnan(found[0])[np.isnan(expected[0])].all()
        if name != "conv_dparams":
            np.testing.assert_allclose(found[0][::2], expected[0][::2], atol=1e-3, equal_nan=False)


@pytest.mark.parametrize("kind", METHODS)
def test_a_blank_window_gives_exactly_the_bias(kind, native, monkeypatch):
    force(monkeypatch, kind, np.random.default_rng(0))
    x = normal(3, 14, 14, 3) * (normal(3, 14, 14, 1, seed=1) > 1.5)
    bias, settings = np.float32([0, 0, 0, 0.1, 0, 0]), ConvSettings(1, 1, True, Tail(), False)
    (found,), (expected,) = both("conv", x, normal(3, 3, 3, 6), bias, None, settings)
    assert 0.2 < (expected == bias).mean() < 0.8
    np.testing.assert_array_equal(found == bias, expected == bias)


def test_matrix_products(dtype):
    rng = rng_for(dtype)
    for low, turned in [
        ((1, 40, 1), ""),  # b is read in place
        ((20, 9, 130), ""),  # by columns
        ((20, 9, 130), "b"),
        ((300, 5, 5), "b"),  # by rows
        ((300, 300, 50), ""),
        ((300, 5, 20), "a"),
        ((5, 4200, 5), "a"),  # by terms
    ]:
        rows, terms, columns = low + rng.integers(0, 8, 3)
        a = normal(*[rows, terms][:: -1 if turned == "a" else 1], dtype=dtype)
        b = normal(*[terms, columns][:: -1 if turned == "b" else 1], seed=1, dtype=dtype)
        bias = None if turned else normal(columns, dtype=dtype)
        check("matmul", a, b, bias, MatmulSettings(turned == "a", turned == "b", not turned, True))


def test_pools_and_batch_norm(dtype):
    rng = rng_for(dtype)
    x = 100 + normal(7, *rng.integers(6, 12, 2), rng.choice([5, 16, 35]), dtype=dtype)
    mean, (gain, bias) = x.mean((0, 1, 2)), normal(2, x.shape[-1], dtype=dtype)
    check("moments", x, None)
    for tail in Tail(True), Tail(), Tail(True, jnn.MaxPool(3, 2, "same")), random_tail(rng):
        skip = normal(*x.shape, seed=1, dtype=dtype) if rng.integers(2) else None
        results = check("normalise", x, mean, gain, bias, skip, tail)
        passed, dy = passed_by(tail, results), normal(*results[0].shape, seed=2, dtype=dtype)
        check("norm_sums", x, mean, passed, dy, tail)
        check("norm_dx", x, mean, gain, *normal(2, 7, len(mean), dtype=dtype), passed, dy, tail)
        if tail.pool:
            check("tail_forward", x - 100, None, tail)
            check("tail_backward", passed, dy, (tail, x.shape))


@pytest.mark.parametrize("kind", ["dilated", "volume", "groups", "depthwise"])
def test_other_convolutions(kind, dtype):
    rng, rank = rng_for(dtype, len(kind)), 2 + (kind == "volume")
    groups = {"groups": 3, "depthwise": int(rng.choice([16, 21]))}.get(kind, 1)
    channels, features = (1, 1) if kind == "depthwise" else rng.choice([2, 5, 16], 2)
    size, stride, dilation = (tuple(rng.integers(1, n, rank).tolist()) for n in (4, 3, 3))
    pads = tuple(map(tuple, rng.integers(0, 4, (rank, 2)).tolist()))
    tail = Tail(True) if rank == 3 else Tail(True, jnn.MaxPool(2))
    settings = ConvSettings(
        stride, pads, True, tail, False, (2, 2) if kind == "dilated" else dilation, groups
    )
    x = normal(4, *rng.integers(8, 11, rank), channels * groups, dtype=dtype)
    weight = normal(*size, channels, features * groups, seed=1, dtype=dtype)
    results = check("conv", x, weight, normal(features * groups, dtype=dtype), None, settings)
    dy = normal(*results[0].shape, seed=4, dtype=dtype)
    for name in "conv_dx", "conv_dparams", "conv_image_dparams":
        check(name, x, weight, passed_by(tail, results), dy, settings)


@pytest.mark.parametrize("before", [False, True])
def test_convolutions_between_batch_norms(before, dtype):
    rng = rng_for(dtype, before)
    (channels, features), tail = rng.choice([3, 16, 21], 2), random_tail(rng)
    x, weight = (
        normal(5, 9, 8, channels, dtype=dtype),
        normal(3, 3, channels, features, dtype=dtype),
    )
    first = normal(3, channels, seed=1, dtype=dtype) if before else [None] * 3
    settings = ConvSettings(1, 1, True, Tail(), False)
    mean, gain, bias = normal(3, features, seed=2, dtype=dtype)
    z, _, _ = check("conv_between_norms", x, weight, bias, *first, settings)
    results = check("normalise", z, mean, gain, bias, None, tail)
    dy, after = normal(*results[0].shape, dtype=dtype), normal(2, 5, features, dtype=dtype)
    arguments = x, weight, passed_by(tail, results), dy, *first, z, mean, gain, *after
    check("conv_gradients", *arguments, settings._replace(tail=tail))


def test_attention_and_recurrence(dtype, monkeypatch):
    monkeypatch.setattr("jnn.backends.cpu.attention.QUERIES", 16)
    rng = rng_for(dtype)
    rows, steps, width = rng.integers(2, 6), rng.integers(17, 40), rng.choice([5, 16])
    q, k, v, dy = 2 * normal(4, rows, steps, 2 * width, dtype=dtype)
    for causal in False, True:
        seen = np.arange(1, steps + 1) if causal else np.full(steps, steps)
        visible = np.minimum(seen, rng.integers(1, steps + 1, (rows, 1))).astype(dtype)
        check("heads_forward", q, k, v, visible, jnn.Attention(2, causal))
        check("heads_backward", q, k, v, dy, visible, jnn.Attention(2, causal))
    for cell in jnn.LSTM.cell, jnn.GRU.cell:
        a = 3 * normal(rows, steps, cell.gates * 2 * width, dtype=dtype)
        a[0, 0, :3] = np.inf, -200, 1e-9
        weight, bias = normal(2 * width, a.shape[-1], dtype=dtype) / 5, a[-1, -1]
        _, saved = check("recurrent_forward", a, weight, bias, cell)
        check("recurrent_forward", a, weight, bias, cell._replace(saves=0))
        check("recurrent_backward", saved, dy, weight, cell)
    x, dy = normal(2, 5, 7, 32, dtype=dtype)
    check("layer_norm", 10 + x, *dy[0, :2], 1e-5)
    check("layer_norm_gradients", 10 + x, dy[0, 0], dy, 1e-5)
    check("product_norms", q, v[..., :7], None)
    check("gram", normal(20, 70, dtype=dtype), None)
    check("gram", normal(300, 70, dtype=dtype), None)
    check("gram", x[..., None] * dy[0, 0, :9], Window.over((7, 32, 9), 3, 2, "same", (1, 2)))
    check("column_sums", normal(3, 700, 21, dtype=dtype), None)


def test_the_guard_pages_catch_an_overrun():
    code = """if True:
        import numpy as np
        from dataclasses import replace
        from jnn.backends.cpu.plan import Plan
        from tests.backends.guarded import run_guarded
        plan = Plan("float32")
        x, y = plan.input(np.ones(65, "float32"), (65,))(), plan.output((64,))()
        for block in plan.stage(1, 1, 0):
            block.run("copy", x, replace(y, width=65), 0)
        run_guarded(plan)"""
    process = python("-c", code)
    process.communicate()
    assert -process.returncode in (signal.SIGSEGV, signal.SIGBUS)


def test_scratch_does_not_grow_with_the_batch(monkeypatch):
    monkeypatch.setattr(plan.Plan, "run", lambda self: self.scratch_size)
    settings = ConvSettings(1, "same", True, Tail(True, jnn.MaxPool(2)), False)

    def scratch(rows):
        x, dy = (jax.ShapeDtypeStruct((rows, n, n, 32), np.float32) for n in (32, 16))
        weight, passed = normal(3, 3, 32, 32), jax.ShapeDtypeStruct(dy.shape, np.uint8)
        backward = (
            kernel(x, weight, passed, dy, settings) for kernel in (conv.conv_dx, conv.conv_dparams)
        )
        return conv.conv(x, weight, None, None, settings), *backward

    assert scratch(1024) == scratch(4096)
