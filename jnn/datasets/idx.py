"""The IDX format of MNIST, Fashion-MNIST and KMNIST."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from jnn.datasets.raw import Raw

TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
MOST_BYTES = 8 << 30
NAME = re.compile(r"(.*?)(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.I)


def read_idx(path: str | Path) -> np.ndarray:
    """Read one IDX file, gzipped or not. Memory follows what it holds, not what it claims."""
    with open(path, "rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        try:
            zeros, code, rank = struct.unpack(">HBB", stream.read(4))
            if zeros or code not in TYPES or not 1 <= rank <= 8:
                raise ValueError(
                    "it does not start as one does. Is it a web page, or another format?"
                )
            shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
            dtype = np.dtype(TYPES[code])
            size = math.prod(shape) * dtype.itemsize
            if not 0 < size <= MOST_BYTES:
                raise ValueError(f"its header claims shape {shape}: none, or over 8 GB, of data")
            body = bytearray()
            while len(body) <= size and (piece := stream.read(1 << 22)):
                body += piece
            if len(body) != size:
                held = f"only {len(body):,}" if len(body) < size else "more"
                raise ValueError(f"shape {shape} needs {size:,} bytes, and it holds {held}")
        except (ValueError, struct.error, EOFError, gzip.BadGzipFile, zlib.error) as error:
            cause = "it is cut short" if isinstance(error, struct.error | EOFError) else error
            raise ValueError(f"{path} cannot be read as an IDX file: {cause}") from None
    return np.frombuffer(body, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def find_idx(folder: Path) -> dict[tuple[str, str], Path]:
    """The folder's IDX files, by split and part. Some archives put each in a folder of its name."""
    found: dict[tuple[str, str], Path] = {}
    sets = set()
    for path in sorted(folder.iterdir()):
        match = NAME.fullmatch(path.name)
        if match and not path.name.startswith("."):
            split = "train" if match[2].lower() == "train" else "test"
            file = next(path.iterdir(), path) if path.is_dir() else path
            found.setdefault((split, match[3].lower()), file)
            sets.add(match[1].lower())
    if len(sets) > 1:
        raise ValueError(f"{folder} holds several data sets ({', '.join(sorted(sets))}): keep one")
    return found


def read_idx_split(folder: Path, split: str) -> Raw | None:
    files = find_idx(folder)
    images, labels = files.get((split, "images")), files.get((split, "labels"))
    if not images and not labels:
        return None
    if not images or not labels:
        raise ValueError(
            f"{images or labels} has no {'labels' if images else 'images'} file beside it"
        )
    return Raw(str(images), "array", read_idx(images), read_idx(labels), is_sideways(images))


def is_sideways(path: Path) -> bool:
    """EMNIST's files store each picture transposed."""
    return "emnist" in path.name.lower()
