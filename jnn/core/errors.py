"""Errors that name the layer at fault."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import jax


class ShapeError(ValueError):
    """An input does not fit a layer. Containers put the layer's path before the message."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(f"{path}: {message}" if path else message)
        self.message, self.path = message, path


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Put a layer's name on its shape errors, and on its operations in profiles."""
    try:
        with jax.named_scope(name):
            yield
    except ShapeError as error:
        raise ShapeError(error.message, f"{name}/{error.path}".rstrip("/")) from None


def positive(value: Any, what: str, least: int = 1) -> int:
    """Return ``value`` as an int, or raise unless it is a whole number of ``least`` or more."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{what} must be a whole number of at least {least}, got {value!r}")
    return int(value)
