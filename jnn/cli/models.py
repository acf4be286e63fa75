"""The commands that use a saved model: ``jnn eval``, ``jnn predict`` and ``jnn inspect``."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from jnn import plots
from jnn.cli import common as c
from jnn.cli.folders import MODEL, SOURCE
from jnn.core.layer import Layer
from jnn.datasets.folders import pictures_in
from jnn.datasets.loading import bundled_name
from jnn.storage.models import load, save
from jnn.storage.trained import Stored
from jnn.text import printable, table

Saved = Annotated[Path, Argument(metavar="MODEL", help="A model file, or a run's folder.")]
Data = Annotated[str | None, Option(help="As for train. By default, the model's training data.")]
Layers = Annotated[Path | None, Option(help="A Python file that defines the model's own layers.")]


def evaluate(
    model: Saved,
    data: Data = None,
    target: c.Target = None,
    out: Annotated[
        Path | None, Option(help="The folder for the pictures. By default the model's.")
    ] = None,
    layers: Layers = None,
    as_json: c.Json = False,
) -> None:
    """Score a model, and draw its confusion matrix and its most confident mistakes."""
    stored = open_model(model, layers)
    source = data or _training_data(model, stored)
    (x, y), preprocessing, which = stored.test_set(source, target, is_training_data=not data)
    c.say(f"scoring {len(y):,} rows of {source}: {which}")
    scores, figures = stored.metrics((x, y), preprocessing) | {"rows": len(y)}, {}
    text = c.scores_text(scores)
    if classes := preprocessing.classes:
        chances = stored.scores(x, preprocessing)
        scores["classes"] = rows = _by_class(y, chances.argmax(1), classes)
        text += "\n" + table(list(rows[0]), ([str(r["class"]), *[*r.values()][1:]] for r in rows))
        figures["confusion"] = plots.confusion(y, chances, classes)
        figures["mistakes"] = plots.mistakes(x, y, chances, classes)
    c.report(scores, as_json, text)
    c.say_if_no_better(scores)
    if x.shape[1:] == (2,):
        figures["surface"] = plots.decision_surface(
            partial(stored.scores, preprocessing=preprocessing), x, y
        )
    for name, figure in figures.items():
        path = _beside(model, name) if out is None else out / f"{name}.png"
        try:
            plots.save(figure, path)
            c.say(f"wrote {path}")
        except OSError as error:  # the scores stand, even if the model's folder is read-only
            if out:
                raise
            c.say(f"could not write {path}: {error.strerror}. --out chooses another folder")


def predict(
    model: Saved,
    files: Annotated[
        list[Path], Argument(metavar="FILE...", help="Pictures, folders of them, tables or arrays.")
    ],
    layers: Layers = None,
    as_json: c.Json = False,
) -> None:
    """Predict for each picture, and for each row of a table or array."""
    stored = open_model(model, layers)
    found: list[dict[str, Any]] = []
    notes: list[str] = []
    for given in files:
        for file in (given.is_dir() and pictures_in(given, notes)) or [given]:
            rows = enumerate(stored.predict(file))
            found += [result | {"file": str(file), "row": row} for row, result in rows]
    for note in notes:
        c.say(note)
    columns = ["file", "row", "prediction", "confidence"]
    cells = ([r["file"], str(r["row"]), _shown(r["prediction"]), r["confidence"]] for r in found)
    c.report(found, as_json, "" if as_json else table(columns, cells))


def inspect(
    model: Saved,
    file: Annotated[Path | None, Argument(help="An input. By default, the test data.")] = None,
    index: Annotated[int, Option(min=0, help="Which row, from 0.")] = 0,
    data: Data = None,
    target: c.Target = None,
    out: Annotated[
        Path | None, Option(help="The picture to write. By default beside the model.")
    ] = None,
    layers: Layers = None,
    as_json: c.Json = False,
) -> None:
    """Draw one prediction from the inside; for a model with two inputs, its decision surface."""
    stored, y = open_model(model, layers), None
    if file:
        x, preprocessing = stored.inputs(file)
    else:
        (x, y), preprocessing, _ = stored.test_set(data or _training_data(model, stored), target)
    if index >= len(x):
        raise ValueError(f"--index is {index}, and the rows are numbered from 0 to {len(x) - 1}")
    scores = stored.scores(x[index : index + 1], preprocessing)
    if x.shape[1:] == (2,):
        figure = plots.decision_surface(partial(stored.scores, preprocessing=preprocessing), x, y)
    else:
        figure = plots.inspection(
            stored.model, stored.params, x[index], scores[0], preprocessing.classes
        )
    path = _beside(model, "inspect") if out is None else out if out.suffix else out / "inspect.png"
    plots.save(figure, path)
    (result,) = preprocessing.predictions(scores)
    sure = "" if result["confidence"] is None else f" ({result['confidence']:.1%})"
    c.report(
        result | {"picture": str(path)},
        as_json,
        c.printable(f"predicted {_shown(result['prediction'])}{sure}; wrote {path}"),
    )


def export(
    model: Saved,
    out: Annotated[
        Path | None, Argument(help="The file to write. By default, model.onnx beside the model.")
    ] = None,
    shape: Annotated[
        str | None, Option(help="One example's, such as 28,28,1, if the file lacks it.")
    ] = None,
    layers: Layers = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier file.")] = False,
    as_json: c.Json = False,
) -> None:
    """Write a model as ONNX, for any size of batch."""
    stored = open_model(model, layers)
    out = out or (model / MODEL if model.is_dir() else model).with_suffix(".onnx")
    if out.suffix.lower() != ".onnx":
        raise ValueError(f"export writes ONNX, so the file's name must end in .onnx; got {out}")
    if out.exists() and not overwrite:
        raise ValueError(f"{out} exists: pass --overwrite to replace it")
    if shape and not re.fullmatch(r"\(?\d+([,x] ?\d+)*,?\)?", shape):
        raise ValueError(f"--shape must be sizes with commas between, such as 28,28,1; got {shape}")
    sizes = tuple(map(int, re.findall(r"\d+", shape or "")))
    if not (sizes or stored.preprocessing or getattr(stored.model, "input_shape", None)):
        raise ValueError(f"{model} does not say what shape one example has: pass --shape")
    save(out, stored.model, stored.params, stored.preprocessing, shape=sizes)
    c.report({"out": str(out)}, as_json, f"wrote {printable(str(out))}")
    if stored.preprocessing:
        c.say(
            "it takes inputs as the model does, after the preprocessing that its metadata describes"
        )


def open_model(path: Path, layers: Path | None) -> Stored:
    defined = c.run_file(layers).values() if layers else ()
    return load(path, [each for each in defined if _is_layer_or_function(each)])


def _is_layer_or_function(value: Any) -> bool:
    return issubclass(value, Layer) if isinstance(value, type) else callable(value)


def _by_class(y: np.ndarray, predicted: np.ndarray, classes: Any) -> list[dict[str, Any]]:
    """Precision is None for a class that is never predicted, and recall for one with no rows."""
    counts = (
        np.bincount(each, minlength=len(classes)).tolist()
        for each in (y, predicted, y[y == predicted])
    )
    return [
        {
            "class": name,
            "rows": rows,
            "precision": right / said if said else None,
            "recall": right / rows if rows else None,
        }
        for name, rows, said, right in zip(classes, *counts, strict=True)
    ]


def _training_data(model: Path, stored: Stored) -> str:
    preprocessing, folder = stored.preprocessing, model if model.is_dir() else model.parent
    if preprocessing is None:
        return "xor" if getattr(stored.model, "input_shape", None) == (2,) else "mnist"
    if preprocessing.bundled:
        return preprocessing.bundled
    if not (folder / SOURCE).exists() or not (model.is_dir() or model.name == MODEL):
        raise ValueError(f"{model} does not say where its data is: pass --data")
    source = json.loads((folder / SOURCE).read_bytes())["data"]
    return bundled_name(source) or str((folder / source).resolve())


def _beside(model: Path, name: str) -> Path:
    if model.is_dir() or model.name == MODEL:
        return (model if model.is_dir() else model.parent) / f"{name}.png"
    return model.with_name(f"{model.stem}-{name}.png")


def _shown(prediction: Any) -> str:
    return f"{prediction:.6g}" if isinstance(prediction, float) else str(prediction)
