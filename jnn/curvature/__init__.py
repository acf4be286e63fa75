"""Second-order quantities of the mean loss, from the hand-coded backward.

Trees are shaped as the parameters. The model is in evaluation mode, and running statistics
count as constants. The rows go through a few at a time, so there may be any number.
"""

from jnn.curvature.gauss_newton import ggn_diagonal, ggn_product
from jnn.curvature.hessian import sharpness
from jnn.curvature.kronecker import kfac
from jnn.curvature.tangent_kernel import ntk

__all__ = ["ggn_diagonal", "ggn_product", "kfac", "ntk", "sharpness"]
