"""Backpropagation against the rules that avoid it, with each hidden layer's angle to it."""

import sys

import numpy as np
import optax
from matplotlib.figure import Figure

import jnn

QUICK = "--quick" in sys.argv
EPOCHS, SEEDS = (2, 2) if QUICK else (10, 3)
(x, y), test = jnn.datasets.mnist()
x, y = (x[:5120], y[:5120]) if QUICK else (x, y)
x = x.reshape(len(x), -1)
model = jnn.mlp([784, 256, 256, 10], "tanh", output=None)
adam = optax.adam(optax.cosine_decay_schedule(2e-3, EPOCHS * -(-len(x) // 128)))
WAYS = {
    "backpropagation": {},
    "feedback alignment": {"rule": jnn.rules.FeedbackAlignment()},
    "direct feedback alignment": {"rule": jnn.rules.DirectFeedbackAlignment()},
    "sign symmetry": {"rule": jnn.rules.SignSymmetry()},
    "hidden layers frozen": {"frozen": ["dense1", "dense2"]},
}


def train(seed, rule=None, frozen=()):
    """The test accuracy, and the angles before training and after each epoch."""
    angles = []

    def measure(run):
        batch = x[:1000], y[:1000]
        angles.append(
            jnn.rules.angles(model, jnn.cross_entropy, run.params, *batch, rule, run.feedback)
        )

    options = {"optimizer": adam, "seed": seed, "rule": rule, "frozen": frozen}
    if rule:
        measure(jnn.fit(model, (x, y), epochs=0, **options))
    run = jnn.fit(model, (x, y), epochs=EPOCHS, callback=measure if rule else None, **options)
    return 100 * jnn.evaluate(model, run.params, test)["accuracy"], angles


figure = Figure(figsize=(8, 3), layout="constrained")
axes = dict(zip(["dense1", "dense2"], figure.subplots(1, 2, sharey=True), strict=True))
for name, way in WAYS.items():
    found, angles = zip(*(train(seed, **way) for seed in range(SEEDS)), strict=True)
    print(f"{name}: test accuracy {np.mean(found):.2f} ± {np.std(found, ddof=1):.2f}")
    for layer, ax in axes.items() if "rule" in way else ():
        mean = np.mean([[epoch[layer] for epoch in run] for run in angles], 0)
        print(f"  {layer}: {mean[0]:.0f} degrees at first, {mean[-1]:.0f} at the end")
        ax.plot(mean, "o-", label=name)
        ax.set(title=layer, xlabel="epoch", ylim=(0, 100))
axes["dense1"].set_ylabel("degrees from the true gradient")
axes["dense2"].legend(frameon=False)
jnn.plots.save(figure, "runs/experiments/alignment.png")
