"""Compiling, caching and registering the kernels, and doing without them."""

import json
import shutil
import subprocess

import jax
import numpy as np
import pytest

from jnn.backends.cpu import structures
from jnn.files import cache_folder
from tests.helpers import python

TRAIN = """if True:
    import json, sys, numpy as np, optax, jnn
    {}
    x = np.random.default_rng(0).normal(size=(64, 32)).astype("float32")
    start = {{"weight": np.zeros((32, 32), "float32")}}
    layer, sgd = jnn.Dense(32, bias=False), optax.sgd(0.5)
    run = jnn.fit(layer, (x, x), jnn.squared_error, sgd, epochs=2, batch_size=64, params=start)
    first = 0.5 * x.T @ x / 64  # two steps of gradient descent, by arithmetic
    error = abs(run.params["weight"] - (2 * first - first @ first)).max()
    print(json.dumps([bool(error < 1e-5), sys.modules.get("numba") is not None]))"""


def train(cache, before=""):
    return python("-c", TRAIN.format(before), env={"XDG_CACHE_HOME": str(cache)})


def outcome(process):
    """Whether it imported Numba, and how many times it warned."""
    out, err = process.communicate(timeout=280)
    assert process.returncode == 0, err
    is_right, compiled = json.loads(out)
    assert is_right
    return compiled, err.count("UserWarning: jnn's CPU kernels cannot run")


def test_two_first_runs_at_once_then_a_warm_and_a_damaged_cache(tmp_path):
    first_runs = [outcome(process) for process in [train(tmp_path), train(tmp_path)]]
    assert max(first_runs) == (True, 0) and not any(warned for _, warned in first_runs)
    assert outcome(train(tmp_path)) == (False, 0)

    files = {path: path.read_bytes() for path in (tmp_path / "jnn" / "kernels").iterdir()}
    empty, cut, swapped, *_ = sorted(files, key=lambda path: len(files[path]))
    empty.write_bytes(b"")
    cut.write_bytes(files[cut][:-100])
    swapped.write_bytes(files[cut])
    assert outcome(train(tmp_path)) == (True, 0)
    assert outcome(train(tmp_path)) == (False, 0)


def test_nowhere_to_write(tmp_path):
    (tmp_path / "file").touch()
    assert outcome(train(tmp_path / "file")) == (True, 0)


def test_without_numba(tmp_path):
    assert outcome(train(tmp_path, "sys.modules['numba'] = None")) == (False, 1)


def test_when_xla_refuses_the_handler(tmp_path):
    change = "from jnn.backends.cpu import structures; structures.XLA_VERSION = 99, 0"
    assert outcome(train(tmp_path, change)) == (True, 1)


def test_no_code_is_run_from_a_folder_that_others_can_write_to(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder("kernels") == tmp_path / "jnn" / "kernels"
    (tmp_path / "jnn").chmod(0o777)
    assert cache_folder("kernels") is None


@pytest.mark.skipif(not shutil.which("c++"), reason="reading the header takes a compiler")
def test_the_structures_are_those_of_xlas_header():
    facts = [
        f"XLA_FFI_API_MAJOR == {structures.XLA_VERSION[0]}",
        f"XLA_FFI_API_MINOR >= {structures.XLA_VERSION[1]}",
        f"XLA_FFI_Extension_Metadata == {structures.METADATA_EXTENSION}",
    ]
    for name, layout in structures.XLA.items():
        for field, (kind, offset) in layout.fields.items():
            member = field.replace("__", ".")
            facts.append(f"offsetof(XLA_FFI_{name}, {member}) == {offset}")
            facts.append(f"sizeof(((XLA_FFI_{name}*)0)->{member}) == {np.dtype(kind).itemsize}")
    source = '#include "xla/ffi/api/c_api.h"\n' + "".join(
        f'static_assert({f}, "");\n' for f in facts
    )
    command = ["c++", "-fsyntax-only", "-I", jax.ffi.include_dir(), "-x", "c++", "-"]
    compiled = subprocess.run(command, input=source, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr
