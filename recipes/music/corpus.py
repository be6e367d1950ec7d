"""The human music that the percentiles come from, as ABC. It is read from the music21 package."""

import importlib
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

FOLK = {"ryansMammoth": "Ryan's Mammoth Collection (1883)", "oneills1850": "O'Neill's Music of Ireland (1903)"}
CHORALES = "Bach's chorales"
_ACCIDENTALS = {-2: "__", -1: "_", 0: "=", 1: "^", 2: "^^"}


def music21() -> Any:
    try:
        return importlib.import_module("music21")
    except ImportError:
        raise SystemExit("the corpus comes with music21 (pip install music21)") from None


def tunes() -> Iterator[tuple[str, str, str]]:
    """The collection, title and ABC of each. A chorale comes twice: as its outer voices, and with the alto too."""
    root = Path(music21().__file__).with_name("corpus")
    for folder, collection in FOLK.items():
        for path in sorted((root / folder).glob("*.abc")):
            for tune in re.split(r"(?m)^(?=X:)", path.read_text(errors="replace"))[1:]:
                title = re.search(r"(?m)^T:(.*)", tune)
                yield collection, re.sub(r"[^a-z]", "", title[1].lower()) if title else path.stem, tune
    for path in sorted((root / "bach").glob("bwv*.mxl")):
        score = music21().converter.parse(path)
        if len(parts := list(score.parts)) == 4:
            meter = score.recurse().getElementsByClass("TimeSignature")[0].ratioString
            soprano, alto, bass = (_abc(parts[index]) for index in (0, 1, 3))
            for voices in ((soprano, bass), (soprano, alto, bass)):
                body = "".join(f"V:{number}\n{voice}" for number, voice in enumerate(voices, 1))
                yield CHORALES, path.stem, f"X:1\nM:{meter}\nL:1/4\nK:C\n{body}"


def _abc(part: Any) -> str:
    text = ""
    for bar in part.getElementsByClass("Measure"):
        if text and not bar.paddingLeft:  # a bar that is split at the end of a phrase is joined again
            text += "|\n"
        text += "".join(_note(note) for note in bar.notesAndRests if note.quarterLength)
    return text + "|]\n"


def _note(note: Any) -> str:
    length = "{}/{}".format(*Fraction(note.quarterLength).as_integer_ratio())
    if note.isRest:
        return f"z{length}"
    pitch = note.pitches[-1]
    octave = "'" * (pitch.octave - 4) + "," * (4 - pitch.octave)
    name = pitch.step.lower() + octave[1:] if pitch.octave > 4 else pitch.step + octave
    return f"{_ACCIDENTALS[int(pitch.alter)]}{name}{length}{'-' if note.tie and note.tie.type != 'stop' else ''}"
