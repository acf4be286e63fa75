"""What Numba lacks for working with raw addresses, which are plain integers here."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

from jnn.backends.cpu.structures import MOST_WORDS
from jnn.backends.cpu.vectors import INT64


def reader(layout: np.dtype) -> Any:
    """Return ``at(address, i)``, which gives structure number i of an array of them."""
    record = from_dtype(layout)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.add(values[0], builder.mul(values[1], INT64(layout.itemsize)))
        return builder.inttoptr(address, context.get_value_type(record))

    return intrinsic(lambda typing, address, i: (record(types.int64, types.int64), emit))


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, INT64.as_pointer())


@intrinsic
def fetch_add(typing: Any, address: Any, amount: Any) -> Any:
    """Add to a word that threads share, and return what it was."""
    return types.int64(
        types.int64, types.int64
    ), lambda context, builder, signature, values: builder.atomic_rmw(
        "add", _word(builder, values[0]), values[1], "seq_cst"
    )


@intrinsic
def read(typing: Any, address: Any) -> Any:
    """Read a word that threads share."""
    return types.int64(
        types.int64
    ), lambda context, builder, signature, values: builder.load_atomic(
        _word(builder, values[0]), "acquire", 8
    )


@intrinsic
def call(typing: Any, function: Any, argument: Any) -> Any:
    """Call a C function that takes one pointer."""
    kind = ir.FunctionType(INT64, [INT64]).as_pointer()
    return types.int64(
        types.int64, types.int64
    ), lambda context, builder, signature, values: builder.call(
        builder.inttoptr(values[0], kind), values[1:]
    )


@intrinsic
def stack_words(typing: Any) -> Any:
    """The address of some words on this thread's stack."""
    return types.int64(), lambda context, builder, signature, values: builder.ptrtoint(
        cgutils.alloca_once(builder, ir.ArrayType(INT64, MOST_WORDS)), INT64
    )


def address_of(symbol: str) -> Any:
    """Return a function that gives the address of something that `library` has defined."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(INT64, [INT64])
        return builder.ptrtoint(cgutils.get_or_insert_function(builder.module, kind, symbol), INT64)

    return intrinsic(lambda typing: (types.int64(), emit))
