"""A PyTorch state dict as a list of modules, each with the tensors of one of jnn's layers."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

ROLES = "weight", "bias", "running_mean", "running_var"
USUAL_ORDER = (
    *("encoder", "conv", "bn", "layer", "h", "downsample", "ln_f", "decoder"),
    *("query", "key", "value", "q_proj", "k_proj", "v_proj", "out_proj", "o_proj"),
)
"""Of modules whose order a file has lost, and that their shapes and numbers do not tell apart."""


@dataclass(eq=False)
class Module:
    name: str
    tensors: dict[str, np.ndarray]  # by role
    sources: dict[str, str]  # the name that each had in the state dict

    def described(self, role: str) -> str:
        return f"{self.sources[role]} of shape {self.tensors[role].shape}"

    def thirds(self) -> list["Module"]:
        """The queries', keys' and values' parts of a joint projection."""
        parts = zip(*(np.split(tensor, 3) for tensor in self.tensors.values()), strict=True)
        return [
            Module(self.name, dict(zip(self.tensors, p, strict=True)), self.sources) for p in parts
        ]


def modules_of(source: Any, order: Sequence[str] | None) -> list[Module]:
    tensors = _read(source)
    found: dict[str, Module] = {}
    for key, tensor in tensors.items():
        is_mask = re.search(r"attn\.(masked_)?bias$", key) and tensor.ndim != 1
        if not key.endswith("num_batches_tracked") and not is_mask:
            name, role = _name_and_role(key)
            module = found.setdefault(name, Module(name, {}, {}))
            module.tensors[role], module.sources[role] = tensor, key
    modules = list(found.values())
    _turn_gpt2s_weights(modules)
    if order is not None:
        return _in_given_order(modules, order)
    return _in_natural_order(modules) if _has_lost_order(source, tensors) else modules


def _read(source: Any) -> dict[str, np.ndarray]:
    if isinstance(source, str | Path):
        open(source, "rb").close()  # for the system's own words about a missing file
        try:
            return safetensors.numpy.load_file(source)
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{source} is no safetensors file ({error}). jnn unpickles nothing: for a file of "
                "torch.save, pass torch.load(path, weights_only=True)"
            ) from None
    if not isinstance(source, Mapping):
        raise TypeError(f"give a state dict or a safetensors file, not a {type(source).__name__}")

    def as_array(key: str, tensor: Any) -> np.ndarray:
        if not hasattr(tensor, "shape"):
            raise ValueError(f"{key!r} is no tensor. Of a checkpoint, pass the model's state dict")
        if hasattr(tensor, "detach"):  # NumPy cannot take PyTorch's bfloat16
            tensor = (
                (tensor.float() if tensor.element_size() < 4 else tensor).detach().cpu().numpy()
            )
        return np.asarray(tensor)

    return {key: as_array(key, tensor) for key, tensor in source.items()}


def _name_and_role(key: str) -> tuple[str, str]:
    """A recurrent module is several here, in the order of its layers, each input before hidden."""
    name, _, last = key.rpartition(".")
    if gate := re.fullmatch(r"(weight|bias)_(ih|hh)(?:_l(\d+))?", last):
        return f"{name}.{2 * int(gate[3] or 0) + (gate[2] == 'hh')}", gate[1]
    if last.removeprefix("in_proj_") in ROLES:
        return name, last.removeprefix("in_proj_")
    return key, "weight"  # a bare parameter


def _turn_gpt2s_weights(modules: list[Module]) -> None:
    """Hugging Face's GPT-2 keeps them as (in, out). Its joint projection gives that away."""
    weights = {m: m.tensors["weight"] for m in modules if "weight" in m.tensors}
    if any(m.name.endswith("c_attn") and w.shape[-1] == 3 * len(w) for m, w in weights.items()):
        for module in (m for m in weights if m.name.endswith(("c_attn", "c_proj", "c_fc"))):
            module.tensors["weight"] = weights[module].T


def _has_lost_order(source: Any, tensors: dict[str, np.ndarray]) -> bool:
    """A safetensors file sorts its tensors by name within each type, and so does its dict."""
    kinds = {tensor.dtype for tensor in tensors.values()}
    by_kind = ([key for key in tensors if tensors[key].dtype == kind] for kind in kinds)
    is_from_torch = hasattr(source, "_metadata")
    is_sorted = not is_from_torch and all(keys == sorted(keys) for keys in by_kind)
    return is_sorted or not isinstance(source, Mapping)


def _in_natural_order(modules: list[Module]) -> list[Module]:
    """By name, with numbers by value. Raises where that is a guess that could change the result."""

    def parts(module: Module) -> list[Any]:
        pieces = filter(None, re.split(r"\.|(\d+)", module.name))
        ranks = {word: rank for rank, word in enumerate(USUAL_ORDER)}
        return [(0, int(p), "") if p.isdecimal() else (1, ranks.get(p, -1), p) for p in pieces]

    def kind(module: Module) -> Any:
        return np.shape(module.tensors.get("weight", 0)), "running_mean" in module.tensors

    modules = sorted(modules, key=parts)
    for _, alike in itertools.groupby(sorted(modules, key=kind), kind):
        for first, second in itertools.pairwise(alike):
            pairs = zip(parts(first), parts(second), strict=False)
            differing = next((both for both in pairs if both[0] != both[1]), ())
            is_copy = np.array_equal(
                first.tensors.get("weight", 0), second.tensors.get("weight", 1)
            )
            if any(rank < 0 for _, rank, _ in differing) and not is_copy:
                raise ValueError(
                    f"the tensors are sorted by name, so nothing says whether {first.name} or "
                    f"{second.name} comes first. Pass order=[...], with the names of the modules "
                    "as the model's layers come"
                )
    return modules


def _in_given_order(modules: list[Module], order: Sequence[str]) -> list[Module]:
    """A name stands for all the modules inside it. Those that are not named come last."""
    left, ordered = list(modules), []
    for name in order:
        if not (inside := [m for m in left if f"{m.name}.".startswith(f"{name}.")]):
            raise ValueError(
                f"order has {name!r}, and the modules are {', '.join(m.name for m in left)}"
            )
        ordered += _in_natural_order(inside)
        left = [module for module in left if module not in inside]
    return ordered + _in_natural_order(left)
