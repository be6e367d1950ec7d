"""Prints the memory plan's peak beside that of a dry run of the real trainer. It needs no GPU and no weights.

With no KEY=VALUE it goes up the hardware ladder. With those of `verl-lite train`, it takes that job.
The exit code is 1 if a plan is below its dry run, or more than 15% above it.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import transformers

from scripts.dry_run.ladder import LADDER
from scripts.dry_run.trainer import dry_run
from verl_lite.config import planned
from verl_lite.core.errors import UsageError
from verl_lite.offline.check.devices import plan_for_described_hardware
from verl_lite.preflight.memory.hardware import GIB
from verl_lite.preflight.memory.plan import MemoryPlan
from verl_lite.preflight.memory.usage import MemoryUsage
from verl_lite.preflight.run import prepare
from verl_lite.preflight.settings.checks import training_config
from verl_lite.preflight.settings.compose import compose

TOLERANCE = 1.15
GB = 1e9


def describe_traffic(usage: MemoryUsage) -> str:
    """Say what a rank receives in a step of the longest rows, and what it would under the best plan with FSDP alone."""
    job = usage.job
    tokens = job.config.data.train_batch_size * job.config.rollout.n * job.longest
    text = f"a rank receives {usage.traffic.a_step(tokens) / GB:,.0f} GB a step"
    if usage.update.context_parallel == usage.update.expert_parallel == 1:
        return text
    keys = {planned.CONTEXT_PARALLEL: 1, planned.EXPERT_PARALLEL: 1}
    config = replace(planned.with_values(job.config, keys), unset=job.config.unset - keys.keys())
    alone = MemoryPlan.make(replace(job, config=config), usage.hardware)
    verdict = "fits" if alone.fits else f"is refused at {alone.usage.update_peak / GIB:.1f} GiB"
    return f"{text}; FSDP alone {verdict}, and would receive {alone.usage.traffic.a_step(tokens) / GB:,.0f} GB"


def compare(name: str, plan: MemoryPlan, start: float, *, dry_runs: bool) -> bool:
    """Print the job's line, and return whether the plan is within the tolerance. `start` is when planning began."""
    usage = plan.usage
    try:
        plan.require_fit()
        verdict = f"fits {usage.gpu_room / GIB:.1f}"
    except UsageError as refusal:
        verdict = f"refused: {refusal}"
    changed = [f"{key}={value}" for key, value in plan.chosen.items() if value != planned.BEFORE_PLANNING[key]]
    print(f"{name}, planned in {time.monotonic() - start:.1f} s: {verdict}")
    print(f"  chosen: {' '.join(changed)}")
    print(f"  {describe_traffic(usage)}")
    estimate = usage.actor.update_peak
    print(f"  host {usage.host / GIB:.0f} GiB, plan {estimate / GIB:.1f} GiB", end="", flush=True)
    if not dry_runs:
        print()
        return True
    measured, received = dry_run(plan.config, len(usage.layout.actor), usage.job.longest)
    print(f", dry run {measured / GIB:.1f} GiB, ratio {estimate / measured:.3f}")
    print(
        f"  a micro-batch: plan {usage.traffic.a_micro_batch / GB:.1f} GB, dry run {received / GB:.1f} GB", flush=True
    )
    return measured <= estimate <= TOLERANCE * measured


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.dry_run", description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the rungs whose names contain one of these")
    parser.add_argument("--plan-only", action="store_true", help="skip the dry runs, which take minutes")
    options, overrides = parser.parse_known_args()
    transformers.logging.set_verbosity_error()
    results = []
    if overrides:
        start = time.monotonic()
        plan, _ = plan_for_described_hardware(prepare(training_config(compose(overrides))))
        if not plan.usage.hardware.on_gpu:
            parser.error("the dry run is of a GPU's trainer: add hardware=gpu80 or trainer.device_memory_gib=…")
        results.append(compare(plan.config.model.path, plan, start, dry_runs=not options.plan_only))
    else:
        with tempfile.TemporaryDirectory() as folder:
            for rung in LADDER:
                if any(part in rung.name for part in options.only):
                    start = time.monotonic()
                    results.append(compare(rung.name, rung.plan(Path(folder)), start, dry_runs=not options.plan_only))
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()
