"""Measures a whole synchronous step, its peak memory and the start-up, against TRL's GRPOTrainer."""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import fmean

from scripts.bench import rewards
from scripts.bench.runs import RunResult, run
from verl_lite.cluster.placement import ALLOCATOR
from verl_lite.metrics.timing import PARTS

TRLS_OBJECTIVE = {  # With these, a step has the gradient of TRL's defaults.
    "actor.policy_loss.loss_mode": "vanilla",
    "actor.loss_agg_mode": "token-mean",
    "algorithm.norm_adv_by_std_in_grpo": True,
    "algorithm.filter_groups.enable": False,
    "rollout.max_staleness": 0,
}
WORKLOAD = TRLS_OBJECTIVE | {
    "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data.prompt_key": "question",
    "data.shuffle": False,
    "data.train_batch_size": 4,
    "rollout.n": 8,
    "data.max_response_length": 64,
    "reward.fn": f"{rewards.__file__}:varied",
}
SHARED_KEYS = (
    "model.path",
    "data.train_batch_size",
    "data.max_response_length",
    "rollout.n",
    "actor.use_torch_compile",
)
ON_A_GPU = {
    "hardware": "gpu",
    "model.path": "Qwen/Qwen3-0.6B",
    "data.train_batch_size": 32,
    "data.max_response_length": 512,
}


def mean(result: RunResult, key: str) -> float:
    """Return a metric's mean over all steps but the first, which warms up."""
    return fmean(line.get(key, 0) for line in result.lines[1:])


def describe(name: str, result: RunResult) -> str:
    each_step = ", ".join(f"{seconds:.1f}" for seconds in result.seconds()[1:])
    return (
        f"{name}: {mean(result, 'timing_s/step'):.1f} s a step ({each_step}), "
        f"{mean(result, 'response_length/mean'):.1f} tokens an episode, "
        f"peak {result.peak_bytes / 2**30:.2f} GiB of CPU memory, start-up {result.start_up_s:.1f} s"
    )


def describe_parts(result: RunResult) -> str:
    parts = ", ".join(f"{label} {mean(result, key):.2f} s" for key, label in PARTS.items() if mean(result, key))
    shares = [sum(line.get(key, 0) for key in PARTS) / line["timing_s/step"] for line in result.lines]
    return (
        f"  {parts}\n  These make {min(shares):.2%} to {max(shares):.2%} of a step. "
        f"The update has {mean(result, 'perf/update_flops') / 1e12:.2f} TFLOP, at an MFU of "
        f"{mean(result, 'perf/mfu/actor'):.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k:main", help="GSM8K's training rows, as for data.train_files")
    parser.add_argument("--gpu", action="store_true", help="use one GPU, with a larger model and batch")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--as-installed", action="store_true", help="also run TRL without our allocator settings")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=f"any of {', '.join(SHARED_KEYS)}")
    options = parser.parse_args()
    settings = WORKLOAD | (ON_A_GPU if options.gpu else {})
    settings |= {"data.train_files": options.data, "trainer.total_training_steps": options.steps + 1}
    for override in options.overrides:
        key, _, value = override.partition("=")
        if key not in SHARED_KEYS:
            parser.error(f"{key} is not among the keys that TRL's side follows")
        settings[key] = value

    first_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    variables_of_trl = {"TRL": first_gpu if options.gpu else ALLOCATOR}
    if options.as_installed and not options.gpu:  # Our workers set the allocator only on a CPU.
        variables_of_trl["TRL as installed"] = {}
    with tempfile.TemporaryDirectory() as folder:
        ours = run("verl_lite.train", settings, Path(folder, "ours"), watch_memory=True)
        print(describe("verl_lite", ours), describe_parts(ours), sep="\n", flush=True)
        for name, variables in variables_of_trl.items():
            theirs = run(
                "scripts.bench.trl_train", settings, Path(folder, name), variables=variables, watch_memory=True
            )
            speed = mean(theirs, "timing_s/step") / mean(ours, "timing_s/step")
            print(describe(name, theirs))
            print(
                f"  verl_lite is {speed:.2f}× as fast, in {ours.peak_bytes / theirs.peak_bytes:.2f}× the CPU memory, "
                f"and starts in {ours.start_up_s / theirs.start_up_s:.2f}× the time",
                flush=True,
            )


if __name__ == "__main__":
    main()
