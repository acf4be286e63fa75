"""Many runs of the one loop: seeds crossed with a grid of optimizer settings."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jnn import host
from jnn.core import trees
from jnn.core.layer import Layer
from jnn.core.trees import Params
from jnn.losses import Loss, cross_entropy
from jnn.training import devices as placing
from jnn.training import inputs
from jnn.training.batches import Arrays
from jnn.training.epochs import stretches, trained
from jnn.training.fit import Run
from jnn.training.history import History
from jnn.training.job import Job, checked_seed, prepare
from jnn.training.loop import Loop
from jnn.training.results import Sweep
from jnn.training.step import State
from jnn.training.watch import progress_bar
from jnn.training.workload import workload

ADAM = partial(optax.adam, learning_rate=1e-3)
LOSSES = "loss", "val_loss"
MOST_RUNS = 100_000
GROUP_BYTES = 1 << 30
"""The most memory that the runs mapped together may need."""
SMALL_STEP = 20_000
"""Steps with fewer multiplications are mostly overhead, which mapping always shares."""
WORTH_TIMING = 10
"""Mapping is timed against single runs only if these would take this many compilations' time."""
THREAD_SETTINGS: tuple[Any, ...] = (
    jax.default_device,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.enable_x64,
    jax.threefry_partitionable,
)
"""JAX's settings that change results, and that a new thread does not inherit."""


class Entry(NamedTuple):
    seed: int
    settings: dict[str, Any]
    traced: dict[str, float]  # the settings that one compiled program takes as arguments


def sweep(
    model: Layer,
    data: Any,
    loss: Loss = cross_entropy,
    optimizer: Callable[..., optax.GradientTransformation] | optax.GradientTransformation = ADAM,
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
    The runs are spread over ``devices``. ``options`` are `fit`'s ``rule``, ``clip``, ``frozen``,
    ``compute_dtype``, ``augment``, ``metrics``, ``monitor``, ``objective`` and ``ema``.
    """
    entries = _entries(grid or {}, seeds)
    if not callable(optimizer) and grid:
        raise TypeError("with a grid, pass the function that builds the optimizer: optax.sgd")
    if not inputs.is_arrays(data):
        raise ValueError("a sweep needs its data as arrays (x, y), which may be memory-mapped")
    if devices and any(device.process_index != jax.process_index() for device in devices):
        raise ValueError("a sweep runs in one process: pass jax.local_devices()")
    runs: dict[int, Run] = {}
    with placing.using(None), progress_bar(progress, len(entries) * epochs) as show:
        job = prepare(model, data, loss, epochs, batch_size, shuffle, params, validation, **options)
        trainer = _Trainer(job, list(devices or [None]), show)
        for fixed, numbers in _by_program(entries):
            build = partial(optimizer, **fixed) if callable(optimizer) else lambda: optimizer
            loop = job.loop(build, entries[numbers[0]].traced)
            found = trainer.train_all(loop, [entries[i] for i in numbers])
            runs.update(zip(numbers, found, strict=True))
    return Sweep(model, loss, [runs[i] for i in range(len(entries))])


@dataclass
class _Trainer:
    """Trains groups of runs, each group under one `jax.vmap`, several groups side by side."""

    job: Job
    devices: list[Any]
    show: Callable[[float, str], None]
    epochs_done: int = 0
    stop: threading.Event = field(default_factory=threading.Event)

    def train_all(self, loop: Loop, entries: list[Entry]) -> list[Run]:
        # Small products use one core each, so a CPU takes as many groups at once as it has cores.
        if self.devices[0] is not None:
            loop = replace(loop, on_cpu=self.devices[0].platform == "cpu")
        workers = max(len(self.devices), min(host.usable_cores(), 8) if loop.on_cpu else 1)
        size = self._group_size(loop, entries, workers)
        settings = [(setting, setting.value) for setting in THREAD_SETTINGS]
        jobs = [self._job_on(device) for device in self.devices]

        def work(number: int) -> list[Run]:
            group, turn = entries[number * size : (number + 1) * size], number % len(jobs)
            with ExitStack() as stack:
                for setting, value in settings:
                    stack.enter_context(setting(value))
                stack.enter_context(
                    jax.default_device(self.devices[turn] or jax.default_device.value)
                )
                filled = group + group[-1:] * (size - len(group))
                return self._train(jobs[turn], loop, filled)[: len(group)]

        pool = ThreadPoolExecutor(workers, "jnn-sweep")
        try:
            return list(itertools.chain(*pool.map(work, range(-(-len(entries) // size)))))
        except BaseException:
            self.stop.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def _group_size(self, loop: Loop, entries: list[Entry], workers: int) -> int:
        job, source = self.job, self.job.source
        assert isinstance(source, Arrays)
        # Under vmap, generators but threefry draw all their numbers from the first run's key.
        if source.checker or jax.default_prng_impl.value != "threefry2x32":
            return 1
        load = workload(job.model, job.checker.example)
        run_bytes = 2 * source.batch_size * load.row_bytes + 8 * (
            load.parameter_bytes + source.rows
        )
        groups = workers * -(-len(entries) // (workers * max(1, GROUP_BYTES // run_bytes)))
        most = -(-len(entries) // groups)
        if most == 1 or not loop.on_cpu or load.row_products * source.batch_size < SMALL_STEP:
            return most
        compiling, alone = self._time(loop, entries[:1])
        if alone * source.rows * job.epochs * most < WORTH_TIMING * compiling:
            return 1
        few = -(-most // -(-most // 16))
        return few if self._time(loop, entries[:few])[1] < 0.9 * alone * few else 1

    def _time(self, loop: Loop, group: list[Entry]) -> tuple[float, float]:
        """The seconds to compile for a group, and to train it on one row."""
        began = time.perf_counter()
        loop, state, seeds = _start(self.job, loop, group)
        block, seconds = next(self.job.source.blocks(seeds, range(1))), []
        for laps in 1, 8, 64, 512:
            loop.run(state, block, 0, laps := min(laps, block.laps))
            seconds.append(time.perf_counter() - began)
            began += seconds[-1]
            if len(seconds) > 1 and seconds[-1] > 0.005:
                break
        return seconds[0], seconds[-1] / (laps * sum(block.sizes))

    def _train(self, job: Job, loop: Loop, group: list[Entry]) -> list[Run]:
        loop, state, seeds = _start(job, loop, group)
        history, counted = History(job.epochs, job.blank, np.shape(seeds)), 0
        for stretch in stretches(job, loop, state, seeds, history):
            state = stretch.after
            if self.stop.is_set():
                return []
            self.epochs_done += (history.epoch - counted) * len(group)
            counted = history.epoch
            self.show(self.epochs_done, "sweeping")

        params = trained(loop, state)
        kept: dict[str, Any] = {
            "params": params,
            "history": history.columns(),
            "feedback": state.feedback,
            "monitored": history.monitored(),
            "optimizer_state": state.optimizer,
            "ema": trees.cast_like(state.ema, params) if state.ema else None,
        }
        runs = []
        for (seed, settings, _), own in zip(group, _unstacked(kept, len(group)), strict=True):
            own["history"] = {name: own["history"][name] for name in kept["history"]}
            losses = [values for name, values in own["history"].items() if name in LOSSES]
            diverged = not host.finite((own["params"], losses))
            runs.append(
                Run(**own, seed=seed, step_losses=np.zeros(0), settings=settings, diverged=diverged)
            )
        return runs

    def _job_on(self, device: Any) -> Job:
        source = self.job.source
        if device is None or not isinstance(source, Arrays) or source.checker:
            return self.job
        data, params = jax.device_put((source.data, self.job.params), device)
        return replace(self.job, source=replace(source, data=data), params=params)


def _start(job: Job, loop: Loop, group: list[Entry]) -> tuple[Loop, State, Any]:
    """A group of one is not mapped, which would only add axes."""
    loop = replace(loop, is_mapped=len(group) > 1)
    columns = jax.tree.map(lambda *v: np.array(v), *((e.seed, e.traced) for e in group))
    seeds, settings = columns if loop.is_mapped else jax.tree.map(lambda a: a[0], columns)
    dtype = np.promote_types("f4", job.checker.dtype)
    return loop, job.start(loop, seeds, {k: v.astype(dtype) for k, v in settings.items()}), seeds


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
