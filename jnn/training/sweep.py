"""Many runs of the one loop: seeds crossed with a grid of optimizer settings."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jnn import trees
from jnn.layers.base import Layer
from jnn.layers.workload import workload
from jnn.losses import Loss, cross_entropy
from jnn.training import data as inputs
from jnn.training.batches import Arrays
from jnn.training.evaluation import evaluate
from jnn.training.fit import Run
from jnn.training.history import History
from jnn.training.job import Job, checked_seed, prepare
from jnn.training.loop import Program, State, compiled_advance
from jnn.training.results import Sweep
from jnn.training.watch import progress_bar
from jnn.trees import Params

MOST_RUNS = 100_000
GROUP_BYTES = 1 << 30
"""The most memory that the runs mapped together may need."""
SMALL_STEP = 20_000
"""Steps with fewer multiplications are mostly overhead, which mapping always shares."""
WORTH_TIMING = 10
"""Mapping is timed against single runs only if these would take this many compilations' time."""


class Entry(NamedTuple):
    seed: int
    settings: dict[str, Any]
    traced: dict[str, float]  # the settings that one compiled program takes as arguments


def sweep(
    model: Layer,
    data: Any,
    loss: Loss = cross_entropy,
    optimizer: Callable[..., optax.GradientTransformation]
    | optax.GradientTransformation = optax.adam,
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: Iterable[int] = range(1),
    epochs: int = 1,
    batch_size: int = 128,
    shuffle: bool = True,
    params: Params | None = None,
    validation: Any = None,
    *,
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Sweep:
    """Train as `fit` does, for each seed and each ``optimizer(**settings)`` in the grid.

    Settings that are floats share one compiled program; each choice of the others gets its own.
    The runs are spread over ``devices``. ``options`` are `fit`'s ``rule``, ``clip``, ``frozen``
    and ``compute_dtype``.
    """
    entries = _entries(grid or {}, seeds)
    if not callable(optimizer) and grid:
        raise TypeError("with a grid, pass the function that builds the optimizer: optax.sgd")
    if not inputs.is_pair(data):
        raise ValueError("a sweep needs its data as arrays (x, y), which may be memory-mapped")
    if devices and any(device.process_index != jax.process_index() for device in devices):
        raise ValueError("a sweep runs in one process: pass jax.local_devices()")
    job = prepare(model, data, loss, epochs, batch_size, shuffle, params, **options)
    job.check_validation(validation)

    runs: dict[int, Run] = {}
    with progress_bar(progress, len(entries) * epochs) as show:
        trainer = _Trainer(job, validation, list(devices or [None]), show)
        for fixed, numbers in _by_program(entries):
            program = job.program(_Builder(optimizer, fixed), entries[numbers[0]].traced)
            trained = trainer.train_all(program, [entries[i] for i in numbers])
            runs.update(zip(numbers, trained, strict=True))
    return Sweep(model, loss, [runs[i] for i in range(len(entries))])


@dataclass(frozen=True, eq=False)
class _Builder:
    optimizer: Any
    fixed: dict[str, Any]

    def __call__(self, **traced: Any) -> optax.GradientTransformation:
        return (
            self.optimizer(**self.fixed, **traced) if callable(self.optimizer) else self.optimizer
        )


@dataclass
class _Trainer:
    """Trains groups of runs, each group under one `jax.vmap`, several groups side by side."""

    job: Job
    validation: Any
    devices: list[Any]
    show: Callable[[float, str], None]
    epochs_done: int = 0
    stop: threading.Event = field(default_factory=threading.Event)

    def train_all(self, program: Program, entries: list[Entry]) -> list[Run]:
        # Small products use one core each, so a CPU takes as many groups at once as it has cores.
        on_cpu = getattr(self.devices[0], "platform", jax.default_backend()) == "cpu"
        workers = max(len(self.devices), min(os.cpu_count() or 1, 8) if on_cpu else 1)
        size = self._group_size(program, entries, workers, on_cpu)
        x64, precision = jax.enable_x64.value, jax.default_matmul_precision.value
        jobs = [self._job_on(device) for device in self.devices]

        def work(number: int) -> list[Run]:
            group, turn = entries[number * size : (number + 1) * size], number % len(jobs)
            with (
                jax.enable_x64(x64),  # such settings belong to a thread
                jax.default_matmul_precision(precision),
                jax.default_device(self.devices[turn]),
            ):
                filled = group + group[-1:] * (size - len(group))
                return self._train(jobs[turn], program, filled)[: len(group)]

        pool = ThreadPoolExecutor(workers, "jnn-sweep")
        try:
            return list(itertools.chain(*pool.map(work, range(-(-len(entries) // size)))))
        except BaseException:
            self.stop.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def _group_size(
        self, program: Program, entries: list[Entry], workers: int, on_cpu: bool
    ) -> int:
        job, source = self.job, self.job.source
        assert isinstance(source, Arrays)
        load = workload(job.model, job.checker.shape)
        run_bytes = 2 * source.width * load.row_bytes + 8 * load.parameter_bytes + 8 * len(source.x)
        groups = workers * -(-len(entries) // (workers * max(1, GROUP_BYTES // run_bytes)))
        most = 1 if source.checker else -(-len(entries) // groups)
        if most == 1 or not on_cpu or load.row_products * source.width < SMALL_STEP:
            return most
        compiling, alone = self._time(program, entries[:1])
        if alone * source.steps_per_epoch * job.epochs * most < WORTH_TIMING * compiling:
            return 1
        few = -(-most // -(-most // 16))
        return few if self._time(program, entries[:few])[1] < 0.9 * alone * few else 1

    def _time(self, program: Program, group: list[Entry]) -> tuple[float, float]:
        """The seconds to compile for a group, and to take one step with it."""
        began = time.perf_counter()
        state, seeds = self._start(self.job, program, group)
        block, advance = (
            next(self.job.source.blocks(seeds, range(1))),
            compiled_advance(program, len(group) > 1),
        )
        jax.block_until_ready(advance(state, *block[:3], 0, 1))
        compiled, steps = (
            time.perf_counter(),
            min(len(block.sizes), self.job.first_steps(8 * len(group)) + 1),
        )
        jax.block_until_ready(advance(state, *block[:3], 0, steps))
        return compiled - began, (time.perf_counter() - compiled) / steps

    def _train(self, job: Job, program: Program, group: list[Entry]) -> list[Run]:
        state, seeds = self._start(job, program, group)
        history, counted = History(job.epochs, np.shape(seeds)), 0
        for stretch in job.stretches(program, state, seeds, history, self.validation is not None):
            state = stretch.after
            if self.stop.is_set():
                return []
            if stretch.ends_epoch and self.validation is not None:
                each = _unstacked(state.params, len(group))
                scores = [evaluate(job.model, p, self.validation, job.objective.loss) for p in each]
                history.add_scores({k: np.squeeze([s[k] for s in scores]) for k in scores[0]})
            self.epochs_done += (history.epoch - counted) * len(group)
            counted = history.epoch
            self.show(self.epochs_done, "sweeping")

        found, runs = _unstacked((state.params, history.columns(), state.feedback), len(group)), []
        for entry, (params, columns, feedback) in zip(group, found, strict=True):
            diverged = not trees.finite((params, columns["loss"]))
            runs.append(
                Run(params, columns, entry.seed, feedback, np.zeros(0), entry.settings, diverged)
            )
        return runs

    def _start(self, job: Job, program: Program, group: list[Entry]) -> tuple[State, Any]:
        """A group of one is not mapped, which would only add axes."""
        columns = jax.tree.map(lambda *v: np.array(v), *((e.seed, e.traced) for e in group))
        seeds, settings = columns if len(group) > 1 else jax.tree.map(lambda a: a[0], columns)
        settings = {
            name: value.astype(np.promote_types("f4", job.checker.dtype))
            for name, value in settings.items()
        }
        return job.start(program, seeds, settings), seeds

    def _job_on(self, device: Any) -> Job:
        source = self.job.source
        if device is None or not isinstance(source, Arrays) or source.checker:
            return self.job
        x, y, params = jax.device_put((source.x, source.y, self.job.params), device)
        return replace(self.job, source=replace(source, x=x, y=y), params=params)


def _unstacked(tree: Any, count: int) -> list[Any]:
    """Each run's part of a group's arrays, on the host."""
    leaves, structure = jax.tree.flatten(jax.device_get(tree))
    each = ([a[i] if count > 1 else a for a in leaves] for i in range(count))
    return [jax.tree.unflatten(structure, own) for own in each]


def _entries(grid: Mapping[str, Iterable[Any]], seeds: Iterable[int]) -> list[Entry]:
    """Each setting with each seed; the seeds change fastest."""
    axes = {}
    for name, values in {**grid, "seeds": seeds}.items():
        listed = isinstance(values, Iterable) and not isinstance(values, str)
        axes[name] = list(itertools.islice(values, MOST_RUNS + 1)) if listed else []
        if not axes[name]:
            raise ValueError(f"{name} must be a list of one or more values, got {values!r}")
    if np.prod([float(len(values)) for values in axes.values()]) > MOST_RUNS:
        raise ValueError(f"a sweep holds at most {MOST_RUNS:,} runs")
    seeds = [checked_seed(seed) for seed in axes.pop("seeds")]
    floats = [
        name
        for name, values in axes.items()
        if all(isinstance(v, Real) for v in values)
        and any(isinstance(v, float | np.floating) for v in values)
    ]
    points = (dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values()))
    return [Entry(seed, p, {k: float(p[k]) for k in floats}) for p in points for seed in seeds]


def _by_program(entries: list[Entry]) -> list[tuple[dict[str, Any], list[int]]]:
    found: dict[tuple[int, ...], tuple[dict[str, Any], list[int]]] = {}
    for number, entry in enumerate(entries):
        fixed = {k: v for k, v in entry.settings.items() if k not in entry.traced}
        found.setdefault(tuple(map(id, fixed.values())), (fixed, []))[1].append(number)
    return list(found.values())
