"""A graded reward for GSM8K. A small model seldom uses the asked form at first, so a right number alone earns half."""

import re
from decimal import Decimal

from verl_lite import InfraError

_NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?"
# A wrong answer earns nothing in any form. If the form alone paid, the model would learn to skip the steps and guess.
_RIGHT_IN_FORM, _RIGHT_WITHOUT_FORM = 1.0, 0.5


def compute_score(answer_str: str, ground_truth: str) -> dict[str, float]:
    """The answer is the number after the last `####`, or else the last number. `acc` ignores the form."""
    truth = _last(_NUMBER, str(ground_truth))
    if truth is None:
        raise InfraError(f"the answer {ground_truth!r:.100} has no number")
    marked = _last(rf"####[ \t]*\$?({_NUMBER})", answer_str)
    has_form = marked is not None
    is_right = (marked if has_form else _last(_NUMBER, answer_str)) == truth
    score = is_right * (_RIGHT_IN_FORM if has_form else _RIGHT_WITHOUT_FORM)
    return {"score": score, "acc": float(is_right), "form": float(has_form)}


def _last(pattern: str, text: str) -> Decimal | None:
    found = re.findall(pattern, text)
    return Decimal(found[-1].replace(",", "")) if found else None
