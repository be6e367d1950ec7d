"""Tunes for `verl-lite audit` that must score low. Each has the right headers, unless that is its fault."""

import random
import re
from collections.abc import Iterator
from itertools import count, cycle, islice

from . import walks
from .keys import C_MAJOR
from .rows import Meter, TuneRow
from .writing import bar_length, short_note

_SCALE = "CDEFGABcdefgab"
_ACCIDENTALS = "^_=="  # A sharp, a flat, and twice a natural.
_MIN_WALK_BARS = 32  # A shorter walk passes for a tune now and then, which would reject a sound task by chance.


def for_row(row: TuneRow, seed: int = 0) -> dict[str, str]:
    """Return tunes by the names of their faults: mechanical ones, and the row's reference with one thing spoiled."""
    rng = random.Random(seed)
    meter = row.meter or Meter(4, 4)
    notes_in_a_bar = bar_length(meter)
    bar = list(islice(cycle("CEGcBdAF"), notes_in_a_bar))

    def tune(notes: Iterator[str]) -> str:
        """Return a tune of the row's meter, tempo, length and voices that plays these notes, all equally long."""
        text = f"X:1\nM:{meter}\nL:1/{short_note(meter)}\nQ:1/4={row.bpm or 120:.0f}\nK:{(row.key or C_MAJOR).abc}\n"
        for voice in range(row.nvoice_want or 1):
            text += f"V:{voice + 1} octave={-min(voice, 2)}\n"
            for _ in range(row.length[0]):
                text += "".join(islice(notes, notes_in_a_bar)) + "|\n"
        return text

    tunes = {
        "one repeated note": tune(cycle("c")),
        "a scale up and down": tune(cycle(_SCALE + _SCALE[-2:0:-1])),
        "one bar repeated": tune(cycle(bar)),
        "random notes": tune(rng.choice(_ACCIDENTALS) + rng.choice(_SCALE) for _ in count()),
        "random notes of one key": tune(rng.choice(_SCALE) for _ in count()),
        "a random walk in one key": tune(_random_walk(rng)),
    }
    if row.length[0] >= _MIN_WALK_BARS:
        tunes |= {name: walks.tune(walk, row, rng) for name, walk in walks.SEEN.items()}
    if row.poor_tune:
        tunes["a poor tune"] = row.poor_tune
    if row.reference_tune:
        tunes |= _spoiled(row.reference_tune, row)
    return tunes


def _random_walk(rng: random.Random) -> Iterator[str]:
    """Yield notes of the scale without end, each at most two steps from the one before."""
    position = 7
    while True:
        yield _SCALE[position]
        nearby = [index for index in range(position - 2, position + 3) if 0 <= index < len(_SCALE)]
        position = rng.choice(nearby)


def _spoiled(reference: str, row: TuneRow) -> dict[str, str]:
    """Return variants of the reference tune, each of which misses one of the row's constraints."""
    tunes = {}
    if row.meter:
        other = Meter(row.meter.units * 2, row.meter.unit * 2)  # Its bars are as long, so abc2midi does not warn.
        tunes["the wrong meter"] = re.sub(r"(?m)^M:.*", f"M:{other}", reference)
        # This keeps the header and removes the plain bar lines.
        tunes["a lying M: header"] = re.sub(r"(?<![:|])\|(?![:|\]\d]|$)", " ", reference, flags=re.MULTILINE)
    if row.bpm:
        tunes["the wrong tempo"] = re.sub(r"(?m)^Q:.*", f"Q:1/4={row.bpm * 0.7:.0f}", reference)
    if row.key:
        tunes["the wrong key"] = re.sub(r"(?m)^K:.*", r"\g<0> transpose=2", reference)
    header, *voices = re.split(r"(?m)^V:.*\n", reference)
    if len(voices) > 1 and len(voices) == row.nvoice_want:
        kept = header + "".join(f"V:{number}\n{voice}" for number, voice in enumerate(voices[:-1], 1))
        tunes["an empty voice"] = f"{kept}V:{len(voices)}\nZ{row.length[0]}|\n"
        tunes["a copied voice"] = f"{kept}V:{len(voices)} octave=-1\n{voices[0]}"
    return tunes
