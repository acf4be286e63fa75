"""Write down what a kernel does, as calls of routines on views of its buffers.

A plan is made while JAX traces. Its stages run one after another. A stage cuts an axis, usually
the batch, into blocks that fit in cache, and gives each thread an equal run of blocks: its part.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jnn.backends.cpu import library, machine
from jnn.backends.cpu import structures as s
from jnn.backends.cpu.library import Declined
from jnn.backends.cpu.views import Operand, Shape, View

PART_WORK = 100_000
"""The fewest vector operations that are worth waking a thread for."""
HUGE_BYTES = 4 << 20
"""An output of this size asks for huge pages, as NumPy's arrays do."""
HEADSTART = 2.5
"""How much faster the next block is fetched than would be just in time."""
FASTEST_PACE = 32
"""Bytes to prefetch with each term of a tile's vector. The memory can deliver no more."""
SCRATCH = 1
"""Buffer 0 is the plan. The others are numbered as they are made, then put in XLA's order."""


class Plan:
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.machine = np.dtype(dtype), machine.this_machine()
        self.lanes = self.machine.lanes(self.dtype)
        self.inputs: dict[int, Array] = {}
        self.outputs: dict[int, jax.ShapeDtypeStruct] = {}
        self.stages: list[Stage] = []
        self.scratch_size = 0

    def whole(self, width: int) -> int:
        """Round up to whole vectors."""
        return -(-width // self.lanes) * self.lanes

    def input(self, array: Array | None, shape: Shape) -> Any:
        """A view of an array, whose leading axes may be the first of ``shape`` together.

        Any other shape is declined. The plain function may broadcast it, and no routine does.
        """
        if array is None:
            return None
        trailing = array.shape[max(0, array.ndim - len(shape) + 1) :]
        if (
            trailing != shape[1:]
            or array.size != math.prod(shape)
            or array.shape[-1:] != shape[-1:]
        ):
            raise Declined
        self.inputs[number := self._next_buffer()] = array
        return View.of(number, array.dtype, shape)

    def images(self, array: Array, rank: int = 2) -> View:
        """An input, with its leading axes as one."""
        lead = array.ndim - rank - 1
        return self.input(array, (math.prod(array.shape[:lead]), *array.shape[lead:]))

    def output(self, shape: Shape, dtype: Any = None) -> View:
        dtype = np.dtype(dtype or self.dtype)
        self.outputs[number := self._next_buffer()] = jax.ShapeDtypeStruct(shape, dtype)
        view = View.of(number, dtype, shape)
        if sys.platform == "linux" and view.cells.size * dtype.itemsize >= HUGE_BYTES:
            self.stages.insert(0, Stage(self, 1, 1, 1, 0))
            Block(self.stages[0], 1, 0, 1).run("use_huge_pages", view.reshape(-1)[:1]())
        return view

    def scratch(self, shape: Shape, parts: int = 1) -> View:
        """An array for each of ``parts``, on a leading axis. It starts with any values."""
        # An odd number of lines from each to the next keeps them from competing for cache sets.
        line, size = s.LINE // self.dtype.itemsize, math.prod(shape)
        step = (-(-size // line) | 1) * line
        view = View.of(SCRATCH, self.dtype, (parts, step))[:, :size].reshape(parts, *shape)
        self.scratch_size += parts * step
        return replace(view, origin=view.origin - self.scratch_size + parts * step)

    def stage(self, count: int, block: int, work: float, exactly: bool = False) -> "Stage":
        """Go through ``count`` items, in ``work`` vector operations and in blocks of ``block``.

        Unless that is asked for ``exactly``, a size near it is taken that evens out the parts.
        """
        parts = int(max(1, min(self.machine.cores, count, work // PART_WORK)))

        def slowest_part(size: int) -> tuple[int, int]:
            blocks = -(-count // size)
            return min(-(-blocks // parts) * size, count), abs(size - block)

        if not exactly:
            block = max(1, min(block, -(-count // parts)))
            block = min(range(-(-2 * block // 3), block + block // 3 + 1), key=slowest_part)
        self.stages.append(
            Stage(self, count, min(block, count), min(parts, -(-count // block)), work)
        )
        return self.stages[-1]

    def run(self) -> list[Array]:
        """Put the call into the program that is being traced, and return its outputs."""
        call = jax.ffi.ffi_call(library.TARGET, self.results)
        return list(call(self.encoded(), *self.inputs.values())[:-1])

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        """The outputs, and then the scratch, for which XLA thus finds room."""
        return [*self.outputs.values(), jax.ShapeDtypeStruct((self.scratch_size or 1,), self.dtype)]

    def _next_buffer(self) -> int:
        return SCRATCH + 1 + len(self.inputs) + len(self.outputs)

    def encoded(self) -> np.ndarray:
        """The plan in the layout of `structures`."""
        buffers: dict[int, Any] = {0: None, **self.inputs, **self.outputs}
        buffers[SCRATCH] = self.results[-1]
        content = bytearray(s.PLAN.itemsize + len(self.stages) * s.STAGE.itemsize)
        places: dict[bytes, int] = {}

        def put(rows: Any, layout: Any) -> int:
            data = np.array(rows, layout).tobytes()
            if data not in places:
                places[data] = len(content)
                content.extend(data + bytes(-len(data) % 8))
            return places[data]

        def argument(given: Operand | int | None) -> tuple[int, ...]:
            if not isinstance(given, Operand):
                return (0 if given is None else s.NUMBER, 0, given or 0, *[0] * 8)
            if max(given.rows.max(), given.terms.max(), given.width) >= 2**31:
                raise Declined
            view, tables = given.view, (given.rows, given.terms)
            start, per_repeat = view.cells.ctypes.data - view.origin, given.repeats[:2][-1]
            steps = start, view.per_part, view.per_block, per_repeat
            return (
                list(buffers).index(view.buffer),
                buffers[view.buffer].size * view.dtype.itemsize,
                *(step * view.dtype.itemsize for step in steps),
                *(put(np.append(table, [table[-1]] * s.OVERHANG), np.int32) for table in tables),
                *map(len, tables),
                given.width,
            )

        stages, parts = [], [stage.parts for stage in self.stages]
        for stage in self.stages:
            calls = [
                (*fields, put([argument(each) for each in given], s.ARGUMENT), len(given))
                for *fields, given in stage.calls
            ]
            stages.append(
                (stage.parts, stage.blocks, stage.has_sums, put(calls, s.CALL), len(calls))
            )
        head = np.array([(len(stages), max(parts), sum(parts))], s.PLAN).tobytes()
        head += np.array(stages, s.STAGE).tobytes()
        return np.frombuffer(head + content[len(head) :], np.int32)


@dataclass
class Stage:
    plan: Plan
    count: int
    size: int  # of a block
    parts: int
    work: float
    has_sums: bool = False  # then each part must get the same blocks on every run
    calls: list[tuple[Any, ...]] = field(default_factory=list)

    @property
    def blocks(self) -> int:
        return -(-self.count // self.size)

    def __iter__(self) -> Iterator["Block"]:
        """Yield one `Block` that stands for all the whole ones, and one for a shorter last."""
        whole, rest = divmod(self.count, self.size)
        yield Block(self, self.size, 0, whole)
        if rest:
            yield Block(self, rest, whole, whole + 1)

    def sums(self, shape: Shape) -> tuple[View, View]:
        """Zeros for each part to add to. Returns the part's own, and all on a leading axis."""
        every, self.has_sums = self.plan.scratch(shape, self.parts), True
        own = replace(every[0], per_part=every.cells.strides[0] * (self.parts > 1))
        Block(self, self.size, 0, self.blocks).fill(own, once=True)
        return own, every


@dataclass
class Block:
    stage: Stage
    size: int
    first: int
    last: int
    streams: Operand | None = None
    pace: int = 0

    @property
    def plan(self) -> Plan:
        return self.stage.plan

    def of(self, view: View | None, axis: int = 0) -> Any:
        """This block's share of a view that spans the stage's items on ``axis``."""
        if view is None:
            return None
        assert view.shape[axis] == self.stage.count and not view.per_block
        share = view[(slice(None),) * axis + (slice(self.size),)]
        return replace(share, per_block=self.stage.size * view.cells.strides[axis])

    def fetch_next(self, *views: View | None) -> None:
        """Have this block's products fetch the next block's share of these whole arrays."""
        shares = [self.of(view) for view in views if view]
        sizes = [share.per_block * share.dtype.itemsize for share in shares]
        if self.stage.blocks == self.stage.parts:
            return
        self.streams = self.scratch((len(shares), s.STREAM.itemsize))[0]()
        for index, (share, size) in enumerate(zip(shares, sizes, strict=True)):
            self.run("announce", share.reshape(-1)[:1](), self.streams, index, size)
        tile_terms = self.stage.work / self.stage.blocks / 8  # a tile has about 8 rows
        self.pace = min(FASTEST_PACE, math.ceil(HEADSTART * sum(sizes) / tile_terms))

    def scratch(self, shape: Shape, planes: int = 1) -> View:
        """``planes`` arrays on a leading axis, which no other thread uses."""
        every = self.plan.scratch(shape, self.stage.parts * planes)
        return replace(
            every[:planes], per_part=planes * every.cells.strides[0] * (self.stage.parts > 1)
        )

    def run(
        self,
        name: str,
        *given: Operand | int | None,
        once: bool = False,
        ragged: bool = False,
        **constants: Any,
    ) -> None:
        """Call a function of `routines`. None is an operand that is left out."""
        plan, operands = self.plan, [each for each in given if isinstance(each, Operand)]
        ragged = ragged or any(each.width % plan.lanes for each in operands)

        def kind(each: Operand | int | None) -> Any:
            if isinstance(each, int):
                return None
            dtype = plan.dtype if each is None else each.view.dtype
            return dtype.name, plan.lanes, ragged

        number = library.routine(name, [*map(kind, given), *constants.values()])
        repeats = max(len(each.repeats) for each in operands)
        self.stage.calls.append((number, self.first, self.last, once, repeats, given))

    def each(
        self, name: str, views: Sequence[View | None], *numbers: int, once: bool = False
    ) -> None:
        """Call a routine that goes value by value, with rows as long as the views allow."""
        given = [view for view in views if view is not None]
        rank = len(given[0].shape)
        rows = next(
            n for n in range(rank) if all(v.cells[(0,) * n].flags.contiguous for v in given)
        )
        roles = "r" * rows + "c" * (rank - rows)
        self.run(name, *(view(roles) if view else None for view in views), *numbers, once=once)

    def copy(self, source: View, target: View) -> None:
        self.each("copy", [source, target], 0)

    def fill(self, target: View, filler: int = 0, once: bool = False) -> None:
        """A negative ``filler`` stands for minus infinity."""
        self.each("copy", [None, target], filler, once=once)
