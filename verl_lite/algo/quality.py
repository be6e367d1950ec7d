"""The quality factors f of a group's passes, for Eq. 3."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from verl_lite.config.schema import GarConfig


@dataclass(frozen=True)
class Review:
    """`marks` are 1 to 5 for approach, precision, minimality, side effects and consistency."""

    marks: tuple[int, int, int, int, int]
    is_unsound: bool = False  # an unrequested rewrite, or a workaround for the tests
    has_problem: bool = False

    @property
    def tier(self) -> int:
        approach, _, minimality, side_effects, _ = self.marks
        if self.is_unsound or approach == 1 or max(minimality, side_effects) <= 2:
            return 3
        return 1 if min(self.marks) >= 4 and not self.has_problem else 2


def factors_from_reviews(reviews: Sequence[Review], config: GarConfig) -> list[float]:
    # Rounded, so that equal sums tie.
    scores = [round(sum(w * mark for w, mark in zip(config.weights, r.marks, strict=True)), 9) for r in reviews]
    first, second = ({s for s, review in zip(scores, reviews, strict=True) if review.tier == tier} for tier in (1, 2))
    tiers = {
        1: {score: 1.0 if score == max(first) else config.first_tier for score in first},
        2: _by_rank(second, config),
        3: dict.fromkeys(scores, config.third_tier),
    }
    return [tiers[review.tier][score] for review, score in zip(reviews, scores, strict=True)]


def factors_from_values(values: Sequence[Any], config: GarConfig) -> list[float]:
    """The highest gets 1, and the rest are ranked as a second tier."""
    factors = _by_rank({value for value in values if value != max(values)}, config)
    return [factors.get(value, 1.0) for value in values]


def _by_rank(values: set[Any], config: GarConfig) -> dict[Any, float]:
    best, worst = config.second_tier
    ranked = sorted(values, reverse=True)
    return {value: best + (worst - best) * rank / max(1, len(ranked) - 1) for rank, value in enumerate(ranked)}
