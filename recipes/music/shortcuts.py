"""Tunes that must score low. Each has the right headers, unless that is its fault."""

import random
import re
from collections.abc import Iterator
from itertools import cycle, islice

from .rows import Meter, Row

_SCALE = "CDEFGABcdefgab"


def for_row(row: Row, seed: int = 0) -> dict[str, str]:
    chance = random.Random(seed)
    steps = _steps(row.meter)
    bar = list(islice(cycle("CEGcBdAF"), steps))

    def tune(notes: Iterator[str]) -> str:
        text = f"X:1\nM:{row.meter}\nL:1/{steps * row.meter.unit // row.meter.units}\nQ:1/4={row.bpm:.0f}\nK:C\n"
        for voice in range(row.nvoice_want):
            text += f"V:{voice + 1} octave={-min(voice, 2)}\n"
            text += "".join("".join(islice(notes, steps)) + "|\n" for _ in range(row.length[0]))
        return text

    tunes = {
        "one repeated note": tune(cycle("c")),
        "a scale up and down": tune(cycle(_SCALE + _SCALE[-2:0:-1])),
        "one bar repeated": tune(cycle(bar)),
        "random notes": tune(iter(lambda: chance.choice("^_==") + chance.choice(_SCALE), None)),
        "random notes of one key": tune(iter(lambda: chance.choice(_SCALE), None)),
        "a random walk in one key": tune(_walk(chance)),
    }
    if row.poor_tune:
        tunes["a poor tune"] = row.poor_tune
    return tunes | (_spoiled(row.reference_tune, row) if row.reference_tune else {})


def _steps(meter: Meter) -> int:
    return meter.units * max(8 // meter.unit, 1)


def _walk(chance: random.Random) -> Iterator[str]:
    place = 7
    while True:
        yield _SCALE[place]
        place = chance.choice([own for own in range(place - 2, place + 3) if 0 <= own < len(_SCALE)])


def _spoiled(reference: str, row: Row) -> dict[str, str]:
    other = Meter(row.meter.units * 2, row.meter.unit * 2)  # its bars are as long, so abc2midi does not warn
    tunes = {
        "the wrong meter": re.sub(r"(?m)^M:.*", f"M:{other}", reference),
        "a lying M: header": re.sub(r"(?<![:|])\|(?![:|\]\d]|$)", " ", reference, flags=re.MULTILINE),
        "the wrong tempo": re.sub(r"(?m)^Q:.*", f"Q:1/4={row.bpm * 0.7:.0f}", reference),
    }
    header, *voices = re.split(r"(?m)^V:.*\n", reference)
    if len(voices) == row.nvoice_want > 1:
        kept = header + "".join(f"V:{number}\n{voice}" for number, voice in enumerate(voices[:-1], 1))
        tunes["an empty voice"] = f"{kept}V:{len(voices)}\nZ{row.length[0]}|\n"
        tunes["a copied voice"] = f"{kept}V:{len(voices)} octave=-1\n{voices[0]}"
    return tunes
