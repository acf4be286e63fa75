"""What release 0.1 wrote after two epochs of these runs, with its outputs after two and four."""

import shutil
from pathlib import Path

import numpy as np
import optax
import pytest

import jnn
from tests.helpers import assert_close

HERE = Path(__file__).parent
rng = np.random.default_rng(0)
IMAGES = rng.random((70, 12, 12, 3), np.float32), rng.integers(4, size=70)
VECTORS = rng.random((50, 5), np.float32), rng.random((50, 2), np.float32)
EVERY_LAYER = jnn.Sequential(
    *(jnn.Conv(6, (3, 2), padding="same"), jnn.GELU(), jnn.MaxPool(2, ties="all")),
    jnn.Residual(jnn.Conv(6, 3, padding=1, bias=False), jnn.BatchNorm(), jnn.Tanh()),
    *(jnn.Conv(8, 2, stride=2, name="down"), jnn.AvgPool(2, stride=1), jnn.GlobalAvgPool()),
    *(jnn.LayerNorm(), jnn.Dropout(0.2), jnn.Dense(4), jnn.Softmax()),
)
RUNS = {
    "every-layer": {"model": EVERY_LAYER, "data": IMAGES, "optimizer": optax.adamw(3e-3)}
    | {"batch_size": 16, "seed": 3, "validation": IMAGES, "patience": 9},
    "rule": {"model": jnn.mlp([5, 7, 2]), "data": VECTORS, "optimizer": optax.sgd(0.1, 0.9)}
    | {"loss": jnn.squared_error, "batch_size": 8, "frozen": ["*/bias"]}
    | {"rule": jnn.rules.FeedbackAlignment()},
}


@pytest.mark.parametrize(("name", "tolerance"), [("every-layer", 0.1), ("rule", 1e-5)])
def test_models_open_and_checkpoints_resume(name, tolerance, tmp_path):
    """With batch norm the six rows left over now join the batch before, so that run drifts."""
    options, stored = RUNS[name], jnn.load(HERE / f"{name}.model.safetensors")
    after_two, after_four = np.load(HERE / f"{name}.expected.npz").values()
    x = options["data"][0][: len(after_two)]
    assert stored.model == options["model"]
    assert_close(jnn.predict(stored.model, stored.params, x), after_two, 1e-5)

    path = shutil.copy(HERE / f"{name}.checkpoint.safetensors", tmp_path)
    with pytest.raises(ValueError, match="the optimizer"):
        jnn.fit(
            **options | {"optimizer": optax.adamw(1e-3)}, epochs=4, checkpoint=path, resume=True
        )
    with pytest.warns(UserWarning, match="from jnn 0.1"):
        run = jnn.fit(**options, epochs=4, checkpoint=path, resume=True)
    assert_close(jnn.predict(stored.model, run.params, x), after_four, tolerance)
    assert jnn.fit(**options, epochs=5, checkpoint=path, resume=True).epochs == 5
