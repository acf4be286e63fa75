"""How often a sigmoid network solves XOR, by learning rate and width."""

import sys

import numpy as np
import optax
from matplotlib.figure import Figure

import jnn

QUICK = "--quick" in sys.argv
WIDTHS, SEEDS = ([3], 8) if QUICK else ([2, 3, 4, 8], 1000)
RATES = [0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0]
x, y = jnn.datasets.xor()[0]

figure = Figure(figsize=(5.5, 3.2), layout="constrained")
ax = figure.subplots()
print("rate   ", *(f"{rate:6g}" for rate in RATES))
for width in WIDTHS:
    model, shares = jnn.mlp([2, width, 1]), []
    for rate in RATES:  # one at a time: each keeps 1,000 histories of 10,000 epochs
        grid = {"learning_rate": [rate]}
        sweep = jnn.sweep(
            model, (x, y), jnn.squared_error, optax.sgd, grid, range(SEEDS), 10_000, 1
        )
        solved = [((jnn.predict(model, r.params, x)[:, 0] > 0.5) == y).all() for r in sweep.runs]
        shares.append(100 * np.mean(solved))
    print(f"width {width}", *(f"{share:6.1f}" for share in shares))
    ax.plot(RATES, shares, "o-", label=f"{width} hidden units")
ax.set(xscale="log", xlabel="learning rate", ylabel=f"solved, of {SEEDS:,} seeds (%)")
ax.legend(frameon=False)
jnn.plots.save(figure, "runs/experiments/xor.png")
