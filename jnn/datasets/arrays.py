"""NumPy's .npz and .npy files."""

import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from jnn.datasets.raw import Raw

PARTS = {
    "x": {"x", "images", "image", "data", "features", "inputs"},
    "y": {"y", "labels", "label", "target", "targets"},
}


def read_arrays(path: Path) -> tuple[Raw, Raw | None]:
    """Return a file's training or only examples, and its test examples if it has any."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"x": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, MemoryError) as error:
        cause = "it is no NumPy file, or holds Python objects" if "pickle" in str(error) else error
        raise ValueError(f"{path} cannot be read as arrays: {cause}") from None

    found: dict[tuple[str, str], np.ndarray] = {}
    for name, array in arrays.items():
        words = set(re.split(r"[-_ ]", name.lower()))
        split = "test" if "test" in words else "train"
        for part, names in PARTS.items():
            if (len(arrays) == 1 and part == "x") or (
                words & names and words <= names | {"train", "test"}
            ):
                if (split, part) in found:
                    raise ValueError(f"{path} has two arrays that could be the {split} {part}")
                found[split, part] = np.asarray(array)
                break
    splits = [
        Raw(str(path), "array", found[split, "x"], found.get((split, "y")))
        for split in ("train", "test")
        if (split, "x") in found
    ]
    if not splits:
        raise ValueError(
            f"{path} has the arrays {', '.join(arrays)}. Name them x and y, "
            "or x_train, y_train, x_test and y_test"
        )
    return splits[0], splits[1] if len(splits) > 1 else None
