"""A graded reward for GSM8K. A small model seldom gets both the number and the form right, so each earns a part."""

import re
from decimal import Decimal

from verl_lite import InfraError

_NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?"
# By whether the answer is right, and whether it follows `####`.
_SCORES = {(True, True): 1.0, (True, False): 0.5, (False, True): 0.1, (False, False): 0.0}


def compute_score(answer_str: str, ground_truth: str) -> dict[str, float]:
    """The answer is the number after the last `####`, or else the last number. `acc` ignores the form."""
    truth = _last(_NUMBER, str(ground_truth))
    if truth is None:
        raise InfraError(f"the answer {ground_truth!r:.100} has no number")
    marked = _last(rf"####[ \t]*\$?({_NUMBER})", answer_str)
    has_form = marked is not None
    is_right = (marked if has_form else _last(_NUMBER, answer_str)) == truth
    return {"score": _SCORES[is_right, has_form], "acc": float(is_right), "form": float(has_form)}


def _last(pattern: str, text: str) -> Decimal | None:
    found = re.findall(pattern, text)
    return Decimal(found[-1].replace(",", "")) if found else None
