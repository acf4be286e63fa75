"""Options and output that the commands share."""

import contextlib
import dataclasses
import inspect
import json
import math
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import jax
from typer import Option

from jnn import augment, recipes, rules
from jnn.core.layer import Layer
from jnn.datasets import Dataset
from jnn.text import printable

RULES = {
    "backprop": None,
    "fa": rules.FeedbackAlignment(),
    "dfa": rules.DirectFeedbackAlignment(),
    "sign": rules.SignSymmetry(),
}
RULE_NAMES = {
    "feedback-alignment": "fa",
    "direct-feedback-alignment": "dfa",
    "sign-symmetry": "sign",
}

Json = Annotated[bool, Option("--json", help="Print one JSON value, and nothing else.")]
Data = Annotated[str, Option(help="mnist, xor, or the path of a table, an .npz or a folder.")]
Model = Annotated[
    str | None,
    Option(help=f"{', '.join(recipes.PRESETS)} or FILE.py:NAME. By default it follows the data."),
]
Target = Annotated[str | None, Option(help="The table's column to predict.")]
Task = Annotated[
    str | None, Option(help="classification or regression. By default it is inferred.")
]
Ignore = Annotated[list[str] | None, Option(help="A column to leave out. May be repeated.")]
Categorical = Annotated[list[str] | None, Option(help="A column of categories. May be repeated.")]
Decimal = Annotated[str | None, Option(help=". or , if a table's numbers leave it open.")]
Dates = Annotated[str | None, Option(help="dmy or mdy, if a table's dates leave it open.")]
Size = Annotated[int | None, Option(min=1, max=4096, help="The longest side to scale pictures to.")]
Epochs = Annotated[int | None, Option(min=1, help="By default it follows the model and the data.")]
BatchSize = Annotated[
    int | None, Option(min=1, help="By default it follows the model and the data.")
]
Optimizer = Annotated[str, Option(help=f"{', '.join(recipes.OPTIMIZERS)}.")]
Rule = Annotated[str, Option(help="backprop, fa (feedback alignment), dfa (direct) or sign.")]
Augment = Annotated[str | None, Option(help="Any of shift, flip and mixup, with commas between.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Of the weights, the order and the split.")]
Devices = Annotated[str | None, Option(help="How many devices to use, or all.")]
Out = Annotated[Path | None, Option(help="The folder to write. By default a new one under runs/.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier run in the folder.")]


def say(text: str) -> None:
    """Tell the user something on the way. Standard output is kept for the result."""
    print(printable(text), file=sys.stderr, flush=True)


def report(result: Any, as_json: bool, text: str) -> None:
    print(json.dumps(_without_nan(result), allow_nan=False) if as_json else text, flush=True)


def scores_text(scores: dict[str, Any]) -> str:
    """Every score stands beside that of the best constant answer."""
    if (accuracy := scores["accuracy"]) is not None:
        text = f"accuracy {accuracy:.2%} (the commonest class: {scores['baseline']:.2%})"
    else:
        r2 = "" if scores["r2"] is None else f", r2 {scores['r2']:.4g}"
        text = f"rmse {scores['rmse']:.4g} (the mean: {scores['baseline']:.4g}){r2}"
    return f"{text}, loss {scores['loss']:.4g}"


def say_if_no_better(scores: dict[str, Any]) -> None:
    is_classes, baseline = scores["accuracy"] is not None, scores["baseline"]
    if scores["accuracy"] <= baseline < 1 if is_classes else scores["rmse"] >= baseline:
        answer = "the commonest class" if is_classes else "the mean"
        say(f"warning: this model is no better than always answering {answer}")


def choose_recipe(data: Dataset, model: str | None, optimizer: str, **given: Any) -> recipes.Recipe:
    preprocessing = data.preprocessing
    chosen = (
        own_model(model, preprocessing.outputs)
        if model and ".py" in model
        else model and model.lower()
    )
    recipe = recipes.recipe(preprocessing, len(data.train[0]), chosen, optimizer.lower())
    return dataclasses.replace(recipe, **{k: v for k, v in given.items() if v is not None})


def choose_rule(name: str) -> rules.Rule | None:
    name = name.lower().replace("_", "-")
    if RULE_NAMES.get(name, name) not in RULES:
        raise ValueError(f"unknown rule {name!r}; choose from {', '.join(RULES)}")
    return RULES[RULE_NAMES.get(name, name)]


def choose_augment(names: str | None, data: Dataset, outputs: int) -> list[Callable[..., Any]]:
    """A shift is of up to an eighth of the picture, as is usual for CIFAR."""
    shape, has_classes = data.preprocessing.shape, bool(data.preprocessing.classes)
    known: dict[str, Callable[..., Any]] = {
        "shift": partial(augment.shift, pixels=max(1, min(shape[:2]) // 8)),
        "flip": augment.flip,
        "mixup": partial(augment.mixup, classes=outputs if has_classes else None),
    }
    if has_classes and outputs == 1:
        known["mixup"] = lambda key, x, y: augment.mixup(key, x, y.astype("f4"))
    chosen = [name.strip().lower() for name in names.split(",")] if names else []
    if unknown := [name for name in chosen if name not in known]:
        raise ValueError(f"unknown augmentation {unknown[0]!r}; choose from {', '.join(known)}")
    return [known[name] for name in chosen]


def choose_devices(count: str | None) -> Sequence[Any] | None:
    found = jax.devices()
    if count is None or count.lower() == "all":
        return found if count else None
    if not count.isdecimal() or not 1 <= int(count) <= len(found):
        raise ValueError(f"--devices must be all, or from 1 to the {len(found)} found; got {count}")
    return found[: int(count)]


def device_name(devices: Sequence[Any] | None) -> str:
    devices = devices or jax.devices()[:1]
    return (f"{len(devices)} x " if len(devices) > 1 else "") + devices[0].device_kind


def check_rate(rate: float) -> float:
    if not 0 < rate < math.inf:
        raise ValueError(f"--lr must be a positive number, got {rate}")
    return rate


def own_model(spec: str, outputs: int) -> Layer:
    """``FILE.py:NAME``: a model, or a function from nothing or the outputs' number to one."""
    file, _, name = (f"{spec}:model" if spec.endswith(".py") else spec).rpartition(":")
    found = run_file(Path(file)).get(name)
    if callable(found):
        with _users_code(file):
            found = found(outputs) if inspect.signature(found).parameters else found()
    if not isinstance(found, Layer):
        raise ValueError(f"{file} has no model called {name!r}, nor a function that returns one")
    return found


def run_file(path: Path) -> dict[str, Any]:
    """Run a Python file that the user named, and return its variables."""
    path.open().close()
    sys.path.append(str(path.resolve().parent))
    with _users_code(str(path)):
        return runpy.run_path(str(path), run_name=path.stem)


@contextlib.contextmanager
def _users_code(file: str) -> Iterator[None]:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        raise ValueError(f"{file} failed with {type(error).__name__}: {error}") from None


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
