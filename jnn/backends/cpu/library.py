"""Compiled routines: load each from the cache, or compile it and keep it there.

The cache holds object code, so a process that finds everything there never imports Numba.
"""

import contextlib
import functools
import hashlib
import os
import threading
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jnn.backends.cpu.machine import processor
from jnn.backends.cpu.structures import SLOT, SLOTS
from jnn.files import cache_folder, write_atomically

TARGET = "jnn_kernel"
"""The name by which XLA knows the handler."""
SOURCES = "addresses", "compiler", "routines", "runtime", "structures", "tiles", "vectors"

_lock = threading.RLock()  # sweeps trace on several threads
_failed = False


class Declined(Exception):
    """The kernels cannot do this, or would be slower. The plain function runs instead."""


def routine(name: str, kinds: list[Any]) -> int:
    """Make sure that a routine is loaded, and return the number by which plans call it."""
    with _lock, _or_declined():
        return _library().routine(name, kinds)


@contextlib.contextmanager
def _or_declined() -> Any:
    global _failed
    if _failed:
        raise Declined
    try:
        yield
    except Exception as error:
        _failed = True
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        warnings.warn(
            f"jnn's CPU kernels cannot run ({reason}); using slower, plain JAX", stacklevel=1
        )
        raise Declined from error


class Library:
    def __init__(self) -> None:
        if os.name != "posix":
            raise OSError("they need Linux or macOS")
        from llvmlite import __version__, binding

        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        self.binding, self.folder = binding, cache_folder("kernels")
        self.engine = binding.create_mcjit_compiler(binding.parse_assembly(""), self._target())
        sources = [Path(__file__).with_name(f"{name}.py").read_bytes() for name in SOURCES]
        self.version = _digest(repr((sources, __version__, processor())).encode())

        self.table = np.zeros(SLOTS, SLOT)
        binding.add_symbol("jnn_routines", self.table.ctypes.data)
        binding.add_symbol("jnn_worker", self._load("worker", [None]))
        handler = _function_pointer(self._load("handler", [None]))
        jax.devices("cpu")  # once XLA has started, it refuses a handler at once and not later
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform="cpu")

    def routine(self, name: str, kinds: list[Any]) -> int:
        number = int(_digest(repr((name, kinds)).encode())[:15], 16)
        slot = number % SLOTS
        while self.table["routine"][slot] not in (0, number):
            slot = (slot + 1) % SLOTS
        if not self.table["routine"][slot]:
            self.table[slot] = number, self._load(name, kinds)
        return number

    def _load(self, name: str, kinds: list[Any]) -> int:
        """Return the function's address. A file is its code, after a checksum of name and code."""
        symbol = f"{name}_{_digest(repr((self.version, kinds)).encode())[:24]}"
        path, checksum, code = self.folder and self.folder / symbol, b"", b""
        with contextlib.suppress(OSError):
            checksum, _, code = path.read_bytes().partition(b"\n") if path else (b"",) * 3
        if checksum != _digest(symbol.encode() + code).encode():
            from jnn.backends.cpu.compiler import object_code

            code = object_code(name, kinds, symbol, self._target())
            with contextlib.suppress(OSError):
                if path:
                    write_atomically(path, _digest(symbol.encode() + code).encode() + b"\n" + code)
        self.engine.add_object_file(self.binding.ObjectFileRef.from_data(code))
        self.engine.finalize_object()
        return self.engine.get_function_address(symbol)

    def _target(self) -> Any:
        target = self.binding.Target.from_triple(self.binding.get_process_triple())
        return target.create_target_machine(*processor(), opt=3, jit=True)


_library = functools.cache(Library)


def _function_pointer(address: int) -> Any:
    import ctypes

    return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
