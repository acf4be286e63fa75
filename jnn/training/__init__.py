"""The one training loop, and what feeds it, watches it and runs many copies of it."""
