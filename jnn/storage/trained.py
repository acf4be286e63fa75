"""A model as `load` returns it, which goes from a user's file to its predictions."""

import math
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
from jnn.datasets import loading
from jnn.datasets.bundled import Pair
from jnn.datasets.pictures import usual_shape
from jnn.datasets.preprocessing import Preprocessing, channels_last
from jnn.datasets.raw import Raw
from jnn.recipes import loss_for, outputs_of
from jnn.training import evaluation


@dataclass(frozen=True, eq=False)
class Stored:
    """A model, its parameters, and what was done to its data if that is known."""

    model: Layer
    params: Params = field(repr=False)
    preprocessing: Preprocessing | None = field(default=None, repr=False)

    def predict(self, *sources: Any) -> list[dict[str, Any]]:
        """Return ``{"prediction": ..., "confidence": ...}`` for each example, in order.

        A source is a path (a picture, a folder of them, a table, arrays), a pandas table or an
        array, as raw as the training data was. In regression the confidence is None.
        """
        found = []
        for source in sources:
            x, preprocessing = self.inputs(source)
            found += preprocessing.predictions(self.scores(x, preprocessing))
        return found

    def evaluate(self, source: str | Path, target: str | None = None) -> dict[str, Any]:
        """Score the model on a source's test examples: see `test_set` and `metrics`."""
        return self.metrics(*self.test_set(source, target)[:2])

    def inputs(self, source: Any) -> tuple[np.ndarray, Preprocessing]:
        """Return a source's examples as the model takes them, and the preprocessing used."""
        raw = loading.read_inputs(source)
        preprocessing = self.preprocessing or self._assumed(raw)
        return preprocessing.inputs(raw), preprocessing

    def test_set(
        self, source: str | Path, target: str | None = None
    ) -> tuple[Pair, Preprocessing, str]:
        """Return a source's test split, the rows that training held out, or else all of it."""
        raw, is_split = loading.read_test(source, target, self.preprocessing)
        preprocessing = self.preprocessing or self._assumed(raw)
        data, which = loading.test_rows(raw, is_split, preprocessing)
        return data, preprocessing, which

    def scores(self, x: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
        """Return each class's probability, or a regression's values in the target's own units."""
        loss = loss_for(self.model, preprocessing)
        outputs = evaluation.predict(up_to_loss(self.model, loss), self.params, x)
        if preprocessing.classes is None:
            return preprocessing.values(outputs)
        chances = evaluation.probabilities(outputs, loss)
        return np.hstack([1 - chances, chances]) if chances.shape[1] == 1 else chances

    def metrics(self, data: Pair, preprocessing: Preprocessing) -> dict[str, Any]:
        """Return the accuracy and loss; in regression also the RMSE and R², and no accuracy."""
        found = evaluation.evaluate(
            self.model, self.params, data, loss_for(self.model, preprocessing)
        )
        if preprocessing.classes is not None:
            return {"accuracy": found["accuracy"], "loss": found["loss"]}
        truth = preprocessing.values(data[1])
        error, variance = (
            ((self.scores(data[0], preprocessing) - truth) ** 2).mean(),
            truth.var(0).mean(),
        )
        r2 = float(1 - error / variance) if variance else None
        return {"accuracy": None, "loss": found["loss"], "rmse": math.sqrt(error), "r2": r2}

    def _assumed(self, raw: Raw) -> Preprocessing:
        """For a model saved without preprocessing: pixels over 255, all else as it comes."""
        first = next(
            (trees.at(self.params, p) for p, layer in self.model.walk() if layer.linear), {}
        )
        weight, declared = (
            np.shape(first.get("weight", 0)),
            getattr(self.model, "input_shape", None),
        )
        shape: Sequence[int]
        if declared and len(declared) == 3:
            shape = declared
        elif raw.kind == "pictures":
            height, width, channels = usual_shape(raw.x, None)
            shape = height, width, weight[2] if len(weight) == 4 else channels
        elif raw.kind == "array" and np.ndim(raw.x) > 2:
            shape = channels_last(np.asarray(raw.x)).shape[1:]
        else:
            side = math.isqrt(np.shape(raw.x)[-1])
            shape = (side, side, 1) if len(weight) == 4 else weight[:1]
        count = outputs_of(self.model, shape)[-1]
        is_value = count == 1 and up_to_loss(self.model, losses.binary_cross_entropy) == self.model
        classes = None if is_value else list(range(max(count, 2)))
        return Preprocessing(shape, classes, pixels=255 if len(shape) == 3 else None)
