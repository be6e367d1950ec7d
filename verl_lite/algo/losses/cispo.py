"""Clipped IS-weight Policy Optimization (CISPO): the ratio is clipped as a weight, so no token loses its gradient."""

from torch import Tensor

from verl_lite.algo.losses.ppo import probability_ratio
from verl_lite.algo.policy_loss import zero_without_advantage


@zero_without_advantage
def cispo_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_ratio_low: float, clip_ratio_high: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return −stop_grad(clip(r, 1 − low, 1 + high))·A·log π, where r = π/π_old."""
    ratio = probability_ratio(logprobs.detach(), old_logprobs)
    weight = ratio.clamp(1 - clip_ratio_low, 1 + clip_ratio_high)
    return -weight * advantages * logprobs, {"pg_clipfrac": weight != ratio}
