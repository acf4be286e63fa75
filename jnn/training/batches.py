"""Cut data into blocks of steps, which is what the compiled loop takes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jnn.memory import aligned_empty
from jnn.training.data import Checker

T = TypeVar("T")

BLOCK_ROWS = 1 << 16
"""The most row numbers in a block, for one run."""
BLOCK_BYTES = 32 << 20
"""The most data in a block, where the data is not kept on the device."""


class Block(NamedTuple):
    """Some steps of training. Every block of a run has the same shapes, so one program serves."""

    x: Any
    y: Any
    order: np.ndarray  # (capacity, batch) rows of x, -1 for padding; with a leading axis in sweeps
    sizes: np.ndarray  # (steps,) the real rows in each step
    ends: np.ndarray  # the numbers of steps after which an epoch is over


@dataclass(frozen=True)
class Arrays:
    """Rows that can be read in any order: on the device or, with a ``checker``, on the host."""

    x: Any
    y: Any
    batch_size: int
    width: int  # the batch size, rounded up for the devices
    shuffle: bool
    checker: Checker | None = None

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.x) // self.batch_size)

    @property
    def padded(self) -> bool:
        return self.width * self.steps_per_epoch != len(self.x)

    def capacity(self, runs: int = 1) -> int:
        rows = BLOCK_BYTES // self.x[:1].nbytes if self.checker else BLOCK_ROWS
        return max(1, min(rows, BLOCK_ROWS, 32 * BLOCK_ROWS // runs) // self.width)

    def blocks(self, seeds: int | Sequence[int], epochs: range, skip: int = 0) -> Iterator[Block]:
        """The steps of ``epochs`` but the first ``skip``, for one seed or for each of several."""
        each, which = np.unique(seeds, return_inverse=True)
        rngs = [np.random.default_rng(seed) for seed in each]
        capacity, steps = self.capacity(np.size(seeds)), self.steps_per_epoch
        together = max(1, capacity // steps)
        for start in range(0, epochs.start, together):  # what a resumed run has already drawn
            self._order(rngs, min(together, epochs.start - start))
        sizes = np.minimum(len(self.x) - np.arange(steps) * self.batch_size, self.batch_size)
        for start in epochs[::together]:
            order = self._order(rngs, min(together, epochs.stop - start))
            for first in range(skip, order.shape[1], capacity):
                step = np.arange(first, min(first + capacity, order.shape[1])) % steps
                rows = np.zeros((len(rngs), capacity, self.width), np.int32)
                rows[:, : len(step)] = order[:, first : first + capacity]
                rows = rows[which.reshape(np.shape(seeds))]
                ends = np.flatnonzero(step == steps - 1) + 1
                yield Block(*self._fetch(rows, len(step)), sizes[step], ends)
            skip = 0

    def _order(self, rngs: list[np.random.Generator], epochs: int) -> np.ndarray:
        """(seeds, steps, width): each epoch's rows, cut into batches and padded with -1."""
        n, steps = len(self.x), self.steps_per_epoch
        order = np.full((len(rngs), epochs, steps * self.batch_size), -1, np.int32)
        order[..., :n] = np.arange(n)
        if self.shuffle and steps > 1:
            for rng, rows in zip(rngs, order[..., :n], strict=True):
                rng.permuted(rows, axis=1, out=rows)
        order = order.reshape(len(rngs), -1, self.batch_size)
        if self.width == self.batch_size:
            return order
        return np.pad(
            order, [(0, 0), (0, 0), (0, self.width - self.batch_size)], constant_values=-1
        )

    def _fetch(self, rows: np.ndarray, steps: int) -> tuple[Any, Any, np.ndarray]:
        if self.checker is None:
            return self.x, self.y, rows
        wanted = np.maximum(rows.ravel(), 0)
        if self.x.flags.c_contiguous:  # or else take would copy all of it
            x = aligned_empty((len(wanted), *self.x.shape[1:]), self.x.dtype)
            self.x.take(wanted, 0, x, "clip")
        else:
            x = self.x[wanted]
        x = self.checker.inputs(x, wanted)
        return x, self.y[wanted], np.where(rows < 0, -1, np.arange(rows.size).reshape(rows.shape))


@dataclass(frozen=True)
class Stream:
    """Batches from an iterable, such as a data loader, which is gone through once an epoch."""

    first_epoch: Iterator[Any]  # already begun, to learn the shapes
    batches: Iterable[Any]
    checker: Checker
    width: int  # of the first batch, rounded up for the devices
    multiple: int

    padded = True

    @property
    def steps_per_epoch(self) -> int | None:
        return len(self.batches) if hasattr(self.batches, "__len__") else None  # type: ignore[arg-type]

    def blocks(self, seeds: int, epochs: range, skip: int = 0) -> Iterator[Block]:
        width = self.width
        for epoch in epochs:
            source = self.first_epoch if epoch == epochs.start else iter(self.batches)
            block, rows, seen = None, 0, 0
            for batch in itertools.islice(source, skip, None):
                x, y = self.checker.batch(batch, seen)
                seen += len(x)
                if block and (len(x) > width or len(block.sizes) == len(block.order)):
                    yield block
                    block = None
                if block is None:
                    width = max(width, -(-len(x) // self.multiple) * self.multiple)
                    block, rows = self._empty(x, y, width), 0
                if y.dtype != block.y.dtype or y.shape[1:] != block.y.shape[1:]:
                    raise ValueError(
                        f"the targets change their type or shape at row {seen - len(x)}"
                    )
                # Copy now: a loader may reuse its buffers for the next batch.
                block.x[rows : rows + len(x)], block.y[rows : rows + len(x)] = x, y
                block.order[len(block.sizes), : len(x)] = np.arange(rows, rows + len(x))
                block, rows = block._replace(sizes=np.append(block.sizes, len(x))), rows + len(x)
            if block is None:
                raise ValueError(
                    f"the batches ran out before epoch {epoch + 1}. A generator can be read only "
                    "once: pass a list, a data loader or another object that starts anew"
                )
            yield block._replace(ends=np.array([len(block.sizes)]))
            skip = 0

    def _empty(self, x: np.ndarray, y: np.ndarray, width: int) -> Block:
        capacity = max(1, min(BLOCK_BYTES // x[:1].nbytes, BLOCK_ROWS) // width)
        x, y = (np.zeros((capacity * width, *a.shape[1:]), a.dtype) for a in (x, y))
        none = np.zeros(0, int)
        return Block(x, y, np.full((capacity, width), -1, np.int32), none, none)


def prefetched(items: Iterator[T]) -> Iterator[T]:
    """Yield the items, while a thread makes the next one."""
    pool = ThreadPoolExecutor(1, "jnn-prefetch")
    try:
        item = next(items, None)
        while item is not None:
            following = pool.submit(next, items, None)
            yield item
            item = following.result()
    finally:
        pool.shutdown(wait=False)
