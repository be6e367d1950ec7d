"""Runs TRL's GRPOTrainer on the workload that verl_lite's overrides describe, and writes the same metrics.jsonl."""

import importlib.util
import sys
import time
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer


def device_arguments(*, on_gpu: bool) -> dict[str, Any]:
    """Return TRL's settings for the device, in the precision that verl_lite has there."""
    if on_gpu:  # Its defaults are bf16 with fp32 masters, and recomputation, without which it runs out of memory.
        has_vllm = importlib.util.find_spec("vllm") is not None
        return {"use_vllm": has_vllm, "vllm_mode": "colocate"}
    return {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}


def main(overrides: list[str]) -> None:
    started_at = time.monotonic()
    from scripts.bench.trl_workload import TrlWorkload  # The time for our own code is not counted as TRL's start-up.

    workload = TrlWorkload(overrides)
    workload.set_up_s = time.monotonic() - started_at
    config = workload.config
    on_gpu = config.trainer.n_gpus_per_node != 0
    episodes = config.data.train_batch_size * config.rollout.n
    micro_batches = config.data.train_batch_size if on_gpu else 1  # On a GPU, each is one group.
    arguments = GRPOConfig(
        output_dir=config.trainer.run_dir,
        max_steps=config.trainer.total_training_steps,
        per_device_train_batch_size=episodes // micro_batches,
        gradient_accumulation_steps=micro_batches,
        num_generations=config.rollout.n,
        max_completion_length=config.data.max_response_length,
        learning_rate=config.actor.optim.lr,
        lr_scheduler_type="constant",
        shuffle_dataset=config.data.shuffle,
        seed=config.trainer.seed,
        torch_compile=config.actor.use_torch_compile,
        save_strategy="no",
        report_to="none",
        model_init_kwargs={"dtype": torch.float32},
        **device_arguments(on_gpu=on_gpu),
    )
    rows = [{"prompt": list(task.prompt), "task": index} for index, task in enumerate(workload.tasks.train)]
    GRPOTrainer(config.model.path, workload.reward, arguments, Dataset.from_list(rows), callbacks=[workload]).train()


if __name__ == "__main__":
    main(sys.argv[1:])
