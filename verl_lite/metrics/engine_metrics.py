"""How much work the engines were spared, by their prefix caches and by speculative decoding."""

from collections import Counter

_RATES = {
    "rollout/cache_hit_rate": ("cached_tokens", "prompt_tokens"),
    "rollout/draft_acceptance_rate": ("accepted_tokens", "drafted_tokens"),
}


def engine_metrics(counts: Counter[str]) -> dict[str, float]:
    """Return the rates for the counts of all replicas. One of which nothing was counted is left out."""
    return {name: counts[part] / counts[whole] for name, (part, whole) in _RATES.items() if counts[whole]}
