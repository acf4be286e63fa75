"""The progress bar, and signals that wait for a checkpoint."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(show: bool | None, total: float) -> Iterator[Callable[[float, str], None]]:
    """Yield ``update(amount, text)``. By default the bar shows if standard error is a terminal."""
    if not (sys.stderr.isatty() if show is None else show):
        yield lambda amount, text: None
        return
    from rich import console, progress

    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    screen = console.Console(stderr=True)
    with progress.Progress(
        *columns, console=screen, transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task("compiling", total=total)
        yield lambda amount, text: bar.update(task, completed=amount, description=text)


@contextlib.contextmanager
def deferred_signals(defer: bool) -> Iterator[list[int]]:
    """Yield a list in which Ctrl-C and SIGTERM collect. A second one takes effect at once."""
    caught: list[int] = []

    def note(number: int, _: object) -> None:
        if caught:
            raise_signal(number)
        caught.append(number)

    watched = [signal.SIGINT, signal.SIGTERM]
    if not defer or threading.current_thread() is not threading.main_thread():
        watched = []
    previous = {number: signal.signal(number, note) for number in watched}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if caught:
        raise_signal(caught[0])


def raise_signal(number: int) -> None:
    """Leave as the signal would have, but through ``finally`` clauses."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
