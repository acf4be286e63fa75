import signal
import time

import jax
import numpy as np
import optax
import pytest

import jnn
from jnn.storage import tensors
from jnn.training import job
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
        patch.setattr(job.Job, "first_steps", lambda *_: signal.raise_signal(number) or 3)
        train(2, checkpoint=path)
    assert signal.getsignal(number) == handler
    assert tensors.read(path, "checkpoint")[1]["step"] == 3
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
    assert_close(train(4, checkpoint=path, resume=True).params, train(4).params)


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
        finished(python(worker, tmp_path / name, steps // 8 + 5, env=env))
    assert_same(
        tensors.read(path, "checkpoint")[1], tensors.read(tmp_path / "unbroken", "checkpoint")[1]
    )
