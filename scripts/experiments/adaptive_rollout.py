"""Compares adaptive rollout with fixed groups, by the tokens that each samples until it reaches a held-out score.

The set `mixed` has 96 tasks. A quarter are sums that the model can learn, and the rest are products that are beyond it.
The set `sums` is the quickstart's. No task of it comes round twice, so no task has a history.
"""

import argparse
import json
import math
import random
from pathlib import Path
from statistics import fmean

from recipes.arithmetic.sums import held_out_tasks, training_tasks
from scripts.bench.runs import Line
from scripts.experiments.ab import run_arms

ACCURACY = "val-core/arithmetic/acc/mean@1"
ARMS = {"fixed": {"rollout.adaptive.enable": False}, "adaptive": {"rollout.adaptive.enable": True}}
SUMS = 24
PRODUCTS = 72


def mixed_tasks() -> list[dict[str, str]]:
    rng = random.Random(0)
    factors = [(rng.randrange(100, 10_000), rng.randrange(100, 1000)) for _ in range(PRODUCTS)]
    products = [{"prompt": f"What is {a} × {b}?", "answer": str(a * b)} for a, b in factors]
    return rng.sample(training_tasks(), SUMS) + products


TASK_SETS = {"mixed": mixed_tasks, "sums": training_tasks}


def prepare(folder: Path, task_set: str, steps: int) -> dict[str, object]:
    """Write the tasks, and return the settings that both arms have."""
    files = {"data.train_files": TASK_SETS[task_set](), "data.val_files": held_out_tasks()[:128]}
    for key, tasks in files.items():
        (folder / f"{key}.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    return {key: folder / f"{key}.jsonl" for key in files} | {
        "recipe": "arithmetic",
        "rollout.n": 16,
        "rollout.max_staleness": 0,  # Then every token that has been sampled by a step is counted by that step.
        "actor.optim.lr": 3e-6,
        "trainer.total_training_steps": steps,
        "trainer.test_freq": 2,
    }


def curve_of(runs: list[list[Line]]) -> list[tuple[int, float, float, float]]:
    """Return each validation's step, and its mean accuracy, sampled tokens and seconds of training over the runs."""
    curve = []
    tokens = 0.0
    seconds = 0.0
    for lines in zip(*runs, strict=True):
        tokens += fmean(line.get("perf/tokens/rollout", 0) for line in lines)
        seconds += fmean(line.get("timing_s/step", 0) - line.get("timing_s/testing", 0) for line in lines)
        if ACCURACY in lines[0]:
            curve.append((int(lines[0]["step"]), fmean(line[ACCURACY] for line in lines), tokens, seconds))
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs; those that have finished there are not run again")
    parser.add_argument("--tasks", choices=TASK_SETS, default="mixed")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--goal", type=float, default=0.6, help="the held-out accuracy, as the mean over the seeds")
    options = parser.parse_args()
    folder = options.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    runs = run_arms(folder, prepare(folder, options.tasks, options.steps), ARMS, options.seeds)

    costs = {}
    for arm, of_arm in runs.items():
        curve = curve_of(of_arm)
        print(f"{arm}, with the last accuracies {[round(lines[-1][ACCURACY], 2) for lines in of_arm]}")
        for step, accuracy, tokens, seconds in curve:
            print(f"  step {step}: {accuracy:.2f} after {tokens:,.0f} tokens and {seconds:.0f} s")
        reached = [(tokens, seconds) for _, accuracy, tokens, seconds in curve if accuracy >= options.goal]
        costs[arm] = reached[0] if reached else (math.nan, math.nan)
    tokens, seconds = (adaptive / fixed for adaptive, fixed in zip(costs["adaptive"], costs["fixed"], strict=True))
    print(f"To reach {options.goal}, adaptive rollout takes {tokens:.2f}× the tokens and {seconds:.2f}× the time")


if __name__ == "__main__":
    main()
