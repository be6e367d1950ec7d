"""Geometric-Mean Policy Optimization (GMPO): each token's log-ratio is clipped, and a sequence takes their mean."""

import torch
from torch import Tensor

from verl_lite.algo.losses.sequences import sequence_means
from verl_lite.algo.policy_loss import zero_without_advantage


@zero_without_advantage
def geo_mean_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    lengths: list[int],
    clip_ratio_low: float,
    clip_ratio_high: float,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return −mean(A)·exp(mean(d)), with both means over the token's sequence.

    d is log(π/π_old). It is at most `high` where A > 0, and at least −`low` where A < 0.
    """
    log_ratio = logprobs - old_logprobs
    clipped = torch.where(advantages > 0, log_ratio.clamp(max=clip_ratio_high), log_ratio.clamp(min=-clip_ratio_low))
    clipped = torch.where(advantages == 0, 0.0, clipped)
    # This has the sequence's value and the token's own gradient, so that a token's weight acts on that token alone.
    mean_log_ratio = sequence_means(clipped.detach(), lengths) + (clipped - clipped.detach())
    losses = -sequence_means(advantages, lengths) * mean_log_ratio.exp()
    return losses, {"pg_clipfrac": (clipped != log_ratio) & (advantages != 0)}
