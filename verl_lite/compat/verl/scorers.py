"""The built-in `verl` reward, which scores by the rule that verl has for the row's data_source."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from verl_lite.core.errors import InfraError, UsageError
from verl_lite.reward.math import answer as math_answer
from verl_lite.reward.reasoning import after_reasoning

_TAIL_CHARS = 300  # verl looks for a marked answer only this far from the end.
_DAPO_BOX_CHARS = 100
_GSM8K_ANSWER = re.compile(r"#### (-?[\d.,]+)", re.ASCII)
_DAPO_ANSWER = re.compile(r"answer\s*:\s*(.+)", re.IGNORECASE)
_BOX = re.compile(r"\\boxed(?:\{| ([^$]*))")
_IGNORED = re.compile(r"\s|\\%")  # verl drops both before it compares
_BRACE = re.compile(r"[{}]")
_GEOMETRY_FORMAT_SHARE = 0.1
# It takes the whole reply, the part after its reasoning, and the ground truth.
Scorer = Callable[[str, str, str], dict[str, Any]]


def grade(data_source: str, solution_str: str, ground_truth: object, answer_str: str | None = None) -> dict[str, Any]:
    """Return the `score`, and the answer that was found as `pred`. Unlike in verl, it must follow the reasoning."""
    require_scorers([data_source])
    scorer = _scorer_of(data_source)
    assert scorer
    return scorer(solution_str, after_reasoning(solution_str if answer_str is None else answer_str), str(ground_truth))


def require_scorers(data_sources: Iterable[str]) -> None:
    """Raise UsageError if there is no rule for one of the data sources."""
    unknown = sorted(name for name in set(data_sources) if not _scorer_of(name))
    if unknown:
        raise UsageError(
            f"reward.fn=verl has no scorer for the data_source {', '.join(map(repr, unknown[:5]))}, only for "
            f"{', '.join(_SCORERS)} and aime…. Set custom_reward_function.path=FILE.py, "
            "or reward.fn=math for any maths answer"
        )


def _scorer_of(data_source: str) -> Scorer | None:
    return _dapo if data_source.startswith("aime") else _SCORERS.get(data_source)


def _gsm8k(reply: str, answer: str, truth: str) -> dict[str, Any]:
    """Give 1 if the last `#### NUMBER` is the truth.

    They are compared as text, so that a run's scores can be laid over verl's, where `#### 18.` is not 18.
    """
    numbers: list[str] = _GSM8K_ANSWER.findall(answer[-_TAIL_CHARS:])
    found = numbers[-1].replace(",", "") if numbers else None
    return {"score": float(found == truth), "pred": found}


def _math(reply: str, answer: str, truth: str) -> dict[str, Any]:
    """Give 1 if the last box holds the truth."""
    found = _last_box(answer)
    return {"score": float(_is_right(found, truth)), "pred": found}


def _dapo(reply: str, answer: str, truth: str) -> dict[str, Any]:
    """Give 1 if the last `Answer:` line has the truth, or without such a line the last box, and otherwise −1."""
    lines: list[str] = _DAPO_ANSWER.findall(answer[-_TAIL_CHARS:])
    if lines:
        found = (_last_box(lines[-1]) or lines[-1]).replace("$", "").strip()
    else:
        found = _last_box(answer[-_DAPO_BOX_CHARS:]) or ""
    is_right = _is_right(found, truth)
    return {"score": 1.0 if is_right else -1.0, "acc": float(is_right), "pred": found or None}


def _geometry(reply: str, answer: str, truth: str) -> dict[str, Any]:
    """Give 0.9 if the last box holds the truth, and 0.1 if the reply opens with reasoning and then has a box."""
    result = _math(reply, answer, truth)
    has_format = reply.startswith("<think>") and "</think>" in reply and result["pred"] is not None
    return result | {"score": (1 - _GEOMETRY_FORMAT_SHARE) * result["score"] + _GEOMETRY_FORMAT_SHARE * has_format}


def _is_right(found: str | None, truth: str) -> bool:
    """Return whether an answer is the truth, as the same text or as the same value."""
    if not found:
        return False
    if _IGNORED.sub("", found) == _IGNORED.sub("", truth):
        return True
    try:
        return bool(math_answer.compute_score(f"\\boxed{{{found}}}", truth))
    except InfraError:  # the truth is not maths, so only the same text is right
        return False


def _last_box(response: str) -> str | None:
    """Return what the last box holds, or None if there is none or it is never closed."""
    boxes = list(_BOX.finditer(response))
    if not boxes:
        return None
    box = boxes[-1]
    content_without_braces = box[1]
    if content_without_braces is not None:
        return content_without_braces
    depth = 1
    for brace in _BRACE.finditer(response, box.end()):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return response[box.end() : brace.start()]
    return None


_SCORERS: dict[str, Scorer] = {
    "openai/gsm8k": _gsm8k,
    "lighteval/MATH": _math,
    "DigitalLearningGmbH/MATH-lighteval": _math,
    "HuggingFaceH4/MATH-500": _math,
    "math_dapo": _dapo,
    "math_dapo_reasoning": _dapo,
    "math": _dapo,
    "hiyouga/geometry3k": _geometry,
}
