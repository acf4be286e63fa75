import re
import socket
import time
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

import jnn
from jnn.storage import tensors
from jnn.training import loop as loops
from jnn.training.job import prepare
from tests.helpers import (
    CNN,
    EVERYTHING,
    ROOT,
    SHAPE,
    Centred,
    Noise,
    assert_close,
    blobs,
    contrastive,
    finished,
    labels,
    mean_loss,
    normal,
    python,
)
from tests.training.worker import train


@pytest.mark.parametrize("count", [1, 2, 4])
def test_the_gradient_of_a_mean(count):
    total = jnn.Loss(lambda y, _: y.sum(1), lambda y, _: np.ones(y.shape, np.float32))
    run = jnn.fit(
        jnn.Dense(1, bias=False),
        ([1, 2, 3, 6], [0] * 4),
        total,
        optax.sgd(1),
        params={"weight": [[0.0]]},
        devices=jax.devices("cpu")[:count],
    )
    assert run.params["weight"].item() == -3


@pytest.mark.parametrize(("count", "batch_size"), [(4, 7), (2, 12)])
def test_dropout_batch_norm_and_sizes_that_do_not_divide(count, batch_size, cpu):
    data = normal(24, *SHAPE), labels(24)
    shared, lone = (
        jnn.fit(
            EVERYTHING,
            data,
            optimizer=optax.sgd(0.05),
            epochs=2,
            batch_size=batch_size,
            validation=data,
            devices=devices,
        )
        for devices in (jax.devices("cpu")[:count], None)
    )
    assert_close((shared.params, shared.history), (lone.params, lone.history))


@pytest.mark.parametrize("batch_size", [8, 7])
def test_a_users_layers_and_loss_see_the_whole_batch(batch_size, cpu):
    model = jnn.Sequential(jnn.Dense(5), Noise(), Centred(), jnn.Tanh(), jnn.Dense(3))
    shared, lone = (
        jnn.fit(model, blobs(19), contrastive, optax.sgd(0.1), 2, batch_size, devices=devices)
        for devices in (jax.devices("cpu"), None)
    )
    assert_close((shared.params, shared.step_losses), (lone.params, lone.step_losses))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_under_the_users_own_mesh(kind, cpu):
    devices, (x, y) = jax.devices("cpu"), (normal(8, *SHAPE), labels(8))
    lone, gradient = jnn.fit(CNN, (x, y)), jnn.value_and_grad(CNN, jnn.cross_entropy)
    expected = gradient(lone.params, x, y)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,), devices=devices)):
        spread = jax.device_put((x, y), jax.P("data"))
        for chosen in devices[:2], None:
            assert_close(jnn.fit(CNN, spread, devices=chosen).params, lone.params)
        params = jax.device_get(lone.params)
        assert_close(gradient(params, *spread), expected)
        assert_close(
            jnn.predict(CNN, params, spread[0]).argmax(1), jnn.predict(CNN, params, x).argmax(1)
        )


def test_each_cpu_device_runs_the_kernels_on_its_own_rows(cpu):
    mesh = jnn.training.devices.mesh_of(jax.devices("cpu"))
    job = prepare(
        CNN, (normal(24, *SHAPE), labels(24)), jnn.cross_entropy, 1, 24, True, None, mesh=mesh
    )
    loop, block = job.loop(lambda: optax.sgd(0.1), {}), next(job.source.blocks(0, range(1)))
    state = jnn.training.devices.place(job.start(loop, 0, {}), mesh)
    with jax.set_mesh(mesh):
        lowered = loops._of_any_length.lower(
            loop, block.sizes, 1, state, block.data, block.order, 0
        )
    text = lowered.compile().as_text()
    assert "all-gather" not in text
    assert re.search(r"jnn_kernel.*f32\[6,8,8,2\]", text)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("rows", [8, 10])
def test_an_accelerators_loop_never_waits_for_the_host(platform, rows, monkeypatch):
    monkeypatch.setattr("jnn.backends.fusion.on_cpu", lambda: False)
    model = EVERYTHING.grow(jnn.Tanh(name=f"only_for_{platform}"))
    job = prepare(model, (normal(rows, *SHAPE), labels(rows)), jnn.cross_entropy, 99, 4, True, None)
    loop = replace(job.loop(lambda: optax.adam(1e-3), {}), on_cpu=False)
    state, block = job.start(loop, 0, {}), next(job.source.blocks(0, range(99)))
    traced = loops._of_fixed_length.trace(loop, block.sizes, 32, state, block.data, block.order, 0)
    # A scan has a length that is known when it is compiled, and a while has none.
    assert "scan[" in str(traced.jaxpr) and not re.search(r"\b(while|cond)\[", str(traced.jaxpr))
    oracle = jax.jit(jax.grad(lambda p: mean_loss(model, p, *block.data[:2], state.training())))
    ours, theirs = (
        each.lower(lowering_platforms=(platform,)).as_text()
        for each in (traced, oracle.trace(state.params))
    )
    assert not re.search(r"stablehlo\.(case|if|custom_call|send|recv|infeed|outfeed)\b", ours)
    assert (
        0
        < ours.count("stablehlo.convolution")
        <= len(set(block.sizes)) * theirs.count("stablehlo.convolution")
    )


def test_the_accelerators_loop_trains_the_same(monkeypatch):
    expected = jnn.fit(CNN, data := (normal(150, *SHAPE), labels(150)), batch_size=2, epochs=2)
    counts, run = [], loops._of_fixed_length
    monkeypatch.setattr("jnn.training.job.on_cpu", lambda: False)
    monkeypatch.setattr("jnn.training.epochs.STRETCH_SECONDS", 99)
    monkeypatch.setattr(loops, "_of_fixed_length", lambda *a: counts.append(a[2]) or run(*a))
    found = jnn.fit(CNN, data, batch_size=2, epochs=2)
    assert set(counts) == {1, 32}
    assert_close((found.params, found.step_losses), (expected.params, expected.step_losses))


def two_processes(path, epochs):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [python(ROOT / "tests/training/worker.py", path, epochs, port, i) for i in (0, 1)]


def test_two_processes_train_as_one(tmp_path, cpu):
    for process in two_processes(tmp_path / "checkpoint", 3):
        finished(process)
    assert_close(tensors.read(tmp_path / "checkpoint", "checkpoint")[1]["params"], train(3).params)


def test_when_one_process_dies_the_other_says_so(tmp_path):
    first, second = two_processes(tmp_path / "checkpoint", 10**6)
    try:
        while first.poll() is None and not (tmp_path / "checkpoint").exists():
            time.sleep(0.05)
        second.kill()
        assert "another process has died" in first.communicate(timeout=120)[1]
    finally:
        first.kill()
    assert first.returncode
    assert tensors.read(tmp_path / "checkpoint", "checkpoint")[1]["step"] > 0
