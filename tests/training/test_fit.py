import signal
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jnn
from jnn.training import batches
from jnn.training.loop import Loop
from tests.helpers import (
    CNN,
    EVERYTHING,
    KEY,
    MLP,
    NOISY,
    SHAPE,
    assert_close,
    assert_same,
    autodiff,
    blobs,
    labels,
    normal,
    random_params,
)

SGD = optax.sgd(0.1)


@pytest.mark.parametrize("batch_size", [1, 2, 5, 1000])
def test_equals_a_plain_loop_in_which_the_leftover_counts(batch_size):
    (x, y), params = blobs(5), random_params(MLP, (4,))
    optimizer = optax.adamw(optax.cosine_decay_schedule(0.1, 20), weight_decay=0.1)
    run = jnn.fit(
        MLP,
        (x, y),
        optimizer=optimizer,
        epochs=2,
        batch_size=batch_size,
        shuffle=False,
        params=params,
    )
    state, means = optimizer.init(params), [0, 0]
    for epoch, start in np.ndindex(2, 5):
        if start % batch_size == 0:
            rows = slice(start, start + batch_size)
            loss, grads = autodiff(MLP, params, x[rows], y[rows])
            updates, state = optimizer.update(grads, state, params)
            params = optax.apply_updates(params, updates)
            means[epoch] += loss * len(y[rows]) / 5
    assert_close(run.params, params)
    assert_close(run.history["loss"], means)


def test_starts_from_init_with_the_seed():
    assert_close(jnn.fit(MLP, blobs(), epochs=0, seed=7).params, MLP.init(jax.random.key(7)), 1e-6)


def test_each_epoch_is_a_new_permutation_from_the_seed():
    def visited(seed):
        x, params = np.arange(7.0), {"weight": np.ones((1, 1), np.float32)}
        run = jnn.fit(
            jnn.Dense(1, bias=False),
            (x, 0 * x),
            jnn.squared_error,
            optax.sgd(0),
            3,
            1,
            seed,
            params=params,
        )
        return np.sqrt(2 * run.step_losses).round().reshape(3, 7).tolist()

    epochs = visited(0)
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs)
    assert epochs[0] != epochs[1]
    assert epochs == visited(0) != visited(1)


def test_a_second_call_compiles_nothing_but_another_rate_is_not_mistaken_for_it():
    compiled = []

    def listen(event, duration, **_):
        compiled.extend([event] if "backend_compile" in event else [])

    def train(rate, **more):
        return jnn.fit(
            MLP, blobs(), optimizer=optax.adam(lambda step: rate), validation=blobs(9), **more
        )

    jax.monitoring.register_event_duration_secs_listener(listen)
    first = train(0.0123)
    assert compiled
    compiled.clear()
    train(0.0123, epochs=3, seed=5)
    assert not compiled
    jax.monitoring.unregister_event_duration_listener(listen)
    assert train(0.0124).history["val_loss"] != first.history["val_loss"]


def test_xor_from_lists_of_ints():
    data, model = ([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]), jnn.mlp([2, 8, 1])
    run = jnn.fit(model, data, jnn.squared_error, optax.adam(0.1), epochs=300)
    assert jnn.evaluate(model, run.params, data, jnn.squared_error)["accuracy"] == 1
    assert jnn.predict(model, run.params, [0, 1]).round().tolist() == [1]


def test_regression_by_a_line_search():
    x = normal(40, 2)
    run = jnn.fit(jnn.Dense(1), (x, x @ [2, -3] + 1), jnn.squared_error, optax.lbfgs(), epochs=10)
    assert_close(run.params, {"weight": np.array([[2], [-3]]), "bias": np.array([1])}, 1e-3)
    assert list(jnn.evaluate(jnn.Dense(1), run.params, (x, x[:, 0]), jnn.squared_error)) == ["loss"]


def test_early_stopping_returns_the_best_parameters():
    x, y = blobs()
    seen, held = [], (x, np.where(np.arange(50) % 3, y, (y + 1) % 3))
    run = jnn.fit(
        MLP,
        (x, y),
        optimizer=optax.adam(0.05),
        epochs=500,
        validation=held,
        patience=3,
        callback=seen.append,
    )
    best = run.history["val_loss"].argmin()
    assert run.epochs == len(seen) == best + 4 < 500
    assert_same(run.params, seen[best].params)
    assert jnn.evaluate(MLP, run.params, held)["loss"] == run.history["val_loss"][best]


def test_a_callback_stops_training_and_an_interruption_harms_no_array():
    params, (x, y) = jax.device_put((random_params(MLP, (4,)), blobs()))
    before = jax.tree.map(np.copy, (params, x))
    with pytest.raises(KeyboardInterrupt):
        jnn.fit(MLP, (x, y), params=params, callback=lambda run: signal.raise_signal(signal.SIGINT))
    assert (
        jnn.fit(MLP, (x, y), epochs=9, params=params, callback=lambda run: run.epochs == 2).epochs
        == 2
    )
    assert_same((params, x), before)


def test_ctrl_c_gets_its_turn_within_an_epoch(monkeypatch):
    """On a clock by which a step takes 10 ms, no call of the compiled loop may take two seconds."""
    calls, run = [], Loop.run
    monkeypatch.setattr(
        "jnn.training.epochs.time", SimpleNamespace(perf_counter=lambda: sum(calls))
    )

    def timed(loop, state, block, first, last):
        calls.append(0.01 * (last - first) * len(block.sizes))
        if sum(calls) > 10:
            signal.raise_signal(signal.SIGINT)
        return run(loop, state, block, first, last)

    monkeypatch.setattr(Loop, "run", timed)
    with pytest.raises(KeyboardInterrupt):
        jnn.fit(MLP, blobs(100_000), batch_size=1)
    assert 0.1 < max(calls) < 2


def test_statistics_see_each_batch_and_no_weight_decay():
    (x, y), model = blobs(5), jnn.Sequential(jnn.BatchNorm(momentum=0.5), jnn.Dense(3))
    run = jnn.fit(
        model, (x, y), optimizer=optax.adamw(0.1, weight_decay=5), batch_size=3, shuffle=False
    )
    mean, var = x[:3].mean(0) / 4 + x[3:].mean(0) / 2, 1 / 4 + x[:3].var(0) / 4 + x[3:].var(0) / 2
    assert_close(run.params["batchnorm1"]["running"], {"mean": mean, "var": var})
    assert_close(jnn.predict(model, run.params, x[:1])[0], jnn.predict(model, run.params, x)[0])


def test_batch_norms_gradient_in_a_short_batch():
    (x, y), model = (
        blobs(7),
        jnn.Sequential(jnn.Dense(5), jnn.Tanh(), jnn.BatchNorm(), jnn.Dense(3)),
    )
    params = random_params(model, (4,))
    run = jnn.fit(model, (x, y), optimizer=SGD, batch_size=4, shuffle=False, params=params)
    for rows in slice(4), slice(4, 7):
        grads = autodiff(model, params, x[rows], y[rows], jnn.Training(KEY))[1]
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
    assert_close(run.params["dense1"], params["dense1"])


def test_masks_differ_by_step():
    assert len(set(jnn.fit(NOISY, blobs(), optimizer=optax.sgd(0), epochs=4).history["loss"])) == 4


def test_frozen_layers_stay_as_they_are():
    params = random_params(NOISY, (4,))
    run = jnn.fit(
        NOISY, blobs(), optimizer=optax.adamw(0.1), params=params, frozen=["dense1", "batchnorm1"]
    )
    assert_same(
        [run.params["dense1"], run.params["batchnorm1"]], [params["dense1"], params["batchnorm1"]]
    )
    assert not np.allclose(run.params["dense2"]["bias"], params["dense2"]["bias"])


def test_trains_with_clipped_gradients():
    params, data = random_params(MLP, (4,)), blobs()
    grads = jnn.value_and_grad(MLP, jnn.cross_entropy, clip=0.5)(params, *data)[1]
    run = jnn.fit(MLP, data, optimizer=SGD, params=params, clip=0.5)
    assert_close(run.params, jax.tree.map(lambda p, g: p - 0.1 * g, params, grads))


def test_bfloat16_arithmetic_keeps_float32_parameters():
    data = normal(32, *SHAPE), labels(32)
    full, half = (
        jnn.fit(EVERYTHING, data, optimizer=SGD, epochs=8, compute_dtype=t)
        for t in (None, "bfloat16")
    )
    assert {leaf.dtype for leaf in jax.tree.leaves(half.params)} == {jnp.dtype("float32")}
    assert full.history["loss"][-1] < full.history["loss"][0]
    assert 0 < abs(half.history["loss"] - full.history["loss"]).max() < 0.1


def spoilt(part, value):
    data = [a.astype(float) for a in blobs()]
    data[part][17] = value
    return {"data": tuple(data)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (spoilt(0, np.nan), "row 17 of the inputs holds nan"),
        (spoilt(0, 1e60), "row 17 of the inputs holds 1e"),
        (spoilt(1, np.nan), "row 17 of the targets"),
        *((spoilt(1, label), f"row 17 has the target {label}") for label in (3, -1, 1.5)),
        ({"validation": spoilt(1, 3)["data"]}, "in the validation data, row 17"),
        ({"data": (normal(5, 4), labels(4))}, "5 rows of inputs but 4 targets"),
        ({"data": (normal(0, 4), labels(0))}, "no rows"),
        ({"data": ([[1, 2], [3]], [0, 1])}, "differ in length"),
        ({"data": (normal(2, 4), ["cat", "dog"])}, "must be rows of numbers"),
        ({"data": (normal(5, 7), labels(5))}, r"takes examples of shape \(4,\)"),
        ({"data": iter([blobs()]), "epochs": 2}, "only once"),
        ({"params": {"dense1": random_params(MLP, (4,))["dense1"]}}, "lacks dense2"),
        ({"batch_size": 0}, "batch_size"),
        ({"patience": 2}, "needs validation"),
        ({"frozen": ["dense9"]}, "cannot freeze 'dense9'"),
        ({"optimizer": optax.adam}, "optimizer must be like"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jnn.fit(MLP, **{"data": blobs()} | arguments)


@pytest.mark.parametrize(
    ("epochs", "rate", "place"),
    [(99, 1e10, "3: .* in loss, going forward"), (1, 1e38, "1: .* optimizer's update")],
)
def test_divergence_names_the_step_and_the_place(epochs, rate, place):
    data, params = (np.ones((2, 1)), np.full(2, 100.0)), {"weight": np.zeros((1, 1), np.float32)}
    with pytest.raises(jnn.Diverged, match=f"at step {place}.*Lower the learning rate"):
        jnn.fit(
            jnn.Dense(1, bias=False),
            data,
            jnn.squared_error,
            optax.sgd(rate),
            epochs,
            params=params,
        )


def test_files_and_loaders_train_as_arrays_do(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BLOCK_BYTES", 300)
    (x, y), options = blobs(), {"optimizer": SGD, "epochs": 2, "batch_size": 8}
    np.save(tmp_path / "x.npy", x)
    mapped, loader = (
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        [(x[i : i + 8], y[i : i + 8]) for i in range(0, 50, 8)],
    )
    for data, shuffle in ((mapped, y), True), (loader, False):
        run, expected = (jnn.fit(NOISY, d, shuffle=shuffle, **options) for d in (data, (x, y)))
        assert_close((run.params, run.history), (expected.params, expected.history))
        assert_close(jnn.evaluate(NOISY, run.params, data), jnn.evaluate(NOISY, run.params, (x, y)))
    for rows in mapped, loader, (batch for batch, _ in loader), [batch for batch, _ in loader]:
        assert_close(jnn.predict(NOISY, run.params, rows), NOISY.forward(run.params, x)[0])


def test_a_large_array_is_read_by_the_block_and_trains_the_same(monkeypatch):
    (x, y), options = blobs(), {"optimizer": SGD, "epochs": 2, "batch_size": 8}
    expected = jnn.fit(NOISY, (x, y), **options)
    monkeypatch.setattr("jnn.training.inputs.LARGE_BYTES", x.nbytes - 1)
    if jax.default_backend() == "cpu":
        monkeypatch.delattr("jnn.training.job.aligned")  # which would copy it whole
    assert_close(jnn.fit(NOISY, (x, y), **options).params, expected.params)


def test_the_progress_bar_shows_only_if_asked_or_on_a_terminal(capsys, monkeypatch):
    jnn.fit(MLP, blobs())
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    jnn.fit(MLP, blobs(), progress=True)
    assert "epoch 1/1, loss" in capsys.readouterr().err


def test_accuracy_counts_the_leftover_row():
    params, x = {"weight": np.eye(2, dtype=np.float32)}, np.float32([[1, 0]] * 5)
    assert jnn.evaluate(jnn.Dense(2, bias=False), params, (x, [0, 0, 0, 0, 1]))["accuracy"] == 0.8


@pytest.mark.parametrize("rows", [0, 1, 300])
def test_predict_any_number_of_rows(rows, monkeypatch):
    monkeypatch.setattr("jnn.training.evaluation.CPU_CHUNK_BYTES", 200_000)
    model = CNN.grow(jnn.Tanh(name="not_seen_before"))
    params, x = random_params(CNN, SHAPE), normal(300, *SHAPE)
    assert_close(jnn.predict(model, params, x[:rows]), model.forward(params, x)[0][:rows])


def test_arrays_on_an_accelerator_are_checked_and_used_there(monkeypatch, tmp_path):
    monkeypatch.setattr("jnn.training.inputs.on_accelerator", lambda a: isinstance(a, jax.Array))
    host = blobs()
    x, y = jax.device_put(host)
    run, expected = (jnn.fit(MLP, data, batch_size=8, validation=data) for data in ((x, y), host))
    assert_close((run.params, run.history), (expected.params, expected.history))
    assert_close(jnn.predict(MLP, run.params, x), MLP.forward(run.params, x)[0])
    jnn.fit(MLP, (x, y), batch_size=8, checkpoint=tmp_path / "run")
    resumed = jnn.fit(MLP, host, batch_size=8, checkpoint=tmp_path / "run", resume=True)
    sweep = jnn.sweep(MLP, (x, y), optimizer=optax.adam(1e-3), batch_size=8)
    assert_close((resumed.params, sweep.runs[0].params), (expected.params,) * 2)
    with pytest.raises(ValueError, match="row 7 of the inputs holds nan"):
        jnn.fit(MLP, (x.at[7, 1].set(np.nan), y))
