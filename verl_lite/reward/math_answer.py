"""The built-in `math` reward: 1 if the final answer equals the ground truth, as math-verify judges it."""

import functools
import re
from decimal import Decimal
from typing import Any

from math_verify import parse, verify

_MARKED = re.compile(r"^(?:.*\s)?####(?!#)[ \t]*(\S.*)$", re.MULTILINE)
_PLAIN_NUMBER = re.compile(r"\$?\s*(-?\d{1,3}(?:,\d{3})+(?:\.\d+)?|-?\d+(?:\.\d+)?)\.?")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}")


def compute_score(solution_str: str, ground_truth: object) -> float:
    """A response that math-verify cannot read or compare in time is wrong; such a ground truth is an error."""
    # repr() may write a float as 1e-07, which LaTeX reads as a product with e.
    truth = format(Decimal(repr(ground_truth)), "f") if isinstance(ground_truth, float) else str(ground_truth)
    return float(verify(_parse_truth(truth.strip()), _parse_response(solution_str)))


@functools.lru_cache(maxsize=1024)
def _parse_truth(truth: str) -> Any:
    if marked := _MARKED.findall(truth):
        truth = marked[-1].strip()
    is_worked_solution = "\n" in truth or "\\boxed" in truth
    parsed = parse(truth) if is_worked_solution else _parse_bare(truth)
    if not truth or not parsed:
        raise ValueError(f"the ground truth {truth!r:.100} has no answer that math-verify can read")
    return parsed


def _parse_response(response: str) -> Any:
    """Reads the last `#### 18` line, unless it is a Markdown heading or a boxed answer follows it."""
    marks = list(_MARKED.finditer(response))
    if not marks or "\\boxed" in response[marks[-1].start(1) :]:
        return parse(response)
    answer, rest = marks[-1][1].strip(), response[marks[-1].end() :]
    if not _WORD.search(answer):
        return _parse_bare(answer)
    return parse(response) if rest.strip() else parse(answer)


def _parse_bare(answer: str) -> Any:
    """An answer with no prose around it: a number, or LaTeX with or without dollar signs."""
    if number := _PLAIN_NUMBER.fullmatch(answer):
        answer = number[1].replace(",", "")
    return parse(answer if answer.count("$") >= 2 else f"\\boxed{{{answer}}}")
