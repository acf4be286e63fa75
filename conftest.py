"""Settings for the tests and the doctests, made before JAX starts."""

import gc
import os
import signal
from importlib.metadata import version

# The tests are small and many, so compiling is most of their time.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes "
    "--xla_cpu_parallel_codegen_split_count=1"
    # An XLA that does not know a flag stops.
    + (" --xla_cpu_use_fusion_emitters=false" if version("jaxlib").startswith("0.10.") else ""),
)
# The kernels are compiled once for all the tests' processes, and not into the user's own cache.
os.environ["XDG_CACHE_HOME"] = os.path.join(os.path.dirname(__file__), ".kernel_cache")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import jax
import pytest

gc.freeze()
gc.set_threshold(200_000)  # tracing makes millions of objects that live on
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
hypothesis.settings.register_profile("quick", deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


def pytest_sessionfinish():
    gc.freeze()  # pytest's last collections would take so long that xdist interrupts them


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def cpu():
    """For tests of what is promised on a CPU only, such as equal bits."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
