"""``jnn gradcheck``."""

from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import typer

from jnn import datasets
from jnn.backprop.check import gradcheck as check
from jnn.cli import common as c
from jnn.cli.models import Layers, open_model
from jnn.training.inputs import example_shape


def gradcheck(
    saved: Annotated[
        Path | None, typer.Argument(help="A saved model, in place of --model.")
    ] = None,
    model: c.Model = None,
    data: Annotated[
        str | None, typer.Option(help="The data whose first rows are the input.")
    ] = None,
    target: c.Target = None,
    seed: c.Seed = 0,
    layers: Layers = None,
    as_json: c.Json = False,
) -> None:
    """Check each layer's backward against autodiff and differences. Status 1 if any is wrong."""
    if saved:
        stored = open_model(saved, layers)
        subject, params, preprocessing = stored.model, stored.params, stored.preprocessing
        shape = preprocessing.shape if preprocessing else getattr(subject, "input_shape", None)
        rng = np.random.default_rng(seed)
        x = (
            rng.normal(size=(4, *shape))
            if shape and not data
            else stored.test_set(data or "mnist", target)[0][0][:4]
        )
        x = x.reshape(len(x), *example_shape(subject, x.shape))
    else:
        dataset = datasets.load(data or "mnist", target)
        subject, x = c.choose_recipe(dataset, model, "adam").model, dataset.train[0][:4]
        shape = getattr(subject, "input_shape", None)
        if shape and np.prod(shape) != x[0].size:  # a model for other data than this
            x = np.random.default_rng(seed).normal(size=(4, *shape))
        x = x.reshape(len(x), *example_shape(subject, x.shape))
        params = subject.init(jax.random.key(seed), x.shape[1:])
    report = check(subject, params, x, seed=seed)
    rows = [row._asdict() for row in report.rows]
    c.report({"ok": report.ok, "failed": report.failed, "rows": rows}, as_json, str(report))
    if not report.ok:
        raise typer.Exit(1)
