"""The ``jnn`` command."""

import contextlib
import gc
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import jax
import typer

from jnn.cli import gradcheck, models, sweep, train
from jnn.files import cache_folder
from jnn.storage.trained import Note
from jnn.text import printable

CACHE_BYTES = 500 << 20

app = typer.Typer(
    help="Train and examine neural networks whose backward pass is hand-coded.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(train.train)
app.command("eval")(models.evaluate)
app.command()(models.predict)
app.command()(gradcheck.gradcheck)
app.command()(models.inspect)
app.command()(models.export)
app.command()(sweep.sweep)


def main(arguments: list[str] | None = None) -> int:
    """Run a command. A user's mistake is one line on standard error, and status 1 or 2."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            warnings.simplefilter("always", Note)
            return app(arguments, prog_name="jnn", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (ValueError, MemoryError, jax.errors.JaxRuntimeError) as error:
        message = str(error).partition("\n")[0] or "out of memory"
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer exports no base class for usage errors
            raise
        print(*map(printable, error.format_message().splitlines()), sep="\n", file=sys.stderr)
        return 2
    print(f"jnn: {printable(message)}", file=sys.stderr)
    return 1


def _show_warning(message: Any, *where: Any, **more: Any) -> None:
    """One line. JAX would complain of a damaged program in its cache for ever, so it goes."""
    damaged = re.match(
        r"Error reading persistent compilation cache entry for '(\w+)'", str(message)
    )
    if damaged and (folder := jax.config.values["jax_compilation_cache_dir"]):
        for entry in Path(folder).glob(f"{damaged[1]}-*"):
            entry.unlink(missing_ok=True)
    else:
        print(printable(message), file=sys.stderr)


def _prune(folder: Path) -> None:
    """Keep the newest programs. Another process may be removing them too."""
    with contextlib.suppress(OSError):
        room = CACHE_BYTES
        for _, size, entry in sorted(
            ((s.st_mtime, s.st_size, p) for p in folder.iterdir() for s in [p.stat()]), reverse=True
        ):
            if (room := room - size) < 0:
                entry.unlink()


def run() -> None:
    """The installed command. It keeps compiled programs, so that only the first run compiles."""
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR") and (folder := cache_folder("programs")):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        _prune(folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    # Importing, tracing and compiling make millions of objects that live on. Searching them for
    # garbage, as Python would many times and again on leaving, takes a tenth of a short run.
    gc.freeze()
    gc.set_threshold(100_000)
    status = main()
    gc.freeze()
    sys.exit(status)
