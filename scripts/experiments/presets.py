"""Trains the quickstart with each algorithm's preset, and prints a table of the held-out accuracy."""

import argparse
from pathlib import Path
from statistics import fmean

from scripts.bench.runs import Line
from scripts.experiments.ab import run_arms

PRESETS = ("grpo", "dapo", "dr_grpo", "gspo", "cispo")
ARMS = {"none": {}} | {name: {"preset": name} for name in PRESETS}
ACCURACY = "val-core/arithmetic/acc/mean@1"


def table_row(name: str, runs: list[list[Line]]) -> str:
    first = fmean(lines[0][ACCURACY] for lines in runs)
    last = ", ".join(f"{lines[-1][ACCURACY]:.2f}" for lines in runs)
    clipped = fmean(line["actor/pg_clipfrac"] for lines in runs for line in lines[1:])
    return f"| {name} | {first:.2f} | {last} | {clipped:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs; those that have finished there are not run again")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    common = {
        "recipe": "arithmetic",
        "trainer.total_training_steps": options.steps,
        "actor.ppo_mini_batch_size": 2,  # With several optimizer steps on a batch, the clips act.
    }
    print(f"| `preset=` | Step 0 | Step {options.steps}, by seed | Tokens clipped |\n|---|---|---|---|")
    for name, runs in run_arms(options.folder.absolute(), common, ARMS, options.seeds).items():
        print(table_row(name, runs))


if __name__ == "__main__":
    main()
