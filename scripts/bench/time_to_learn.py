"""Times the start-up and the training until `arithmetic` reaches a held-out accuracy of 0.60, against TRL."""

import argparse
import math
import tempfile
from pathlib import Path
from statistics import median

from scripts.bench.runs import Line, run
from verl_lite.cluster.placement import ALLOCATOR

ACCURACY = "val-core/arithmetic/acc/mean@1"
GOAL = 0.60
WORKLOAD = {
    "recipe": "arithmetic",
    "rollout.max_staleness": 0,  # Otherwise groups would be sampled during validation, whose time is left out.
    "trainer.total_training_steps": 40,
    "trainer.val_before_train": False,
}
SIDES = {"verl_lite": ("verl_lite.train", {}), "TRL": ("scripts.bench.trl_train", ALLOCATOR)}


def has_learned(line: Line) -> bool:
    return line.get(ACCURACY, 0) >= GOAL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--every", type=int, default=2, help="steps between validations")
    options = parser.parse_args()

    seconds: dict[str, list[float]] = {name: [] for name in SIDES}
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(options.seeds):
            settings = WORKLOAD | {"trainer.seed": seed, "trainer.test_freq": options.every}
            for name, (module, variables) in SIDES.items():
                result = run(module, settings, Path(folder, f"{name}-{seed}"), variables=variables, until=has_learned)
                total_s = result.start_up_s + sum(result.seconds())
                seconds[name].append(total_s if has_learned(result.lines[-1]) else math.inf)
                curve = " ".join(f"{line[ACCURACY]:.2f}" for line in result.lines if ACCURACY in line)
                took = f"{seconds[name][-1]:.0f} s, of which {result.start_up_s:.0f} are start-up"
                print(f"{name}, seed {seed}: {took}, and {len(result.lines)} steps ({curve})", flush=True)
    ours, theirs = map(median, seconds.values())
    print(f"Medians: verl_lite {ours:.0f} s, TRL {theirs:.0f} s. verl_lite is {theirs / ours:.2f}× sooner")


if __name__ == "__main__":
    main()
