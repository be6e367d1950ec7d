"""Sums of two numbers from 2 to 49, and their reward."""

import itertools
import random
import re

_HELD_OUT = 256
_NUMBER = re.compile(r"\d+(?:\.\d+)?")


def _pairs() -> list[tuple[int, int]]:
    """Each pair once whatever its order, so that b + a is not trained on when a + b is held out."""
    pairs = list(itertools.combinations_with_replacement(range(2, 50), 2))
    random.Random(0).shuffle(pairs)
    return pairs


def _task(a: int, b: int) -> dict[str, str]:
    return {"prompt": f"What is {a} + {b}?", "answer": str(a + b)}


def held_out_tasks() -> list[dict[str, str]]:
    return [_task(a, b) if i % 2 else _task(b, a) for i, (a, b) in enumerate(_pairs()[:_HELD_OUT])]


def training_tasks() -> list[dict[str, str]]:
    return [_task(*order) for a, b in _pairs()[_HELD_OUT:] for order in sorted({(a, b), (b, a)})]


def compute_score(answer_str: str, ground_truth: str) -> float:
    """1 if the last number of the response is the sum."""
    numbers = _NUMBER.findall(answer_str)
    return float(bool(numbers) and float(numbers[-1]) == float(ground_truth))
