"""Check what `fit` or `sweep` was given, and run the compiled loop in short stretches."""

import fnmatch
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jnn import trees
from jnn.gradients.hooks import Rule
from jnn.gradients.objective import Objective
from jnn.layers.base import Layer, Shape, Wrapper, as_float, positive
from jnn.layers.containers import parameter_shapes
from jnn.layers.workload import workload
from jnn.losses import Loss
from jnn.memory import aligned
from jnn.training import data as inputs
from jnn.training import sharding
from jnn.training.batches import Arrays, Block, Stream, prefetched
from jnn.training.history import History
from jnn.training.loop import Program, State, compiled_advance, compiled_start
from jnn.training.optimizers import recognised
from jnn.trees import Params

STRETCH_SECONDS = 0.5
"""How long the compiled loop runs before Ctrl-C, the progress bar and checkpoints get a turn."""
MOST_EPOCHS = 10_000_000


class Stretch(NamedTuple):
    """Some steps just taken."""

    before: State
    after: State
    block: Block
    first: int
    losses: np.ndarray
    ends_epoch: bool


@dataclass(frozen=True)
class Job:
    """A model, its checked data and what to minimise."""

    model: Layer
    objective: Objective
    checker: inputs.Checker
    source: Arrays | Stream
    epochs: int
    params: Params | None
    mesh: Mesh | None

    def program(self, build: Callable[..., Any], settings: Params) -> Program:
        shapes = trees.select(
            parameter_shapes(self.model, self.checker.shape), self.objective.trains
        )
        weights = jax.tree.map(lambda s: jax.ShapeDtypeStruct(s.shape, self.checker.dtype), shapes)
        optimizer = recognised(build, settings, weights)
        return Program(self.objective, optimizer, self.source.padded, self.mesh)

    def start(self, program: Program, seeds: Any, settings: Params) -> State:
        shape, dtype = self.checker.shape, self.checker.dtype
        start = compiled_start(program, self.model, shape, dtype, np.ndim(seeds) > 0)
        return start(np.uint32(seeds), self.params, settings)

    def check_validation(self, validation: Any) -> None:
        """Find a mistake in the validation data now, not after an epoch."""
        if inputs.is_pair(validation):
            try:
                x, y = inputs.unpack(validation)
                self.checker.inputs(x[:1] if inputs.stays_on_host(x) else x)
                self.checker.targets(y, len(x))
            except ValueError as error:
                raise ValueError(f"in the validation data, {error}") from None
        elif isinstance(validation, Iterator) or not isinstance(validation, Iterable | None):
            raise ValueError(
                "validation must be (x, y), or batches that can be read again each epoch; "
                f"got a {type(validation).__name__}"
            )

    def first_steps(self, runs: int) -> int:
        """A guess, on the safe side, at the steps that fit in a stretch."""
        if self.mesh:
            return 1  # nothing tells how long an exchange between the devices takes
        load = workload(self.model, self.checker.shape)
        work = load.row_products * self.source.width + 10 * load.parameter_bytes  # the update too
        return max(1, int(2e9 / (runs * (work + 1e4))))

    def stretches(
        self, program: Program, state: State, seeds: Any, history: History, by_epoch: bool
    ) -> Iterator[Stretch]:
        """Train from where ``history`` ends. With ``by_epoch``, a stretch ends with each epoch."""
        advance = compiled_advance(program, np.ndim(seeds) > 0)
        steps, epochs = self.first_steps(np.size(seeds)), range(history.epoch, self.epochs)
        for block in prefetched(self.source.blocks(seeds, epochs, len(history.open_sizes))):
            x, y, order = sharding.place(block[:3], self.mesh) if self.mesh else block[:3]
            x, y = (a if isinstance(a, jax.Array) else jax.device_put(a) for a in (x, y))
            first = 0
            while first < len(block.sizes):
                last = min(first + steps, len(block.sizes))
                ends = block.ends[slice(*np.searchsorted(block.ends, [first, last], "right"))]
                if by_epoch and len(ends):
                    last, ends = int(ends[0]), ends[:1]
                began = time.perf_counter()
                after, losses = advance(state, x, y, order, first, last)
                losses = np.asarray(losses.addressable_data(0) if self.mesh else losses)
                seconds = sharding.gathered([time.perf_counter() - began], self.mesh).max()
                steps = max(1, min(8 * steps, int((last - first) * STRETCH_SECONDS / seconds)))
                losses = losses[..., first:last]
                history.add_steps(losses, block.sizes[first:last], ends - first)
                yield Stretch(state, after, block, first, losses, last in ends[-1:])
                state, first = after, last


def prepare(
    model: Layer,
    data: Any,
    loss: Loss,
    epochs: int,
    batch_size: int,
    shuffle: bool,
    params: Params | None,
    mesh: Mesh | None = None,
    rule: Rule | None = None,
    clip: float | None = None,
    frozen: Sequence[str] = (),
    compute_dtype: Any = None,
) -> Job:
    Objective(model, loss)  # refuses what is no model or no loss
    if positive(epochs, "epochs", least=0) > MOST_EPOCHS:
        raise ValueError(f"epochs must be at most {MOST_EPOCHS:,}, got {epochs:,}")
    batch_size, multiple = positive(batch_size, "batch_size"), mesh.size if mesh else 1
    batches = None if inputs.is_pair(data) else iter(data)
    first = data if batches is None else next(batches, None)
    x, y = inputs.unpack(first)
    shape = inputs.example_shape(model, x.shape)
    if params is None:
        dtype = jax.dtypes.canonicalize_dtype(np.float32 if x.dtype == np.float32 else float)
    else:
        params = trees.unflatten({k: as_float(v) for k, v in trees.flatten(params).items()})
        dtype = inputs.checked_dtype(model, params, shape)
        if broken := [
            path for path, leaf in trees.flatten(params).items() if not trees.finite(leaf)
        ]:
            raise ValueError(f"params holds NaN or infinity in {', '.join(broken)}")
    checker = inputs.Checker(model, loss, shape, dtype)

    batch_size = len(x) if batches else min(batch_size, len(x))
    width = -(-batch_size // multiple) * multiple
    source: Arrays | Stream
    if batches:
        if batches is data and epochs > 1:
            raise ValueError(
                "a generator can be read only once, so it cannot serve several epochs: "
                "pass a list, a data loader or another object that starts anew"
            )
        source = Stream(itertools.chain([first], batches), data, checker, width, multiple)
    elif inputs.stays_on_host(x):
        source = Arrays(x, checker.targets(y, len(x)), batch_size, width, shuffle, checker)
    else:
        x, y = checker.batch((x, y), 0)
        if isinstance(x, np.ndarray) and jax.default_backend() == "cpu":
            x = aligned(x)
        x, y = sharding.place((x, y), mesh)
        source = Arrays(x, y, batch_size, width, shuffle)

    compute_dtype = None if compute_dtype is None else jnp.dtype(compute_dtype)
    if compute_dtype is not None and not jnp.issubdtype(compute_dtype, jnp.floating):
        raise ValueError(
            f"compute_dtype must be a float type such as bfloat16, got {compute_dtype}"
        )
    still = _frozen_paths(model, shape, frozen)
    objective = Objective(_at_rest(model, still), loss, rule, clip, compute_dtype, still)
    return Job(model, objective, checker, source, int(epochs), params, mesh)


def checked_seed(seed: int) -> int:
    if positive(seed, "a seed", least=0) >= 2**32:
        raise ValueError(f"a seed must be below 2**32, got {seed}")
    return int(seed)


def _frozen_paths(model: Layer, shape: Shape, names: Sequence[str]) -> frozenset[str]:
    paths, frozen = list(trees.flatten(parameter_shapes(model, shape))), set()
    for name in [names] if isinstance(names, str) else names:
        found = fnmatch.filter(paths, name) + fnmatch.filter(paths, f"{name}/*")
        if not found:
            raise ValueError(f"cannot freeze {name!r}: the parameters are {', '.join(paths)}")
        frozen.update(found)
    if all(path in frozen or trees.is_statistic(path) for path in paths):
        raise ValueError(
            "there is nothing to train: the model has no parameters that are not frozen"
        )
    return frozenset(frozen)


class _AtRest(Wrapper):
    """A layer whose statistics are frozen uses them in training too."""

    def __post_init__(self) -> None:
        self.__dict__.update(name=self.layer.name)


def _at_rest(model: Layer, frozen: frozenset[str]) -> Layer:
    resting = {p.rpartition(trees.RUNNING)[0].rstrip("/") for p in frozen if trees.is_statistic(p)}
    if not resting:
        return model
    return model.map(lambda path, layer: _AtRest(layer) if path in resting else layer)
