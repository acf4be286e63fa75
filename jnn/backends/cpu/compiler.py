"""Turn a Python function into object code. Importing this is what imports Numba."""

from typing import Any

import numba
from llvmlite import binding
from numba import types

from jnn.backends.cpu import cells, routines, runtime
from jnn.backends.cpu.vectors import Operand


def object_code(name: str, kinds: list[Any], symbol: str, target: Any) -> bytes:
    """Compile a routine or a function of the runtime, as a C function that takes one pointer.

    A routine finds its arguments behind that pointer. Each of ``kinds`` is None for a number, the
    arguments of an `Operand` as a tuple, or the value of a constant.
    """
    function = (vars(runtime) | vars(routines) | vars(cells))[name]
    signature = tuple(map(_type, kinds))
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled = numba.njit(signature, error_model="numpy", **options)(function)
    module = binding.parse_assembly(compiled.inspect_llvm(signature))
    inner = module.get_function(compiled.overloads[signature].fndesc.mangled_name)

    # Numba's own first two arguments are for the result and for an exception. None is raised.
    count, lines = len(list(inner.arguments)) - 2, []
    for i in range(count):
        if function.__module__ != runtime.__name__:
            lines += [
                f"%at{i} = getelementptr i64, ptr %given, i64 {i}",
                f"%word{i} = load i64, ptr %at{i}",
            ]
        else:
            lines += [f"%word{i} = ptrtoint ptr %given to i64"]
    words = "".join(f", i64 %word{i}" for i in range(count))
    entry = binding.parse_assembly(f"""
        declare i32 @"{inner.name}"(ptr, ptr{", i64" * count})
        define i64 @{symbol}(ptr %given) {{
            %result = alloca i64
            %exception = alloca ptr
            {" ".join(lines)}
            call i32 @"{inner.name}"(ptr %result, ptr %exception{words})
            ret i64 0
        }}""")
    entry.triple, entry.data_layout = module.triple, module.data_layout
    name = inner.name
    module.link_in(entry)
    module.get_function(name).linkage = "internal"  # another process may have used the same name
    # LLVM's scheduler would load all of a tile's factors first, and then run out of registers.
    binding.set_option("jnn", "-enable-misched=false")
    try:
        return target.emit_object(module)
    finally:
        binding.set_option("jnn", "-enable-misched=true")


def _type(kind: Any) -> Any:
    if kind is None:
        return types.int64
    return Operand(*kind) if isinstance(kind, tuple) else types.Omitted(kind)
