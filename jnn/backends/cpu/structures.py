"""The layout in memory of XLA's structures, and of a plan."""

from typing import Any

import numpy as np


def structure(fields: str) -> np.dtype:
    """A C structure. A field is 64 bits, unless its name is followed by a colon and its type."""
    pairs = (field.partition(":") for field in fields.split())
    return np.dtype([(name, kind or "i8") for name, _, kind in pairs], align=True)


def offset(layout: Any, field: str) -> int:
    return layout.fields[field][1]


# The parts of XLA's foreign function interface that are used, as far as they are used. A test
# holds them to the c_api.h that jaxlib ships. Fields of nested structures are joined by "__".
XLA_VERSION = 0, 3
METADATA_EXTENSION = 1
_HEAD = "struct_size extension_start"
XLA = {
    "CallFrame": structure(
        f"{_HEAD} api ctx stage:i4 "
        "args__struct_size args__extension_start args__size args__types args__args "
        "rets__struct_size rets__extension_start rets__size rets__types rets__rets"
    ),
    "Buffer": structure(f"{_HEAD} dtype:i4 data"),
    "Metadata_Extension": structure(
        "extension_base__struct_size extension_base__type:i4 extension_base__next metadata"
    ),
    "Metadata": structure(
        "struct_size api_version__struct_size api_version__extension_start "
        "api_version__major_version:i4 api_version__minor_version:i4 traits:i4"
    ),
    "ThreadPool_Schedule_Args": structure(f"{_HEAD} ctx task data"),
    "Error_Destroy_Args": structure(f"{_HEAD} error"),
    "Api": np.dtype(
        {
            "names": ["XLA_FFI_Error_Destroy", "XLA_FFI_ThreadPool_Schedule"],
            "formats": ["i8", "i8"],
            "offsets": [64, 136],
        }
    ),
}

# A plan is one constant array: a PLAN, its STAGEs, and the CALLs, ARGUMENTs and tables that they
# point to. Those pointers are in bytes from the plan's start.
PLAN = structure("stages threads parts")
STAGE = structure("parts blocks fixed calls count")
"""Unless its parts are ``fixed``, a thread that has done its own helps with the others."""
CALL = structure("routine first_block last_block once repeats arguments count")
"""A routine to run on each of some blocks or, if ``once``, on the first that a part gets."""
ARGUMENT = structure(
    "buffer size offset per_part per_block per_repeat row_offsets term_offsets rows terms width"
)
"""An operand in one of XLA's buffers. With the buffer NUMBER it is the number in ``offset``."""
NUMBER = -1
OVERHANG = 15
"""A table repeats its last entry so often, for tiles that hang over its end."""

OPERAND = ("data", "end", "row_offsets", "term_offsets", "rows", "terms", "width")
"""The words as which a routine gets an operand."""
MOST_WORDS = 64

STREAM = structure("next end")
"""Addresses that the next block will use, and that the product has yet to fetch."""
LINE = 64
"""Bytes in a cache line."""

JOB = structure("buffers taken arrived left finished owners")
"""What the threads of one call share. At ``taken`` each part has a line, which counts the blocks
that were taken from it and then the threads that have claimed it."""

SLOT = structure("routine address")
SLOTS = 4096
"""Routines are found by a checksum of their name and types, in a hash table of this size. A plan
holds no addresses, so JAX's compilation cache may keep it for another process."""
