"""MiMo's changes to rewards and advantages: Eqs. 3, 4 and 5."""

import numpy as np
from numpy.typing import NDArray

from verl_lite.config.schema import LengthPenaltyConfig, SegmentPenaltyConfig

Numbers = NDArray[np.float64]
Mask = NDArray[np.bool_]
Scales = tuple[float, float]  # of the advantage in clean turns, and in penalised ones


def redistribute(advantages: Numbers, passed: Mask, quality: Numbers, max_scale: float) -> Numbers:
    """Eq. 3. Over the passes P with a > 0: B = λ·f·a with λ = min(Σa / Σf·a, max_scale). Then A = B − mean(B)."""
    chosen = passed & (advantages > 0)
    if (quality[chosen] == 1).all():  # exactly as they were, so that a 0 stays one
        return advantages
    weighted = quality * advantages
    scale = min(advantages[chosen].sum() / weighted[chosen].sum(), max_scale)
    shifted = np.where(chosen, scale * weighted, advantages)
    return np.asarray(shifted - shifted.mean())


def length_penalties(lengths: Numbers, passed: Mask, config: LengthPenaltyConfig) -> Numbers | None:
    """Eq. 4, for `lengths` of [measures, episodes]. None if the pass rate is too low for it to apply."""
    if not passed.mean() > config.min_pass_rate:
        return None
    reference = np.quantile(lengths[:, passed], config.quantile, axis=1, keepdims=True)
    excess = (lengths / np.maximum(reference, 1) - 1).max(axis=0)
    ramp = np.clip((excess - config.tolerance) / (config.saturation - config.tolerance), 0, 1)
    return np.asarray(passed * config.max_penalty * ramp**config.exponent)


def segment_scales(
    advantages: Numbers, clean: Numbers, flagged: Numbers, config: SegmentPenaltyConfig
) -> tuple[Scales, Scales]:
    """Eq. 5: (α, 0) for episodes with A > 0, and (β, κ) for those with A < 0. `clean` and `flagged` count tokens."""

    def flagged_over_clean(mass: Numbers) -> float:
        return float(mass @ flagged / (mass @ clean)) if mass @ clean else 0.0

    kappa = config.negative_factor
    alpha = min(config.max_scale, 1 + flagged_over_clean(advantages.clip(min=0)))
    beta = max(config.min_scale, 1 - (kappa - 1) * flagged_over_clean(-advantages.clip(max=0)))
    return (alpha, 0.0), (beta, kappa)
