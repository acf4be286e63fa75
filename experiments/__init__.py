"""Short scripts on jnn's public API. Each takes --quick, and draws into runs/experiments/."""
