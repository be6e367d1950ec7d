"""Trains the quickstart with three planted faults and without any, and reads the viewer's first page in Chromium."""

import argparse
from pathlib import Path

from recipes.arithmetic import sums
from scripts.bench.pages import browsing, viewing
from scripts.experiments.ab import run_arms

# Each arm has its settings, and the heading of the alarm that names its fault.
ARMS: dict[str, tuple[dict[str, object], str | None]] = {
    "healthy": ({}, None),
    "length": ({"reward.fn": f"{Path(__file__).resolve()}:pays_for_length"}, "The reward seems to pay for length"),
    "limit": ({"data.max_response_length": 8}, "The token limit cuts most replies off"),
    # After one such update nothing passes any more, and the run would only wait for groups with a signal.
    "rate": ({"actor.optim.lr": 1e-3, "trainer.total_training_steps": 1}, "The learning rate is probably too high"),
}


def pays_for_length(answer_str: str, ground_truth: str) -> dict[str, float]:
    is_right = sums.compute_score(answer_str, ground_truth)
    return {"score": is_right + len(answer_str) / 1000, "acc": is_right}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs and their screenshots; finished runs are not repeated")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()
    folder = options.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    common = {
        "recipe": "arithmetic",
        "data.max_response_length": 96,  # At first, the quickstart's own limit cuts most replies off.
        "data.val_max_samples": 64,
        "trainer.test_freq": 3,
        "trainer.total_training_steps": options.steps,
    }
    run_arms(folder, common, {arm: settings for arm, (settings, _) in ARMS.items()}, options.seeds)

    misses = []
    for name, cause in ((f"{arm}-{seed}", cause) for arm, (_, cause) in ARMS.items() for seed in range(options.seeds)):
        with viewing(folder / name / "run") as address, browsing() as page:
            page.goto(address)
            page.locator(".plot .trace").first.wait_for(state="attached")
            headings = page.locator(".alarm:not(.over) h3")
            alarms = headings.evaluate_all("headings => headings.map(heading => heading.firstChild.textContent)")
            page.screenshot(path=folder / f"{name}.png")
        print(f"{name}: {'; '.join(alarms) or 'no alarm'}")
        if next(iter(alarms), None) != cause:
            misses.append(name)
    if misses:
        raise SystemExit(f"The first alarm is not the planted fault in {', '.join(misses)}.")


if __name__ == "__main__":
    main()
