"""Train a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import optax

from jnn import trees
from jnn.gradients.hooks import Rule
from jnn.gradients.trace import traced
from jnn.layers.base import Layer, positive
from jnn.losses import Loss, cross_entropy
from jnn.training import sharding
from jnn.training.evaluation import evaluate
from jnn.training.history import History
from jnn.training.job import Job, Stretch, checked_seed, prepare
from jnn.training.loop import Program, State, compiled_advance
from jnn.training.optimizers import Given
from jnn.training.resume import Checkpoint, describe, describe_data
from jnn.training.watch import deferred_signals, progress_bar
from jnn.trees import Params

ADAM = optax.adam(1e-3)


class Diverged(FloatingPointError, ValueError):
    """Training reached NaN or infinity."""


@dataclass(frozen=True, eq=False)
class Run:
    """A trained model's parameters, and how it got there."""

    params: Params = field(repr=False)
    history: dict[str, np.ndarray]
    """For each epoch ``"loss"`` and, with validation, ``"val_loss"`` and ``"val_accuracy"``."""
    seed: int
    feedback: Params = field(repr=False)
    """The learning rule's fixed feedback."""
    step_losses: np.ndarray = field(repr=False)
    """The loss of each of the first 50,000 steps. Sweeps keep none."""
    settings: dict[str, Any] = field(default_factory=dict)
    """In a sweep, this run's place in the grid."""
    diverged: bool = False
    """Only ever true in a sweep: `fit` raises instead."""

    @property
    def epochs(self) -> int:
        return len(self.history["loss"])


def fit(
    model: Layer,
    data: Any,
    loss: Loss = cross_entropy,
    optimizer: optax.GradientTransformation = ADAM,
    epochs: int = 1,
    batch_size: int = 128,
    seed: int = 0,
    shuffle: bool = True,
    params: Params | None = None,
    validation: Any = None,
    *,
    patience: int | None = None,
    callback: Callable[[Run], Any] | None = None,
    rule: Rule | None = None,
    clip: float | None = None,
    frozen: Sequence[str] = (),
    compute_dtype: Any = None,
    devices: Sequence[Any] | None = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    progress: bool | None = None,
) -> Run:
    """Train ``model`` on ``data``, which is ``(x, y)`` or an iterable of such batches.

    Args:
        params: Where to start. The default is ``model.init(jax.random.key(seed), shape)``.
        validation: Data to score after each epoch.
        patience: Stop after this many epochs with no new lowest validation loss, and return the
            parameters that had it.
        callback: Called with the run so far after each epoch. Returning True stops training.
        rule: A learning rule from `jnn.rules`, in place of backpropagation.
        clip: Scale each example's gradient down to this norm before taking the mean.
        frozen: Layers or parameters to leave as they are, such as ``"conv1"`` or ``"*/bias"``.
        compute_dtype: The type of the arithmetic, such as ``"bfloat16"``. Parameters keep theirs.
        devices: Share each batch between these devices.
        checkpoint: A file to keep the run in: as it goes, at the end, and on Ctrl-C or SIGTERM.
        resume: Continue from the checkpoint, if there is one.
        progress: Whether to show a bar. By default it shows on a terminal.
    """
    mesh, seed = sharding.mesh_of(devices), checked_seed(seed)
    job = prepare(
        model,
        data,
        loss,
        epochs,
        batch_size,
        shuffle,
        params,
        mesh,
        rule,
        clip,
        frozen,
        compute_dtype,
    )
    program, history = job.program(Given(optimizer), {}), History(job.epochs)
    state, best, keeper = job.start(program, seed, {}), None, None
    job.check_validation(validation)
    if patience is not None and positive(patience, "patience") and validation is None:
        raise ValueError("patience watches the validation loss, so it needs validation=(x, y)")
    if checkpoint is not None:
        others = {"the training data": describe_data(data), "validation": describe_data(validation)}
        chosen = {
            "batch_size": int(batch_size),
            "seed": seed,
            "shuffle": shuffle,
            "patience": patience,
        }
        keeper = Checkpoint(checkpoint, job, describe(job, program, state, **others, **chosen))
        if keeper.exists(resume):
            state, best = keeper.read(state, history)
    elif resume:
        raise ValueError("resume=True needs checkpoint=, the file to resume from")

    def out_of_patience() -> bool:
        if patience is None or not history.epoch:
            return False
        return history.epoch - 1 - _best_epoch(history) >= patience

    def so_far(params: Params) -> Run:
        feedback = sharding.local(state.feedback, mesh)
        return Run(params, history.columns(), seed, feedback, history.step_losses)

    state = sharding.place(state, mesh) if mesh else state
    by_epoch = validation is not None or callback is not None
    steps = () if out_of_patience() else job.stretches(program, state, seed, history, by_epoch)
    with (
        deferred_signals(keeper is not None) as signals,
        progress_bar(progress, epochs) as show,
        sharding.explained(mesh),
    ):
        for stretch in steps:
            state, stop = stretch.after, False
            current = sharding.local(state.params, mesh)
            if not (np.isfinite(stretch.losses).all() and trees.finite(current)):
                _explain_divergence(job, program, stretch)
            if stretch.ends_epoch and validation is not None:
                history.add_scores(evaluate(model, current, validation, loss))
                best = current if patience and _best_epoch(history) == history.epoch - 1 else best
            if stretch.ends_epoch and by_epoch:
                answer = callback and callback(so_far(current))
                stop = out_of_patience() or (isinstance(answer, bool | np.bool_) and bool(answer))
            show(*_status(job, history, stretch))
            due = keeper is not None and keeper.due(stretch.ends_epoch)
            stop, number = sharding.gathered([stop, max(signals, default=0)], mesh).max(0)
            if number and not signals:  # another process was signalled
                signals.append(int(number))
            if stop or number:
                break
            if keeper and due:
                keeper.write(state, history, best)
        if keeper:
            keeper.write(state, history, best)
    return so_far(best or sharding.local(state.params, mesh))


def _best_epoch(history: History) -> int:
    return int(np.nan_to_num(history.columns()["val_loss"], nan=np.inf).argmin())


def _status(job: Job, history: History, stretch: Stretch) -> tuple[float, str]:
    done = history.epoch + len(history.open_sizes) / (job.source.steps_per_epoch or np.inf)
    epoch = min(history.epoch + 1, job.epochs)
    return done, f"epoch {epoch}/{job.epochs}, loss {stretch.losses[-50:].mean():.4f}"


def _explain_divergence(job: Job, program: Program, stretch: Stretch) -> NoReturn:
    """Go back to the first step with a NaN or infinity, and trace it."""
    block, first, mesh = stretch.block, stretch.first, job.mesh
    arrays, advance = sharding.place(block[:3], mesh), compiled_advance(program, False)

    def after(steps: int) -> State:
        return sharding.local(advance(stretch.before, *arrays, first, first + steps)[0], mesh)

    steps = int(np.append(np.isfinite(stretch.losses), False).argmin())
    if steps and not trees.finite(after(steps).params):
        steps -= 1  # the loss was finite, and that step's gradient or update was not
    state, rows = after(steps), block.order[first + steps]
    x, y = (np.asarray(a)[rows[rows >= 0]] for a in block[:2])
    record = traced(job.objective, state.params, x, y, state.training(), state.feedback)
    fault = record.first_nonfinite()
    place = f"{fault[0]}, going {fault[1]}" if fault else "the optimizer's update"
    raise Diverged(
        f"training diverged at step {int(state.step) + 1}: NaN or infinity first appears in "
        f"{place}. Lower the learning rate, scale the inputs to about 1, or clip the gradients"
    )
