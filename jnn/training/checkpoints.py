"""When a run writes its checkpoint, and how it reads one."""

import time
from pathlib import Path
from typing import Any

import jax

from jnn.core import trees
from jnn.core.arrays import is_key
from jnn.core.trees import Params
from jnn.storage import tensors
from jnn.training import devices
from jnn.training.history import History
from jnn.training.job import Job
from jnn.training.resuming import check_same
from jnn.training.step import State

KIND, BEST = "checkpoint", ("best", "best_ema")
Best = tuple[Params, Params]
"""The parameters that had the lowest validation loss, and their moving average then."""
MID_EPOCH_SECONDS = 5
"""The least time between checkpoints within an epoch."""
TIME_SHARE = 0.05
"""The most of a run's time that checkpoints may take."""


class Checkpoint:
    """A run's checkpoint file. ``header`` is all that a continuation must share with it."""

    def __init__(self, path: str | Path, job: Job, header: dict[str, Any]) -> None:
        self.path, self.job, self.header = Path(path), job, header
        self.written, self.cost = time.monotonic(), 0.0

    def exists(self, resume: bool) -> bool:
        """Whether there is a run to continue. Raises rather than let one be overwritten."""
        found = devices.gathered([self.path.exists()], self.job.mesh)
        if found.any() and not resume:
            raise FileExistsError(f"{self.path} holds an earlier run: resume it, or remove it")
        if found.any() != found.all():
            raise FileNotFoundError(f"{self.path} must be on every machine for a run to resume")
        return bool(found.all())

    def due(self, ends_epoch: bool) -> bool:
        wait = max(self.cost / TIME_SHARE, 0 if ends_epoch else MID_EPOCH_SECONDS)
        return time.monotonic() - self.written >= wait

    def write(self, state: State, history: History, best: Best | None) -> None:
        began = time.monotonic()
        if devices.writes_files(self.job.mesh):
            state = devices.local(state, self.job.mesh)
            leaves = jax.tree.leaves(state.optimizer)
            numbered = {str(i): _as_numbers(leaf) for i, leaf in enumerate(leaves)}
            arrays = state._replace(optimizer=numbered)._asdict()
            arrays |= {"history": history.to_arrays(), **dict(zip(BEST, best or (), strict=False))}
            tensors.write(self.path, KIND, self.header, arrays)
        self.written = time.monotonic()
        self.cost = self.written - began

    def read(self, fresh: State, history: History) -> tuple[State, Best | None]:
        """Return the stored state and best parameters, and fill in ``history``."""
        header, arrays = tensors.read(self.path, KIND)
        refusal = f"cannot resume from {self.path}"
        check_same(header, self.header, self.job.model, refusal)
        so_far = arrays["history"]
        reached = len(so_far["columns"]["loss"]) + bool(len(so_far["open_losses"]))
        if reached > self.job.epochs:
            raise ValueError(
                f"{refusal}: it has reached epoch {reached}, and epochs is {self.job.epochs}"
            )
        leaves, structure = jax.tree.flatten(fresh.optimizer)
        stored = [arrays["optimizer"][str(i)] for i in range(len(arrays.get("optimizer", ())))]
        if [leaf.shape for leaf in stored] != [_as_numbers(leaf).shape for leaf in leaves]:
            raise ValueError(f"{refusal}: the optimizer's state differs")
        history.restore(so_far)
        state = State(**{name: arrays.get(name, {}) for name in State._fields})._replace(
            params=trees.merge(fresh.params, arrays["params"]),
            ema=trees.merge(fresh.ema, arrays.get("ema", {})),
            optimizer=jax.tree.unflatten(structure, map(_typed_like, stored, leaves)),
        )
        likes = zip((fresh.params, fresh.ema), BEST, strict=True)
        best = tuple(trees.merge(like, arrays.get(name, {})) for like, name in likes)
        return jax.device_put((state, best if "best" in arrays else None))


def _as_numbers(leaf: jax.Array) -> jax.Array:
    """An optimizer that adds noise keeps a key."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _typed_like(stored: Any, leaf: jax.Array) -> Any:
    return (
        jax.random.wrap_key_data(stored, impl=jax.random.key_impl(leaf)) if is_key(leaf) else stored
    )
