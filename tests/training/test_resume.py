import signal
import time

import jax
import numpy as np
import optax
import pytest

import jnn
from jnn.storage import tensors
from jnn.training import job, loop
from tests.helpers import ROOT, assert_close, assert_same, blobs, finished, python
from tests.training.worker import train

pytestmark = pytest.mark.usefixtures("cpu")


def everything(run):
    return run.params, [*run.history.items()], run.step_losses, run.feedback


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"validation": blobs(9), "patience": 9, "rule": jnn.rules.FeedbackAlignment()},
        {"data": [blobs(8), blobs(5), blobs(3)]},
    ],
)
def test_two_epochs_and_two_more_are_four(options, tmp_path):
    path = tmp_path / "checkpoint"
    train(2, checkpoint=path, **options)
    assert_same(
        everything(train(4, checkpoint=path, resume=True, **options)),
        everything(train(4, **options)),
    )


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_within_an_epoch_leaves_a_checkpoint(number, raised, tmp_path, monkeypatch):
    path, handler = tmp_path / "checkpoint", signal.getsignal(number)
    with monkeypatch.context() as patch, pytest.raises(raised):
        run = loop.Loop.run
        patch.setattr(job, "LIGHT_STEPS", 0)
        patch.setattr("jnn.training.epochs._lengths", {})
        patch.setattr(loop.Loop, "run", lambda *given: signal.raise_signal(number) or run(*given))
        train(2, checkpoint=path)
    assert signal.getsignal(number) == handler
    assert tensors.read(path, "checkpoint")[1]["step"] == 1
    monkeypatch.setattr(job, "LIGHT_STEPS", 0)
    assert_same(everything(train(2, checkpoint=path, resume=True)), everything(train(2)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": (blobs()[0] + 1, blobs()[1])}, "the training data was 50 rows"),
        ({"batch_size": 8}, "batch_size was 7 and is now 8"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"optimizer": optax.adam(2e-3)}, "the optimizer"),
        ({"optimizer": optax.adam(1e-3, b2=0.9)}, "the optimizer"),
        (
            {"optimizer": optax.adam(optax.piecewise_constant_schedule(1e-3, {500: 0.1}))},
            "the optimizer",
        ),
        ({"epochs": 1}, "reached epoch 2"),
        ({"resume": False}, "holds an earlier run"),
    ],
)
def test_other_data_or_settings_are_refused(change, message, tmp_path):
    path = tmp_path / "checkpoint"
    train(2, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises((ValueError, FileExistsError), match=message):
        train(**{"epochs": 3, "checkpoint": path, "resume": True} | change)
    assert path.read_bytes() == before


def test_a_version_1_checkpoint_resumes(tmp_path):
    path = tmp_path / "checkpoint"
    path.write_bytes((ROOT / "tests/storage/v1-checkpoint.safetensors").read_bytes())
    stored = tensors.read(path, "checkpoint")[1]
    with pytest.warns(UserWarning, match="from jnn 0.1"):
        assert_same(train(2, checkpoint=path, resume=True).params, stored["params"])


def test_what_was_traced_is_compared(tmp_path):
    def stepped(boundary):
        return optax.sgd(optax.piecewise_constant_schedule(0.1, {boundary: 0.1}))

    l1, l2 = jnn.Loss(lambda y, _: abs(y).sum(1)), jnn.Loss(lambda y, _: (y * y).sum(1))
    for number, (name, first, second) in enumerate(
        [
            ("loss", l1, l2),
            ("optimizer", stepped(400), stepped(500)),
            (
                "optimizer",
                optax.MultiSteps(optax.sgd(0.1), 20),
                optax.MultiSteps(optax.sgd(0.2), 20),
            ),
            ("data", [blobs(8)], [(blobs(8)[0] + 1, blobs(8)[1])]),
        ]
    ):
        path = tmp_path / str(number)
        train(1, checkpoint=path, **{name: first})
        train(1, checkpoint=path, resume=True, **{name: first})
        with pytest.raises(ValueError, match=f"cannot resume.*{name}"):
            train(1, checkpoint=path, resume=True, **{name: second})


def test_under_another_jax_the_optimizer_is_measured_and_that_is_said(tmp_path, monkeypatch):
    train(1, checkpoint=tmp_path / "run")
    monkeypatch.setattr(jax, "__version__", "9")
    with pytest.raises(ValueError, match="the optimizer"):
        train(2, checkpoint=tmp_path / "run", resume=True, optimizer=optax.adam(2e-3))
    with pytest.warns(UserWarning, match="cannot show whether the code"):
        assert train(2, checkpoint=tmp_path / "run", resume=True).epochs == 2


def test_an_optimizer_that_logs_sees_only_real_gradients(tmp_path):
    seen = []
    log = optax.stateless(lambda grads, _: jax.debug.callback(seen.append, grads) or grads)
    run = train(1, checkpoint=tmp_path / "run", optimizer=optax.chain(log, optax.sgd(0.1)))
    assert len(seen) == len(run.step_losses)


def test_an_optimizer_with_a_key_resumes(tmp_path):
    noisy = {"optimizer": optax.noisy_sgd(0.1, key=0)}
    train(1, checkpoint=tmp_path / "run", **noisy)
    resumed = train(2, checkpoint=tmp_path / "run", resume=True, **noisy)
    assert_same(resumed.params, train(2, **noisy).params)


def test_four_devices_checkpoint_resumes_on_one(tmp_path):
    train(2, checkpoint=tmp_path / "checkpoint", devices=jax.devices("cpu"))
    assert_close(train(4, checkpoint=tmp_path / "checkpoint", resume=True).params, train(4).params)


def test_killed_at_random_moments(tmp_path):
    path, env = (
        tmp_path / "killed",
        {
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        },
    )
    worker, written = ROOT / "tests/training/worker.py", None
    for delay in np.random.default_rng(0).uniform(0, 0.4, 3):
        process = python(worker, path, 10**7, env=env)
        while process.poll() is None and (not path.exists() or path.stat().st_mtime_ns == written):
            time.sleep(0.01)
        time.sleep(delay)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        written, steps = path.stat().st_mtime_ns, tensors.read(path, "checkpoint")[1]["step"]
    for name in "killed", "unbroken":
        finished(python(worker, tmp_path / name, steps // 7 + 5, env=env))
    assert_same(
        tensors.read(path, "checkpoint")[1], tensors.read(tmp_path / "unbroken", "checkpoint")[1]
    )
