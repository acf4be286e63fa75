"""Save a model, load it, and go from a user's file to its predictions."""

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jnn import losses, trees
from jnn.datasets import loading
from jnn.datasets.bundled import Pair
from jnn.datasets.pictures import usual_shape
from jnn.datasets.preprocessing import Preprocessing, channels_last
from jnn.datasets.raw import Raw
from jnn.files import write_atomically
from jnn.gradients.objective import up_to_loss
from jnn.layers.base import Layer
from jnn.layers.containers import parameter_shapes
from jnn.recipes import loss_for, outputs_of
from jnn.storage import description, javascript, tensors
from jnn.training import evaluation
from jnn.trees import Params

KIND = "model"
MOST_JSON_BYTES = 1 << 30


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
            x, how = self.inputs(source)
            found += how.predictions(self.scores(x, how))
        return found

    def evaluate(self, source: str | Path, target: str | None = None) -> dict[str, Any]:
        """Score the model on a source's test examples: see `test_set` and `metrics`."""
        return self.metrics(*self.test_set(source, target)[:2])

    def inputs(self, source: Any) -> tuple[np.ndarray, Preprocessing]:
        """Return a source's examples as the model takes them, and the preprocessing used."""
        raw = loading.read_inputs(source)
        how = self.preprocessing or self._assumed(raw)
        return how.inputs(raw), how

    def test_set(
        self, source: str | Path, target: str | None = None
    ) -> tuple[Pair, Preprocessing, str]:
        """Return a source's test split, the rows that training held out, or else all of it."""
        raw, is_split = loading.read_test(source, target, self.preprocessing)
        how = self.preprocessing or self._assumed(raw)
        data, which = loading.test_rows(raw, is_split, how)
        return data, how, which

    def scores(self, x: np.ndarray, how: Preprocessing) -> np.ndarray:
        """Return each class's probability, or a regression's values in the target's own units."""
        loss = loss_for(self.model, how)
        outputs = evaluation.predict(up_to_loss(self.model, loss), self.params, x)
        if how.classes is None:
            return how.values(outputs)
        chances = evaluation.probabilities(outputs, loss)
        return np.hstack([1 - chances, chances]) if chances.shape[1] == 1 else chances

    def metrics(self, data: Pair, how: Preprocessing) -> dict[str, Any]:
        """Return the accuracy and loss; in regression also the RMSE and R², and no accuracy."""
        found = evaluation.evaluate(self.model, self.params, data, loss_for(self.model, how))
        if how.classes is not None:
            return {"accuracy": found["accuracy"], "loss": found["loss"]}
        truth = how.values(data[1])
        error, variance = ((self.scores(data[0], how) - truth) ** 2).mean(), truth.var(0).mean()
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


def save(
    path: str | Path, model: Layer, params: Params, preprocessing: Preprocessing | None = None
) -> None:
    """Write a model, whole or not at all: as safetensors or, to .json, for the JS programs."""
    if not isinstance(model, Layer):
        raise TypeError(f"save takes (path, model, params); the model is a {type(model).__name__}")
    params = trees.unflatten({k: np.asarray(v) for k, v in trees.flatten(params).items()})
    _check(model, params, preprocessing)
    if Path(path).suffix.lower() != ".json":
        how = preprocessing and dataclasses.asdict(preprocessing)
        tensors.write(
            path, KIND, {"model": description.describe(model), "preprocessing": how}, params
        )
    elif preprocessing:
        raise ValueError("the JSON formats cannot hold preprocessing. Save as .safetensors")
    else:
        write_atomically(path, json.dumps(javascript.to_json(model, params)).encode())


def load(
    source: str | Path | dict[str, Any] | list[Any], layers: Sequence[type[Layer]] = ()
) -> Stored:
    """Read a model file, a run's folder, or either JSON format from a file or already parsed.

    No code in or named by the file is run. A user's own layers must be imported first, or given.
    """
    how = None
    model: Layer
    if isinstance(source, dict | list):
        model, params = javascript.from_json(source)
    elif Path(source).suffix.lower() == ".json":
        try:
            if Path(source).stat().st_size > MOST_JSON_BYTES:
                raise ValueError("it is over 1 GB")
            model, params = javascript.from_json(json.loads(Path(source).read_bytes()))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{source} cannot be read as a JSON model: {error}") from None
    else:
        path = Path(source) / "model.safetensors" if Path(source).is_dir() else source
        header, params = tensors.read(path, KIND)
        try:
            model = description.build(header["model"], layers)
            how = header["preprocessing"] and Preprocessing(**header["preprocessing"])
            _check(model, params, how)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} cannot be loaded: {error}") from None
    # JAX would round float64 to float32 unless told otherwise, so such arrays stay NumPy's.
    held = jax.tree.map(
        lambda a: jax.device_put(a) if jax.typeof(a).dtype == a.dtype else a, params
    )
    return Stored(model, held, how)


def _check(model: Layer, params: Params, how: Preprocessing | None) -> None:
    """Raise unless the parameters are finite and, as far as can be told, this model's."""
    flat = trees.flatten(params)
    if broken := [path for path, leaf in flat.items() if not trees.finite(leaf)]:
        raise ValueError(f"{', '.join(broken)} holds NaN or infinity, so this is no trained model")
    if shape := getattr(model, "input_shape", None) or (how and tuple(how.shape)):
        trees.check_like(params, parameter_shapes(model, shape))
        return
    layers = dict(model.walk())
    for path in flat:
        if not any(path.startswith(trees.join(layer, "")) for layer in layers):
            raise ValueError(f"{path}: the model has no such layer; it has {', '.join(layers)}")
    for path, layer in layers.items():
        own = trees.at(params, path)
        if (
            layer.linear
            and np.shape(own.get("weight", 0))[-1:] != (getattr(layer, "features", None),)
            and hasattr(layer, "features")
        ):
            raise ValueError(f"{path}: params has no weight that fits {layer!r}")
