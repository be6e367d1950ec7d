"""Three ways in which the MiMo-V2.6 report shapes rewards and advantages.

They apply in this order: the length penalty to a group's rewards, redistribution to the group's advantages, and the
segment penalty to the advantages of the whole batch. A pass is an episode whose score reached its source's threshold.
"""

import numpy as np
from numpy.typing import NDArray

from verl_lite.config.schema import LengthPenaltyConfig, OverlongPenaltyConfig, SegmentPenaltyConfig

Numbers = NDArray[np.float64]
Mask = NDArray[np.bool_]
Scales = tuple[float, float]  # the factor on an episode's advantage in its clean turns, and that in its flagged turns


def redistribute(advantages: Numbers, passed: Mask, quality: Numbers, max_scale: float) -> Numbers:
    """Return a group's advantages after Groupwise Advantage Redistribution (GAR, the report's Eq. 3).

    It moves advantage from passes of low quality to those of high quality. All arrays are [episodes]. With a the
    advantages, f the quality factors (see quality.py), and P the passes with a > 0:

        λ = min(Σ_P a / Σ_P f·a, max_scale)
        B = λ·f·a in P, and a elsewhere
        A = B − mean(B)
    """
    is_rescaled = passed & (advantages > 0)
    if (quality[is_rescaled] == 1).all():  # Subtracting the mean again could turn an exact 0 into rounding noise.
        return advantages
    weighted = quality * advantages
    scale = min(advantages[is_rescaled].sum() / weighted[is_rescaled].sum(), max_scale)
    shifted = np.where(is_rescaled, scale * weighted, advantages)
    return np.asarray(shifted - shifted.mean())


def length_penalties(lengths: Numbers, passed: Mask, config: LengthPenaltyConfig) -> Numbers | None:
    """Return what the length penalty (the report's Eq. 4) takes from each reward of a group, as [episodes].

    Only passes are penalised, and the result is None unless the group's pass rate is above config.min_pass_rate.
    `lengths` is [measures, episodes], where a measure is a count such as that of generated tokens or of turns.
    With ℓ* the config's quantile of the passes' lengths:

        e = the largest ℓ/ℓ* − 1 over the measures
        penalty = max_penalty · clip((e − tolerance) / (saturation − tolerance), 0, 1)^exponent
    """
    if not passed.mean() > config.min_pass_rate:
        return None
    reference = np.quantile(lengths[:, passed], config.quantile, axis=1, keepdims=True)
    excess = (lengths / np.maximum(reference, 1) - 1).max(axis=0)
    ramp = np.clip((excess - config.tolerance) / (config.saturation - config.tolerance), 0, 1)
    return np.asarray(passed * config.max_penalty * ramp**config.exponent)


def segment_scales(
    advantages: Numbers, clean: Numbers, flagged: Numbers, config: SegmentPenaltyConfig
) -> tuple[Scales, Scales]:
    """Return the scales of the segment penalty (the report's Eq. 5): for episodes with A > 0, and for those with A < 0.

    A flagged turn, such as one with a malformed tool call, earns nothing in a good episode and costs more in a bad one.
    The clean turns are rescaled so that each sign keeps its total advantage, unless α or β reaches its bound. All
    arrays are [episodes of the batch], and `clean` and `flagged` count tokens. The sums are over the tokens of a sign:

        A > 0:  (α, 0)  with α = min(max_scale, 1 + Σ_flagged A / Σ_clean A)
        A < 0:  (β, κ)  with β = max(min_scale, 1 − (κ − 1) · Σ_flagged |A| / Σ_clean |A|) and κ = negative_factor
    """

    def flagged_over_clean(magnitudes: Numbers) -> float:
        clean_total = magnitudes @ clean
        return float(magnitudes @ flagged / clean_total) if clean_total else 0.0

    kappa = config.negative_factor
    alpha = min(config.max_scale, 1 + flagged_over_clean(advantages.clip(min=0)))
    beta = max(config.min_scale, 1 - (kappa - 1) * flagged_over_clean(-advantages.clip(max=0)))
    return (alpha, 0.0), (beta, kappa)


def overlong_penalty(length: int, limit: int, config: OverlongPenaltyConfig) -> float:
    """Return DAPO's penalty. It rises linearly from 0 to `factor` over the last `buffer_tokens` before the limit."""
    if not config.buffer_tokens:
        return 0.0
    tokens_in_buffer = length - (limit - config.buffer_tokens)
    return config.factor * min(1.0, max(0, tokens_in_buffer) / config.buffer_tokens)
