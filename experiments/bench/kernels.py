"""Time each convolution of the benchmark's networks alone, beside the machine's peak."""

import argparse
import ctypes
import math
import time
import timeit
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from llvmlite import binding

from experiments.bench.cases import BATCHED_CNNS, CASES
from experiments.bench.report import markdown
from experiments.bench.with_jnn import build
from jnn.backends.cpu import conv
from jnn.backends.cpu.machine import processor, this_machine
from jnn.backends.fused import SKIP, FusedConv
from jnn.backends.fusion import accelerated
from jnn.core import trees
from jnn.core.shapes import sites

RESULTS = "forward", "dW", "dx"


def peak_flops() -> float:
    """Of twelve independent chains of multiply-adds in registers, on every core at once."""
    machine, chains, steps = this_machine(), range(12), 20_000_000
    vector = f"<{machine.vector_bytes // 4} x float>"
    source = f"""define void @spin(ptr %p) {{
        entry: %x = load {vector}, ptr %p, align 4
        {" ".join(f"%s{i} = load volatile {vector}, ptr %p, align 4" for i in chains)}
        br label %loop
        loop: %i = phi i64 [0, %entry], [%j, %loop]
        {" ".join(f"%a{i} = phi {vector} [%s{i}, %entry], [%b{i}, %loop]" for i in chains)}
        {" ".join(f"%m{i} = fmul contract {vector} %a{i}, %x" for i in chains)}
        {" ".join(f"%b{i} = fadd contract {vector} %m{i}, %x" for i in chains)}
        %j = add i64 %i, 1
        %more = icmp slt i64 %j, {steps}
        br i1 %more, label %loop, label %end
        end: {" ".join(f"store volatile {vector} %b{i}, ptr %p, align 4" for i in chains)}
        ret void }}"""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_default_triple().create_target_machine(*processor(), jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(source), target)
    spin = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(engine.get_function_address("spin"))
    memory = [ctypes.create_string_buffer(64) for _ in range(machine.cores)]
    with ThreadPoolExecutor(machine.cores) as pool:
        seconds = min(timeit.repeat(lambda: list(pool.map(spin, memory)), number=1, repeat=9))
    return machine.cores * steps * len(chains) * machine.vector_bytes / 2 / seconds


def best_seconds(function: Any, *arguments: Any) -> float:
    compiled, times, began = jax.jit(function), [], time.perf_counter()
    while len(times) < 10 or time.perf_counter() - began < 0.3:
        times += timeit.repeat(lambda: jax.block_until_ready(compiled(*arguments)), number=1)
    return min(times)


def rows(name: str, peak: float) -> Iterator[list[str]]:
    case, (model, params) = CASES[name], build(CASES[name])
    fused, rng = dict(accelerated(model).walk()), np.random.default_rng(0)
    for number, site in enumerate(sites(model, case.shape)):
        layer, own = fused.get(site.path), trees.at(params, site.path)
        if not isinstance(layer, FusedConv):
            continue
        x = jax.device_put(rng.normal(size=(case.batch, *site.input)).astype("f4"))
        own = own | {SKIP: jax.numpy.zeros((case.batch, *site.output))} if layer.adds else own
        y, saved = jax.jit(layer.forward)(own, x)
        seconds = [best_seconds(lambda *a, f=layer.forward: f(*a)[0], own, x)]
        for i in (0, 1) if number else (0,):
            seconds.append(best_seconds(lambda *a, f=layer.backward, i=i: f(*a)[i], own, saved, y))

        settings, (k, _, c, f) = layer.settings(own, layer.tail), own["weight"].shape
        methods = [conv.cheapest(x, own["weight"], settings, result) for result in RESULTS]
        plain = 2 * case.batch * math.prod(site.output) * k * k * c
        cells = [
            f"{plain / s / 1e9:.0f}, {2 * method.multiplications / s / peak:.0%}"
            for s, method in zip(seconds, methods, strict=False)
        ]
        shape = f"{site.input[0]}x{site.input[1]}, {c} to {f}, {k}x{k}/{site.layer.stride[0]}"
        yield [name, shape, described(methods[0]), *cells, ""][:6]


def described(method: Any) -> str:
    inner = f" {method.cell}, {described(method.wide)}" if hasattr(method, "wide") else ""
    return f"{type(method).__name__}{inner} {getattr(method, 'side', '')}".strip()


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.bench.kernels", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=BATCHED_CNNS, default=BATCHED_CNNS)
    cases, peak = parser.parse_args().cases, peak_flops()
    print(
        f"The peak is {peak / 1e9:.0f} GFLOP/s. Each cell has the GFLOP/s that a direct "
        "convolution would need to be as fast, and the share of the peak in the multiplications "
        "really done. The time is the best of many calls, and includes the fused ReLU and pool.\n"
    )
    header = ["Network", "Convolution", "Method", *RESULTS]
    print(markdown(header, (row for name in cases for row in rows(name, peak))))


if __name__ == "__main__":
    main()
