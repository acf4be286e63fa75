"""XOR and the CNN as neuralNet.js and cnn.js train them, beside jnn's defaults."""

import sys
from functools import partial

import jax
import numpy as np
import optax

import jnn

QUICK = "--quick" in sys.argv


def drawn(model, shape, draw):
    """Parameters of the model's shapes, from ``draw(shape)``."""
    start = model.init(jax.random.key(0), shape)
    return jax.tree.map(lambda leaf: draw(leaf.shape).astype(np.float32), start)


def by_default(data, preset, seed):
    rows = len(data.train[0])
    how = jnn.recipes.recipe(data.preprocessing, rows, preset)
    optimizer = how.build_optimizer(rows)
    run = jnn.fit(
        how.model, data.train, jnn.cross_entropy, optimizer, how.epochs, how.batch_size, seed
    )
    return jnn.evaluate(how.model, run.params, data.test)["accuracy"]


def neural_net_js(data, frozen, seed):
    """U[0, 1) everywhere, rate 0.3, 10,000 epochs in order. The original's biases never move."""
    model, loss, sgd = jnn.mlp([2, 3, 1]), jnn.squared_error, optax.sgd(0.3)
    params = drawn(model, (2,), np.random.default_rng(seed).random)
    run = jnn.fit(model, data.train, loss, sgd, 10_000, 1, 0, False, params, frozen=frozen)
    return jnn.evaluate(model, run.params, data.test, loss)["accuracy"]


def cnn_js(data, scaled, seed):
    """Rate 0.05, an image a step, one epoch. The original's weights are from N(0, 1)."""
    layers = jnn.Conv(16, 3, bias=False), jnn.MaxPool(2, ties="all"), jnn.Flatten(), jnn.Dense(10)
    model = jnn.Sequential(*layers)
    unscaled = drawn(model, (28, 28, 1), np.random.default_rng(seed).standard_normal)
    unscaled["dense1"]["bias"] *= 0
    params = None if scaled else unscaled
    try:
        run = jnn.fit(
            model, data.train, jnn.cross_entropy, optax.sgd(0.05), 1, 1, seed, False, params
        )
    except jnn.Diverged:
        return np.nan
    return jnn.evaluate(model, run.params, data.test)["accuracy"]


xor, seeds = jnn.datasets.load("xor"), range(3 if QUICK else 100)
for name, train in {
    "neuralNet.js": partial(neural_net_js, xor, ["*/bias"]),
    "neuralNet.js, with biases that train": partial(neural_net_js, xor, []),
    "jnn's default": partial(by_default, xor, None),
}.items():
    print(
        f"XOR, {name}: solved for {sum(train(seed) == 1 for seed in seeds)} of {len(seeds)} seeds"
    )

mnist = jnn.datasets.load("mnist")
if QUICK:
    mnist = jnn.datasets.Dataset(*((x[:640], y[:640]) for x, y in mnist), mnist.preprocessing, [])
for name, train in {
    "cnn.js": partial(cnn_js, mnist, False),
    "cnn.js, with scaled weights": partial(cnn_js, mnist, True),
    "jnn's default": partial(by_default, mnist, "cnn"),
}.items():
    found = [train(seed) for seed in range(1 if QUICK else 3)]
    print(f"CNN, {name}:", ", ".join("diverged" if np.isnan(a) else f"{a:.2%}" for a in found))
