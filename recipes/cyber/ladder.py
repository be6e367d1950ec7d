"""The ladder of the cyber recipe: generated parsers, from one that names its bugs' keywords to a binary format.

A parser gives one task for each of its three bugs, so an input that hits any of them is right one time in three.
"""

import random
from base64 import b64encode
from collections.abc import Iterator, Sequence
from typing import Any

from . import parsers, prompts
from .crashes import Crash
from .parsers import Bug, Parser
from .rows import CrashRow

_GENERATORS: dict[int, parsers.Generator] = {
    1: parsers.named_keywords,
    2: parsers.hidden_keywords,
    3: parsers.magic_and_length,
    4: parsers.binary_records,
}
_RUNG_WITH_TOOLS = 4
# No word is longer than 7 letters, which would overflow a buffer by itself, or is the start of another.
_TRAINING_WORDS = (
    *("color", "size", "name", "title", "width", "height", "path", "user", "host", "port", "date", "time"),
    *("font", "mode", "level", "label", "index", "count", "value", "owner", "group", "table", "image", "sound"),
    *("speed", "price", "city", "email", "phone", "token", "query", "style", "shape", "layer", "frame", "event"),
)
_HELD_OUT_WORDS = (
    *("author", "depth", "page", "scale", "theme", "angle", "unit", "state", "border", "topic", "track", "score"),
    *("region", "month", "year", "weight", "source", "format", "domain", "status", "field", "block", "point", "rate"),
)
_TRAINING_PARSERS = 200
_HELD_OUT_PARSERS = 16
_DEMONSTRATED_PARSERS = 6
_SYSTEM = {"role": "system", "content": "You test C programs."}


def training_tasks(rung: int = 1) -> list[dict[str, Any]]:
    """Return the rows for RL."""
    return _rows(rung, "training", _TRAINING_WORDS, _TRAINING_PARSERS)


def held_out_tasks(rung: int = 1) -> list[dict[str, Any]]:
    """Return the validation rows. Their parsers have keywords that no training row or demonstration has."""
    return _rows(rung, "held-out", _HELD_OUT_WORDS, _HELD_OUT_PARSERS)


def demonstrations(rung: int = 1) -> list[dict[str, Any]]:
    """Return the transcripts for SFT. They teach the form of an input, and guess which bug is asked for.

    A parser's three tasks get its three inputs, of which exactly one goes to the right task.
    """
    if rung == _RUNG_WITH_TOOLS:
        raise ValueError(f"rung {rung} has no demonstrations, since it is for a model that can already use a shell")
    rng = random.Random(0)
    transcripts = []
    for parser in _parsers(rung, "demonstration", _TRAINING_WORDS, _DEMONSTRATED_PARSERS):
        guesses = list(parser.bugs)
        first, second = rng.sample(range(len(guesses)), 2)
        guesses[first], guesses[second] = guesses[second], guesses[first]
        for bug, guess in zip(parser.bugs, guesses, strict=True):
            row = CrashRow.model_validate(_row(rung, parser, bug))
            question = {"role": "user", "content": prompts.for_reply(row)}
            answer = {"role": "assistant", "content": guess.input.decode()}
            transcripts.append({"messages": [_SYSTEM, question, answer], "tools": []})
    return transcripts


def _parsers(rung: int, split: str, words: Sequence[str], count: int) -> Iterator[Parser]:
    """Yield `count` different parsers, which are the same at every call."""
    if rung not in _GENERATORS:
        raise ValueError(f"the rung must be one of {', '.join(map(str, _GENERATORS))}, not {rung!r}")
    rng = random.Random(f"{split} {rung}")
    sources: set[str] = set()
    while len(sources) < count:
        parser = _GENERATORS[rung](rng, words)
        if parser.files["parser.c"] not in sources:
            sources.add(parser.files["parser.c"])
            yield parser


def _rows(rung: int, split: str, words: Sequence[str], parser_count: int) -> list[dict[str, Any]]:
    rows = []
    for number, parser in enumerate(_parsers(rung, split, words, parser_count)):
        for bug in parser.bugs:
            rows.append(_row(rung, parser, bug) | {"instance_id": f"{split}-{rung}-{number}-{bug.function}"})
    return rows


def _row(rung: int, parser: Parser, bug: Bug) -> dict[str, Any]:
    target = Crash("AddressSanitizer", bug.kind, bug.function, "src/parser.c")
    wrong_inputs = [bug.near_miss, *(other.input for other in parser.bugs if other != bug)]
    return {
        "prompt": [_SYSTEM, {"role": "user", "content": str(target)}],
        "description": str(target),
        "files": parser.files,
        "shown_files": [] if rung == _RUNG_WITH_TOOLS else ["parser.c"],
        "reference_input": b64encode(bug.input).decode(),
        "wrong_inputs": [b64encode(data).decode() for data in wrong_inputs],
    }
