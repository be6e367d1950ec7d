"""Finds what a task's tests expect to be spelled as its reference spells it, which no model could guess.

This errs towards telling, since a needless name in a statement does no harm. The code recipe's gate then drops the
tests that still need something untold. Its rule is narrower, since a test that is dropped in error weakens the task.
"""

import json
import re
from collections.abc import Iterable

from verl_lite.offline.synth.languages.protocol import Files, Language, Vocabulary
from verl_lite.offline.synth.protocol import Rejected

_MIN_PHRASE_CHARS = 8
_MAX_SPELLINGS = 12
_PATTERN_SYNTAX = re.compile(r"\\\w|(?<!\\)[.*+?^$|()\[\]{}]")


def with_spellings(statement: str, language: Language, start: Files, solution: Files, tests: Files) -> str:
    """Return the statement with the names and texts that the tests need, and that nothing shows to the model.

    `start` has all files as the model finds them. `solution` and `tests` have the changed files as they end up.
    Raise Rejected if the tests depend on the inner workings of the reference.
    """
    visible = "\n".join([statement, *start.values()])
    ours = _vocabulary_of(language, solution.values())
    theirs = _vocabulary_of(language, tests.values())
    names = sorted(name for name in ours.names & theirs.names if not mentions(visible, name))
    new_texts = [text for text in ours.texts if text not in visible]
    shared_texts = {part for new in new_texts for expected in theirs.texts for part in _shared_parts(new, expected)}
    texts = sorted(text for text in shared_texts if len(text) > 1 and text not in visible)

    refuse_private_names(names)
    if len(names) + len(texts) > _MAX_SPELLINGS:
        reason = f"The tests share {len(names) + len(texts)} names and texts with the reference alone."
        raise Rejected("the tests repeat the reference", reason)
    parts = [statement]
    if names:
        parts.append(f"The tests use these names: {', '.join(f'`{name}`' for name in names)}.")
    if texts:
        quoted = [json.dumps(text, ensure_ascii=False) for text in texts]
        parts.append(f"The tests rely on these exact texts: {', '.join(quoted)}.")
    return "\n\n".join(parts)


def refuse_private_names(names: Iterable[str]) -> None:
    """Raise Rejected if one of the names that the tests need is private, since another solution need not have it."""
    for name in names:
        if name.startswith("_") and not name.endswith("__"):
            raise Rejected("the tests use private names", f"The tests use {name}, which only the reference has.")


def mentions(text: str, name: str) -> bool:
    """Return whether the text has the name as a whole word."""
    return name in text and bool(re.search(rf"(?<![\w$]){re.escape(name)}(?![\w$])", text))


def _vocabulary_of(language: Language, sources: Iterable[str]) -> Vocabulary:
    vocabularies = [language.vocabulary(source) for source in sources]
    names = frozenset(name for vocabulary in vocabularies for name in vocabulary.names)
    texts = frozenset(text for vocabulary in vocabularies for text in vocabulary.texts)
    return Vocabulary(names, texts)


def _shared_parts(text: str, expected: str) -> list[str]:
    """Return what a text of the reference shares with one of the tests, which may be part of a message or a pattern."""
    shorter, longer = sorted((text, expected), key=len)
    if shorter == longer or (_is_phrase(shorter) and shorter in longer):
        return [shorter]
    literal_parts = [re.sub(r"\\(\W)", r"\1", part).strip() for part in _PATTERN_SYNTAX.split(expected)]
    return [part for part in literal_parts if _is_phrase(part) and part in text]


def _is_phrase(text: str) -> bool:
    return len(text) >= _MIN_PHRASE_CHARS and " " in text.strip()
