"""Say where training first reached NaN or infinity."""

from typing import NoReturn

import jax
import numpy as np

from jnn import host
from jnn.backprop.trace import traced
from jnn.training import devices
from jnn.training.epochs import Stretch
from jnn.training.loop import Loop
from jnn.training.step import State


class Diverged(FloatingPointError, ValueError):
    """Training reached NaN or infinity."""


def explain(loop: Loop, stretch: Stretch) -> NoReturn:
    """Go back to the first step with a NaN or infinity, and trace it."""
    block, order = stretch.block, devices.to_host(stretch.block.order)

    def rows_of(step: int) -> np.ndarray:
        lap, within = divmod(step, len(block.sizes))
        return order[stretch.first + lap, within * block.sizes[0] :][: block.sizes[within]]

    def before(step: int) -> State:
        state, laps = stretch.before, step // len(block.sizes)
        if laps:
            state = loop.run(state, block, stretch.first, stretch.first + laps)[0]
        for rows in map(rows_of, range(laps * len(block.sizes), step)):
            alone = block._replace(order=devices.place(rows[None], loop.mesh), sizes=(len(rows),))
            state = loop.run(state, alone, 0, 1)[0]
        return devices.local(state, loop.mesh)

    step = int(np.append(np.isfinite(stretch.losses), False).argmin())
    if step == len(stretch.losses) or (step and not host.finite(before(step).params)):
        step -= 1  # the loss was finite, and that step's gradient or update was not
    state = before(step)
    batch = jax.tree.map(lambda array: devices.to_host(array)[rows_of(step)], block.data)
    objective, hooks, training = loop.step.objective, loop.step.hooks, state.training()
    batch = hooks.augmented(jax.tree.map(jax.numpy.asarray, batch), training)
    if hooks.objective:
        place = "the objective, its gradient or the optimizer's update"
    elif fault := traced(
        objective, state.params, batch, training, state.feedback
    ).first_nonfinite():
        place = f"{fault[0]}, going {fault[1]}"
    else:
        place = "the optimizer's update"
    raise Diverged(
        f"training diverged at step {int(state.step) + 1}: NaN or infinity first appears in "
        f"{place}. Lower the learning rate, scale the inputs to about 1, or clip the gradients"
        + ". Or augment may have made labels or ids that are none"
        * bool(hooks.augment)
    )
