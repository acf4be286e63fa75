"""Four published MNIST results, each scored once on the test set, after its last epoch."""

import sys

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

import jnn

QUICK = "--quick" in sys.argv
(x, y), (x_test, y_test) = jnn.datasets.mnist()
if QUICK:
    x, y, x_test, y_test = x[:2560], y[:2560], x_test[:256], y_test[:256]


def nielsen(seed):
    """Neural Networks and Deep Learning, chapter 1: weights and biases from N(0, 1)."""
    model, rng = jnn.mlp([784, 30, 10], "sigmoid"), np.random.default_rng(seed)
    params = jax.tree.map(
        lambda leaf: rng.standard_normal(leaf.shape, np.float32), model.init(jax.random.key(0))
    )
    train = x[:50_000], y[:50_000]
    run = jnn.fit(model, train, jnn.squared_error, optax.sgd(3.0), 30, 10, seed, params=params)
    return jnn.evaluate(model, run.params, (x_test, y_test), jnn.squared_error)


def zhou(seed):
    """Victor Zhou's "CNNs, Part 2", as its Keras twin trains it."""
    model = jnn.Sequential(jnn.Conv(8, 3, bias=False), jnn.MaxPool(2), jnn.Flatten(), jnn.Dense(10))
    run = jnn.fit(
        model, (x - 0.5, y), optimizer=optax.sgd(0.005), epochs=3, batch_size=1, seed=seed
    )
    return jnn.evaluate(model, run.params, (x_test - 0.5, y_test))


def keras(seed):
    """Keras's "Simple MNIST convnet", which leaves the last tenth of the rows for validation."""
    model, train = jnn.models.convnet(), (x[:54_000], y[:54_000])
    adam = optax.adam(1e-3, eps=1e-7)
    run = jnn.fit(model, train, optimizer=adam, epochs=2 if QUICK else 15, seed=seed)
    return jnn.evaluate(model, run.params, (x_test, y_test))


def one_epoch(seed):
    """tuomaso's train_mnist_fast, on standardised pixels."""
    model, mean, std = jnn.models.fast(), x.mean(), x.std()
    adam = optax.adam(optax.cosine_onecycle_schedule(-(-len(x) // 256), 0.01), b1=0.7, b2=0.9)
    run = jnn.fit(model, ((x - mean) / std, y), optimizer=adam, batch_size=256, seed=seed)
    return jnn.evaluate(model, run.params, ((x_test - mean) / std, y_test))


PUBLISHED = {nielsen: 95.42, zhou: 97.44, keras: 99.22, one_epoch: 99.04}

figure = Figure(figsize=(8, 2.8), layout="constrained")
for ax, (experiment, published) in zip(figure.subplots(1, 4), PUBLISHED.items(), strict=True):
    found = np.array([100 * experiment(seed)["accuracy"] for seed in range(2 if QUICK else 5)])
    print(
        f"{experiment.__name__}: published {published}, "
        f"jnn {found.mean():.2f} ± {found.std(ddof=1):.2f} {found.round(2)}"
    )
    ax.plot(found, "o", label="jnn")
    ax.axhline(published, color="black", linestyle="--", label="published")
    ax.set(title=experiment.__name__, xlabel="seed", xticks=range(len(found)))
    ax.set_ylim(min(*found, published) - 0.5, max(*found, published) + 0.5)
figure.axes[0].set_ylabel("test accuracy (%)")
ax.legend(frameon=False, loc="lower right")
jnn.plots.save(figure, "runs/experiments/published.png")
