"""Cut data into blocks of steps, which is what the compiled loop takes. No batch is ever padded."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jnn.backprop.objective import Batch
from jnn.core.arrays import count_rows
from jnn.memory import aligned_empty
from jnn.training.inputs import Checker

T = TypeVar("T")

BLOCK_ROWS = 1 << 16
"""The most row numbers in a block, for one run."""
BLOCK_BYTES = 32 << 20
"""The most data in a block, where the data is not kept on the device."""
FEW_ROWS = 16
"""Fewer rows than this have poor statistics for a batch norm."""


class Block(NamedTuple):
    """Some laps of the loop. A lap is one step or, if an epoch is very little work, a whole one."""

    data: Batch
    order: Any  # the rows of each lap, (capacity, sum(sizes)); with a leading axis in sweeps
    sizes: tuple[int, ...]  # of the batches in a lap
    laps: int  # how many are in use
    ends: np.ndarray  # the numbers of laps after which an epoch is over


def is_too_few(rows: int, batch_size: int) -> bool:
    """Whether a last batch should join the one before it, in a model that keeps statistics."""
    return 0 < rows < FEW_ROWS and 2 * rows <= batch_size


@dataclass(frozen=True)
class Arrays:
    """Rows that can be read in any order: on the device or, with a ``checker``, on the host."""

    data: Batch
    batch_size: int
    shuffle: bool
    has_statistics: bool
    is_light: bool  # then a short last batch is not worth a return to the host in each epoch
    checker: Checker | None = None

    @property
    def rows(self) -> int:
        return count_rows(self.data)

    @property
    def split(self) -> tuple[int, int]:
        """An epoch's number of whole batches, and the size of the other batch after them, or 0."""
        whole, rest = divmod(self.rows, self.batch_size)
        joins = self.has_statistics and is_too_few(rest, self.batch_size)
        return (whole - 1, rest + self.batch_size) if joins else (whole, rest)

    @property
    def steps_per_epoch(self) -> int:
        return self.split[0] + bool(self.split[1])

    def blocks(self, seeds: int | Sequence[int], epochs: range, skip: int = 0) -> Iterator[Block]:
        """The steps of ``epochs`` but the first ``skip``, for one seed or for each of several."""
        distinct, which = np.unique(seeds, return_inverse=True)
        rngs = [np.random.default_rng(seed) for seed in distinct]
        room = min(BLOCK_ROWS, 32 * BLOCK_ROWS // np.size(seeds))
        room = min(room, BLOCK_BYTES // _row_bytes(self.data)) if self.checker else room
        at_once = max(1, room // self.rows)
        for start in range(0, epochs.start, at_once):  # what a resumed run has already drawn
            self._shuffled(rngs, min(at_once, epochs.start - start))
        epoch, skip = epochs.start, min(skip, self.steps_per_epoch - 1)
        while epoch < epochs.stop:
            parts = self._parts(by_step=skip > 0)
            together = at_once if len(parts) == 1 else 1
            order, taken = self._shuffled(rngs, min(together, epochs.stop - epoch)), 0
            for laps, sizes in parts:
                width = sum(sizes)
                table = order[..., taken : (taken := taken + laps * width)]
                table = table.reshape(len(rngs), -1, width)
                table = table[which] if np.ndim(seeds) else table[0]
                capacity = max(1, min(room // width, together * laps))
                for first in range(skip, table.shape[-2], capacity):
                    rows = table[..., first : first + capacity, :]
                    ends = np.arange(laps - first % laps, rows.shape[-2] + 1, laps)
                    yield self._block(
                        rows, capacity, sizes, ends if taken == self.rows else ends[:0]
                    )
                skip = max(0, skip - laps)
            epoch += together

    def _parts(self, by_step: bool) -> list[tuple[int, tuple[int, ...]]]:
        """An epoch as runs of equal laps: how many, and the sizes of the batches in one."""
        whole, rest = self.split
        if rest and self.is_light and not by_step:
            return [(1, (self.batch_size,) * whole + (rest,))]
        parts = [(whole, (self.batch_size,)), (bool(rest), (rest,))]
        return [(int(laps), sizes) for laps, sizes in parts if laps]

    def _shuffled(self, rngs: list[np.random.Generator], epochs: int) -> np.ndarray:
        order = aligned_empty((len(rngs), epochs, self.rows), np.int32)
        order[:] = np.arange(self.rows)
        if self.shuffle and self.steps_per_epoch > 1:
            for rng, rows in zip(rngs, order, strict=True):
                rng.permuted(rows, axis=1, out=rows)
        return order

    def _block(self, rows: np.ndarray, capacity: int, sizes: Any, ends: np.ndarray) -> Block:
        """Every table of a run has the same shape, so that one program serves."""
        laps, order = rows.shape[-2], rows
        if laps < capacity:
            order = np.zeros((*rows.shape[:-2], capacity, rows.shape[-1]), np.int32)
            order[..., :laps, :] = rows
        if self.checker is None:
            return Block(self.data, order, sizes, laps, ends)
        data = jax.tree.map(lambda array: _gathered(array, order.ravel()), self.data)
        data = data._replace(x=self.checker.inputs(data.x, order.ravel()))
        return Block(data, _in_order(order.shape), sizes, laps, ends)


@dataclass(frozen=True)
class Stream:
    """Batches from an iterable, such as a data loader, which is gone through once an epoch."""

    first: Batch  # read already, to learn the shapes
    others: Iterator[Any]  # of the first epoch
    batches: Iterable[Any]
    checker: Checker
    has_statistics: bool

    @property
    def steps_per_epoch(self) -> int | None:
        return len(self.batches) if hasattr(self.batches, "__len__") else None  # type: ignore[arg-type]

    def blocks(self, seeds: int, epochs: range, skip: int = 0) -> Iterator[Block]:
        for epoch in epochs:
            is_first = epoch == epochs.start
            source = itertools.chain([self.first], self.others) if is_first else iter(self.batches)
            block = None
            for batch in itertools.islice(self._checked(source), skip, None):
                if block and (block.laps == len(block.order) or not _is_like(batch, block)):
                    yield block
                    block = None
                block = block or _empty_block(batch)
                for whole, own in zip(*map(jax.tree.leaves, (block.data, batch)), strict=True):
                    whole[block.laps * len(own) :][: len(own)] = own
                block = block._replace(laps=block.laps + 1)
            if block is None:
                raise ValueError(
                    f"the batches ran out before epoch {epoch + 1}. A generator can be read only "
                    "once: pass a list, a data loader or another object that starts anew"
                )
            yield block._replace(ends=np.array([block.laps]))
            skip = 0

    def _checked(self, source: Iterator[Any]) -> Iterator[Batch]:
        waiting, seen = None, 0
        for given in source:
            batch = self.checker.batch(given, seen)
            seen += count_rows(batch)
            if not self.has_statistics:
                yield batch
            elif waiting and is_too_few(count_rows(batch), count_rows(waiting)):
                yield jax.tree.map(lambda *both: np.concatenate(both), waiting, batch)
                waiting = None
            else:
                yield from [waiting] if waiting else []
                waiting = jax.tree.map(np.array, batch)  # a loader may reuse its buffers
        yield from [waiting] if waiting else []


def _empty_block(batch: Batch) -> Block:
    size = count_rows(batch)
    capacity = max(1, min(BLOCK_BYTES // _row_bytes(batch), BLOCK_ROWS) // size)
    data = jax.tree.map(lambda a: aligned_empty((capacity * size, *a.shape[1:]), a.dtype), batch)
    return Block(data, _in_order((capacity, size)), (size,), 0, np.zeros(0, int))


def _is_like(batch: Batch, block: Block) -> bool:
    ours, theirs = (jax.tree.map(lambda a: (a.shape[1:], a.dtype), x) for x in (batch, block.data))
    return (count_rows(batch),) == block.sizes and ours == theirs


def _in_order(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


def _row_bytes(data: Batch) -> int:
    return max(1, sum(array[:1].nbytes for array in jax.tree.leaves(data)))


def _gathered(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    if not (
        isinstance(array, np.ndarray) and array.flags.c_contiguous
    ):  # take would copy all of it
        return array[rows]
    return array.take(rows, 0, aligned_empty((len(rows), *array.shape[1:]), array.dtype), "clip")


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
