"""Pictures of training and of predictions. Each function returns a Matplotlib figure."""

from jnn.plots.curves import learning_curves, sweep_curves
from jnn.plots.drawing import save
from jnn.plots.inspection import inspection
from jnn.plots.predictions import confusion, decision_surface, mistakes

__all__ = [
    "confusion",
    "decision_surface",
    "inspection",
    "learning_curves",
    "mistakes",
    "save",
    "sweep_curves",
]
