"""Finding the tune in a reply, and what abc2midi is told and says."""

import itertools
import re

# Chord names, grace notes and fermatas would add voices and time. Dynamics would hide the accents that show bar lines.
FLAGS = ["-NGUI", "-NGRA", "-NFER", "-NFNP"]
MAX_CHARACTERS = 32_768
_MAX_BAR_WARNINGS = 10
_FENCE = re.compile(r"```+(?:[\w+-]* *\n)?")
_KEY = re.compile(r"^ *K:", re.MULTILINE)
_WORD = re.compile(r"[h-t][a-z]|[a-z][h-t]")  # no note has these letters
# Comments and directives. Those to MIDI can fake accents, add drums and drones, and read files.
_DIRECTIVE = re.compile(r"%.*|^I *:.*|\[ *I *:[^\]]*\]?")


class Unplayable(Exception):
    """Why a reply scores 0."""


def tune_in(reply: str) -> str:
    """The last tune after any reasoning, fenced or not. Prose ends it, and unlike in ABC an empty line does not."""
    answer = "\n".join(reply.rpartition("</think>")[2].partition("<think>")[0].splitlines())
    blocks = [block for block in _FENCE.split(answer) if _KEY.search(block) and "|" in block] or [answer]
    lines = [line.strip() for line in blocks[-1].split("\n")]
    numbers = [index for index, line in enumerate(lines) if line.startswith("X:")]
    fields = [index for index, line in enumerate(lines) if re.match(r"[TMLQK]:", line)]
    if not fields:
        raise Unplayable("the reply has no tune in ABC notation")
    lines = lines[numbers[-1] + 1 if numbers else fields[0] :]
    if sum(map(len, lines)) > MAX_CHARACTERS:
        raise Unplayable(f"the tune is above {MAX_CHARACTERS} characters")
    lines = list(itertools.takewhile(lambda line: not _is_prose(line), lines))
    return "\n".join(["X:1", *filter(None, map(_without_directives, lines)), ""])


def _is_prose(line: str) -> bool:
    return "|" not in line and not re.match(r"\[?[A-Za-z]:|%|[\"!]", line) and bool(_WORD.search(line))


def _without_directives(line: str) -> str:
    while (shorter := _DIRECTIVE.sub("", line).strip()) != line:  # removing one can join the halves of another
        line = shorter
    return line


def check_output(output: str, exit_code: int) -> None:
    """abc2midi exits with 0 after most errors."""
    if error := re.search(r"^Error.*", output, re.MULTILINE):
        raise Unplayable(f"abc2midi: {error[0]:.200}")
    if exit_code:
        raise Unplayable(f"abc2midi exited with {exit_code}")
    if (count := len(re.findall(r"^Warning.* Bar \d+ has ", output, re.MULTILINE))) >= _MAX_BAR_WARNINGS:
        raise Unplayable(f"abc2midi warns of {count} bars of the wrong length")
