"""NumPy's .npz and .npy files."""

import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from jnn.datasets.raw import Raw
from jnn.datasets.splits import SPLITS, split_named

PARTS = {
    "x": {"x", "images", "image", "data", "features", "inputs"},
    "y": {"y", "labels", "label", "target", "targets"},
}


def read_arrays(path: Path, notes: list[str]) -> tuple[Raw, Raw | None]:
    """Return a file's training or only examples, and its test examples if it has any."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"x": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, MemoryError) as error:
        cause = "it is no NumPy file, or holds Python objects" if "pickle" in str(error) else error
        raise ValueError(f"{path} cannot be read as arrays: {cause}") from None

    found: dict[tuple[str, str], str] = {}
    for name in arrays:
        words = set(re.split(r"[-_ ]", name.lower()))
        for part, names in PARTS.items():
            split = split_named(name, names) if words - names else "train"
            if (len(arrays) == 1 and part == "x") or (words & names and split):
                if found.setdefault((split or "train", part), name) != name:
                    raise ValueError(f"{path} has two arrays that could be the {split} {part}")
                break
    used = [split for split in SPLITS if (split, "x") in found][:2]
    if not used:
        raise ValueError(
            f"{path} has the arrays {', '.join(arrays)}. Name them x and y, "
            "or x_train, y_train, x_test and y_test"
        )
    if unused := arrays.keys() - {name for (split, _), name in found.items() if split in used}:
        notes.append(f"left out the arrays {', '.join(sorted(unused))}")
    first, *others = (
        Raw(str(path), "array", arrays[found[split, "x"]], arrays.get(found.get((split, "y"), "")))
        for split in used
    )
    return first, others[0] if others else None
