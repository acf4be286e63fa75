"""Power and others (2022), Nanda and others (2023): generalising long after memorising."""

import sys

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

import jnn

QUICK = "--quick" in sys.argv
PRIME, WIDTH, STEPS = (7, 16, 20) if QUICK else (53, 128, 10_000)
pairs = np.random.default_rng(0).permutation(np.argwhere(np.ones((PRIME, PRIME))))
x = np.c_[pairs, np.full(len(pairs), PRIME)]  # a, b, "="
y, seen = pairs.sum(1) % PRIME, len(pairs) * 2 // 5

small = jax.nn.initializers.normal(WIDTH**-0.5)
model = jnn.Sequential(
    *(jnn.Embedding(PRIME + 1, WIDTH, weight_init=small), jnn.Positions(3)),
    *(jnn.Residual(jnn.Attention(4, causal=True, bias=False)), jnn.Last()),
    jnn.Residual(jnn.Dense(4 * WIDTH), jnn.ReLU(), jnn.Dense(WIDTH)),
    jnn.Dense(PRIME, bias=False),
)
run = jnn.fit(
    model,
    (x[:seen], y[:seen]),
    optimizer=optax.adamw(1e-3, b2=0.98, weight_decay=1.0),
    epochs=STEPS,
    batch_size=seen,
    validation=(x[seen:], y[seen:]),  # only to be drawn
    metrics={"accuracy": lambda logits, y: logits.argmax(-1) == y},
    monitor=lambda step: {"norm": optax.tree.norm(step.params)},
)

figure = Figure(figsize=(9, 3.4), layout="constrained")
accuracies, norms = figure.subplots(1, 2)
for name, column in ("training", "accuracy"), ("test", "val_accuracy"):
    reached = np.flatnonzero(run.history[column] > 0.99)
    print(f"{name} accuracy passes 99% at step {reached[0] + 1 if len(reached) else 'none'}")
    accuracies.semilogx(np.arange(1, STEPS + 1), run.history[column], label=name)
norms.semilogx(np.arange(1, STEPS + 1), run.monitored["norm"])
accuracies.set(xlabel="step", ylabel="accuracy")
norms.set(xlabel="step", ylabel="norm of the parameters")
accuracies.legend(frameon=False)
jnn.plots.save(figure, "runs/experiments/grokking.png")
