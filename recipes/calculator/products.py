"""Products of two three-digit numbers, a tool for them, and demonstrations of which most only guess."""

import random
import re
from typing import Any

_HELD_OUT, _DEMONSTRATIONS, _TRAINING = 128, 64, 2000
_NUMBER = re.compile(r"\d+(?:\.\d+)?")


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


def _pairs() -> list[tuple[int, int]]:
    """No two have one product, so no held-out answer is ever trained on."""
    rng, by_product = random.Random(0), dict[int, tuple[int, int]]()
    while len(by_product) < _HELD_OUT + _DEMONSTRATIONS + _TRAINING:
        a, b = rng.randrange(100, 1000), rng.randrange(100, 1000)
        by_product.setdefault(a * b, (a, b))
    return list(by_product.values())


def _task(a: int, b: int) -> dict[str, str]:
    return {"prompt": f"What is {a} * {b}?", "answer": str(a * b)}


def held_out_tasks() -> list[dict[str, str]]:
    return [_task(*pair) for pair in _pairs()[:_HELD_OUT]]


def training_tasks() -> list[dict[str, str]]:
    return [_task(*pair) for pair in _pairs()[-_TRAINING:]]


def demonstrations() -> list[dict[str, Any]]:
    """Every fourth calls the tool. The others answer with a number that is within a tenth of the product."""
    rng, rows = random.Random(1), []
    for index, (a, b) in enumerate(_pairs()[_HELD_OUT:-_TRAINING]):
        messages: list[dict[str, Any]] = [{"role": "user", "content": _task(a, b)["prompt"]}]
        answer = round(a * b * rng.uniform(0.9, 1.1))
        if index % 4 == 0:
            call, answer = {"function": {"name": "multiply", "arguments": {"a": a, "b": b}}}, a * b
            messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(answer)}]
        rows.append({"messages": [*messages, {"role": "assistant", "content": f"It is {answer}."}]})
    return rows


def compute_score(answer_str: str, ground_truth: str) -> float:
    """1 if the last number of the last reply is the product."""
    numbers = _NUMBER.findall(answer_str)
    return float(bool(numbers) and numbers[-1] == ground_truth)
