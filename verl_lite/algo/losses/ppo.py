"""PPO's clipped loss, which verl calls `vanilla`."""

import torch
from torch import Tensor

from verl_lite.algo.losses.clip_fractions import clip_fractions
from verl_lite.algo.policy_loss import zero_without_advantage

_MAX_LOG_RATIO = 20.0  # so that the ratio stays finite


@zero_without_advantage
def ppo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_ratio_low: float,
    clip_ratio_high: float,
    clip_ratio_c: float | None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return −min(r·A, clip(r, 1 − low, 1 + high)·A), where r = π/π_old. Where A < 0, r is also capped at c."""
    ratio = probability_ratio(logprobs, old_logprobs)
    is_positive = advantages >= 0
    clipped = torch.where(
        is_positive,
        ratio.clamp(max=1 + clip_ratio_high),
        ratio.clamp(1 - clip_ratio_low, clip_ratio_c),
    )
    return -advantages * clipped, clip_fractions(is_positive, ratio < clipped, ratio > clipped)


def probability_ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    """Return π/π_old."""
    return (logprobs - old_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
