"""Finds what a reply gives as its final answer. Only one place in a reply is ever graded."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from verl_lite.reward import math_prose as prose

_MOST_MARKS = 50  # counted from the end, so that a reply that repeats itself is read quickly
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]")
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed +([^\s${][^\s$]*)")
_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)(</answer>|\Z)", re.IGNORECASE | re.DOTALL)
_HASHES = re.compile(r"(?<!\S)####(?!#)[ \t]*(\S.*)")
_STATEMENT = re.compile(
    r"(?:\b(?:the|my|our|final|correct|right)\s+(?:answers?|option|choice)(?: to [^.\n]{1,60}?)?"
    r"\s+(?:is|are|(?:must|should|would) be)\b|\banswers? is\b|\banswers?\**\s*[:=]|答案[是为：:])[\s:：*]*",
    re.IGNORECASE,
)
_RETRACTION = re.compile(
    r"(?:^|[.!?,:—\n]) *(?:no,? wait|wait[,!.]? no(?=[,.!:])|hmm+,? no,|I slipped|I meant|I was wrong|scratch that|"
    r"correction:|my mistake|I made an? (?:mistake|error)|that(?:'s| is| was) (?:wrong|incorrect))",
    re.IGNORECASE,
)
_CORRECTION = re.compile(r"\b(?:wait|actually|rather|instead|oops|sorry|no[,:])", re.IGNORECASE)


@dataclass(frozen=True)
class Mark:
    """A place where a reply says that something is its answer."""

    start: int
    end: int
    text: str
    is_prose: bool  # the answer is somewhere in the text, whereas a box holds nothing else


# Returns the answer in a marked text, or None if that has none of the kind that the question asks for.
Read = Callable[[Mark], str | None]


def marked_answers(reply: str, read: Read, count: int = 1) -> list[str] | None:
    """Returns the last marked answer, with those that are offered beside it. None means that nothing is marked.

    `count` is how many values the question has. If it has several, they may be in separate sentences.
    """
    readings = [(mark, read(mark)) for mark in _marks(reply)[-_MOST_MARKS:]]
    found = [(mark, answer) for mark, answer in readings if answer is not None]
    if not found:
        return None
    later, answer = found.pop()
    answers = [answer]
    if not later.is_prose:
        answers += prose.alternatives_after(reply[later.end :])
    for mark, answer in reversed(found):
        between = reply[mark.end : later.start]
        is_incomplete = len(set(answers)) < count and not any(map(prose.is_list, answers))
        if _CORRECTION.search(between) or not (is_incomplete or prose.joins_answers(between)):
            break
        answers.insert(0, answer)
        later = mark
    return answers


def after_retraction(reply: str) -> str:
    """Drops what the reply itself takes back, as with "No wait"."""
    return _RETRACTION.split(reply)[-1]


def boxes(reply: str) -> list[Mark]:
    """Finds the innermost boxes. One that is never closed is a mark without an answer."""
    found: list[Mark] = []
    opening, depth = None, 0
    for token in _BOX_OR_BRACE.finditer(reply):
        if token[0].startswith((r"\boxed", r"\fbox")):
            opening, depth = token, 1
        elif opening and token[0] in ("{", "}"):
            depth += 1 if token[0] == "{" else -1
            if depth == 0:
                content = reply[opening.end() : token.start()].strip()
                if content:  # an empty box repeats the instructions
                    found.append(Mark(opening.start(), token.end(), content, is_prose=False))
                opening = None
    if opening:
        found.append(Mark(opening.start(), len(reply), "", is_prose=False))
    return found + [Mark(*box.span(), box[1], is_prose=False) for box in _BOX_WITHOUT_BRACES.finditer(reply)]


def _marks(reply: str) -> list[Mark]:
    """Lists the marks in order. Of two that overlap, such as a box in answer tags, the inner one counts."""
    explicit = [*boxes(reply), *_tagged(reply), *_after_hashes(reply)]
    kept: list[Mark] = []
    for mark in sorted([*explicit, *_stated(reply, is_only_kind=not explicit)], key=lambda mark: mark.start):
        if kept and mark.start < kept[-1].end:
            if not kept[-1].is_prose:
                continue
            kept.pop()
        kept.append(mark)
    return kept


def _tagged(reply: str) -> Iterator[Mark]:
    for tags in _TAGS.finditer(reply):
        # The closing tag is missing where it was the stop string.
        yield Mark(*tags.span(), tags[1].strip(), is_prose=True)


def _after_hashes(reply: str) -> Iterator[Mark]:
    """GSM8K ends with `#### 18`. A line of words with more below it is a Markdown heading."""
    end_of_reply = len(reply.rstrip())
    for line in _HASHES.finditer(reply):
        has_more_below = line.end() < end_of_reply and not reply.startswith("\n#### ", line.end())
        if not (has_more_below and prose.has_words(line[1])):
            yield Mark(*line.span(), line[1].strip(), is_prose=True)


def _stated(reply: str, *, is_only_kind: bool) -> Iterator[Mark]:
    """Finds "The answer is 18". "Answer: First, add 3" opens a solution, and "about 0.33" only comments on a box."""
    end_of_reply = len(reply.rstrip(" \n.!*"))
    for statement in list(_STATEMENT.finditer(reply))[-_MOST_MARKS:]:
        start = statement.end()
        end = prose.end_of_sentence(reply, start)
        text = reply[start:end].strip()
        if text and (prose.starts_with_answer(text) or (is_only_kind and end >= end_of_reply)):
            yield Mark(start, end, text, is_prose=True)
