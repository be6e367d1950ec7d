"""Reads algorithm.sampler_correction.reject. sampler_correction.py applies the rules."""

import math
from dataclasses import dataclass

from verl_lite.config.parse import parse
from verl_lite.config.schema import Positive, SamplerCorrectionConfig
from verl_lite.core.errors import UsageError

KEY = "algorithm.sampler_correction.reject"
_SCOPES = ("token", "seq_sum", "seq_mean", "seq_max")
RULE_NAMES = [
    f"{scope}_{name}" for scope in _SCOPES for name in ("k1", "k2", "k3") if (scope, name) != ("seq_max", "k1")
]


@dataclass(frozen=True)
class RejectionRule:
    """A token is kept while a divergence, of that token or of its whole sequence, lies between two limits."""

    scope: str  # token, seq_sum, seq_mean or seq_max
    divergence: str  # With d = log(π/μ), k1 is −d, k2 is d²/2, and k3 is exp(d) − 1 − d.
    lowest: float
    highest: float


def rejection_rules(config: SamplerCorrectionConfig) -> list[RejectionRule]:
    """Return the rules. Those of k1 are given as bounds of the ratio μ/π, and a lone bound b stands for [1/b, b]."""
    rules = []
    for name, value in config.reject.items():
        key = f"{KEY}.{name}"
        if name not in RULE_NAMES:
            raise UsageError(f"{key} is no rule. They are {', '.join(RULE_NAMES)}")
        limits = parse(list[Positive], value, key)
        scope, _, divergence = name.rpartition("_")
        if divergence != "k1":
            if len(limits) != 1:
                raise UsageError(f"{key} must be one number, the largest divergence that is kept, not {value!r}")
            rules.append(RejectionRule(scope, divergence, -math.inf, limits[0]))
            continue
        if len(limits) == 1:
            limits = [1 / limits[0], limits[0]]
        if len(limits) != 2 or not limits[0] < 1 < limits[1]:
            raise UsageError(f"{key} must be [low, high] around 1, or a number above 1, not {value!r}")
        rules.append(RejectionRule(scope, divergence, math.log(limits[0]), math.log(limits[1])))
    return rules
