"""``jnn train``."""

import importlib
import math
import os
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import jax
from typer import Option

from jnn import datasets, plots
from jnn.backends import cpu
from jnn.cli import common as c
from jnn.cli import folders
from jnn.cli.folders import CHECKPOINT, MODEL
from jnn.files import write_csv
from jnn.recipes import Recipe, loss_for, outputs_of
from jnn.storage import description, tensors
from jnn.storage.models import save
from jnn.storage.trained import Stored
from jnn.training.fit import Run, fit

HISTORY, CURVES = folders.TRAINED[-2:]


def train(
    data: c.Data = "mnist",
    model: c.Model = None,
    target: c.Target = None,
    epochs: c.Epochs = None,
    batch_size: c.BatchSize = None,
    lr: Annotated[float | None, Option(help="The highest learning rate of the schedule.")] = None,
    optimizer: c.Optimizer = "adamw",
    seed: c.Seed = 0,
    out: c.Out = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    overwrite: c.Overwrite = False,
    validation: Annotated[
        float | None, Option(help="A share of the training rows to validate on.")
    ] = None,
    patience: Annotated[
        int | None, Option(min=1, help="Stop after so many epochs with no gain in validation.")
    ] = None,
    rule: c.Rule = "backprop",
    augment: c.Augment = None,
    task: c.Task = None,
    ignore: c.Ignore = None,
    categorical: c.Categorical = None,
    size: c.Size = None,
    decimal: c.Decimal = None,
    dates: c.Dates = None,
    devices: c.Devices = None,
    bfloat16: Annotated[
        bool, Option("--bfloat16", help="Compute in bfloat16, with float32 weights.")
    ] = False,
    as_json: c.Json = False,
) -> None:
    """Train a model, and score it on held-out data."""
    if resume and (out is None or overwrite):
        raise ValueError(
            "--resume needs --out, the folder of the run to continue, and no --overwrite"
        )
    if "JAX_COORDINATOR_ADDRESS" in os.environ:
        devices = _join_processes(out, devices)
    chosen, learning_rule = c.choose_devices(devices), c.choose_rule(rule)
    threading.Thread(target=_load_ahead).start()
    dataset = datasets.load(
        data,
        target,
        task=task,
        seed=seed,
        ignore=ignore or (),
        categorical=categorical or (),
        size=size,
        decimal=decimal,
        dates=dates,
    )
    rate = None if lr is None else c.check_rate(lr)
    choose = partial(
        c.choose_recipe,
        model=model,
        optimizer=optimizer,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=rate,
    )
    recipe = choose(dataset)
    preprocessing, rows, held = dataset.preprocessing, dataset.train, None
    if validation or patience:
        rows, held = datasets.hold_out(rows, validation or 0.1, seed)
    loss = loss_for(recipe.model, preprocessing)
    outputs = outputs_of(recipe.model, preprocessing.shape)[0]
    augmentations = c.choose_augment(augment, dataset, outputs)
    description.describe(recipe.model)  # a model that cannot be saved is refused before it trains

    leads = jax.process_index() == 0
    with folders.run_folder(out, Path(data).stem or "data", resume or overwrite, leads) as folder:
        if resume and (folder / MODEL).exists() and not (folder / CHECKPOINT).exists():
            raise ValueError(f"{folder} has a model but no {CHECKPOINT} to resume from")
        # The earlier run stays whole until this one has a model to put in its place.
        checkpoint = folder / (
            f"new-{CHECKPOINT}"
            if overwrite or (folder / f"new-{CHECKPOINT}").exists()
            else CHECKPOINT
        )
        if overwrite and leads:
            checkpoint.unlink(missing_ok=True)
        if resume and checkpoint.exists() and ".py" not in (model or ""):
            # Release 0.1 chose its recipes without these facts.
            older = replace(preprocessing, pixel_mean=None, pixel_std=None, width=None)
            recipe = _as_begun([recipe, choose(replace(dataset, preprocessing=older))], checkpoint)
        for note in dataset.notes:
            c.say(note)
        c.say(
            f"training on {c.device_name(chosen)}: {len(rows[0]):,} rows, {recipe.epochs} epochs, "
            f"batches of {recipe.batch_size}, {recipe.optimizer} at {recipe.learning_rate:g}"
        )
        began = time.perf_counter()
        try:
            run = fit(
                recipe.model,
                rows,
                loss,
                recipe.build_optimizer(len(rows[0])),
                recipe.epochs,
                recipe.batch_size,
                seed,
                validation=held,
                patience=patience,
                rule=learning_rule,
                augment=augmentations,
                compute_dtype="bfloat16" if bfloat16 else None,
                devices=chosen,
                checkpoint=checkpoint,
                resume=resume,
            )
        except (KeyboardInterrupt, SystemExit):
            if checkpoint.exists():
                c.say(f"stopped. To continue, run the same command with --out {folder} --resume")
            raise
        seconds = time.perf_counter() - began
        if not leads:
            return

        save(folder / MODEL, recipe.model, run.params, preprocessing)
        checkpoint.replace(folder / CHECKPOINT)
        folders.keep_only(folder, folders.TRAINED)
        _write_record(folder, run, math.ceil(len(rows[0]) / recipe.batch_size), data)
        scores = Stored(recipe.model, run.params).metrics(dataset.test, preprocessing)
        facts = {"task": dataset.task, "epochs": run.epochs, "seconds": seconds, "out": str(folder)}
        text = f"test {c.scores_text(scores)}, after {seconds:.1f} s of training"
        c.report(scores | facts | {"device": c.device_name(chosen)}, as_json, text)
        c.say_if_no_better(scores)
        c.say(f"wrote {folder / MODEL}, with {HISTORY} and {CURVES}")


def _as_begun(recipes: list[Recipe], checkpoint: Path) -> Recipe:
    """The first recipe whose model has the layers that the run began with."""
    stored = tensors.read(checkpoint, "checkpoint")[0]["settings"]
    begun = (r for r in recipes if all(f"layer {path}" in stored for path, _ in r.model.walk()))
    return next(begun, recipes[0])


def _load_ahead() -> None:
    """Use the second core while the data loads and XLA compiles."""
    if jax.default_backend() == "cpu":
        cpu.warm_up()
    importlib.import_module("matplotlib.figure")


def _write_record(folder: Path, run: Run, steps_per_epoch: int, data: str) -> None:
    rows = zip(range(1, run.epochs + 1), *run.history.values(), strict=True)
    write_csv(folder / HISTORY, ["epoch", *run.history], rows)
    plots.save(plots.learning_curves(run, steps_per_epoch), folder / CURVES)
    folders.note_source(folder, data)


def _join_processes(out: Path | None, devices: str | None) -> str:
    if out is None or devices not in (None, "all"):
        raise ValueError("several processes need the same --out, and use all their devices")
    count, number = (os.environ.get(f"JAX_{name}") for name in ("NUM_PROCESSES", "PROCESS_ID"))
    address = os.environ["JAX_COORDINATOR_ADDRESS"]
    jax.distributed.initialize(
        address,
        None if count is None else int(count),
        None if number is None else int(number),
        heartbeat_timeout_seconds=30,
        # Unless told where, JAX would listen on every interface.
        coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or address,
    )
    return "all"
