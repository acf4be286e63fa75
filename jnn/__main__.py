"""``python -m jnn``."""

from jnn.cli import run

run()
