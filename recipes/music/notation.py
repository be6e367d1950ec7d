"""Finds the tune in a reply, and holds the flags that abc2midi is given and the reading of what it prints.

In ABC notation a tune starts with header lines, such as X: (its number), M: (meter), Q: (tempo) and K: (key). Its notes
are the letters A to G and a to g, and | is a bar line.
"""

import re

# Chord names, grace notes and fermatas would add voices and time. Dynamics would hide the accents that show bar lines.
FLAGS = ["-NGUI", "-NGRA", "-NFER", "-NFNP"]
MAX_CHARACTERS = 32_768
_MAX_BAR_WARNINGS = 10
_FENCE = re.compile(r"```+(?:[\w+-]* *\n)?")
_KEY = re.compile(r"^ *K:", re.MULTILINE)
_WORD = re.compile(r"[h-t][a-z]|[a-z][h-t]|[\u4e00-\u9fff]")  # No note has these letters, or Chinese characters.
_REPEAT_SIGN = re.compile(r":*\|[|\]]*(?::+| *\[?\d[\d,-]*)?|::")  # This matches a plain bar line too.
_ORDER_OF_PARTS = re.compile(r"^P:.*\n|\[P:.\]", re.MULTILINE)
# This matches comments and directives. MIDI directives can fake accents, add drums and drones, and read files.
_DIRECTIVE = re.compile(r"%.*|^I *:.*|\[ *I *:[^\]]*\]?")


class Unplayable(Exception):
    """The reply has no tune that can be played, so it scores 0. The message says why."""


def tune_in(reply: str) -> str:
    """Return the last tune after any reasoning, fenced or not, without its directives.

    A line of prose ends the tune. Unlike in ABC, an empty line does not.
    """
    lines = [line.strip() for line in _last_block(reply).split("\n")]
    number_lines = [index for index, line in enumerate(lines) if line.startswith("X:")]
    header_lines = [index for index, line in enumerate(lines) if re.match(r"[TMLQK]:", line)]
    if not header_lines:
        raise Unplayable("the reply has no tune in ABC notation")
    start = number_lines[-1] + 1 if number_lines else header_lines[0]
    lines = lines[start:]
    if sum(map(len, lines)) > MAX_CHARACTERS:
        raise Unplayable(f"the tune is above {MAX_CHARACTERS} characters")
    tune = "X:1\n"
    for line in lines:
        if _is_prose(line):
            break
        music = _without_directives(line)
        if music:
            tune += f"{music}\n"
    return tune


def _last_block(reply: str) -> str:
    """Return the answer's last stretch between fences that has a key and a bar line, or else the whole answer."""
    answer = reply.rpartition("</think>")[2]
    if "<think>" in answer:  # A reply that was cut off in its reasoning has no answer.
        return ""
    answer = "\n".join(answer.splitlines())
    blocks = [block for block in _FENCE.split(answer) if _KEY.search(block) and "|" in block]
    return blocks[-1] if blocks else answer


def _is_prose(line: str) -> bool:
    """Return whether a line has a word, and neither has a bar line nor starts as a header, comment or ornament does."""
    looks_like_abc = "|" in line or re.match(r"\[?[A-Za-z]:|%|[\"!]", line)
    return not looks_like_abc and bool(_WORD.search(line))


def _without_directives(line: str) -> str:
    """Remove directives until none is left, since removing one can join the halves of another."""
    while True:
        shorter = _DIRECTIVE.sub("", line).strip()
        if shorter == line:
            return line
        line = shorter


def without_repeats(tune: str) -> str:
    """Return the tune with plain bar lines and no order of parts, so that each written bar is played once."""
    return _REPEAT_SIGN.sub("|", _ORDER_OF_PARTS.sub("", tune))


def check_output(output: str, exit_code: int) -> None:
    """Raise Unplayable if abc2midi complained. Its exit code is not enough, since it is 0 after most errors."""
    error = re.search(r"^Error.*", output, re.MULTILINE)
    if error:
        raise Unplayable(f"abc2midi: {error[0]:.200}")
    if exit_code:
        raise Unplayable(f"abc2midi exited with {exit_code}")
    bar_warnings = re.findall(r"^Warning.* Bar \d+ has ", output, re.MULTILINE)
    if len(bar_warnings) >= _MAX_BAR_WARNINGS:
        raise Unplayable(f"abc2midi warns of {len(bar_warnings)} bars of the wrong length")
