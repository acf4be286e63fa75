"""A training run in a process of its own, to be killed or joined to another.

Arguments: the checkpoint, the epochs and, for one of two processes, a port and its number.
"""

import sys

import jax
import optax

if __name__ == "__main__" and len(sys.argv) > 3:
    address = f"127.0.0.1:{sys.argv[3]}"
    jax.distributed.initialize(
        address, 2, int(sys.argv[4]), coordinator_bind_address=address, heartbeat_timeout_seconds=6
    )

import jnn
from tests.helpers import NOISY, blobs


def train(epochs, **options):
    options = {"optimizer": optax.adam(1e-3), "batch_size": 7, "data": blobs()} | options
    return jnn.fit(NOISY, epochs=epochs, **options)


if __name__ == "__main__":
    devices = jax.devices() if len(sys.argv) > 3 else None
    train(int(sys.argv[2]), checkpoint=sys.argv[1], resume=True, devices=devices)
