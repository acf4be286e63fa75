"""Examples as a file holds them, before any preprocessing."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Raw:
    """``x`` is an array, a pandas table indexed by line, or an array of pictures' paths."""

    source: str
    kind: str  # "array", "table" or "pictures"
    x: Any
    y: Any = None  # an array; from a table, a pandas column

    def rows(self, which: np.ndarray) -> "Raw":
        x, y = (a.iloc[which] if hasattr(a, "iloc") else a[which] for a in (self.x, self.y))
        return replace(self, x=x, y=y)
