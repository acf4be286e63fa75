import csv
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jnn
from tests.helpers import MLP, NOISY, assert_close, blobs


@pytest.mark.parametrize(("small_step", "devices"), [(10**9, 0), (0, 0), (10**9, 2)])
def test_each_run_is_the_lone_fit(small_step, devices, monkeypatch):
    monkeypatch.setattr(sys.modules["jnn.training.sweep"], "SMALL_STEP", small_step)
    options = {"epochs": 2, "batch_size": 16, "validation": blobs(9)}
    grid, chosen = (
        {"learning_rate": [0.01, 0.1], "momentum": [0.5]},
        jax.devices("cpu")[:devices] or None,
    )
    sweep = jnn.sweep(
        NOISY, blobs(), optimizer=optax.sgd, grid=grid, seeds=[4, 9, 2], devices=chosen, **options
    )
    assert [(r.settings["learning_rate"], r.seed) for r in sweep.runs] == [
        (a, b) for a in (0.01, 0.1) for b in (4, 9, 2)
    ]
    for run in sweep.runs:
        lone = jnn.fit(
            NOISY, blobs(), optimizer=optax.sgd(**run.settings), seed=run.seed, **options
        )
        assert_close((run.params, run.history), (lone.params, lone.history))


def test_settings_that_are_no_floats_in_float64(float64):
    data, grid = (
        (blobs()[0].astype(float), blobs()[1]),
        {"learning_rate": [0.1], "momentum": [0.9], "nesterov": [False, True]},
    )
    for run in jnn.sweep(MLP, data, optimizer=optax.sgd, grid=grid, epochs=2).runs:
        assert_close(
            run.params,
            jnn.fit(MLP, data, optimizer=optax.sgd(**run.settings), epochs=2).params,
            1e-12,
        )


def test_divergence_the_best_setting_and_the_ensemble(tmp_path):
    (x, y), model = blobs(), jnn.mlp([4, 8, 3], "relu", None)
    grid = {"learning_rate": [1e30, 1e-4, 0.3]}
    sweep = jnn.sweep(
        model,
        (x, y),
        optimizer=optax.sgd,
        grid=grid,
        seeds=range(3),
        epochs=5,
        validation=blobs(20),
    )
    assert [run.diverged for run in sweep.runs] == [True] * 3 + [False] * 6
    assert sweep.best.settings == {"learning_rate": 0.3}
    last = [run.history["val_loss"][-1] for run in sweep.runs[6:]]
    assert_close(
        [sweep.summary()[2][k] for k in ("val_loss", "val_loss_sd")],
        [np.mean(last), np.std(last, ddof=1)],
    )
    votes = [jax.nn.softmax(model.forward(run.params, x)[0]) for run in sweep.runs[6:]]
    assert_close(sweep.predict(x), np.mean(votes, 0))
    sweep.to_csv(tmp_path / "sweep.csv")
    rows = list(csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines()))
    assert (len(rows), float(rows[-1]["val_loss"])) == (45, last[-1])
    assert len(jnn.plots.sweep_curves(sweep).axes[0].collections) == 3


def test_a_run_whose_validation_loss_is_nan_has_diverged():
    loss = jnn.Loss(lambda y, t: ((y[:, 0] - t) ** 2 + 0 * jnp.sqrt(1 - t * y[:, 0])) / 2)
    data, held = (np.ones((4, 1)), np.full(4, 0.1)), (np.ones((1, 1)), np.full(1, 20.0))
    grid, params = {"learning_rate": [10, 3, 1, 1e-6]}, {"weight": np.zeros((1, 1), "f4")}
    sweep = jnn.sweep(
        jnn.Dense(1, bias=False), data, loss, optax.sgd, grid, params=params, validation=held
    )
    assert [run.diverged for run in sweep.runs] == [True, True, True, False]
    assert sweep.best.settings == {"learning_rate": 1e-6}


def test_under_another_random_number_generator():
    with jax.default_prng_impl("rbg"):
        for run in jnn.sweep(NOISY, blobs(), optimizer=optax.sgd(0.1), seeds=range(8)).runs:
            lone = jnn.fit(NOISY, blobs(), optimizer=optax.sgd(0.1), seed=run.seed)
            assert_close(run.params, lone.params)


def test_the_default_xor_recipe_solves_seeds_0_to_99():
    data = jnn.datasets.load("xor")
    recipe = jnn.recipes.recipe(data.preprocessing, 4)
    sweep = jnn.sweep(
        recipe.model,
        data.train,
        optimizer=recipe.build_optimizer(4),
        seeds=range(100),
        epochs=recipe.epochs,
        batch_size=recipe.batch_size,
    )
    assert [jnn.evaluate(recipe.model, r.params, data.test)["accuracy"] for r in sweep.runs] == [
        1
    ] * 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": 8}, "seeds must be a list"),
        ({"seeds": range(10**12)}, "at most 100,000"),
        ({"grid": {"learning_rate": []}}, "one or more"),
    ],
)
def test_bad_grids(arguments, message):
    with pytest.raises(ValueError, match=message):
        jnn.sweep(MLP, blobs(), **arguments)


def test_the_default_optimizer_is_fits():
    assert_close(jnn.sweep(MLP, blobs()).runs[0].params, jnn.fit(MLP, blobs()).params)
