"""Karpathy's nanoGPT recipe for a CPU, on the characters of the text file that is named last."""

import sys
from pathlib import Path

import jax
import numpy as np
import optax

import jnn

QUICK = "--quick" in sys.argv
CONTEXT, BATCH, STEPS = (8, 12, 101) if QUICK else (64, 12, 2000)

text = Path(sys.argv[-1]).read_text(encoding="utf-8")
characters, ids = np.unique(list(text), return_inverse=True)
train, validation = np.split(ids.astype(np.int32), [len(ids) * 9 // 10])


def windows(ids, starts):
    """Each window, and the same one character on."""
    rows = ids[starts[:, None] + np.arange(CONTEXT + 1)]
    return rows[:, :-1], rows[:, 1:]


def as_in_gpt2(path, leaf):
    """Weights start N(0, 0.02), and smaller where they add to the 8 residual sums."""
    adds = path[-2].key in ("output", "dense2")
    return rng.normal(0, 0.02 / 8 ** (adds / 2), leaf.shape) if leaf.ndim > 1 else leaf


rng = np.random.default_rng(0)
model = jnn.models.gpt(len(characters), CONTEXT, *((1, 1, 8) if QUICK else ()))
rate = optax.warmup_cosine_decay_schedule(0, 1e-3, 100, STEPS, 1e-4)
matrices = jax.tree_util.Partial(jax.tree.map, lambda leaf: leaf.ndim > 1)
optimizer = optax.chain(
    optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.99, weight_decay=0.1, mask=matrices)
)
starts = rng.integers(len(train) - CONTEXT, size=STEPS * BATCH)
params = jax.tree.map_with_path(as_in_gpt2, model.init(jax.random.key(0), (CONTEXT,)))
options = {"optimizer": optimizer, "batch_size": BATCH, "params": params}
run = jnn.fit(model, windows(train, starts), frozen=["*/bias"], **options)  # it has no biases

held = windows(validation, np.arange(0, len(validation) - CONTEXT, CONTEXT))
print(f"validation loss {jnn.evaluate(model, run.params, held)['loss']:.3f}")
drawn = jnn.models.sample(model, run.params, train[:1], 200, jax.random.key(0), 0.8)
print(repr("".join(characters[drawn])))
