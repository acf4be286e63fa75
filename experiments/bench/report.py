"""The benchmark's tables and chart."""

import json
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import jnn
from experiments.bench.cases import CASES, MAIN, OTHERS, UNTUNED

NAMES = {"jnn": "jnn", "torch": "PyTorch", "flax": "Flax", "equinox": "Equinox"}
NAMES |= {"sklearn": "scikit-learn"}
PEERS = {"PyTorch": ["torch"], "Flax or Equinox": ["flax", "equinox"]}
PREDICTED = ["cnn-128", "convnet", "lenet", "fast"]
Results = dict[str, dict[str, Any]]


def ratio(found: dict[str, Any], peers: list[str], key: str = "train") -> float:
    """jnn's median over that of the fastest of the peers, or NaN if one side did not run."""
    rates = [median(found[peer][key]) for peer in peers if peer in found]
    return median(found["jnn"][key]) / max(rates) if rates and "jnn" in found else np.nan


def markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def tables(results: Results) -> str:
    ran = [library for library in NAMES if any(library in found for found in results.values())]
    training, cold, predicting = [], [], []
    for name, found in results.items():
        each = [found.get(library) for library in ran]
        rates = [_rate(own["train"]) if own else "" for own in each]
        ratios = [_times(ratio(found, peers)) for peers in PEERS.values()]
        setting = found["torch"]["setting"] if "torch" in found else ""
        training.append([name, str(CASES[name].batch), *rates, *ratios, setting])
        line = "{first step:.1f} / {process:.1f} / {memory:,.0f}"
        cold.append([name, *(line.format_map(own) if own else "" for own in each)])
        if name in PREDICTED and {"jnn", "torch"} <= found.keys():
            both = found["jnn"], found["torch"]
            many = [
                *(_rate(o["predict"]) for o in both),
                _times(ratio(found, ["torch"], "predict")),
            ]
            predicting.append([name, *many, *(f"{1e6 / median(o['one row']):.0f}" for o in both)])

    names, means = [NAMES[library] for library in ran], []
    groups = {"main CNNs": [n for n in MAIN if len(MAIN[n].shape) == 3], "others": list(OTHERS)}
    groups["untuned"] = list(UNTUNED)
    for group, members in groups.items():
        for peer, libraries in PEERS.items():
            ratios = [ratio(results[name], libraries) for name in members if name in results]
            if ratios and np.isfinite(ratios).all():
                means.append(f"- Geometric mean, {group}: {geometric_mean(ratios):.2f} x {peer}")
    against = [f"x {peer}" for peer in PEERS]
    parts = [
        "Training: examples a second, as the median ± half the range.",
        markdown(["Network", "Batch", *names, *against, "PyTorch's setting"], training),
        "\n".join(means),
        "From process start: seconds to the first step / seconds to the job's end / peak MB.",
        markdown(["Network", *names], cold),
        "Prediction: examples a second, and microseconds for one row.",
        markdown(["Network", "jnn", "PyTorch", against[0], "jnn, µs", "PyTorch, µs"], predicting),
    ]
    return "\n\n".join(parts) + "\n"


def chart(results: Results) -> Figure:
    figure = Figure(figsize=(9, 1 + 0.24 * len(results)), layout="constrained")
    labels = [f"{'cnn' if 'cnn' in name else name}, batch {CASES[name].batch}" for name in results]
    axes = figure.subplots(1, 2, sharey=True)
    for ax, (peer, libraries) in zip(axes, PEERS.items(), strict=True):
        ratios = np.array([ratio(found, libraries) for found in results.values()])
        colours = np.where(ratios >= 1, "#2a6fb0", "#e07b1a")
        bars = ax.barh(labels, ratios - 1, left=1, color=colours)
        ax.bar_label(bars, [f"{_times(r)}x" for r in ratios], padding=3, fontsize=9)
        ax.axvline(1, color="black", linewidth=0.8)
        low, high = np.nanmin([*ratios, 0.5]), np.nanmax([*ratios, 2])
        limits = low / (high / low) ** 0.25, high * (high / low) ** 0.25  # room for the labels
        ax.set(xscale="log", xlim=limits, title=f"jnn's training speed over {peer}")
        ax.tick_params(bottom=False, labelbottom=False, left=False, which="both")
        ax.spines[:].set_visible(False)
    axes[0].invert_yaxis()
    return figure


def write(results: Results, folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=1))
    (folder / "tables.md").write_text(text := tables(results), "utf-8")
    jnn.plots.save(chart(results), folder / "speed.png")
    return text


def _rate(rates: list[float]) -> str:
    middle = median(rates)
    return f"{float(f'{middle:.3g}'):,.0f} ±{np.ptp(rates) / 2 / middle:.0%}"


def _times(ratio: float) -> str:
    return "" if np.isnan(ratio) else f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.2f}"
