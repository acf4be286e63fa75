"""``jnn sweep``."""

from typing import Annotated

from typer import Option

from jnn import datasets, plots
from jnn.cli import common as c
from jnn.cli import folders
from jnn.recipes import loss_for
from jnn.storage.models import save
from jnn.storage.trained import Stored
from jnn.training.sweep import sweep as run_sweep

MODEL, _, TABLE, CURVES = folders.SWEPT


def sweep(
    data: c.Data = "mnist",
    model: c.Model = None,
    target: c.Target = None,
    lr: Annotated[
        list[str] | None,
        Option(help="Learning rates, with commas between. By default three around the usual."),
    ] = None,
    seeds: Annotated[int, Option(min=1, help="How many seeds to train each setting with.")] = 3,
    epochs: c.Epochs = None,
    batch_size: c.BatchSize = None,
    optimizer: c.Optimizer = "adamw",
    out: c.Out = None,
    overwrite: c.Overwrite = False,
    validation: Annotated[float, Option(help="The share of the training rows to choose by.")] = 0.1,
    rule: c.Rule = "backprop",
    task: c.Task = None,
    ignore: c.Ignore = None,
    categorical: c.Categorical = None,
    size: c.Size = None,
    decimal: c.Decimal = None,
    dates: c.Dates = None,
    devices: c.Devices = None,
    as_json: c.Json = False,
) -> None:
    """Train several seeds at several learning rates, and choose a rate by validation."""
    chosen, learning_rule = c.choose_devices(devices), c.choose_rule(rule)
    rates = [c.check_rate(float(text)) for texts in lr or () for text in texts.split(",")]
    dataset = datasets.load(
        data,
        target,
        task=task,
        ignore=ignore or (),
        categorical=categorical or (),
        size=size,
        decimal=decimal,
        dates=dates,
    )
    recipe = c.choose_recipe(dataset, model, optimizer, epochs=epochs, batch_size=batch_size)
    rates = rates or [float(f"{recipe.learning_rate * factor:.2g}") for factor in (1 / 3, 1, 3)]
    preprocessing = dataset.preprocessing
    # XOR's four rows are the whole problem, and leave none to hold out.
    rows, held = (
        (dataset.train,) * 2
        if preprocessing.bundled == "xor"
        else datasets.hold_out(dataset.train, validation)
    )
    with folders.run_folder(out, "sweep", overwrite) as folder:
        for note in [
            *dataset.notes,
            f"training {len(rates) * seeds} runs on {c.device_name(chosen)}",
        ]:
            c.say(note)

        result = run_sweep(
            recipe.model,
            rows,
            loss_for(recipe.model, preprocessing),
            lambda learning_rate: recipe.build_optimizer(len(rows[0]), learning_rate),
            {"learning_rate": rates},
            range(seeds),
            recipe.epochs,
            recipe.batch_size,
            validation=held,
            devices=chosen,
            rule=learning_rule,
        )
        run = min(result.best.finished, key=lambda run: run.history["val_loss"][-1])
        save(folder / MODEL, recipe.model, run.params, preprocessing)
        folders.keep_only(folder, folders.SWEPT)
        folders.note_source(folder, data)
        result.to_csv(folder / TABLE)
        plots.save(plots.sweep_curves(result), folder / CURVES)
        scores = Stored(recipe.model, run.params).metrics(dataset.test, preprocessing)
        facts = {
            "best": run.settings,
            "seed": run.seed,
            "settings": result.summary(),
            "out": str(folder),
        }
        best = f"best by validation: {result.best.label}, seed {run.seed}"
        text = f"{result}\n{best}; test {c.scores_text(scores)}"
        c.report(scores | facts, as_json, text)
        c.say_if_no_better(scores)
        c.say(f"wrote {folder / MODEL}, with {TABLE} and {CURVES}")
