"""Each example's own gradient and its norm, from the visits of one backward pass."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal

from jnn.backends.fused import product_norms
from jnn.backends.fusion import on_cpu
from jnn.core import trees
from jnn.core.arrays import count_rows, scale_rows, widened
from jnn.core.layer import forward as run_forward
from jnn.core.reuse import is_ours
from jnn.core.shapes import batch_of, example_of
from jnn.core.trees import Params
from jnn.core.visits import Pass, Visit
from jnn.core.wrapper import unwrapped

GRADIENT_BYTES = 16 << 20
"""Norms build per-example gradients for as many rows at a time as fit in this."""
CACHED_WEIGHTS = 1 << 18
"""On a CPU a gradient of so many values is built and measured within the cache."""


class Use(NamedTuple):
    """A call of a layer, and where in the model's parameters the gradients that it makes belong."""

    visit: Visit
    places: dict[str, str]


def example_grads(forward: Pass, visits: list[Visit]) -> Params:
    rows = count_rows(forward.outputs)
    flat = trees.flatten(forward.params)
    found = {path: jnp.zeros((rows, *a.shape), a.dtype) for path, a in flat.items()}
    for group in uses_by_parameter(forward, visits, lambda path: not trees.is_statistic(path)):
        of_row, by_row = gradient_by_row(group)
        found |= jax.vmap(of_row)(by_row)
    return trees.cast_like(trees.merge(forward.params, trees.unflatten(found)), forward.params)


def example_norms(forward: Pass, visits: list[Visit], trains: Callable[[str], bool]) -> Array:
    """The norm of each example's gradient, over the parameters that train."""
    rows = count_rows(forward.outputs)
    groups = uses_by_parameter(forward, visits, trains) if rows else []
    return jnp.sqrt(sum((_squared_norms(each, rows) for each in groups), jnp.zeros(rows, "f4")))


def uses_by_parameter(
    forward: Pass, visits: list[Visit], wanted: Callable[[str], bool]
) -> list[list[Use]]:
    """Who makes each parameter's gradient. Layers that share parameters are in one group.

    A container answers for a gradient itself unless it hands on a child's untouched, as it does
    not if it has a parameter of its own, computes a child's, or gives a child other rows.
    """
    places, off_rows = _places_by_path(forward), _paths_off_the_rows(forward)
    uses: list[Use] = []
    handed_on: dict[int, Any] = {}
    for visit in visits:
        if visit.path in off_rows:
            continue
        gradients = trees.flatten(visit.dparams)
        known = {name: p for name, p in places.get(visit.path, {}).items() if name in gradients}
        own = {name: p for name, p in known.items() if wanted(p)}
        if visit.layer.children():
            inside = [use for use in uses if trees.is_inside(use.visit.path, visit.path)]
            made = {place for use in inside for place in use.places.values()}
            is_adding_ties = bool(getattr(visit.layer, "tied", ()))
            own = {
                name: p
                for name, p in own.items()
                if p not in made or not (is_adding_ties or id(gradients[name]) in handed_on)
            }
            for use in inside:
                for name in [name for name, p in use.places.items() if p in own.values()]:
                    del use.places[name]
        handed_on |= {id(gradients[name]): gradients[name] for name in known}
        uses.append(Use(visit, own))

    groups: list[list[Use]] = []
    for use in (use for use in uses if use.places):
        mine = set(use.places.values())
        sharing = [g for g in groups if any(mine & {*other.places.values()} for other in g)]
        groups = [g for g in groups if not any(g is each for each in sharing)]
        groups.append([use, *(other for group in sharing for other in group)])
    return groups


def _paths_off_the_rows(forward: Pass) -> set[str]:
    """The layers to which a user's container gives a first axis that is not the batch's.

    That axis may have the batch's length by chance, so this traces a batch of another length.
    """
    model, params, x, training = forward.arguments
    layers = [unwrapped(layer) for _, layer in model.walk(containers=True)]
    if all(is_ours(type(layer)) for layer in layers if layer.children()):
        return set()
    paths: set[str] = set()

    def note(params: Params, x: Any, training: Any) -> None:
        for visit in Pass(model, params, x, training).visits:
            if any(y.shape[:1] != (count_rows(x),) for y in jax.tree.leaves(visit.y)):
                paths.add(visit.path)

    for rows in count_rows(x), count_rows(x) + 1:
        jax.eval_shape(note, params, batch_of(example_of(x), rows), training)
    return paths


def _places_by_path(forward: Pass) -> dict[str, dict[str, str]]:
    """A layer that ran twice, on other parameters the second time, has no places."""
    found: dict[str, dict[str, str]] = {}
    for visit in forward.visits:
        places = forward.places(visit)
        found[visit.path] = places if found.get(visit.path, places) == places else {}
    return found


def joined_factors(group: list[Use]) -> tuple[Array, Array, Array] | None:
    """The factors of a weight over all its uses, and the cotangents of those that add the bias."""
    weights = {use.places.get("weight") for use in group}
    if len(weights) > 1 or not all(
        use.visit.layer.factors and use.places.keys() <= {"weight", "bias"} for use in group
    ):
        return None
    each = [jax.tree.map(widened, v.layer.factors(v.saved, v.dy)) for v, _ in group]
    biased = [
        d if "bias" in use.places else d[:, :0] for use, (_, d) in zip(group, each, strict=True)
    ]
    inputs, cotangents = (jnp.concatenate(side, 1) for side in zip(*each, strict=True))
    return inputs, cotangents, jnp.concatenate(biased, 1)


def _squared_norms(group: list[Use], rows: int) -> Array:
    if factors := joined_factors(group):
        inputs, cotangents, biased = factors
        (_, uses, channels), features = inputs.shape, cotangents.shape[-1]
        bias, counts = (biased.sum(1) ** 2).sum(1), "weight" in group[0].places
        if uses == 1 or 2 * uses * (channels + features) < channels * features:
            # |Σ xₜᵀ dₜ|² = Σ (xₛ·xₜ)(dₛ·dₜ), so no gradient need be built.
            return (_gram(inputs) * _gram(cotangents)).sum((1, 2)) * counts + bias
        if (
            on_cpu()
            and channels * features <= CACHED_WEIGHTS
            and not hasattr(group[0].visit.layer, "example_grads")
        ):
            return product_norms(inputs, cotangents, None).sum(1) * counts + bias
    of_row, by_row = gradient_by_row(group)
    size = 4 * sum(a.size for use in group for a in jax.tree.leaves(use.visit.params))
    return lax.map(
        lambda row: sum((widened(d) ** 2).sum() for d in of_row(row).values()),
        by_row,
        batch_size=min(rows, 1 + GRADIENT_BYTES // max(size, 1)),
    )


def _gram(vectors: Array) -> Array:
    if vectors.shape[1] == 1:
        return (vectors * vectors).sum(-1, keepdims=True)
    return jnp.einsum("nsc,ntc->nst", vectors, vectors)


def gradient_by_row(group: list[Use]) -> tuple[Callable[[Any], dict[str, Array]], Any]:
    """Return a function from one row's values to its gradients by place, and those of all rows."""
    functions, by_row = zip(*(_layer_by_row(use.visit) for use in group), strict=True)

    def of_row(row: Any) -> dict[str, Array]:
        total: dict[str, Array] = {}
        for use, function, values in zip(group, functions, row, strict=True):
            gradients = trees.flatten(function(values))
            for name, place in use.places.items():
                total[place] = total.get(place, 0) + gradients[name]
        return total

    return of_row, by_row


def _layer_by_row(visit: Visit) -> tuple[Callable[[Any], Params], Any]:
    layer, params = visit.layer, visit.params
    if kernel := getattr(layer, "example_grads", None):
        return lambda row: kernel(params, *row), (visit.saved, visit.dy)

    def from_factors(row: Any) -> Params:
        inputs, cotangents = row
        weight = jnp.einsum("tc,tf->cf", inputs, cotangents).reshape(params["weight"].shape)
        return {"weight": weight, "bias": cotangents.sum(0)}

    def alone(row: Any) -> Params:
        x, dy = jax.tree.map(lambda a: a[None], row)
        return layer.backward(params, run_forward(layer, params, x, visit.training)[1], dy)[0]

    def among_the_others(chosen: Array) -> Params:
        """Run alone, the row would get other random numbers than it had."""
        return layer.backward(params, visit.saved, scale_rows(visit.dy, chosen))[0]

    if layer.factors and params.keys() <= {"weight", "bias"}:
        return from_factors, layer.factors(visit.saved, visit.dy)
    if hasattr(layer, "unfused"):
        layer, dy = layer.unfused(visit.saved, visit.dy)
        return alone, (visit.x, dy)
    if _draws_random_numbers(visit):
        return among_the_others, jnp.eye(
            count_rows(visit.dy), dtype=jax.tree.leaves(visit.dy)[0].dtype
        )
    return alone, (visit.x, visit.dy)


def _draws_random_numbers(visit: Visit) -> bool:
    if not visit.training:
        return False
    output = functools.partial(run_forward, visit.layer, visit.params, visit.x)
    program = jax.make_jaxpr(lambda training: output(training)[0])(visit.training).jaxpr
    from_key = set(program.invars)
    for equation in program.eqns:
        if any(not isinstance(v, Literal) and v in from_key for v in equation.invars):
            from_key.update(equation.outvars)
    return any(not isinstance(v, Literal) and v in from_key for v in program.outvars)


def refuse_mixed_rows(forward: Pass) -> None:
    is_training = any(visit.training for visit in forward.visits)
    for visit in forward.visits:
        if is_training and visit.layer.mixes_rows:
            raise ValueError(
                f"{visit.path or visit.layer.kind}: in training mode this layer's statistics mix "
                "the examples, so no example has a gradient of its own. Use LayerNorm, or "
                "evaluation mode"
            )
