"""Write torch_layers.npz: the outputs and gradients of PyTorch's layers on seeded weights.

Run it from a checkout, with PyTorch installed: python -m tests.golden.make_torch_layers
"""

import jax
import numpy as np
import torch
from torch.nn import functional as F

from jnn.core import trees
from tests.layers.test_torch_layers import CASES, GOLDEN, arguments


def channels_first(function):
    return lambda p, x: function(p, x.movedim(-1, 1)).movedim(1, -1)


def kernel(p):
    weight = p["weight"]
    return weight.permute(-1, -2, *range(weight.ndim - 2)), p["bias"]


def recurrent(kind):
    def run(p, x):
        names = {"ih": "input", "hh": "hidden"}
        own = {f"weight_{k}_l0": p[name]["weight"].T for k, name in names.items()}
        own |= {f"bias_{k}_l0": p[name]["bias"] for k, name in names.items()}
        return torch.func.functional_call(kind(4, 3, batch_first=True).double(), own, x)[0]

    return run


def attention(causal):
    def run(p, x):
        three = [p[name] for name in ("query", "key", "value")]
        own = {
            "in_proj_weight": torch.cat([each["weight"].T for each in three]),
            "in_proj_bias": torch.cat([each["bias"] for each in three]),
            "out_proj.weight": p["output"]["weight"].T,
            "out_proj.bias": p["output"]["bias"],
        }
        mask = torch.ones(5, 5, dtype=torch.bool).triu(1) if causal else None
        module = torch.nn.MultiheadAttention(4, 2, batch_first=True).double()
        return torch.func.functional_call(module, own, (x, x, x), {"attn_mask": mask})[0]

    return run


FIRST = {
    "causal": lambda p, x: F.conv1d(F.pad(x, (4, 0)), *kernel(p), dilation=2),
    "groups": lambda p, x: F.conv2d(F.pad(x, (2, 0, 0, 1)), *kernel(p), 2, 0, (1, 2), 2),
    "volume": lambda p, x: F.conv3d(x, *kernel(p), padding=1),
    "transposed": lambda p, x: F.conv_transpose2d(x, *kernel(p), 2, 1),
    "max 1-d": lambda p, x: F.max_pool1d(x, 3, 2, 1),
    "mean 3-d": lambda p, x: F.avg_pool3d(x, 2, 1, 1, count_include_pad=False),
    "upsample": lambda p, x: F.interpolate(x, scale_factor=2),
    "group norm": lambda p, x: F.group_norm(x, 2, p["scale"].ravel(), p["bias"].ravel()),
}
TWINS = {name: channels_first(function) for name, function in FIRST.items()} | {
    "rms norm": lambda p, x: F.rms_norm(x, (4,), p["scale"], 1e-5),
    "silu": lambda p, x: F.silu(x),
    "leaky": lambda p, x: F.leaky_relu(x, 0.1),
    "tanh gelu": lambda p, x: F.gelu(x, approximate="tanh"),
    "embedding": lambda p, x: F.embedding(x, p["weight"]),
    "attention": attention(False),
    "causal attention": attention(True),
    "lstm": recurrent(torch.nn.LSTM),
    "gru": recurrent(torch.nn.GRU),
}

if __name__ == "__main__":
    found = {}
    for name in CASES:
        p, x = jax.tree.map(
            lambda a: torch.tensor(a, requires_grad=a.dtype.kind == "f"), arguments(name)
        )
        y = TWINS[name](p, x)
        y.sin().sum().backward()
        gradients = jax.tree.map(lambda a: a.grad, {"dparams": p, "dx": x})
        each = trees.flatten({name: {"y": y.detach(), **gradients}})
        found |= {path: a.numpy() for path, a in each.items() if a is not None}
    np.savez_compressed(GOLDEN, **found)
