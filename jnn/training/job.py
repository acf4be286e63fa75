"""Check what `fit` or `sweep` was given, and make from it a loop and a first state."""

import fnmatch
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.sharding import Mesh

from jnn.backends.fusion import on_cpu
from jnn.backprop.objective import Batch, Objective
from jnn.backprop.rule import Rule
from jnn.core import trees
from jnn.core.arrays import count_rows, widened
from jnn.core.checks import as_floats, check_finite, outputs_for, own_params
from jnn.core.errors import positive
from jnn.core.layer import Layer, Training, changed
from jnn.core.padding import values_of
from jnn.core.reuse import Snapshot, calls_python, digest, snapshot
from jnn.core.shapes import batch_of, parameter_shapes, shapes_of
from jnn.core.trees import Params
from jnn.losses import Loss, row_weights
from jnn.memory import aligned
from jnn.training import devices, inputs
from jnn.training.batches import Arrays, Stream
from jnn.training.hooks import Hooks
from jnn.training.loop import Loop
from jnn.training.optimizers import driven
from jnn.training.step import Record, State, Step
from jnn.training.users_code import check_statistics, traced_digests, traced_hooks
from jnn.training.workload import workload

MOST_EPOCHS = 10_000_000
LIGHT_PRODUCTS, LIGHT_STEPS = 20_000_000, 256
"""An epoch of no more multiplications and steps than these is over in a moment."""


@dataclass(frozen=True)
class Job:
    """A model, its checked data and what to minimise."""

    model: Layer
    objective: Objective
    checker: inputs.Checker
    source: Arrays | Stream
    validation: Any
    epochs: int
    params: Params | None
    shapes: Params  # and types, of the parameters
    mesh: Mesh | None
    digests: dict[str, str]  # of what the user's own layers, loss and rule compute
    hooks: Hooks
    blank: Record  # with the names that a step records

    def loop(self, build: Callable[..., Any], settings: Params) -> Loop:
        still = frozenset(itertools.filterfalse(self.objective.trains, trees.flatten(self.shapes)))
        optimizer = driven(build, settings, self.shapes, still)
        program: Any = (
            Snapshot((self.model, self.objective)),
            tuple(self.digests.items()),
            optimizer,
            self.hooks.ema,
            vars(self.hooks).get("unique"),
        )
        program += (jax.default_prng_impl.value,)  # jit itself overlooks this setting
        is_cpu = self.mesh.devices.flat[0].platform == "cpu" if self.mesh else on_cpu()
        return Loop(
            Step(self.objective, optimizer, self.hooks), program, self.mesh, is_cpu, self.blank
        )

    def start(self, loop: Loop, seeds: Any, settings: Params) -> State:
        leaves, structure = jax.tree.flatten(self.checker.example)
        start = _Start(self.model, loop, structure, tuple(leaves), self.checker.dtype)
        return _compiled_start(start, np.uint32(seeds), self.params, settings)


@dataclass(frozen=True)
class _Start:
    model: Layer = field(compare=False)
    loop: Loop
    structure: Any
    leaves: tuple[ShapeDtypeStruct, ...]
    dtype: Any

    def __call__(self, seed: Array, params: Params | None, settings: Params) -> State:
        key, step, example = (
            jax.random.key(seed),
            self.loop.step,
            jax.tree.unflatten(self.structure, self.leaves),
        )
        params = self.model.init(key, shapes_of(example)) if params is None else params
        params = jax.tree.map(lambda leaf: jnp.asarray(leaf, self.dtype), params)
        rule, rule_key = step.objective.rule, jax.random.fold_in(key, 1)
        state = State(
            params,
            step.optimizer.init(settings, params),
            jnp.int32(0),
            jax.random.key_data(jax.random.fold_in(key, 2)),
            rule.feedback(rule_key, self.model, example) if rule else {},
            settings,
            {} if step.hooks.ema is None else jax.tree.map(widened, params),
        )
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jax.typeof(leaf).dtype), state)


# This runs once, and optimising its random number generators would take seconds.
@functools.partial(
    jax.jit, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0}
)
def _compiled_start(start: _Start, *arguments: Any) -> State:
    return (jax.vmap(start, (0, None, 0)) if start.loop.is_mapped else start)(*arguments)


def prepare(
    model: Layer,
    data: Any,
    loss: Loss,
    epochs: int,
    batch_size: int,
    shuffle: bool,
    params: Params | None,
    validation: Any = None,
    *,
    mesh: Mesh | None = None,
    rule: Rule | None = None,
    clip: float | None = None,
    frozen: Sequence[str] = (),
    compute_dtype: Any = None,
    **hooked: Any,
) -> Job:
    Objective(model, loss)  # refuses what is no model or no loss
    hooks = Hooks(**hooked)
    if hooks.objective and (rule or clip or compute_dtype is not None):
        raise ValueError(
            "objective= makes its own gradient, so it takes no rule, clip or compute_dtype"
        )
    if positive(epochs, "epochs", least=0) > MOST_EPOCHS:
        raise ValueError(f"epochs must be at most {MOST_EPOCHS:,}, got {epochs:,}")
    batches = None if inputs.is_arrays(data) else iter(data)
    first = inputs.unpack(data if batches is None else next(batches, None))
    if params is not None:
        params = as_floats(own_params(model, devices.from_any_mesh(params)))
        check_finite(params)
    checker = inputs.Checker.of(model, None if hooks.objective else loss, params, first.x)
    shapes = parameter_shapes(model, checker.example) if params is None else params
    shapes = jax.tree.map(lambda leaf: ShapeDtypeStruct(leaf.shape, checker.dtype), shapes)
    objective = Objective(
        model, loss, rule, clip, _float_type(compute_dtype), _frozen(shapes, frozen)
    )

    paths, rows = trees.flatten(shapes), count_rows(first)
    has_statistics = any(trees.is_statistic(p) and p not in objective.frozen for p in paths)
    batch_size = min(positive(batch_size, "batch_size"), rows) if batches is None else rows
    if first.weight is not None and (batch_size == 1 < rows or not (batches or first.weight.any())):
        raise ValueError(
            "weights count within a batch, so they need batches of two or more rows, "
            "and a row whose weight is above 0"
        )
    source: Arrays | Stream
    if batches is None:
        source = _arrays(first, checker, mesh, batch_size, shuffle, has_statistics)
    elif batches is data and epochs > 1:
        raise ValueError(
            "a generator can be read only once, so it cannot serve several epochs: "
            "pass a list, a data loader or another object that starts anew"
        )
    else:
        source = Stream(jax.tree.map(np.array, first), batches, data, checker, has_statistics)
    _check_validation(checker, validation)

    digests, blank, has_users_code = {}, Record(0, {}, {}), snapshot(objective).has_users_code
    if has_users_code or hooks.names:
        batch = checker.batch(jax.tree.map(lambda array: array[:batch_size], first))
    if has_users_code:
        check_statistics(objective, shapes, batch)
        digests = traced_digests(model, objective, shapes, batch)
    if hooks.names:
        program, blank = traced_hooks(hooks, objective, shapes, batch, validation is not None)
        digests[" or ".join(hooks.names)] = digest(program) + repr([*map(list, blank[1:3])])
        hooks = changed(
            hooks, traced_as=digests, unique=object() if calls_python(program) else None
        )
    if not hooks.objective and len(getattr(values_of(checker.outputs), "shape", ())) > 1:
        few = Batch(
            *jax.tree.map(lambda a: ShapeDtypeStruct((batch_size, *a.shape[1:]), a.dtype), first)
        )
        tokens = jax.eval_shape(
            functools.partial(_tokens, objective, hooks),
            shapes,
            few._replace(x=batch_of(checker.example, batch_size)),
        )
        blank = blank._replace(tokens=None if tokens is None else 0)
    checked = checker, source, validation, int(epochs), params, shapes
    return Job(model, objective, *checked, mesh, digests, hooks, blank)


def _tokens(objective: Objective, hooks: Hooks, params: Params, batch: Batch) -> Any:
    x, y, _ = hooks.augmented(batch, Training(jax.random.key(0)))
    shapes = outputs_for(objective.model, params, x)
    return row_weights(objective.loss, trees.zeros_like(shapes), y)


def checked_seed(seed: int) -> int:
    if positive(seed, "a seed", least=0) >= 2**32:
        raise ValueError(f"a seed must be below 2**32, got {seed}")
    return int(seed)


def _arrays(
    data: Batch,
    checker: inputs.Checker,
    mesh: Mesh | None,
    size: int,
    shuffle: bool,
    has_statistics: bool,
) -> Arrays:
    data, rows = checker.all_but_inputs(data), count_rows(data)
    if inputs.stays_on_host(data.x):
        return Arrays(
            jax.device_get(data)
            if any(isinstance(a, Array) for a in jax.tree.leaves(data))
            else data,
            size,
            shuffle,
            has_statistics,
            False,
            checker,
        )
    x = checker.inputs(data.x)
    x = jax.tree.map(lambda a: aligned(a) if isinstance(a, np.ndarray) and on_cpu() else a, x)
    products = rows * workload(checker.model, checker.example).row_products
    is_light = products <= LIGHT_PRODUCTS and rows // size <= LIGHT_STEPS
    return Arrays(devices.place(data._replace(x=x), mesh), size, shuffle, has_statistics, is_light)


def _check_validation(checker: inputs.Checker, validation: Any) -> None:
    """Find a mistake in the validation data now, not after an epoch."""
    try:
        if inputs.is_arrays(validation):
            x = checker.all_but_inputs(inputs.unpack(validation)).x
            checker.inputs(jax.tree.map(lambda a: a[:1], x) if inputs.stays_on_host(x) else x)
            return
    except ValueError as error:
        raise ValueError(f"in the validation data, {error}") from None
    if isinstance(validation, Iterator) or not isinstance(validation, Iterable | None):
        raise ValueError(
            "validation must be (x, y), or batches that can be read again each epoch; "
            f"got a {type(validation).__name__}"
        )


def _float_type(dtype: Any) -> np.dtype | None:
    if dtype is not None and not jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
        raise ValueError(f"compute_dtype must be a float type such as bfloat16, got {dtype}")
    return None if dtype is None else jnp.dtype(dtype)


def _frozen(params: Params, names: Sequence[str]) -> frozenset[str]:
    paths, frozen = list(trees.flatten(params)), set()
    for name in [names] if isinstance(names, str) else names:
        found = fnmatch.filter(paths, name) + fnmatch.filter(paths, f"{name}/*")
        if not found:
            raise ValueError(
                f"cannot freeze {name!r}: the parameters are {', '.join(paths)}. "
                "A Tied layer is frozen with the layer that it names"
            )
        frozen.update(found)
    if all(path in frozen or trees.is_statistic(path) for path in paths):
        raise ValueError(
            "there is nothing to train: the model has no parameters that are not frozen"
        )
    return frozenset(frozen)
