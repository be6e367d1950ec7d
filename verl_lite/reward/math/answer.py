"""The built-in `math` reward: 1 if the reply's final answer is the ground truth, and otherwise 0."""

import functools
import math
import re
from typing import Any

from verl_lite.core.errors import InfraError
from verl_lite.reward.math import notation, prose
from verl_lite.reward.math.equality import is_same_answer, is_words
from verl_lite.reward.math.final_answer import Mark, after_retraction, marked_answers
from verl_lite.reward.reasoning import after_reasoning

_CHOICE = re.compile(r"\(? ?([A-Ja-d]) ?\)?|\(([e-j])\)")
_LABEL = re.compile(r"\(?([A-J])(?:\)[:.]?|[:.](?= ))\s*(?=[^-+*/^=\s]|-\S)")  # as in "(C) 14" and "C: 14"
_OPENING_CHOICE = re.compile(
    r"(?i:(?:option|choice) )?\(? ?(?:([A-J])(?= ?(?:$|[):.,;/(]|- )| \w)|([a-j])(?= ?(?:$|\))))"
)
_ARTICLE_OR_PRONOUN = re.compile(r"[AI](?:'| (?!(?:because|since|as|is|and|or)\b)[a-z])")
_OTHER_CHOICE = re.compile(
    r"^\)?(?: ?(?:[,;/]|and\b))* ?\(?([A-HJ])\b(?! [a-z])|\b(?:or|maybe|possibly|perhaps) \(?([A-J])\b"
    r"|(?<!not )(?<!not \()\b([A-J])[:)]"
)
_MATCHING_CHOICE = re.compile(r"\b(?:is|to|matches) (?i:option|choice) \(?[A-J]\b")  # 14, which is option C
_EXPLANATION = re.compile(r"[,;:] (?!or\b|maybe\b)(?=\S+ \S)|,? (?:because|since)\b| [-—(]")


def compute_score(solution_str: str, ground_truth: object, answer_str: str | None = None) -> float:
    """Grade what follows the reasoning. Raise InfraError if the ground truth holds no answer."""
    return float(grade(solution_str, ground_truth, answer_str)["score"])


def grade(solution_str: str, ground_truth: object, answer_str: str | None = None) -> dict[str, Any]:
    """Return that `score`, and as `pred` the answer that was found, if there is one."""
    truth = _read_truth(_as_text(ground_truth))
    reply = after_reasoning(solution_str if answer_str is None else answer_str)
    reply = after_retraction(reply)

    # In a multiple-choice question the letter decides, if the reply names one.
    plain_truth = notation.tidied(truth)
    choice = _CHOICE.fullmatch(plain_truth) or _LABEL.match(plain_truth)
    letters = _chosen_letters(reply) if choice else set()
    if choice and letters:
        right_letter = choice[choice.lastindex or 1].upper()
        return {"score": float(letters == {right_letter}), "pred": " ".join(sorted(letters))}

    answers = _answers_in(reply, expected_values=notation.listed_values(plain_truth))
    if not all(answers):
        return {"score": 0.0, "pred": None}
    answer = " , ".join(map(_without_label, answers))
    return {"score": float(is_same_answer(_without_label(truth), answer)), "pred": answer}


def _answers_in(reply: str, expected_values: list[str]) -> list[str]:
    """Return the answers that the reply marks, or else its last words or values. An empty one means no answer."""
    count = len(expected_values)
    if all(map(is_words, expected_values)):
        marked = marked_answers(reply, functools.partial(_words_in, count=count), count)
        return marked or [_last_words(reply, count)]
    marked = marked_answers(reply, _value_in, count)
    return marked or [prose.last_values(reply) or ""]


def _as_text(truth: object) -> str:
    """Return the ground truth as text. A list holds several values, all of which the reply must give."""
    if isinstance(truth, list | tuple):
        return ", ".join(map(_as_text, truth))
    if isinstance(truth, bytes):
        truth = truth.decode(errors="replace")
    if truth is None or isinstance(truth, dict) or (isinstance(truth, float) and math.isnan(truth)):
        raise _unreadable(truth)
    return str(truth).strip()


@functools.lru_cache(maxsize=1024)
def _read_truth(text: str) -> str:
    """Return the answer in a ground truth. That is a bare answer, or a worked solution, which is read as a reply is."""
    solution = after_reasoning(text)
    marked = marked_answers(solution, lambda mark: _value_in(mark) or mark.text)
    if marked:
        truth = " , ".join(marked)
    elif prose.has_words(solution) and ("\n" in solution or solution.count("$") > 1):
        truth = prose.last_values(solution) or ""
    else:
        truth = solution
    if "\N{REPLACEMENT CHARACTER}" in truth or not re.search(r"\w|[<>=]|\\\{", notation.tidied(truth)):
        raise _unreadable(text)
    return truth


def _unreadable(truth: object) -> InfraError:
    return InfraError(f"the ground truth {truth!r:.100} has no answer that reward.fn=math can read")


def _value_in(mark: Mark) -> str | None:
    """Return the value that a mark gives, or None if it gives none."""
    # A choice's letter alone says nothing about a value, as in "It is \boxed{14}, so the answer is C".
    lone_letter = r"\(?[A-J]\)?" if mark.is_prose else r"\([A-J]\)"
    if re.fullmatch(lone_letter, notation.tidied(mark.text)):
        return None
    if not mark.is_prose:
        return mark.text
    text = _without_label(mark.text)
    has_working = prose.end_of_sentence(text, 0) < len(text.rstrip(".!"))
    return prose.last_values(text) if has_working else prose.first_values(text)


def _without_label(answer: str) -> str:
    """Return the 14 of "(C) 14", and any other answer as it is."""
    plain = notation.tidied(answer)
    label = _LABEL.match(plain)
    return plain[label.end() :] if label else answer


def _words_in(mark: Mark, count: int) -> str:
    """Return an answer in words without its explanation, such as the "no" of "no, because 9 is odd"."""
    return _EXPLANATION.split(mark.text)[0] if mark.is_prose and count == 1 else mark.text


def _last_words(reply: str, count: int) -> str:
    """Return the words that the last sentence gives, for a reply that marks no answer."""
    sentence = re.split(r"[.!?]\s+|\n", reply.strip())[-1].rstrip("!")
    clause = _words_in(Mark(0, len(sentence), sentence, is_prose=True), count)
    return clause.rpartition(" is ")[2]  # The capital is Paris.


def _chosen_letters(reply: str) -> set[str]:
    """Return every choice that the final answer names. A reply that marks no answer must name only one in all."""
    marked = marked_answers(reply, lambda mark: " or ".join(_letters_in(mark.text)) or None)
    if marked:
        return set(re.findall("[A-J]", " ".join(marked)))
    plain = notation.tidied(reply)
    last_sentence = plain.rpartition(". ")[2]
    if _MATCHING_CHOICE.search(last_sentence):
        return _named_letters(last_sentence)
    return set() if marked_answers(reply, _value_in) else _named_letters(plain)


def _named_letters(plain: str) -> set[str]:
    """Return the choices that a tidied text names and does not deny. The words "A" and "I" are no choices."""
    named = re.finditer(r"(?<!not )(?<!not \()\b[A-J]\b", plain)
    return {letter[0] for letter in named if not _ARTICLE_OR_PRONOUN.match(plain, letter.start())}


def _letters_in(answer: str) -> list[str]:
    """Return the choice that an answer opens with, and any others that it offers too."""
    plain = notation.tidied(answer)
    first = _OPENING_CHOICE.match(plain)
    if not first or _ARTICLE_OR_PRONOUN.match(plain):
        return []
    others = ["".join(groups) for groups in _OTHER_CHOICE.findall(plain[first.end() :])]
    return [(first[1] or first[2]).upper(), *others]
