"""K-FAC (Martens and Grosse, 2015): each layer's block of the Gauss-Newton matrix as A ⊗ B."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jnn.backends.fused import gram, summed_products
from jnn.backprop.examples import Use
from jnn.core import trees
from jnn.core.arrays import widened
from jnn.core.checks import check_like
from jnn.core.layer import Layer
from jnn.core.padding import is_padded
from jnn.core.trees import Params
from jnn.curvature.directions import stacked_factors
from jnn.curvature.gauss_newton import diagonal_of, summed_over_rows
from jnn.curvature.rows import Rows, like_params
from jnn.losses import Loss, cross_entropy
from jnn.text import table

WIDEST = 8192
"""The longest side of a factor. Its eigenvectors take the cube of that to find."""


class Factors(NamedTuple):
    """For the weight as a matrix (C, F), with any bias as one more row."""

    inputs: Array
    """A: the mean of a aᵀ over the rows and the weight's uses. With a bias, a ends in a 1."""
    cotangents: Array
    """B: the mean over the rows of Σ g gᵀ, over the uses and the directions."""


@dataclass(frozen=True, eq=False, repr=False)
class KFAC(Mapping[str, Factors]):
    """`Factors` by the path of the layer. Other parameters have their ``diagonal``, by path."""

    factors: dict[str, Factors]
    diagonal: dict[str, Array]
    params: Params

    def solve(self, grads: Params, damping: float) -> Params:
        """(A ⊗ B + damping I)⁻¹ grads, layer by layer, with no further approximation."""
        if not damping > 0:
            raise ValueError(f"damping must be above 0, got {damping!r}")
        check_like(grads, self.params)
        return _solved(self._eigen, self.diagonal, grads, damping)

    @functools.cached_property
    def _eigen(self) -> dict[str, Any]:
        return {path: tuple(map(jnp.linalg.eigh, both)) for path, both in self.factors.items()}

    def __getitem__(self, path: str) -> Factors:
        if path not in self.factors:
            raise KeyError(f"{path!r} has no Kronecker factors:\n{self!r}")
        return self.factors[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self.factors)

    def __len__(self) -> int:
        return len(self.factors)

    def __repr__(self) -> str:
        reason = (
            f"its diagonal: the layer has no factors, is in a scan, or has a side over {WIDEST}"
        )
        rows = [(path, f"{a.shape} ⊗ {b.shape}") for path, (a, b) in self.factors.items()]
        return table(["path", "block"], [*rows, *((path, reason) for path in self.diagonal)])


def kfac(
    model: Layer, params: Params, x: Any, y: Any, loss: Loss = cross_entropy, key: Any = None
) -> KFAC:
    """B takes a backward pass for each output or, given a key, is sampled by one."""
    rows = Rows.of(model, params, x, y, loss)
    if any(map(is_padded, jax.tree.leaves(rows.data.x, is_leaf=is_padded))):
        raise ValueError("K-FAC's means would count the padding: give it sequences of one length")
    groups, weight, turns = summed_over_rows(rows, _sums_of, key)
    factors, diagonal = _averaged(groups, len(rows) * turns, weight)
    return KFAC(factors, diagonal, rows.params)


def _sums_of(group: list[Use]) -> dict[str, Any]:
    """A list of each use's sums under the layer's path; or else the diagonal."""
    each, weights = [*map(stacked_factors, group)], {use.places.get("weight") for use in group}
    sides = [side.shape[-1] for factors in each for side in factors or ()]
    if None in each or len(weights) > 1 or max(sides) > WIDEST:
        return diagonal_of(group)
    has_bias, sums = int(any("bias" in use.places for use in group)), []
    for use, (inputs, cotangents) in zip(group, filter(None, each), strict=True):
        fused = getattr(use.visit.layer, "input_gram", None)
        a = fused(use.visit.saved) if fused else gram(inputs.reshape(-1, inputs.shape[-1]), None)
        a = widened(a if "bias" in use.places else jnp.pad(a[:-1, :-1], (0, has_bias)))
        sums.append(Factors(a / inputs.shape[2], summed_products(cotangents, cotangents)))
    return {group[0].places["weight"].rpartition("/")[0]: sums}


@jax.jit
def _averaged(groups: list[dict[str, Any]], count: Any, weight: Array) -> Any:
    factors, diagonal, weight = {}, {}, jnp.where(weight > 0, weight, 1)
    for path, sums in (item for group in groups for item in group.items()):
        if isinstance(sums, list):
            a, b = sums[0] if len(sums) == 1 else _as_one_product(sums)
            factors[path] = Factors(a / count, b / weight)
        else:
            diagonal[path] = sums / weight
    return factors, diagonal


def _as_one_product(uses: list[Factors]) -> tuple[Any, Any]:
    """A tied weight has a product for each use. This one has the partial traces of their sum."""
    total = sum(a.trace() * b.trace() for a, b in uses)
    root = jnp.sqrt(jnp.where(total > 0, total, 1))
    return sum(a * b.trace() for a, b in uses) / root, sum(b * a.trace() for a, b in uses) / root


@jax.jit
def _solved(eigen: dict[str, Any], diagonal: dict[str, Array], grads: Params, damping: Any) -> Any:
    flat = trees.flatten(grads)
    found = {path: flat[path] / (values + damping) for path, values in diagonal.items()}
    for path, ((a, left), (b, right)) in eigen.items():
        weight, bias = (trees.join(path, name) for name in ("weight", "bias"))
        matrix = flat[weight].reshape(-1, len(b))
        matrix = jnp.vstack([matrix, flat[bias]]) if (has_bias := len(a) > len(matrix)) else matrix
        scaled = left.T @ matrix @ right / (jnp.outer(a.clip(0), b.clip(0)) + damping)
        matrix = left @ scaled @ right.T
        found[weight] = matrix[: len(a) - has_bias].reshape(flat[weight].shape)
        found |= {bias: matrix[-1]} if has_bias else {}
    return trees.cast_like(like_params(grads, found), grads)
