"""A model as `load` returns it, which goes from a user's file to its predictions."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jnn import losses
from jnn.backprop.objective import up_to_loss
from jnn.core import trees
from jnn.core.layer import Layer
from jnn.core.trees import Params
from jnn.datasets import loading, pictures, splits
from jnn.datasets.bundled import Pair
from jnn.datasets.preprocessing import Preprocessing
from jnn.datasets.raw import Raw, channels_last
from jnn.layers.attention import Attention
from jnn.layers.conv import Conv
from jnn.layers.embedding import Embedding
from jnn.layers.recurrent import Recurrent
from jnn.layers.reshape import Last
from jnn.recipes import loss_for, outputs_of
from jnn.training import evaluation

SCORED_ROWS = 8192
"""How many rows' scores are held at once, which matters with thousands of classes."""


class Note(UserWarning):
    """What was filled in or left out of the data."""


@dataclass(frozen=True, eq=False)
class Stored:
    """A model, its parameters, and what was done to its data if that is known."""

    model: Layer
    params: Params = field(repr=False)
    preprocessing: Preprocessing | None = field(default=None, repr=False)
    is_version_1: bool = field(default=False, repr=False)
    """Or JSON. With no preprocessing, its integer images run to 255 and its outputs are classes."""

    def predict(self, *sources: Any) -> list[dict[str, Any]]:
        """Return ``{"prediction": ..., "confidence": ...}`` for each example, in order.

        A source is a path (a picture, a folder of them, a table, arrays), a pandas table or an
        array, as raw as the training data was. In regression the confidence is None.
        """
        found = []
        for source in sources:
            x, preprocessing = self.inputs(source)
            for start in range(0, len(x), SCORED_ROWS):
                scores = self.scores(x[start : start + SCORED_ROWS], preprocessing)
                found += preprocessing.predictions(scores)
        return found

    def evaluate(self, source: str | Path, target: str | None = None) -> dict[str, Any]:
        """Score the model on a source's test examples: see `test_set` and `metrics`."""
        return self.metrics(*self.test_set(source, target)[:2])

    def inputs(self, source: Any) -> tuple[np.ndarray, Preprocessing]:
        """Return a source's examples as the model takes them, and the preprocessing used."""
        if isinstance(source, dict | tuple):
            raise ValueError("for padded sequences or several inputs, use jnn.predict")
        notes: list[str] = []
        raw = loading.read_inputs(source, notes, self.preprocessing)
        preprocessing = self.preprocessing or self._assumed(raw)
        x = preprocessing.inputs(raw, notes)
        _say(notes)
        return x, preprocessing

    def test_set(
        self, source: str | Path, target: str | None = None, is_training_data: bool = False
    ) -> tuple[Pair, Preprocessing, str]:
        """Return a source's test split, the rows that training held out, or else all of it."""
        notes: list[str] = []
        raw, is_split = loading.read_test(source, target, notes, self.preprocessing)
        preprocessing = self.preprocessing or self._assumed(raw)
        data = preprocessing.inputs(raw, notes), preprocessing.targets(raw)
        _say(notes)
        if is_split or not preprocessing.held_out:
            return data, preprocessing, "its test split" if is_split else "all its rows"
        if (held := splits.held_rows(*data, preprocessing.held_out, raw.source)) is not None:
            return splits.rows_of(data, held), preprocessing, "the rows that training held out"
        if is_training_data:
            raise ValueError(
                f"{source} has changed since training, so jnn cannot tell which rows were held "
                "out. To score all its rows, pass it as --data"
            )
        return data, preprocessing, "all its rows. jnn cannot tell whether it trained on any"

    def scores(self, x: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
        """Return each class's probability, or a regression's values in the target's own units."""
        loss = loss_for(self.model, preprocessing)
        outputs = evaluation.predict(up_to_loss(self.model, loss), self.params, x)
        if preprocessing.classes is None:
            return preprocessing.values(outputs)
        chances = evaluation.probabilities(outputs, loss)
        return np.hstack([1 - chances, chances]) if chances.shape[1] == 1 else chances

    def metrics(self, data: Pair, preprocessing: Preprocessing) -> dict[str, Any]:
        """Return the loss, and the accuracy or else the RMSE and R².

        The ``"baseline"`` is the accuracy or RMSE of the best constant answer for these rows.
        """
        (x, y), classes = data, preprocessing.classes
        found = evaluation.evaluate(
            self.model, self.params, data, loss_for(self.model, preprocessing)
        )
        if classes is not None:
            baseline = float(np.bincount(y).max() / len(y))
            return {"accuracy": found["accuracy"], "loss": found["loss"], "baseline": baseline}
        truth = preprocessing.values(y)
        error, variance = ((self.scores(x, preprocessing) - truth) ** 2).mean(), truth.var(0).mean()
        r2 = float(1 - error / variance) if variance else None
        errors = {"rmse": math.sqrt(error), "r2": r2, "baseline": math.sqrt(variance)}
        return {"accuracy": None, "loss": found["loss"]} | errors

    def _assumed(self, raw: Raw) -> Preprocessing:
        """For a model saved without preprocessing. Arrays and tables go in as they are."""
        weights = (trees.at(self.params, path) for path, x in self.model.walk() if x.linear)
        weight = np.shape(next(weights, {}).get("weight", 0))
        declared = getattr(self.model, "input_shape", None)
        shape: Sequence[int]
        if declared and len(declared) == 3:
            shape = declared
        elif raw.kind == "pictures":
            height, width, channels = pictures.survey(raw.x, None)["shape"]
            shape = height, width, weight[2] if len(weight) == 4 else channels
        elif raw.kind == "array" and any(
            _takes_steps(x) for _, x in self.model.walk(containers=True)
        ):
            shape = raw.x.shape[1:]
        elif raw.kind == "array" and raw.x.ndim > 2:
            shape = channels_last(raw.x).shape[1:]
        else:
            side = math.isqrt(len(raw.x.columns) if raw.kind == "table" else raw.x.shape[-1])
            shape = (side, side, 1) if len(weight) == 4 else weight[:1]
        is_file_of_pixels = raw.kind == "pictures" or "ubyte" in Path(raw.source).name.lower()
        is_bytes = raw.kind == "table" or raw.x.dtype.kind in "iu"
        is_scaled = is_file_of_pixels or (self.is_version_1 and is_bytes and len(shape) == 3)
        *places, count = outputs_of(self.model, shape)
        if places:
            raise ValueError("this model has outputs for each step or pixel: use jnn.predict")
        if not self._classifies(raw, shape, count):
            return Preprocessing(shape, None, 255 if is_scaled else None, target_mean=[0.0] * count)
        return Preprocessing(shape, list(range(max(count, 2))), 255 if is_scaled else None)

    def _classifies(self, raw: Raw, shape: Sequence[int], count: int) -> bool:
        """By its last layer, by the targets if there are any, or by its many outputs for images."""
        logit_losses = losses.cross_entropy, losses.binary_cross_entropy
        if any(up_to_loss(self.model, loss) != self.model for loss in logit_losses):
            return True
        if raw.y is not None:
            return count > 1 and (isinstance(raw.y, tuple) or raw.y.size == len(raw.y))
        return count > 1 if self.is_version_1 else count > 2 and len(shape) == 3


def _takes_steps(layer: Layer) -> bool:
    is_along_steps = isinstance(layer, Conv) and np.size(layer.kernel) == 1
    return is_along_steps or isinstance(layer, Embedding | Attention | Recurrent | Last)


def _say(notes: list[str]) -> None:
    for note in notes:
        warnings.warn(note, Note, stacklevel=4)
