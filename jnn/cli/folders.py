"""A run's folder, which holds one run."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path

from jnn.datasets.loading import bundled_name
from jnn.files import write_atomically

MODEL, CHECKPOINT, SOURCE = "model.safetensors", "checkpoint.safetensors", "run.json"
TRAINED = MODEL, CHECKPOINT, SOURCE, "history.csv", "curves.png"
SWEPT = MODEL, SOURCE, "sweep.csv", "sweep.png"
OTHERS = f"new-{CHECKPOINT}", "confusion.png", "mistakes.png", "surface.png", "inspect.png"


@contextlib.contextmanager
def run_folder(out: Path | None, stem: str, reuse: bool, leads: bool = True) -> Iterator[Path]:
    """Yield the folder to write in, locked: not one with an earlier run, unless ``reuse``."""
    out = out or _new_folder(stem)
    out.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if leads and os.name == "posix":
            import fcntl

            stack.callback(os.close, handle := os.open(out, os.O_RDONLY))
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is writing to {out}. Choose another --out") from None
        if not reuse and any((out / name).exists() for name in (*TRAINED, *SWEPT)):
            raise ValueError(
                f"{out} holds an earlier run. Choose another --out, or pass --resume or --overwrite"
            )
        yield out


def keep_only(folder: Path, names: tuple[str, ...]) -> None:
    """Once the new model is written, remove what told of the old one."""
    for name in {*TRAINED, *SWEPT, *OTHERS} - {*names}:
        (folder / name).unlink(missing_ok=True)


def note_source(folder: Path, data: str) -> None:
    """Relative to the folder, so that both can move together; but Windows has several roots."""
    path = Path(data).expanduser().resolve()
    is_near = path.anchor == folder.resolve().anchor
    place = os.path.join(".", os.path.relpath(path, folder.resolve())) if is_near else str(path)
    write_atomically(folder / SOURCE, json.dumps({"data": bundled_name(data) or place}).encode())


def _new_folder(stem: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (out := Path("runs", f"{stem}-{number}")).mkdir()
            break
    return out
