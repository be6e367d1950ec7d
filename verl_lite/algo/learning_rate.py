"""The schedule of the learning rate. It moves once a training step, however many optimizer steps that has."""

import math

from verl_lite.config.schema import OptimizerConfig


def learning_rate(optim: OptimizerConfig, updates: int, total_steps: int | None) -> float:
    """Return the rate after `updates` earlier steps. `total_steps` may be None for a schedule that does not read it."""
    warmup_steps = optim.lr_warmup_steps
    if optim.lr_warmup_steps_ratio and not warmup_steps:
        assert total_steps
        warmup_steps = int(optim.lr_warmup_steps_ratio * total_steps)
    if updates < warmup_steps:
        return optim.lr * ((updates + 1) / warmup_steps)
    if optim.lr_scheduler_type == "constant":
        return optim.lr

    assert total_steps
    progress = (updates - warmup_steps) / max(1, total_steps - warmup_steps)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if optim.lr_scheduler_type == "cosine" else 1 - progress
    return optim.lr * (optim.min_lr_ratio + (1 - optim.min_lr_ratio) * remaining)
