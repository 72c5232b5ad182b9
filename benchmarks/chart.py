"""Plots each workload's speedup: python -m benchmarks.chart chart.png results.json..."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import compute_speedup


def read_speedups(result_paths: list[Path]) -> dict[str, float]:
    """Return the speedup of each result that has baselines. The first of each name counts."""
    speedups: dict[str, float] = {}
    for path in result_paths:
        for entry in json.loads(path.read_bytes())["results"]:
            if "baselines" in entry:
                speedup = compute_speedup(entry["value"], entry["unit"], entry["baselines"])
                speedups.setdefault(entry["name"], speedup)
    return speedups


def plot_speedups(speedups: dict[str, float]) -> Figure:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="Speedup over the faster of SGLang and vLLM")
    bars = axes.barh(list(speedups), list(speedups.values()))
    axes.bar_label(bars, fmt="%.2fx", label_type="center", color="white")
    axes.axvline(1, color="grey", linewidth=1)
    axes.invert_yaxis()
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("results", type=Path, nargs="+", help="files written by --json")
    arguments = parser.parse_args()
    plot_speedups(read_speedups(arguments.results)).savefig(arguments.image)
