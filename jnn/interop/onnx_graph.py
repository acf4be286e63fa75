"""Write a traced program as ONNX, an operation at a time.

So any layer exports, a user's too, if its forward is made of the operations in `onnx_operations`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal
from onnx import helper, numpy_helper


class Tensor(NamedTuple):
    name: str
    shape: tuple[Any, ...]  # of numbers, and of multiples of the symbol for the batch's size
    dtype: np.dtype


class Graph:
    def __init__(self, operations: dict[str, Any], batch: Any, rows: str, numbers: Iterator[int]):
        """``rows`` names a vector that holds the size of the batch, and ``batch`` is its symbol."""
        self.operations, self.batch, self.rows, self.numbers = operations, batch, rows, numbers
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def inner(self) -> "Graph":
        """For the body of a loop."""
        return Graph(self.operations, self.batch, self.rows, self.numbers)

    def new_name(self, stem: str) -> str:
        return f"{stem}_{next(self.numbers)}"

    def constant(self, values: Any, dtype: Any = None, name: str | None = None) -> str:
        name = name or self.new_name("constant")
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def add(self, kind: str, *inputs: Any, results: int = 0, **attributes: Any) -> Any:
        """Return the result's name, or a list of ``results``. An input may be a list of sizes."""
        names = [self.sizes(x) if isinstance(x, list) else getattr(x, "name", x) for x in inputs]
        outputs = [self.new_name(kind) for _ in range(results or 1)]
        self.nodes.append(helper.make_node(kind, names, outputs, **attributes))
        return outputs if results else outputs[0]

    def sizes(self, sizes: Sequence[Any]) -> str:
        if all(isinstance(size, int | np.integer) for size in sizes):
            return self.constant(sizes, np.int64)
        each = ((0, n) if isinstance(n, int | np.integer) else divmod(n, self.batch) for n in sizes)
        slopes, rests = zip(*each, strict=True)
        if not all(isinstance(each, int | np.integer) for each in (*slopes, *rests)):
            raise ValueError(
                f"cannot export the sizes {sizes}, which are no multiples of the batch"
            )
        return self.add("Add", self.add("Mul", self.rows, list(slopes)), list(rests))

    def run(self, program: Any, inputs: Sequence[str], around: str = "") -> list[str]:
        """Add what a jaxpr needs for its results, and return their names."""
        jaxpr = getattr(program, "jaxpr", program)
        constants = map(self.constant, getattr(program, "consts", ()))
        names = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(v: Any) -> Tensor:
            kind = v.aval
            name = self.constant(v.val, kind.dtype) if isinstance(v, Literal) else names[v]
            return Tensor(name, kind.shape, kind.dtype)

        for step in _needed(jaxpr):
            given, kind = [read(v) for v in step.invars], step.primitive.name
            where = around or str(step.source_info.name_stack)
            if kind in CALLS:
                found = self.run(_called(step.params), [x.name for x in given], where)
            else:
                try:
                    if kind not in self.operations:
                        raise ValueError(f"jnn cannot write JAX's {kind} as ONNX")
                    found = self.operations[kind](self, *given, out=step.outvars, **step.params)
                except ValueError as error:
                    raise ValueError(f"{where or 'the model'}: {error}") from None
            names.update(
                zip(step.outvars, [found] if isinstance(found, str) else found, strict=True)
            )
        return [self.add("Identity", read(v)) for v in jaxpr.outvars]

    def finished(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
        def described(x: Tensor) -> Any:
            sizes = [n if isinstance(n, int) else str(n) for n in x.shape]
            return helper.make_tensor_value_info(x.name, element_type(x.dtype), sizes)

        given, made = ([described(x) for x in each] for each in (inputs, outputs))
        return helper.make_graph(self.nodes, self.new_name("jnn"), given, made, self.constants)


CALLS = "jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint"


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _called(params: dict[str, Any]) -> Any:
    return params.get("jaxpr") or params["call_jaxpr"]


def _needed(jaxpr: Any) -> list[Any]:
    """A forward also makes what only a backward reads."""
    live, steps = {id(v) for v in jaxpr.outvars}, []
    for step in reversed(jaxpr.eqns):
        if any(id(v) in live for v in step.outvars):
            live.update(map(id, step.invars))
            steps.append(step)
    return steps[::-1]
