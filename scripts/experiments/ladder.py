"""Trains a small model on a domain's ladder, and prints its held-out reward before and after RL with 95% intervals.

python -m scripts.experiments.ladder DOMAIN WORK_FOLDER [KEY=VALUE…]

If the domain has demonstrations, the model first learns those, and "before" is measured after that. The keys go to the
RL run. A second call with the same folder reuses the taught model, so remove only WORK_FOLDER/rl to try others.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import verl_lite
from verl_lite.cluster.runtime import ray_session
from verl_lite.config.recipes import read_recipes
from verl_lite.metrics.console import show_messages

_SHARED_KEYS = ("model.", "data.task_kwargs")  # The demonstrations are for the same model and rung as the RL run.


def describe(line: dict[str, Any], name: str) -> str:
    """Return a validation's reward with its interval. `name` is that of its val-core metric."""
    source = name.split("/")[1]
    half_width = 1.96 * line[f"val-aux/{source}/acc/stderr"]
    return f"{line[name]:.2f} ± {half_width:.2f}"


def teach(recipe: str, folder: Path, overrides: list[str]) -> Path:
    """Return the folder of a model that has learned a recipe's demonstrations.

    RL starts from this export, and not with trainer.init_from. That would keep the optimizer's momentum, which goes on
    learning the demonstrations, and some of the gain would then not be RL's.
    """
    taught = folder / "taught"
    if not taught.exists():
        shared = [key for key in overrides if key.lstrip("+").startswith(_SHARED_KEYS)]
        verl_lite.train([f"recipe={recipe}", f"trainer.run_dir={folder / 'sft'}", *shared]).export(taught)
    return taught


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("domain")
    parser.add_argument("work_folder", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    folder = options.work_folder.absolute()
    started_at = time.monotonic()
    show_messages()

    keys = [f"recipe={options.domain}_ladder", f"trainer.run_dir={folder / 'rl'}", *options.overrides]
    demonstrations = f"{options.domain}_demonstrations"
    with ray_session():
        if demonstrations in read_recipes():
            keys.append(f"model.path={teach(demonstrations, folder, options.overrides)}")
        run = verl_lite.train(keys)

    after = run.validation
    before = next(line for line in run.metrics if line["step"] == 0)
    for name in after:
        if name.startswith("val-core/"):
            print(f"{name}: {describe(before, name)} before, and {describe(after, name)} after {after['step']} steps")
    print(f"It took {(time.monotonic() - started_at) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
