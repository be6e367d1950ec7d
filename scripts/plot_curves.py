"""Plots held-out accuracy and the training pass rate of runs: plot_curves.py OUT.png LABEL=RUN_DIR…"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main(out: str, *runs: str) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for index, run in enumerate(runs):
        label, _, folder = run.partition("=")
        lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
        held_out = [
            (line["step"], value) for line in lines for key, value in line.items() if key.startswith("val-core/")
        ]
        sampled = [(line["step"], line["dynsam/avg@n"]) for line in lines if line["step"]]
        axes.plot(*zip(*held_out, strict=True), "o-", color=f"C{index}", label=f"{label}: held out")
        axes.plot(*zip(*sampled, strict=True), color=f"C{index}", alpha=0.3, label=f"{label}: training episodes")
    axes.set(xlabel="step", ylabel="accuracy", ylim=(0, 1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
