"""The container of model files and checkpoints: safetensors, with a version and a checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jnn.core import trees
from jnn.core.trees import Params
from jnn.files import write_atomically

VERSION = 2


def write(path: str | Path, kind: str, header: dict[str, Any], tree: Params) -> None:
    arrays = {name: np.asarray(leaf, order="C") for name, leaf in trees.flatten(tree).items()}
    text = json.dumps({"format": kind, "version": VERSION, **header})
    metadata = {"jnn": text, "sha256": _checksum(text, arrays)}
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def read(path: str | Path, kind: str) -> tuple[dict[str, Any], Params]:
    """Return the header and the arrays, or raise a ValueError that names the file and its fault."""
    open(path, "rb").close()  # for the system's own words about a missing or unreadable file
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if "jnn" not in metadata:
                raise ValueError("jnn did not write it")
            header = json.loads(metadata["jnn"])
            if header["version"] not in range(1, VERSION + 1):
                raise ValueError(
                    f"its format is version {header['version']!r}, and this jnn reads up to "
                    f"{VERSION}. Upgrade jnn"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata.get("sha256") != _checksum(metadata["jnn"], arrays):
            raise ValueError("its checksum is wrong, so it was damaged or edited")
        if header["format"] != kind:
            raise ValueError(f"it is a {header['format']}")
        return header, trees.unflatten(arrays)
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read as a jnn {kind}: {error}") from None


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
