"""Cohen and others (2021): under gradient descent the sharpness rises to 2 / rate, and stays."""

import sys

import numpy as np
import optax
from matplotlib.figure import Figure

import jnn

QUICK = "--quick" in sys.argv
ROWS, WIDTH, STEPS, EVERY = (200, 16, 400, 100) if QUICK else (5000, 200, 4000, 200)
x, y = (a[:ROWS] for a in jnn.datasets.mnist()[0])
x = (x - x.mean(0)).reshape(ROWS, -1)
model = jnn.mlp([784, WIDTH, WIDTH, 10], "tanh", output=None)

figure = Figure(figsize=(9, 3.4), layout="constrained")
losses, sharpnesses = figure.subplots(1, 2)
for limit in (12,) if QUICK else (14, 17, 20):
    params, loss, sharpness = None, [], []
    for _ in range(STEPS // EVERY):
        descent = optax.sgd(2 / limit)
        run = jnn.fit(model, (x, y), jnn.squared_error, descent, EVERY, ROWS, params=params)
        params, loss = run.params, [*loss, *run.history["loss"]]
        sharpness.append(jnn.curvature.sharpness(model, params, x, y, jnn.squared_error))
    late = np.mean(sharpness[-len(sharpness) // 4 :])
    print(
        f"2 / rate = {limit}: sharpness {sharpness[0]:.1f} at first, {late:.1f} in the last quarter"
    )
    (line,) = losses.semilogy(loss, linewidth=0.8, label=f"rate 2/{limit}")
    sharpnesses.plot(
        np.arange(1, len(sharpness) + 1) * EVERY, sharpness, ".", color=line.get_color()
    )
    sharpnesses.axhline(limit, color=line.get_color(), linestyle="--", linewidth=0.8)
losses.set(xlabel="step", ylabel="training loss")
sharpnesses.set(xlabel="step", ylabel="sharpness, and 2 / rate")
losses.legend(frameon=False)
jnn.plots.save(figure, "runs/experiments/edge_of_stability.png")
