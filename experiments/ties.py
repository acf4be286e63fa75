"""What max-pooling's rule for ties does to the kernels' gradient, and to accuracy."""

import sys

import jax
import numpy as np
import optax

import jnn

QUICK = "--quick" in sys.argv
(x, y), test = jnn.datasets.mnist()
x, y = (x[:256], y[:256]) if QUICK else (x, y)
models = {
    ties: jnn.Sequential(
        jnn.Conv(16, 3, bias=False), jnn.MaxPool(2, ties=ties), jnn.Flatten(), jnn.Dense(10)
    )
    for ties in ("first", "all")
}

params = models["first"].init(jax.random.key(0), (28, 28, 1))
true, other = (
    jnn.per_example_grads(model, jnn.cross_entropy)(params, x[:1000], y[:1000])["conv1"]["weight"]
    for model in models.values()
)
error, size = (np.linalg.norm(a.reshape(len(a), -1), axis=1) for a in (other - true, true))
changed = (error / size)[error > 1e-4 * size]
print(
    f'ties="all" changes the gradient of {len(changed) / len(true):.0%} of the digits, '
    f"by a median of {np.median(changed):.0%}"
)

for ties, model in models.items():
    seeds = range(2 if QUICK else 5)
    sweep = jnn.sweep(
        model, (x, y), optimizer=optax.sgd(0.05), seeds=seeds, epochs=5, batch_size=32
    )
    found = [100 * jnn.evaluate(model, run.params, test)["accuracy"] for run in sweep.runs]
    print(f'ties="{ties}": test accuracy {np.mean(found):.2f} ± {np.std(found, ddof=1):.2f}')
