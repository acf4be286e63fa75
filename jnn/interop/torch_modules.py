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
USUAL_ORDER = "encoder", "conv", "bn", "layer", "h", "downsample", "shortcut", "ln_f", "decoder"
"""Of modules whose order a file has lost, and that their shapes and numbers do not tell apart."""
PROJECTIONS = [
    r"(to_|w_?)?q(uery)?",
    r"(to_|w_?)?k(ey)?",
    r"(to_|w_?)?v(alue)?",
    "(to_|w_?)?o(ut(put)?)?|(c_)?proj",
]
"""Attention's four, in jnn's order. Each name may go on with one of the ENDINGS."""
ENDINGS = "(_proj|_lin|_linear)?"


@dataclass(eq=False)
class Module:
    name: str
    tensors: dict[str, np.ndarray]  # by role
    sources: dict[str, str]  # the name that each had in the state dict

    def described(self, role: str) -> str:
        return f"{self.sources[role]} of shape {self.tensors[role].shape}"

    @property
    def is_embedding(self) -> bool:
        """By its name. Its weight may have the shape of a linear layer's."""
        return bool(re.search("emb|wte|wpe|pos|tok", self.name.rpartition(".")[2].lower()))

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
    is_sorted = _has_lost_order(source, tensors)
    left, ordered = modules, []
    for name in order or ():  # each stands for all the modules inside it
        if not (inside := [m for m in left if f"{m.name}.".startswith(f"{name}.")]):
            names = ", ".join(module.name for module in left)
            raise ValueError(f"order has {name!r}, and the modules left are {names}")
        ordered += _in_order(inside, is_sorted)
        left = [module for module in left if module not in inside]
    return ordered + _in_order(left, is_sorted)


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
    if gate := re.fullmatch(r"(weight|bias)_(ih|hh)(?:_l(\d+))?(_reverse)?", last):
        return f"{name}.{4 * int(gate[3] or 0) + 2 * bool(gate[4]) + (gate[2] == 'hh')}", gate[1]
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


def _in_order(modules: list[Module], is_sorted: bool) -> list[Module]:
    """Raises where the order is a guess that could change the result."""
    modules = sorted(modules, key=_name_parts) if is_sorted else _with_projections_sorted(modules)

    def kind(module: Module) -> Any:
        shape = np.shape(module.tensors.get("weight", 0))
        return shape, "running_mean" in module.tensors, len(shape) == 2 and module.is_embedding

    for _, alike in itertools.groupby(sorted(modules, key=kind), kind):
        for first, second in itertools.pairwise(alike):
            weights = first.tensors.get("weight", 0), second.tensors.get("weight", 1)
            if _is_in_doubt(first, second, is_sorted) and not np.array_equal(*weights):
                raise ValueError(
                    f"nothing says whether {first.name} or {second.name} comes first. "
                    "Pass order=[...], with the modules' names as the model's layers come"
                )
    return modules


def _is_in_doubt(first: Module, second: Module, is_sorted: bool) -> bool:
    stem = ""
    for ours, theirs in zip(_name_parts(first), _name_parts(second), strict=False):
        if ours != theirs and ours[0] == theirs[0] == "number":
            # A decoder is often numbered downwards; and modules may be defined out of turn.
            return stem.startswith(("up", "dec")) if is_sorted else ours > theirs
        if ours != theirs:
            return is_sorted and min(ours[1], theirs[1]) < 0
        stem = ours[2]
    return False


def _name_parts(module: Module) -> list[tuple[str, int, str]]:
    """For sorting: numbers by their value, and words by their usual order, or -1."""
    *_, last = pieces = [piece for piece in re.split(r"\.|(\d+)", module.name) if piece] or [""]
    ranks = {word: rank for rank, word in enumerate(USUAL_ORDER)} | (
        {last: rank} if (rank := _projection(module)) is not None else {}
    )
    return [
        ("number", int(p), "") if p.isdecimal() else ("word", ranks.get(p, -1), p) for p in pieces
    ]


def _projection(module: Module) -> int | None:
    last = module.name.rpartition(".")[2].lower()
    return next(
        (i for i, p in enumerate(PROJECTIONS) if re.fullmatch(f"({p}){ENDINGS}", last)), None
    )


def _with_projections_sorted(modules: list[Module]) -> list[Module]:
    """Many models define the keys' projection before the queries'."""
    runs = itertools.groupby(modules, lambda m: (m.name.rpartition(".")[0], _projection(m) is None))
    return [m for _, run in runs for m in sorted(run, key=lambda m: _projection(m) or 0)]
