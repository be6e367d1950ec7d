"""Importance weights and rejection, for tokens that were sampled from μ and stand for a policy π.

Every tensor has the shape [tokens], and `lengths` has the tokens of each sequence. Nothing here has a gradient.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from verl_lite.algo.losses.sequences import over_sequences
from verl_lite.algo.rejection_rules import rejection_rules
from verl_lite.config.schema import Config

_MAX_LOG_RATIO = 20.0  # so that the ratio stays finite
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "seq_sum": torch.sum,
    "seq_mean": torch.mean,
    "seq_max": torch.max,
}


def sampler_weights(logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """Return min(π/μ, cap), which turns a mean over tokens sampled from μ into one over tokens from π.

    A token whose recorded log-prob is not finite gets no weight.
    """
    ratio = (logprobs.detach() - sampler_logprobs).exp()
    return torch.where(sampler_logprobs.isfinite(), ratio.clamp(max=cap), 0.0)


class SamplerCorrection:
    """What algorithm.sampler_correction does to the policy loss."""

    def __init__(self, config: Config) -> None:
        self._config = config.algorithm.sampler_correction
        self._rules = rejection_rules(self._config)
        loss = config.actor.policy_loss
        self.cap = self._config.cap or min(loss.positive_bounds[1], loss.negative_bounds[1])

    def weights(self, logprobs: Tensor, sampler_logprobs: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
        """Return each token's weight, and whether the cap or the bounds have changed it."""
        log_ratio = _log_ratio(logprobs, sampler_logprobs)
        if self._config.level == "sequence":
            log_ratio = over_sequences(torch.sum, log_ratio, lengths)
        ratio = log_ratio.exp()
        if self._config.bounds:
            low, high = self._config.bounds
            is_limited = (ratio < low) | (ratio > high)
            weights = ratio.masked_fill(is_limited, 0.0)
        else:
            is_limited = ratio >= self.cap
            weights = ratio.clamp(max=self.cap)
        is_recorded = sampler_logprobs.isfinite()
        return torch.where(is_recorded, weights, 0.0), is_limited & is_recorded

    def rejected(self, logprobs: Tensor, sampler_logprobs: Tensor, lengths: list[int]) -> Tensor | None:
        """Return whether any rule rejects each token, or None if there are no rules."""
        if not self._rules:
            return None
        log_ratio = _log_ratio(logprobs, sampler_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        divergences = {"k1": -log_ratio, "k2": log_ratio.square() / 2, "k3": log_ratio.expm1() - log_ratio}
        is_rejected = torch.zeros_like(log_ratio, dtype=torch.bool)
        for rule in self._rules:
            values = divergences[rule.divergence]
            if rule.scope != "token":
                values = over_sequences(_REDUCTIONS[rule.scope], values, lengths)
            is_rejected |= (values < rule.lowest) | (values > rule.highest)
        return is_rejected


def _log_ratio(logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """Return log(π/μ). It is 0 where the recorded log-prob is not finite, so that this spoils no other token."""
    return torch.where(sampler_logprobs.isfinite(), logprobs.detach() - sampler_logprobs, 0.0)
