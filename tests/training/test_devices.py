import socket
import time

import jax
import numpy as np
import optax
import pytest

import jnn
from jnn.storage import tensors
from jnn.training.job import prepare
from jnn.training.optimizers import Given
from tests.helpers import (
    CNN,
    EVERYTHING,
    ROOT,
    SHAPE,
    assert_close,
    finished,
    labels,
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


@pytest.mark.parametrize(("count", "batch_size"), [(2, 7), (4, 7), (4, 12)])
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


@pytest.mark.parametrize(("platform", "convolves"), [("cpu", False), ("cuda", True), ("tpu", True)])
def test_the_training_step_lowers_to_the_vendors_convolution(platform, convolves):
    job = prepare(CNN, (normal(8, *SHAPE), labels(8)), jnn.cross_entropy, 1, 4, True, None)
    program = job.program(Given(optax.adam(1e-3)), {})
    state, block = job.start(program, 0, {}), next(job.source.blocks(0, range(1)))
    step = jax.jit(lambda *a: program.advance(state, *a)[0].params)
    applied = jax.jit(jax.grad(lambda params: CNN.apply(params, block.x).sum()))
    for function, arguments in (step, (*block[:3], 0, 2)), (applied, [state.params]):
        text = function.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
        assert ("stablehlo.convolution" in text) == convolves
        assert ("jnn_kernel" in text) != convolves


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
