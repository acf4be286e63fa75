"""Whether a run is the one that wrote a checkpoint."""

import dataclasses
import re
import warnings
from typing import Any

import jax
import numpy as np
import optax

from jnn import host
from jnn.core import trees
from jnn.core.arrays import count_rows
from jnn.core.layer import Layer
from jnn.core.shapes import example_of, shapes_of
from jnn.core.wrapper import unwrapped
from jnn.training import inputs
from jnn.training.job import Job
from jnn.training.loop import Loop
from jnn.training.signature import signature
from jnn.training.step import State
from jnn.version import VERSION

OPTIMIZER = "the optimizer, its learning rate or its schedule"
ITERABLE = "batches from an iterable"


def describe(job: Job, loop: Loop, state: State, data: Any, **chosen: Any) -> dict[str, Any]:
    """All that decides a run's result, but for the number of epochs and the devices."""
    objective, optimizer = job.objective, loop.step.optimizer
    settings = {f"layer {path}": _words(layer) for path, layer in job.model.walk()} | {
        "the model": _words(job.model),
        "loss": getattr(objective.loss.value, "__name__", None),
        "optimizer": signature(optimizer, state.params),
        "rule": objective.rule and _words(objective.rule),
        "clip": objective.clip and float(objective.clip),
        "hooks": job.hooks.names + [f"ema={job.hooks.ema}"] * (job.hooks.ema is not None),
        "frozen": sorted(objective.frozen),
        "dtype": str(job.checker.dtype),
        "compute_dtype": objective.compute_dtype and str(objective.compute_dtype),
        "the given params": job.params and host.fingerprint(*jax.tree.leaves(job.params)),
    }
    for name, given in ("the training data", data), ("validation", job.validation):
        is_stream = given is not None and not inputs.is_arrays(given)
        settings[name] = ITERABLE if is_stream else given and _rows(given)
        if is_stream:
            first = (
                getattr(job.source, "first", None)
                if name != "validation"
                else next(iter(given), None)
            )
            settings[f"the first batch of {name}"] = _rows(first)
    return {
        "settings": settings | chosen,
        "traced": job.digests | {OPTIMIZER: optimizer.program},
        "traced by": f"jnn {VERSION}, JAX {jax.__version__} and Optax {optax.__version__}",
    }


def check_same(then: dict[str, Any], now: dict[str, Any], model: Layer, refusal: str) -> None:
    """Raise if anything differs, naming it. What the file does not record cannot be compared."""
    old, new, layers = (
        {"hooks": []} | then["settings"],
        now["settings"],
        dict(model.walk(containers=True)),
    )
    stored = {name.removeprefix("layer "): old[name] for name in old if name.startswith("layer ")}
    changes = [
        f"layer {path} was {words} and is now {layers.get(path)!r}"
        for path, words in stored.items()
        if path not in layers or not _is_as(layers[path], words)
    ]
    changes += [
        f"layer {path} is new"
        for path, _ in model.walk()
        if not any(trees.is_inside(path, known) for known in stored)
    ]
    if not changes and not _is_as(model, old.get("the model", new["the model"])):
        changes.append(f"the model was {old['the model']} and is now {new['the model']}")
    changes += [
        f"{name} was {old[name]} and is now {new.get(name)}"
        for name in old
        if not name.startswith(("layer ", "the model", "optimizer")) and old[name] != new.get(name)
    ]
    is_comparable = then.get("traced by") == now["traced by"]
    if not changes and is_comparable:
        parts = then["traced"] | now["traced"]
        changes = [
            f"{p} is not the same" for p in parts if then["traced"].get(p) != now["traced"].get(p)
        ]
    elif not (changes or _moves_alike(old["optimizer"], new["optimizer"])):
        changes = [f"{OPTIMIZER} is not the same"]
    if changes:
        raise ValueError(f"{refusal}: {'; '.join(changes)}")
    if not is_comparable:
        warnings.warn(
            f"this checkpoint is from {then.get('traced by', 'jnn 0.1')}, so it cannot show "
            "whether the code of the optimizer, or of your own layers and loss, has changed. "
            "Their settings and the data are the same",
            stacklevel=4,
        )


def _moves_alike(old: list[float] | None, new: list[float] | None) -> bool:
    return old is None or new is None or np.allclose(old, new, 1e-4, 0, equal_nan=True)


def _rows(data: Any) -> str:
    batch = inputs.unpack(data)
    shape, checksum = shapes_of(example_of(batch.x)), host.fingerprint(*jax.tree.leaves(batch))
    return f"{count_rows(batch)} rows of shape {shape} with checksum {checksum}"


def _words(described: Any) -> str:
    """A layer's or a rule's settings, less the addresses of any functions among them."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(described))


def _is_as(layer: Layer, stored: str) -> bool:
    """A setting that is newer than the file must have its default."""
    words = _words(layer)
    for _, inner in layer.walk(containers=True):
        for field in dataclasses.fields(unwrapped(inner)):
            if not re.search(rf"\b{field.name}=", stored):
                words = re.sub(
                    rf"(, )?\b{field.name}={re.escape(repr(field.default))}(?=[,)])", "", words
                )
    return words == stored
