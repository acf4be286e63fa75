"""Go through the epochs in short stretches of the compiled loop, for `fit` and for `sweep`."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jnn.core.arrays import count_rows
from jnn.core.layer import changed
from jnn.core.reuse import compiled
from jnn.core.trees import Params
from jnn.training import devices, inputs
from jnn.training.batches import Block, prefetched
from jnn.training.evaluation import NO_LOSS, evaluate, rows_of
from jnn.training.history import History
from jnn.training.job import Job
from jnn.training.loop import Loop
from jnn.training.optimizers import schedule_free_parts
from jnn.training.step import State

STRETCH_SECONDS = 0.8
"""How long the compiled loop runs before Ctrl-C, the progress bar and checkpoints get a turn.
XLA maps its working memory anew for each stretch, which can take 5% of this."""
GROWTH = 8
"""The first stretch is one lap, and each is at most this many times as long as the one before.
A loop that has run before starts at the length that it had reached."""
_lengths: dict[Any, float] = {}


class Stretch(NamedTuple):
    """Some laps just taken."""

    before: State
    after: State
    block: Block
    first: int
    losses: np.ndarray
    ends_epoch: bool


def stretches(
    job: Job, loop: Loop, state: State, seeds: Any, history: History, by_epoch: bool = False
) -> Iterator[Stretch]:
    """Train from where ``history`` ends. With ``by_epoch``, a stretch ends with each epoch."""
    by_epoch, size = by_epoch or job.validation is not None, getattr(job.source, "batch_size", None)
    kind = hash((loop, size, np.shape(seeds), str(job.checker.example))) if size else object()
    rows = _lengths.pop(kind, 1.0)
    blocks = job.source.blocks(seeds, range(history.epoch, job.epochs), history.open_steps)
    for block in prefetched(blocks):
        weights = _weights_by_step(block)
        # The table is small, and on a CPU the call takes it faster than `jax.device_put` does.
        data = devices.place(block.data, job.mesh)
        order = (
            block.order if loop.on_cpu and not job.mesh else devices.place(block.order, job.mesh)
        )
        block, first, steps = block._replace(data=data, order=order), 0, len(block.sizes)
        while first < block.laps:
            last = min(first + max(1, int(rows // sum(block.sizes))), block.laps)
            ends = block.ends[slice(*np.searchsorted(block.ends, [first, last], "right"))]
            if by_epoch and len(ends):
                last, ends = int(ends[0]), ends[:1]
            began = time.perf_counter()
            after, record = loop.run(state, block, first, last)
            seconds = devices.gathered([time.perf_counter() - began], job.mesh).max()
            rows = _next_length(rows, (last - first) * sum(block.sizes), seconds)
            history.add_steps(
                record, weights[..., first * steps : last * steps], (ends - first) * steps
            )
            ends_epoch = last in ends[-1:]
            if ends_epoch and job.validation is not None:
                history.add_scores(_scores(job, trained(loop, after), np.shape(seeds)))
            yield Stretch(state, after, block, first, record.loss, ends_epoch)
            state, first = after, last
    if size:
        _lengths[kind] = rows


def trained(loop: Loop, state: State) -> Params:
    """The parameters to evaluate and to keep."""
    state, optimizer = devices.local(state, loop.mesh), loop.step.optimizer
    if not schedule_free_parts(state.optimizer):
        return state.params
    point = jax.vmap(optimizer.for_evaluation) if loop.is_mapped else optimizer.for_evaluation
    return point(state.optimizer, state.params)


def _next_length(allowed: float, taken: int, seconds: float) -> float:
    """In rows. A stretch that the end of a block cut short, and that was quick, changes nothing."""
    if taken < allowed / 2 and seconds < STRETCH_SECONDS:
        return allowed
    return min(GROWTH * max(allowed, taken), taken * STRETCH_SECONDS / seconds)


def _weights_by_step(block: Block) -> np.ndarray:
    """How much each step counts in its epoch's mean loss."""
    if block.data.weight is None:
        return np.broadcast_to(
            np.array(block.sizes, float), (block.laps, len(block.sizes))
        ).reshape(-1)
    by_row = devices.to_host(block.data.weight)[block.order[..., : block.laps, :]].astype(float)
    sums = np.add.reduceat(by_row, np.cumsum([0, *block.sizes[:-1]]), -1)
    return sums.reshape(*sums.shape[:-2], -1)


def _scores(job: Job, params: Params, runs: tuple[int, ...]) -> dict[str, Any]:
    params = jax.device_get(params) if runs else params
    model, loss, hooks = job.model, job.objective.loss, job.hooks
    if job.digests:  # so that no program serves which was compiled before a closure changed
        model = changed(model, traced_as=job.digests)
        loss = changed(loss, traced_as=job.digests) if "the loss" in job.digests else loss

    def score(params: Params) -> dict[str, float]:
        if hooks.objective is None:
            return evaluate(model, params, job.validation, loss, hooks.metrics)
        scores = evaluate(job.objective.model, params, job.validation, NO_LOSS, hooks.metrics)
        return scores | {"loss": _mean_objective(job, params)}

    each = [score(jax.tree.map(lambda a, i=i: a[i] if i else a, params)) for i in np.ndindex(runs)]
    return {name: np.reshape([scores[name] for scores in each], runs) for name in each[0]}


def _mean_objective(job: Job, params: Params) -> float:
    batches = job.validation
    if inputs.is_arrays(batches):
        data, size = inputs.unpack(batches), getattr(job.source, "batch_size", 128)
        batches = (rows_of(data, start, size) for start in range(0, count_rows(data), size))
    total = weight = 0.0
    for batch in map(job.checker.batch, batches):
        own = count_rows(batch) if batch.weight is None else float(batch.weight.sum())
        total, weight = total + own * float(_scalar(job.hooks, params, batch)), weight + own
    return total / weight


_scalar = compiled(lambda hooks, params, batch: hooks.scalar(params, batch, None))
