"""A recurrent layer's loop. Each thread takes some rows through all the steps, and never waits."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jax import Array

from jnn.backends.cpu.direct import transposed, widened
from jnn.backends.cpu.plan import PART_WORK, Block, Plan, Stage
from jnn.backends.cpu.steps import product
from jnn.backends.cpu.views import View
from jnn.layers.recurrent import Cell


def recurrent_forward(a: Array, weight: Array, bias: Array, cell: Cell) -> Any:
    plan, (features, width) = Plan(a.dtype), weight.shape
    inputs, biases = plan.images(a, 1), plan.input(bias, (width,))
    weights = widened(plan, plan.input(weight, weight.shape))
    y, *saved = (plan.output((*inputs.shape[:2], n * features)) for n in (1, cell.saves) if n)
    for block, state, now in _loops(plan, y.shape, cell, 1):
        u = block.scratch((state.shape[0], width))[0]
        product(block, state[:, 0]("rt"), weights("tc"), u(), biases)
        views = now(inputs), u, state, now(y), *map(now, saved)
        gates = [each.reshape(state.shape[0], -1, features)("rtc") for each in views]
        block.run(f"{cell.name}_forward", *gates, *[] if saved else [None])
    return plan.run()


def recurrent_backward(saved: Array, dy: Array, weight: Array, cell: Cell) -> Any:
    plan, (features, width) = Plan(dy.dtype), weight.shape
    kept, dys = plan.images(saved, 1), plan.images(dy, 1)
    weights = transposed(plan, plan.input(weight, weight.shape)[None])[0]
    results = [plan.output((*dys.shape[:2], width)) for _ in range(1 + (cell.name == "gru"))]
    for block, dstate, now in _loops(plan, dys.shape, cell, -1):
        views = now(kept), now(dys), dstate, *map(now, results)
        gates = (each.reshape(dstate.shape[0], -1, features) for each in views)
        block.run(f"{cell.name}_backward", *(each("rtc") for each in gates))
        product(block, now(results[-1])("rt"), weights("tc"), dstate[:, 0](), add=True)
    return plan.run()


def _loops(
    plan: Plan, shape: tuple[int, ...], cell: Cell, direction: int
) -> list[tuple[Block, View, Callable[[View], View]]]:
    """A stage in which a block is a step, and each part takes its own rows' steps in order.

    Returns a block for each part, its state, and a function that gives its rows at the step.
    """
    rows, steps, features = shape
    work = rows * steps * cell.gates * features * features / plan.lanes
    parts = int(max(1, min(plan.machine.cores, rows, work // PART_WORK)))
    plan.stages.append(stage := Stage(plan, parts * steps, 1, parts, work, has_sums=True))

    def loop(part: int) -> tuple[Block, View, Callable[[View], View]]:
        first, last = rows * part // parts, rows * (part + 1) // parts
        block = Block(stage, 1, part * steps, (part + 1) * steps)
        state = block.scratch((last - first, cell.states, features))[0]
        block.fill(state, once=True)

        def now(view: View) -> View:
            own = view[first:last, ::direction]
            step = own.cells.strides[1] if steps > 1 else 0
            return replace(own[:, 0], per_block=step, per_part=-steps * step)

        return block, state, now

    return [loop(part) for part in range(parts)]
