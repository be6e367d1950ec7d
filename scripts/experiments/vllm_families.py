"""Trains a tiny random model through Ray and vLLM, after the doctor's check of a sync into engines full of NaN.

python -m scripts.experiments.vllm_families moe|qwen3_5|vision NEW_FOLDER [KEY=VALUE…]

The mixture splits its experts over two ranks, and Qwen3.5 its rows. The reward is the share of digits in a reply.
The last two need torchvision, as in .venv/extras/torchvision/bin/python.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

import verl_lite
from tests.support.models import VLLM_LINEAR_ATTENTION, save_model
from tests.support.seeing import picture, save_seeing_model
from verl_lite.core.images import Image
from verl_lite.doctor.bench import Bench
from verl_lite.doctor.gap import Gap
from verl_lite.doctor.settings import read_overrides
from verl_lite.doctor.trial import Trial
from verl_lite.metrics.console import show_messages

_LARGEST_MEAN_GAP = {"moe": 1e-4, "qwen3_5": 0.1, "vision": 0.1}  # On a CPU, vLLM runs Qwen3.5 in bf16.
_STEPS = {"moe": 50, "qwen3_5": 50, "vision": 2}
_TWO_RANKS = {"actor.n_devices": 2}


def share_of_digits(solution_str: str) -> float:
    return sum(map(str.isdigit, solution_str)) / max(1, len(solution_str))


def write_job(family: str, folder: Path) -> dict[str, Any]:
    """Write the model and any tasks, and return the keys in which the job differs from the doctor's."""
    model = folder / "model"
    keys = {"reward.fn": f"{__file__}:share_of_digits", "data.max_response_length": 32, "actor.optim.lr": 3e-3}
    if family == "moe":
        return keys | _TWO_RANKS | {"model.path": save_model("moe", model), "actor.expert_parallel_size": 2}
    if family == "qwen3_5":
        path = save_model("qwen3_5", model, **VLLM_LINEAR_ATTENTION)
        return keys | _TWO_RANKS | {"model.path": path, "actor.context_parallel_size": 2}
    path = save_seeing_model("qwen3_5", model)
    rows = [{"prompt": "<image> What is this?", "images": [Image.of(picture(seed)).data_url()]} for seed in range(8)]
    (folder / "pictures.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return keys | {"model.path": path, "data.train_files": str(folder / "pictures.jsonl")}


async def gap_after_nan(trial: Trial) -> Gap:
    """Update the trainer once, so that it differs from the model's files, and then sync into engines full of NaN."""
    for _ in range(2):
        await trial.fill_engines_with_nan()
        await trial.publish()
        batch = await trial.sample()
        await trial.begin_update(batch)
        gap = await trial.update(batch)
    return gap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=_STEPS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    folder = options.folder.absolute()
    show_messages()
    keys = write_job(options.family, folder) | {"trainer.total_training_steps": _STEPS[options.family]}

    bench = Bench(read_overrides(["rollout.name=vllm"]), folder)
    bench.deadline_s = 900
    try:
        gap = bench.loop.run(gap_after_nan(bench.trial("colocated", keys)))
        bench.stop_trial()
        arguments = [f"++{key}={json.dumps(value)}" for key, value in bench.job(keys).items()]
        steps = verl_lite.train([*arguments, *options.overrides]).metrics
    finally:
        bench.close()

    rewards = [step["critic/score/mean"] for step in steps]
    gaps = [gap.mean, *(step["train_infer_diff/mean_abs"] for step in steps)]
    print(f"After NaN and a sync, {gap}. The largest mean gap of a step is {max(gaps[1:]):.2g}.")
    print(
        f"The reward is {np.mean(rewards[:2]):.2f} in the first two steps, and {np.mean(rewards[-2:]):.2f} in the last."
    )
    sys.exit(0 if max(gaps) < _LARGEST_MEAN_GAP[options.family] else 1)


if __name__ == "__main__":
    main()
