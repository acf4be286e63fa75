"""The default recipe on hard kinds of pictures, made from MNIST and read from folders of files."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import jnn

KINDS = {  # how many, their side, and their pixels given the ink from 0 to 1
    "bright and faint": (1651, 64, lambda ink: np.uint8(255 * (0.8 - 0.2 * ink))[..., None] - TINT),
    "dark": (1651, 32, lambda ink: np.uint8(2 + 10 * ink)),
    "12-bit": (1651, 32, lambda ink: np.uint16(900 + 3000 * ink)),
    "only 200": (200, 64, lambda ink: np.uint8(255 * (0.8 - 0.6 * ink))[..., None] - TINT),
}
TINT = np.uint8([0, 5, 10])


def accuracy(folder: str, seed: int) -> float:
    data = jnn.datasets.load(folder, seed=seed)
    rows = len(data.train[0])
    recipe = jnn.recipes.recipe(data.preprocessing, rows)
    settings = recipe.build_optimizer(rows), recipe.epochs, recipe.batch_size, seed
    run = jnn.fit(recipe.model, data.train, jnn.cross_entropy, *settings)
    return jnn.evaluate(recipe.model, run.params, data.test)["accuracy"]


def main() -> None:
    (x, y), _ = jnn.datasets.mnist()
    for name, (count, side, pixels) in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            for i in range(count):
                ink = np.clip(Image.fromarray(x[i, ..., 0]).resize((side, side)), 0, 1)
                Path(folder, str(y[i])).mkdir(exist_ok=True)
                Image.fromarray(pixels(ink)).save(Path(folder, str(y[i]), f"{i}.png"))
            found = [100 * accuracy(folder, seed) for seed in range(10)]
        print(f"{name}: lowest {min(found):.1f}, mean {np.mean(found):.1f}", flush=True)


if __name__ == "__main__":
    main()
