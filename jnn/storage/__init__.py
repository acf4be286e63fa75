"""Files that jnn writes: models, checkpoints, and the two JavaScript programs' JSON."""
