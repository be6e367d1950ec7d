"""Reads the constraints that a prompt states in English or Chinese, and writes the prompt of a row that has none.

The model sees only the prompt, so the reward must not ask for anything else. MiMo's release gives the key and the
number of bars nowhere but there. What a prompt leaves ambiguous is not checked, and a row whose fields contradict its
prompt is refused.
"""

import re
import unicodedata
from typing import Any, NamedTuple

from .keys import MODES, Key
from .numerals import in_digits
from .rows import ANY_LENGTH, LENGTH_WORDS, MAX_BARS, Meter, TuneRow

_COUNTING_REPEATS = "counting repeats"
_ABOUT_SHARE = 0.1  # "About 40 bars" allows 36 to 44.
_NOT_IN_A_RANGE = r"(?<![\d./~–-])(?<!\d to )(?<!\d or )(?<!\d[到至或])"
_NEGATION = re.compile(
    r"(\b(not|never|avoid|instead of|rather than)( in| use| using| at)?|不要|不用|避免|而非)[使用写 ]*$", re.I
)

_TEMPO = re.compile(
    rf"{_NOT_IN_A_RANGE}(\d+(?:\.\d+)?)[ -]?(?:bpm|beats (?:per|a) minute)"
    r"|(?:bpm ?[:=]|♩ ?=|每分钟) ?(\d+)(?![\d~–到至-])",
    re.IGNORECASE,
)
_METER = re.compile(r"(?<![\d/])(?<!L:)([2-9]|1\d)/(2|4|8|16)(?![\d/]| ?=| notes?| of\b|音符)")
_VOICES = re.compile(
    rf"{_NOT_IN_A_RANGE}(\d+|\bsingle)[ -]?(?:independent |distinct )?(?:voices?\b|个?(?:独立)?的?声部)", re.IGNORECASE
)
# These speak of one voice among several, as in "one voice leads" and "第二声部".
_ONE_OF_THE_VOICES = re.compile(
    r"第\d+个?声部|[每同另某任中]1个?声部|(?<!\d)1个声部(?=[^\W的])|\b1 voice (?!(?:only|in|at)\b)(?=[a-z])",
    re.IGNORECASE,
)
_SIGNS = {"#": "#", "♯": "#", "sharp": "#", "升": "#", "b": "b", "♭": "b", "flat": "b", "降": "b"}
_CHINESE_MODES = {"大调": "major", "小调": "minor"}
_KEY = re.compile(
    r"(?P<before>[升降])? ?(?<![A-Za-z])(?P<letter>[A-G]|[a-g](?=[大小]调))(?:[ -]?(?P<after>[#♯b♭]|(?i:sharp|flat)))?"
    rf"[ -]?(?P<mode>(?i:{'|'.join(MODES)})\b|[大小]调)(?! ?(?:chord|triad|third|seventh|和弦))"
)

_ABOUT = r"about|around|approximately|approx\.|roughly|circa|~|大约|大概|约|左右|or so"
_AT_LEAST = r"at least|no fewer than|no less than|more than|over|minimum of|至少|不少于|最少|or more|以上"
_AT_MOST = r"at most|no more than|not more than|up to|under|fewer than|less than|maximum of|不超过|最多|or fewer|以内"
_BOUND_BEFORE = re.compile(rf"(?:{_AT_LEAST}|{_AT_MOST}|(?:faster|slower) than) ?[有用]?$", re.IGNORECASE)
_BOUND_AFTER = re.compile(rf" ?(?:{_AT_LEAST}|{_AT_MOST}|or faster|or slower)(?! ?[a-z\d])", re.IGNORECASE)
_BARS = re.compile(
    rf"(?:(?P<before>{_ABOUT}|{_AT_MOST}|{_AT_LEAST}|between) ?)?(?<![\d/.])(?P<first>\d+)"
    r"(?: ?(?:[-–~到至或]|to|or|(?<=\d )and) ?(?P<second>\d+))?[ -]?(?:bars?\b|measures?\b|个?小节)"
    rf"(?: ?(?P<after>{_ABOUT}|{_AT_MOST}|{_AT_LEAST})(?! ?[a-z\d]))?",
    re.IGNORECASE,
)
_PART = (
    r"(?:phrase|section|part|strain|intro|introduction|outro|coda|bridge|verse|chorus|ending|pickup|theme|motif|riff"
    r"|loop|pattern|progression|cycle|ostinato|solo(?! [a-z])|break|blues|rest)s?\b"
    r"|乐句|乐段|段|前奏(?!曲)|引子|尾声|间奏|主题|动机|循环|布鲁斯|蓝调"
)
# These stand just before or just after a count that is of a part of the piece, and not of all of it.
_WHICH_BARS = r"\b(?:each|every|first|last|final|opening|next|after)|[每前后第头各]"
_BEFORE_A_PART = re.compile(rf"(?:{_WHICH_BARS}|(?:{_PART})(?: (?:of|is|has|lasts)|[为是])?) ?$", re.IGNORECASE)
_AFTER_A_PART = re.compile(rf" ?(?:each\b|per (?!voice)|(?:of |[A-D] |的|为1个?)?(?:{_PART}))", re.IGNORECASE)
_BEFORE_A_REQUEST = re.compile(r"(?:write|compose|exactly|写) ?$", re.IGNORECASE)
_BEFORE_THE_WHOLE = re.compile(r"(?:篇幅|全曲|共|长度|total|length)(?: of|:|为)? ?$", re.IGNORECASE)
_AFTER_THE_WHOLE = re.compile(r" (?:long|in total|total|in all|altogether)\b", re.IGNORECASE)


class _BarCount(NamedTuple):
    """A number of bars that a prompt mentions."""

    fewest: int
    most: int
    is_of_a_part: bool  # as in "a 12-bar blues" and "every 4 bars"
    is_of_the_whole: bool  # as in "32 bars in total" and "篇幅32小节"


def read_row(fields: dict[str, Any], prompt: str) -> TuneRow:
    """Return the constraints of the row's fields and of its prompt. Raise ValueError if they contradict each other."""
    row = TuneRow(**fields)
    text = in_digits(unicodedata.normalize("NFKC", prompt))
    voice_counts = _asked_exactly(_VOICES, _ONE_OF_THE_VOICES.sub(" ", text))
    constraints = dict(row)
    stated: dict[str, set[Any]] = {
        "bpm": {float(found[1] or found[2]) for found in _asked_exactly(_TEMPO, text)},
        "meter": {Meter(int(found[1]), int(found[2])) for found in _asked(_METER, text)},
        "nvoice_want": {int(found[1]) if found[1].isdigit() else 1 for found in voice_counts},
        "key": _keys(text),
    }
    for name, values in stated.items():
        given = constraints[name]
        if given is None and len(values) == 1:
            (constraints[name],) = values
        elif given is not None and values and given not in values:
            raise ValueError(f"the field {name}: it is {given}, but the prompt asks for {min(map(str, values))}")

    counts = [_bar_count(found, text) for found in _asked(_BARS, text)]
    whole = _length_of_the_whole(counts)
    length = str(fields.get("length") or "").strip().lower()
    if not length or length in LENGTH_WORDS:  # Beside a prompt, such a word says nothing about the number of bars.
        fewest = min((count.fewest for count in counts), default=ANY_LENGTH[0])
        constraints["length"] = whole or (fewest, MAX_BARS)
        constraints["counts_repeats"] = _COUNTING_REPEATS in text
    elif whole:
        constraints["length"] = _overlap(row.length, whole)
    return TuneRow(**constraints)


def write_prompt(row: TuneRow, request: str | None) -> str:
    """Return the prompt that states the row's constraints, after its `request` for a kind of tune."""
    settings = []
    if row.key:
        settings.append(f"in {row.key}")
    if row.meter:
        settings.append(f"in {row.meter}")
    if row.bpm:
        settings.append(f"at {row.bpm:g} beats a minute")
    sentences = [request or "Compose a tune."]
    if row.nvoice_want == 1:
        voices = ", for one voice"
    else:
        voices = f", for {row.nvoice_want} independent voices, each under its own V: line" if row.nvoice_want else ""
    if settings or voices:
        sentences.append(f"Write it {' '.join(settings) or 'in any meter'}{voices}.")
    if row.opening:
        sentences.append(f"Begin the melody with the notes {row.opening}.")
    sentences.append(f"It must play for {row.wanted_bars} bars, {_COUNTING_REPEATS} and not a pickup.")
    sentences.append(
        "Answer in ABC notation, in one code block that starts with the headers X:, T:, M:, L:, Q: and K:."
    )
    return " ".join(sentences)


def _asked(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """Return the pattern's matches, without those that the text rules out, as in "not in 3/4"."""
    return [found for found in pattern.finditer(text) if not _NEGATION.search(text[: found.start()])]


def _asked_exactly(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """Return what `_asked` does, without the numbers that are only bounds, as in "at least two voices"."""
    return [
        found
        for found in _asked(pattern, text)
        if not (_BOUND_BEFORE.search(text[: found.start()]) or _BOUND_AFTER.match(text, found.end()))
    ]


def _keys(text: str) -> set[Key]:
    keys = set()
    for found in _asked(_KEY, text):
        sign = _SIGNS.get((found["before"] or found["after"] or "").lower(), "")
        mode = _CHINESE_MODES.get(found["mode"], found["mode"].lower())
        starts_a_sentence = re.search(r"(^|[.!?\n])\s*$", text[: found.start("letter")])
        if found[0].strip() in ("A major", "A minor") and starts_a_sentence and text[found.end() :].startswith(" "):
            continue  # It may be the article, as in "A minor change is fine."
        keys.add(Key(found["letter"].upper(), sign, mode))
    return keys


def _bar_count(found: re.Match[str], text: str) -> _BarCount:
    """Return the bars that a match of _BARS allows, and what its surroundings say that they are of."""
    qualifier = found["before"] or found["after"] or ""
    fewest = int(found["first"])
    most = int(found["second"] or fewest)
    if most < fewest or ("and" in found[0] and qualifier.lower() != "between"):
        fewest = most  # The first number belongs to something else, as in "tempo 90 and 16 bars".
    is_about = bool(re.fullmatch(_ABOUT, qualifier, re.IGNORECASE))
    if is_about:
        fewest -= int(fewest * _ABOUT_SHARE)
        most += int(most * _ABOUT_SHARE)
    elif re.fullmatch(_AT_LEAST, qualifier, re.IGNORECASE):
        most = MAX_BARS
    elif re.fullmatch(_AT_MOST, qualifier, re.IGNORECASE):
        fewest = 1
    before = text[: found.start()]
    after = text[found.end() :]
    is_named_whole = bool(_BEFORE_THE_WHOLE.search(before))
    is_too_few = most < 4 and not _BEFORE_A_REQUEST.search(before)
    is_of_a_part = not is_named_whole and bool(
        is_too_few or _BEFORE_A_PART.search(before) or _AFTER_A_PART.match(after)
    )
    return _BarCount(fewest, most, is_of_a_part, is_named_whole or is_about or bool(_AFTER_THE_WHOLE.match(after)))


def _length_of_the_whole(counts: list[_BarCount]) -> tuple[int, int] | None:
    """Return the fewest and the most bars of the piece, or None if the prompt leaves that open or ambiguous."""
    candidates = [count for count in counts if not count.is_of_a_part]
    if not candidates:
        return None
    longest = max(candidates, key=lambda count: (count.fewest, count.is_of_the_whole))
    agree = all((count.fewest, count.most) == (longest.fewest, longest.most) for count in candidates)
    return (longest.fewest, longest.most) if agree or longest.is_of_the_whole else None


def _overlap(given: tuple[int, int], stated: tuple[int, int]) -> tuple[int, int]:
    fewest = max(given[0], stated[0])
    most = min(given[1], stated[1])
    if fewest > most:
        raise ValueError(
            f"the field length: it is {given[0]} to {given[1]} bars, but the prompt asks for {stated[0]} to {stated[1]}"
        )
    return fewest, most
