"""Group Sequence Policy Optimization (GSPO): PPO's loss with one ratio for a whole sequence."""

from torch import Tensor

from verl_lite.algo.losses.ppo import ppo_loss
from verl_lite.algo.losses.sequences import sequence_means
from verl_lite.algo.policy_loss import zero_without_advantage


@zero_without_advantage
def gspo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    lengths: list[int],
    clip_ratio_low: float,
    clip_ratio_high: float,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return PPO's loss, where each token's ratio is the geometric mean of π/π_old over its sequence."""
    mean_log_ratio = sequence_means(logprobs.detach() - old_logprobs, lengths)
    # Against this, a token's ratio has the sequence's value and the token's own gradient.
    shifted_logprobs = logprobs.detach() - mean_log_ratio
    return ppo_loss(logprobs, shifted_logprobs, advantages, clip_ratio_low, clip_ratio_high, None)
