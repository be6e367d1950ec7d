"""Soft Adaptive Policy Optimization (SAPO): a smooth gate takes the place of PPO's clip."""

import torch
from torch import Tensor

from verl_lite.algo.losses.ppo import probability_ratio
from verl_lite.algo.policy_loss import zero_without_advantage


@zero_without_advantage
def sapo_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, tau_pos: float = 1.0, tau_neg: float = 1.05
) -> Tensor:
    """Return −(4/τ)·sigmoid(τ·(r − 1))·A, where r = π/π_old, and τ depends on the sign of A.

    At r = 1 the gate has the slope 1. A higher τ makes the gradient fade sooner as r moves away.
    """
    tau = torch.where(advantages > 0, tau_pos, torch.full_like(advantages, tau_neg))
    gate = 4 / tau * torch.sigmoid(tau * (probability_ratio(logprobs, old_logprobs) - 1))
    return -gate * advantages
