"""Compiled routines: load each from the cache, or compile it and keep it there.

The cache holds object code, so a process that finds everything there never imports Numba.
"""

import contextlib
import ctypes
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
SOURCES = "addresses", "cells", "compiler", "routines", "runtime", "structures", "tiles", "vectors"
C_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)

_lock = threading.RLock()  # sweeps trace on several threads
_failed = False


class Declined(Exception):
    """The kernels cannot do this, or would be slower. The plain function runs instead."""


def routine(name: str, kinds: list[Any]) -> int:
    """Make sure that a routine is loaded, and return the number by which plans call it."""
    global _failed
    with _lock:
        try:
            if not _failed:
                return loaded().routine(name, kinds)
        except Exception as error:
            _failed, reason = True, f"{type(error).__name__}: {error}".partition("\n")[0]
            warnings.warn(f"jnn's CPU kernels cannot run, so it is slower: {reason}", stacklevel=1)
    raise Declined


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
        libc = ctypes.CDLL(None)  # without sched_getcpu, any function that returns 0 will do
        this_core = getattr(libc, "sched_getcpu", libc.sched_yield)
        binding.add_symbol("jnn_this_core", ctypes.cast(this_core, ctypes.c_void_p).value)
        self.worker = self._load("worker", [None])
        binding.add_symbol("jnn_worker", self.worker)
        handler = C_FUNCTION(self._load("handler", [None]))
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
        checksum = code = b""
        with contextlib.suppress(OSError):
            if self.folder:
                checksum, _, code = (self.folder / symbol).read_bytes().partition(b"\n")
        if checksum != _digest(symbol.encode() + code).encode():
            from jnn.backends.cpu.compiler import object_code

            code = object_code(name, kinds, symbol, self._target())
            checksum = _digest(symbol.encode() + code).encode()
            with contextlib.suppress(OSError):
                if self.folder:
                    write_atomically(self.folder / symbol, checksum + b"\n" + code)
        self.engine.add_object_file(self.binding.ObjectFileRef.from_data(code))
        self.engine.finalize_object()
        return self.engine.get_function_address(symbol)

    def _target(self) -> Any:
        target = self.binding.Target.from_triple(self.binding.get_process_triple())
        return target.create_target_machine(*processor(), opt=3, jit=True)


loaded = functools.cache(Library)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
