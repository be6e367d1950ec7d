"""GSM8K's own answer form: the reward is 1 if the number after the last `####` is right."""

import re
from decimal import Decimal

_NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?"


def compute_score(solution_str: str, ground_truth: str) -> dict[str, float]:
    """`last_number` ignores the form. It is only logged, and shows how much of a gain is the form alone."""
    truth = _last(_NUMBER, str(ground_truth))
    if truth is None:
        raise ValueError(f"the answer {ground_truth!r:.100} has no number")
    return {
        "score": float(_last(rf"####[ \t]*\$?({_NUMBER})", solution_str) == truth),
        "last_number": float(_last(_NUMBER, solution_str) == truth),
    }


def _last(pattern: str, text: str) -> Decimal | None:
    found = re.findall(pattern, text)
    return Decimal(found[-1].replace(",", "")) if found else None
