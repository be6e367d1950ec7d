"""Times the viewer in Chromium on a run of a million episodes, and what recording for it costs a step.

The long run is simulated: the lines of a real, short run are repeated with other numbers and words.
"""

import argparse
import itertools
import json
import random
import shutil
import time
from pathlib import Path
from statistics import fmean, median
from urllib.parse import urlencode

from scripts.bench.pages import browsing, viewing
from scripts.bench.runs import Line
from scripts.experiments.ab import run_arms

STEPS = 1000
GROUPS = 128
GROUP_SIZE = 8
TASKS = 20_000
RARE_SHARE = 1e-4  # of the episodes have the rare word
REPEATS = 3
# Synchronous runs with one seed sample the same tokens, so both arms do the same work but for the recording.
QUICKSTART = {
    "recipe": "arithmetic",
    "rollout.max_staleness": 0,
    "trainer.total_training_steps": 10,
    "data.val_max_samples": 16,
}
ARMS: dict[str, dict[str, object]] = {"recording": {}, "plain": {"trainer.logged_tokens": 0}}
SEARCHES = {
    "a common word": {"text": "what is"},
    "a word in 1 of 10,000 episodes": {"text": "seldom"},
    "a word only in the oldest step": {"text": "unique"},
    "the status truncated": {"status": "truncated"},
    "the highest rewards": {"order": "highest"},
}


def report_recording(results: dict[str, list[list[Line]]]) -> None:
    """A step's time drifts by more than the recording costs, so the cost is read from the time of its bookkeeping."""
    logs_s, step_s = {}, {}
    for arm, (lines,) in results.items():
        steps = [line for line in lines if line["step"]]
        step_s[arm] = fmean(line["timing_s/step"] - line.get("timing_s/testing", 0) for line in steps)
        logs_s[arm] = fmean(line["timing_s/bookkeeping"] for line in steps)
        print(f"{arm}: a step takes {step_s[arm]:.2f} s, of which all its logs and metrics take {logs_s[arm]:.3f} s")
    print(f"Recording tokens costs {(logs_s['recording'] - logs_s['plain']) / step_s['plain']:.1%} of a step.")


def write_long_run(short: Path, long: Path) -> None:
    rng = random.Random(0)
    (long / "episodes").mkdir(parents=True)
    metrics = json.loads((short / "metrics.jsonl").read_text().splitlines()[-1])
    logged = [json.loads(line) for log in sorted(short.glob("episodes/*.jsonl")) for line in log.open()]
    episodes = itertools.cycle(logged)
    for step in range(1, STEPS + 1):
        with (long / "metrics.jsonl").open("a") as file:
            jittered = {name: value and value * rng.uniform(0.9, 1.1) for name, value in metrics.items()}
            print(json.dumps(jittered | {"step": step}), file=file)
        with (long / f"episodes/step_{step}.jsonl").open("w") as file:
            for group, member in itertools.product(range(step * GROUPS, (step + 1) * GROUPS), range(GROUP_SIZE)):
                line = next(episodes)
                word = " seldom" if rng.random() < RARE_SHARE else " unique" if group == GROUPS else ""
                own = {"sample_id": group, "member": member, "task": f"{group % TASKS:016x}", "has_tokens": False}
                print(json.dumps(line | own | {"response": line["response"] + word}), file=file)
    shutil.copy(short / "config.yaml", long)  # It comes last, and so says that the run is whole.


def seconds_to_open(run: Path) -> tuple[float, float, float]:
    """Return the seconds until the server listens, and from then until the page has its alarms and its first chart."""
    with browsing() as page:
        started = time.monotonic()
        with viewing(run) as address:
            listening = time.monotonic()
            page.goto(address, wait_until="commit")
            page.wait_for_function("() => document.querySelector('.verdict')")
            diagnosed = time.monotonic()
            page.wait_for_function("() => document.querySelector('.plot .trace')")
            return listening - started, diagnosed - listening, time.monotonic() - listening


def seconds_to_find(run: Path, filters: dict[str, str]) -> float:
    """Return the seconds until a search lists its first group, on a server that has read no episode yet."""
    with viewing(run) as address, browsing() as page:
        page.goto(f"{address}#tab=compare")
        page.locator("main table").first.wait_for()
        started = time.monotonic()
        page.evaluate("hash => { location.hash = hash }", urlencode({"tab": "episodes"} | filters))
        page.wait_for_function("() => document.querySelector('.groups a')", timeout=300_000)
        return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs, which take 0.7 GB; finished ones are used again")
    folder = parser.parse_args().folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    report_recording(run_arms(folder, QUICKSTART, ARMS, seeds=1))

    long = folder / "long"
    if not (long / "config.yaml").exists():
        write_long_run(folder / "recording-0/run", long)
    size = sum(log.stat().st_size for log in long.glob("episodes/*"))
    print(f"{STEPS:,} steps, {STEPS * GROUPS * GROUP_SIZE:,} episodes, {size / 1e9:.1f} GB. Medians of {REPEATS}:")
    server_s, alarms_s, chart_s = map(median, zip(*(seconds_to_open(long) for _ in range(REPEATS)), strict=True))
    print(f"The server starts in {server_s:.2f} s. Alarms show after {alarms_s:.2f} s, a chart after {chart_s:.2f} s.")
    for name, filters in SEARCHES.items():
        print(f"First results for {name}: {median(seconds_to_find(long, filters) for _ in range(REPEATS)):.2f} s")


if __name__ == "__main__":
    main()
