"""The plain policy gradient of REINFORCE, which is the loss of Group Policy Gradient (GPG)."""

from torch import Tensor

from verl_lite.algo.policy_loss import zero_without_advantage


@zero_without_advantage
def gpg_loss(logprobs: Tensor, advantages: Tensor) -> Tensor:
    """Return −A·log π."""
    return -advantages * logprobs
