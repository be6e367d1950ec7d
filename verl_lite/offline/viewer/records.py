"""Reads JSON lines from a file that a run may be writing, or may have left broken."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Json = dict[str, Any]
Redact = Callable[[Any], Any]  # It returns a text or a record without its secrets.
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # A browser's JSON has no NaN.


def whole_lines(data: bytes) -> list[bytes]:
    """Return the lines that are not blank. A last one without its newline is still being written, and is left out."""
    return [line for line in data.split(b"\n")[:-1] if line and not line.isspace()]


def parse_line(line: bytes, convert: Callable[[Json], T]) -> T | None:
    """Return what `convert` makes of a line, or None if it is not JSON or lacks what `convert` needs."""
    try:
        return convert(_DECODER.decode(line.decode("utf-8-sig", errors="replace")))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def parse_lines(data: bytes, convert: Callable[[Json], T]) -> tuple[list[T], int]:
    """Return the lines that `convert` can read, and the number of the others."""
    records = [parse_line(line, convert) for line in whole_lines(data)]
    readable = [record for record in records if record is not None]
    return readable, len(records) - len(readable)
