"""When a run writes its checkpoint, and whether it may continue from one."""

import re
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jnn import trees
from jnn.storage import tensors
from jnn.training import data as inputs
from jnn.training import sharding
from jnn.training.history import History
from jnn.training.job import Job
from jnn.training.loop import Program, State
from jnn.training.optimizers import signature
from jnn.trees import Params

KIND = "checkpoint"
MID_EPOCH_SECONDS = 5
"""The least time between checkpoints within an epoch."""
TIME_SHARE = 0.05
"""The most of a run's time that checkpoints may take."""


class Checkpoint:
    """A run's checkpoint file. ``settings`` is all that a continuation must share with it."""

    def __init__(self, path: str | Path, job: Job, settings: dict[str, Any]) -> None:
        self.path, self.job, self.settings = Path(path), job, settings
        self.written, self.cost = time.monotonic(), 0.0

    def exists(self, resume: bool) -> bool:
        """Whether there is a run to continue. Raises rather than let one be overwritten."""
        found = sharding.gathered([self.path.exists()], self.job.mesh)
        if found.any() and not resume:
            raise FileExistsError(f"{self.path} holds an earlier run: resume it, or remove it")
        if found.any() != found.all():
            raise FileNotFoundError(f"{self.path} must be on every machine for a run to resume")
        return bool(found.all())

    def due(self, ends_epoch: bool) -> bool:
        wait = max(self.cost / TIME_SHARE, 0 if ends_epoch else MID_EPOCH_SECONDS)
        return time.monotonic() - self.written >= wait

    def write(self, state: State, history: History, best: Params | None) -> None:
        began = time.monotonic()
        if sharding.writes_files(self.job.mesh):
            state = sharding.local(state, self.job.mesh)
            numbered = {str(i): leaf for i, leaf in enumerate(jax.tree.leaves(state.optimizer))}
            arrays = state._replace(optimizer=numbered)._asdict()
            arrays |= {"history": history.to_arrays(), "best": best or {}}
            tensors.write(self.path, KIND, {"settings": self.settings}, arrays)
        self.written = time.monotonic()
        self.cost = self.written - began

    def read(self, fresh: State, history: History) -> tuple[State, Params | None]:
        """Return the stored state and best parameters, and fill in ``history``."""
        header, arrays = tensors.read(self.path, KIND)
        if changes := _differences(header["settings"], self.settings):
            raise ValueError(f"cannot resume from {self.path}: {'; '.join(changes)}")
        done = len(arrays["history"]["columns"]["loss"]) + bool(
            len(arrays["history"]["open_sizes"])
        )
        if done > self.job.epochs:
            raise ValueError(
                f"cannot resume from {self.path}: it has reached epoch {done}, "
                f"and epochs is {self.job.epochs}"
            )
        leaves, structure = jax.tree.flatten(fresh.optimizer)
        stored = [arrays["optimizer"][str(i)] for i in range(len(arrays.get("optimizer", ())))]
        if [leaf.shape for leaf in stored] != [leaf.shape for leaf in leaves]:
            raise ValueError(f"cannot resume from {self.path}: the optimizer's state differs")
        history.restore(arrays["history"])
        parts = {name: arrays.get(name, {}) for name in State._fields}
        state = State(**parts)._replace(optimizer=jax.tree.unflatten(structure, stored))
        return jax.device_put((state, arrays.get("best")))


def describe(job: Job, program: Program, state: State, **others: Any) -> dict[str, Any]:
    """All that decides a run's result, but for the number of epochs and the devices."""
    objective = job.objective
    weights = trees.select(state.params, objective.trains)
    layers = {f"layer {path}": _words(layer) for path, layer in job.model.walk()}
    return layers | {
        "loss": objective.loss.value.__name__,
        "optimizer": np.asarray(signature(program.optimizer, weights)).tolist(),
        "rule": objective.rule and repr(objective.rule),
        "clip": objective.clip,
        "frozen": sorted(objective.frozen),
        "dtype": str(job.checker.dtype),
        "compute_dtype": objective.compute_dtype and str(objective.compute_dtype),
        "the given params": job.params and trees.fingerprint(*jax.tree.leaves(job.params)),
        **others,
    }


def describe_data(data: Any) -> str | None:
    if not inputs.is_pair(data):
        return None if data is None else "batches from an iterable"
    x, y = inputs.unpack(data)
    return f"{len(x)} rows of shape {x.shape[1:]} with checksum {trees.fingerprint(x, y)}"


def _words(layer: Any) -> str:
    """A layer's settings, less the addresses of any functions among them."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(layer))


def _differences(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changes = [
        f"{name} was {then.get(name)} and is now {now.get(name)}"
        for name in then | now
        if name != "optimizer" and then.get(name) != now.get(name)
    ]
    if not changes and not np.allclose(then["optimizer"], now["optimizer"], 1e-4, 0, True):
        changes.append("the optimizer, its learning rate or its schedule is not the same")
    return changes
