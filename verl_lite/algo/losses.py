"""Losses for each token. Every tensor has shape [tokens]."""

import torch
from torch import Tensor

from verl_lite.config.schema import KlEstimator

# Where a loss gives no gradient: the ratio is too low or high, and the advantage positive or negative.
CLIP_KINDS = ("pos_low", "pos_high", "neg_low", "neg_high")
_MAX_LOG_RATIO = 20.0


def masked_importance_loss(
    logprobs: Tensor, sampled: Tensor, advantages: Tensor, positive: list[float], negative: list[float]
) -> tuple[Tensor, Tensor]:
    """MiMo's Eq. 1: −r·M·A·log π with r = stop_grad(π/μ), and M = 1 where r is inside the bounds of A's sign.

    Also returns the masked tokens, as [4, tokens] in the order of CLIP_KINDS.
    """
    ratio = (logprobs.detach() - sampled).exp()
    is_positive = advantages >= 0
    low = ratio < torch.where(is_positive, positive[0], negative[0])
    high = ~low & ~(ratio <= torch.where(is_positive, positive[1], negative[1]))  # NaN counts as high
    masked = low | high
    # Selecting, not multiplying by 0, keeps a masked NaN or infinity out of the loss and its gradient.
    loss = -torch.where(masked, 0.0, ratio * advantages) * torch.where(masked, 0.0, logprobs)
    return loss, _by_kind(is_positive, low, high)


def sampler_weights(logprobs: Tensor, sampled: Tensor, cap: float) -> Tensor:
    """Return stop_grad(min(π/μ, cap)), which turns a mean over tokens sampled from μ into one over tokens from π.

    A token whose recorded log-prob is not finite gets no weight.
    """
    ratio = (logprobs.detach() - sampled).exp()
    return torch.where(sampled.isfinite(), ratio.clamp(max=cap), 0.0)


def ppo_loss(
    logprobs: Tensor, anchor: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip: float | None
) -> tuple[Tensor, Tensor]:
    """−min(r·A, clip(r, 1 − low, 1 + high)·A) with r = π/anchor; where A < 0, r is also capped at `dual_clip`."""
    ratio = (logprobs - anchor).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    is_positive = advantages >= 0
    clipped = torch.where(is_positive, ratio.clamp(max=1 + clip_high), ratio.clamp(1 - clip_low, dual_clip))
    return -advantages * clipped, _by_kind(is_positive, ratio < clipped, ratio > clipped)


def gspo_loss(
    logprobs: Tensor, anchor: Tensor, advantages: Tensor, lengths: list[int], clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """PPO's loss with one ratio for each sequence of `lengths`: the geometric mean of its tokens' π/anchor."""
    shifts = (logprobs.detach() - anchor).split(lengths)
    means = torch.cat([own.mean().expand_as(own) for own in shifts])
    return ppo_loss(logprobs, logprobs.detach() - means, advantages, clip_low, clip_high, None)


def value_loss(values: Tensor, before: Tensor, returns: Tensor, clip: float | None) -> tuple[Tensor, Tensor]:
    """½·max((V − R)², (V' − R)²), where V' is V held within `clip` of `before`. Also returns where V' counts."""
    plain = (values - returns).square()
    held = (values.clamp(before - clip, before + clip) - returns).square() if clip else plain
    return 0.5 * torch.where(held > plain, held, plain), held > plain


def kl_estimate(logprobs: Tensor, reference: Tensor, estimator: KlEstimator) -> Tensor:
    """An estimate of KL(π ‖ reference) from tokens sampled from π."""
    log_ratio = logprobs - reference
    match estimator:
        case "kl":
            return log_ratio
        case "abs":
            return log_ratio.abs()
        case "mse":
            return 0.5 * log_ratio.square()
        case "low_var_kl":  # bounded at 10, as in verl
            log_ratio = log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
            return ((-log_ratio).expm1() + log_ratio).clamp(max=10)


def _by_kind(is_positive: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return torch.stack([is_positive & low, is_positive & high, ~is_positive & low, ~is_positive & high])
