"""The benchmark's tables and chart."""

import json
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import jnn
from experiments.bench.cases import BATCHED_CNNS, CASES, UNTUNED

NAMES = {"jnn": "jnn", "torch": "PyTorch", "flax": "Flax", "equinox": "Equinox"}
NAMES |= {"flax_on_jnn": "Flax on jnn", "sklearn": "scikit-learn"}
PEERS = {"PyTorch": ["torch"], "Flax or Equinox": ["flax", "equinox"]}
MEASURES = {
    "Training, x PyTorch": (["torch"], "train"),
    "Training, x Flax or Equinox": (["flax", "equinox"], "train"),
    "Training, x jnn on one core": (["one-core"], "train"),
    "Prediction, x PyTorch": (["torch"], "predict"),
    "One row, x PyTorch": (["torch"], "one row"),
}
Results = dict[str, dict[str, Any]]
"""For one version of JAX: by case and library."""


def ratio(found: dict[str, Any], peers: list[str], task: str = "train") -> float:
    """jnn's speed over the fastest peer's, or NaN if one side did not run.

    It is the median of the ratios within each round, which a drift in the machine's speed spares.
    """
    ours, *theirs = (found.get(library, {}).get(task) for library in ("jnn", *peers))
    rates = [own["rates"] for own in theirs if own]
    return (
        min(median(np.divide(ours["rates"], each)) for each in rates) if ours and rates else np.nan
    )


def markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def summary(results: Results) -> str:
    """Each measure's geometric mean and its lowest row."""
    groups = {"Tuned to": [n for n in BATCHED_CNNS if n not in UNTUNED], "Not tuned to": UNTUNED}
    rows = []
    for measure, (peers, task) in MEASURES.items():
        rows.append([measure])
        for members in groups.values():
            ratios = {n: ratio(results[n], peers, task) for n in members if n in results}
            ratios = {name: value for name, value in ratios.items() if np.isfinite(value)}
            if lowest := min(ratios, key=ratios.__getitem__, default=""):
                mean = geometric_mean(ratios.values())
                lowest = f"{mean:.2f} over {len(ratios)}; lowest {ratios[lowest]:.2f}, `{lowest}`"
            rows[-1].append(lowest)
    flax = [
        {"jnn": each["flax_on_jnn"]} | {"flax": each["flax"]}
        for each in results.values()
        if {"flax", "flax_on_jnn"} <= each.keys()
    ]
    if gains := [ratio(each, ["flax"]) for each in flax]:
        gain = f"{geometric_mean(gains):.2f} over {len(gains)}; lowest {min(gains):.2f}"
        rows.append(["Flax on jnn's convolution, x Flax", gain, ""])
    return markdown(["Geometric mean of the batched CNNs", *groups], rows)


def tables(results: Results) -> str:
    ran = [library for library in NAMES if any(library in found for found in results.values())]
    training, cold, predicting = [], [], []
    for name, found in results.items():
        each = [found.get(library) for library in ran]
        rates = [_rate(own["train"]) if own else "" for own in each]
        ratios = [_times(ratio(found, *measure)) for measure in MEASURES.values()]
        torch = found.get("torch", {})
        setting = torch["train"]["setting"] if torch else ""
        training.append([name, str(CASES[name].batch), *rates, *ratios[:3], setting])
        if "cold" in found.get("jnn", ()):
            line = "{seconds:.1f} / {memory:,.0f}"
            cold.append([name, *(line.format_map(own["cold"]) if own else "" for own in each)])
        if "predict" in torch and "jnn" in found:
            many = [_rate(own["predict"]) for own in (found["jnn"], torch)]
            one = [f"{1e6 / median(own['one row']['rates']):.0f}" for own in (found["jnn"], torch)]
            settings = "; ".join(torch[task]["setting"] for task in ("predict", "one row"))
            predicting.append([name, *many, ratios[3], *one, settings])

    names, against = [NAMES[library] for library in ran], [f"x {peer}" for peer in PEERS]
    one_row = ["jnn, µs", "PyTorch, µs", "PyTorch's settings"]
    parts = [
        summary(results),
        "Training: examples a second, as the median ± half the range.",
        markdown(
            ["Network", "Batch", *names, *against, "x one core", "PyTorch's setting"], training
        ),
        "Prediction: examples a second, and microseconds for one row.",
        markdown(["Network", "jnn", "PyTorch", against[0], *one_row], predicting),
        "From process start: seconds to the job's end / peak MB.",
        markdown(["Network", *names], cold),
    ]
    return "\n\n".join(parts) + "\n"


def chart(results: Results) -> Figure:
    figure = Figure(figsize=(9, 1 + 0.22 * len(results)), layout="constrained")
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


def write(by_version: dict[str, Results], folder: Path) -> str:
    """The chart is of the first version."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(by_version, indent=1))
    text = "\n".join(f"## {version}\n\n{tables(each)}" for version, each in by_version.items())
    (folder / "tables.md").write_text(text, "utf-8")
    jnn.plots.save(chart(next(iter(by_version.values()))), folder / "speed.png")
    return text


def _rate(timed: dict[str, Any]) -> str:
    middle = median(timed["rates"])
    return f"{float(f'{middle:.3g}'):,.0f} ±{np.ptp(timed['rates']) / 2 / middle:.0%}"


def _times(ratio: float) -> str:
    return "" if np.isnan(ratio) else f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.2f}"
