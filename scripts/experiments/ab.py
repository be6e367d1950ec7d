"""Runs two settings on the same seeds, and plots each seed faintly behind their mean."""

import argparse
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from scripts.bench.runs import Line, run

Settings = Mapping[str, object]


def run_arms(folder: Path, common: Settings, arms: Mapping[str, Settings], seeds: int) -> dict[str, list[list[Line]]]:
    """Return the lines of metrics of each arm on each seed. A run that has finished in `folder` is not repeated."""
    results: dict[str, list[list[Line]]] = {arm: [] for arm in arms}
    for seed in range(seeds):
        for arm, settings in arms.items():
            kept = folder / f"{arm}-{seed}.json"
            if not kept.exists():
                result = run("verl_lite.train", {**common, **settings, "trainer.seed": seed}, kept.with_suffix(""))
                kept.write_text(json.dumps(result.lines))
            results[arm].append(json.loads(kept.read_text()))
    return results


def compare(prepare: Callable[[Path], Settings], arms: Mapping[str, Settings], panels: Mapping[str, str]) -> None:
    """Run each arm on each seed, and plot them.

    `prepare` fills a folder and returns the common settings. `panels` has the title of each metric to plot.
    """
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="for the runs; those that have finished there are not run again")
    parser.add_argument("plot", help="the PNG file to write")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    results = run_arms(options.folder, prepare(options.folder), arms, options.seeds)

    figure = Figure(figsize=(3.1 * len(panels), 2.9), layout="constrained")
    for axes, (metric, title) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for index, (arm, runs) in enumerate(results.items()):
            steps = [line["step"] for line in runs[0] if metric in line]
            values = np.array([[line[metric] for line in lines if metric in line] for lines in runs])
            axes.plot(steps, values.T, color=f"C{index}", alpha=0.25, linewidth=0.8)
            axes.plot(steps, values.mean(0), color=f"C{index}", label=arm)
            tenth = max(1, len(steps) // 10)
            first = values[:, :tenth].mean()
            last = values[:, -tenth:].mean(1)
            print(f"{title}, {arm}: {first:.3f} → {last.mean():.3f} (seeds: {last.round(3)})")
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(options.plot, dpi=100)
