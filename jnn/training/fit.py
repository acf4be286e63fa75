"""Train a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import optax

from jnn import host
from jnn.backprop.objective import Batch
from jnn.backprop.rule import Rule
from jnn.core import trees
from jnn.core.errors import positive
from jnn.core.layer import Layer, Training
from jnn.core.trees import Params
from jnn.losses import Loss, cross_entropy
from jnn.training import devices as placing
from jnn.training import divergence, resuming
from jnn.training.checkpoints import Best, Checkpoint
from jnn.training.epochs import Stretch, stretches, trained
from jnn.training.history import History
from jnn.training.hooks import Metrics, Watched
from jnn.training.job import Job, checked_seed, prepare
from jnn.training.loop import Loop
from jnn.training.step import State
from jnn.training.watch import deferred_signals, progress_bar

ADAM = optax.adam(1e-3)


@dataclass(frozen=True, eq=False)
class Run:
    """A trained model's parameters, and how it got there."""

    params: Params = field(repr=False)
    history: dict[str, np.ndarray]
    """For each epoch ``"loss"`` and, with validation, ``"val_loss"`` and ``"val_accuracy"``.
    Each metric has its mean and ``"val_"`` that, and each monitored value its mean."""
    seed: int
    feedback: Params = field(repr=False)
    """The learning rule's fixed feedback."""
    step_losses: np.ndarray = field(repr=False)
    """The loss of each of the first 50,000 steps. Sweeps keep none."""
    settings: dict[str, Any] = field(default_factory=dict)
    """In a sweep, this run's place in the grid."""
    diverged: bool = False
    """Only ever true in a sweep: `fit` raises instead."""
    monitored: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    """Each of the monitor's values, at every step."""
    optimizer_state: Any = field(default=None, repr=False)
    """Optax's, after the last step."""
    ema: Params | None = field(default=None, repr=False)
    """With ``ema=``, the parameters' moving average, at the same step as ``params``."""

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
    augment: Any = None,
    metrics: Metrics | None = None,
    monitor: Callable[[Watched], Mapping[str, Any]] | None = None,
    objective: Callable[[Params, Batch, Training | None], Any] | None = None,
    ema: float | None = None,
    devices: Sequence[Any] | None = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    progress: bool | None = None,
) -> Run:
    """Train ``model`` on ``data``, which is ``(x, y)``, ``(x, y, weight)`` or an iterable of such.

    x and y are arrays, or dicts or tuples of arrays.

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
        augment: ``f(key, x, y) -> (x, y)`` for each training batch, or a list: see `jnn.augment`.
        metrics: ``{"name": f}``, where ``f(outputs, y)`` gives a value for each row.
        monitor: ``f(step) -> {"name": number}``. ``step`` has ``params``, ``grads``, ``updates``
            and ``trace``.
        objective: ``f(params, batch, training)``, a number to minimise in place of the loss.
        ema: Keep a moving average of the parameters, with this decay a step.
        devices: Share each batch between these devices.
        checkpoint: A file to keep the run in: as it goes, at the end, and on Ctrl-C or SIGTERM.
        resume: Continue from the checkpoint, if there is one.
        progress: Whether to show a bar. By default it shows on a terminal.
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be like optax.adam(1e-3), got {optimizer!r}")
    if patience is not None and positive(patience, "patience") and validation is None:
        raise ValueError("patience watches the validation loss, so it needs validation=(x, y)")
    if resume and checkpoint is None:
        raise ValueError("resume=True needs checkpoint=, the file to resume from")
    mesh, seed = placing.mesh_of(devices), checked_seed(seed)
    with placing.using(None), placing.explained(mesh):
        job = prepare(
            *(model, data, loss, epochs, batch_size, shuffle, params, validation),
            mesh=mesh,
            rule=rule,
            clip=clip,
            frozen=frozen,
            compute_dtype=compute_dtype,
            augment=augment,
            metrics=metrics,
            monitor=monitor,
            objective=objective,
            ema=ema,
        )
        loop = job.loop(lambda: optimizer, {})
        trainer = _Trainer(
            job, loop, job.start(loop, seed, {}), History(job.epochs, job.blank), seed, patience
        )
        if checkpoint is not None:
            chosen = dict(
                batch_size=int(batch_size),
                seed=seed,
                shuffle=bool(shuffle),
                patience=patience and int(patience),
            )
            trainer.keep_in(
                checkpoint, resuming.describe(job, loop, trainer.state, data, **chosen), resume
            )
        return trainer.train(callback, progress)


@dataclass
class _Trainer:
    """What goes on between the stretches of one run: stopping, progress and checkpoints."""

    job: Job
    loop: Loop
    state: State
    history: History
    seed: int
    patience: int | None
    best: Best | None = None
    checkpoint: Checkpoint | None = None

    def keep_in(self, path: str | Path, header: dict[str, Any], resume: bool) -> None:
        self.checkpoint = Checkpoint(path, self.job, header)
        if self.checkpoint.exists(resume):
            self.state, self.best = self.checkpoint.read(self.state, self.history)

    def train(self, callback: Callable[[Run], Any] | None, progress: bool | None) -> Run:
        job, checkpoint = self.job, self.checkpoint
        self.state = placing.place(self.state, job.mesh)
        steps = stretches(job, self.loop, self.state, self.seed, self.history, bool(callback))
        with (
            deferred_signals(bool(checkpoint)) as signals,
            progress_bar(progress, job.epochs) as show,
        ):
            for stretch in () if self._is_out_of_patience() else steps:
                self.state = stretch.after
                if not host.finite((stretch.losses, placing.local(self.state.params, job.mesh))):
                    divergence.explain(self.loop, stretch)
                stop = stretch.ends_epoch and self._stops_after_epoch(callback)
                show(*_status(job, self.history, stretch))
                is_due = checkpoint is not None and checkpoint.due(stretch.ends_epoch)
                stop, number = placing.gathered([stop, max(signals, default=0)], job.mesh).max(0)
                if number and not signals:  # another process was signalled
                    signals.append(int(number))
                if stop or number:
                    break
                if checkpoint and is_due:
                    checkpoint.write(self.state, self.history, self.best)
            if checkpoint:
                checkpoint.write(self.state, self.history, self.best)
        return self._run(*self.best or [trained(self.loop, self.state)])

    def _stops_after_epoch(self, callback: Callable[[Run], Any] | None) -> bool:
        if self.patience and _best_epoch(self.history) == self.history.epoch - 1:
            ema = placing.local(self.state.ema, self.job.mesh)
            self.best = trained(self.loop, self.state), ema
        answer = callback and callback(self._run(trained(self.loop, self.state)))
        return self._is_out_of_patience() or (isinstance(answer, bool | np.bool_) and bool(answer))

    def _is_out_of_patience(self) -> bool:
        if self.patience is None or not self.history.epoch:
            return False
        return self.history.epoch - 1 - _best_epoch(self.history) >= self.patience

    def _run(self, params: Params, ema: Any = None) -> Run:
        state, history = placing.local(self.state, self.job.mesh), self.history
        ema = trees.cast_like(ema or state.ema, params) if state.ema else None
        kept = {"monitored": history.monitored(), "optimizer_state": state.optimizer, "ema": ema}
        return Run(
            params, history.columns(), self.seed, state.feedback, history.step_losses, **kept
        )


def _best_epoch(history: History) -> int:
    return int(np.nan_to_num(history.columns()["val_loss"], nan=np.inf).argmin())


def _status(job: Job, history: History, stretch: Stretch) -> tuple[float, str]:
    reached = history.epoch + history.open_steps / (job.source.steps_per_epoch or np.inf)
    epoch = min(history.epoch + 1, job.epochs)
    return reached, f"epoch {epoch}/{job.epochs}, loss {stretch.losses[-50:].mean():.4f}"
