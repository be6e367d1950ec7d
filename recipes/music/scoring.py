"""Scores a piece by its likeness to a corpus of human music. A piece that misses a constraint scores 0."""

import functools
import json
import math
from pathlib import Path
from typing import NamedTuple

from . import features
from .constraints import Grid, misses
from .habits import Habits
from .midi import Piece
from .rows import TuneRow

Style = dict[str, list[float]]  # the percentiles of each feature, at LEVELS
Percentiles = dict[str, Style]  # for "folk" and for "chorale"
LEVELS = (1, 5, 95, 99)
PERCENTILES_FILE = Path(__file__).with_name("percentiles.json")
# A share or a count whose percentiles nearly coincide still gets this much room.
_MIN_ROOM = 0.1
# The corpus is for fiddles and singers. A lower tune, chords, and an accompaniment with rests get more room.
_ROOM = {"register/height": 6.0, "texture/notes in a chord": 1.0, "texture/time that lower voices sound": 0.4}
# For these features the corpus's limit is only a habit of its style, and going past it is no fault.
_NO_CEILING = {
    "rhythm/length of the last note",
    "structure/new bars",
    "texture/consonance",
    "texture/variety of lower voices",
    "tonality/lower voices in one scale",
}
_NO_FLOOR = {"texture/parallel motion", "texture/distance of voices"}


class Corpus(NamedTuple):
    """All that the score knows of human music."""

    percentiles: Percentiles
    habits: Habits


@functools.cache
def load_corpus() -> Corpus:
    """Return what percentiles.py has derived from the corpus."""
    return Corpus(json.loads(PERCENTILES_FILE.read_text())["styles"], Habits.load())


def score(piece: Piece, row: TuneRow, corpus: Corpus, as_written: Piece | None = None) -> tuple[float, str]:
    """Return the likeness from 0 to 1, or 0 if a constraint is missed, and a line that explains it.

    The likeness is the product of the melody's fit to the corpus's habits and of every feature's fit to its
    percentiles, so one gross fault is enough to score low. `as_written` is the piece without its repeats.
    """
    grid = Grid.of(piece, row.meter)
    values = features.measure(piece, grid)
    percentiles = corpus.percentiles

    def fits_to(style: Style) -> dict[str, float]:
        return {name: _fit(name, value, style[name]) for name, value in values.items()}

    # Only the chorales have several voices. Above other voices, a melody may be like theirs or like a folk tune.
    styles = [percentiles["chorale"] | percentiles["folk"]]
    if len(piece.voices) > 1:
        styles.append(percentiles["chorale"])
    best_style = max(styles, key=lambda style: math.prod(fits_to(style).values()))
    fits = fits_to(best_style)
    habits_fit = corpus.habits.fit(piece, grid)
    likeness = habits_fit * math.prod(fits.values())
    missed = misses(piece, row, grid, as_written)

    report = list(missed) or ["the constraints are met"]
    report.append(f"likeness {likeness:.2f}")
    if habits_fit < 0.8:
        report.append("the melody moves like a random walk")
    worst_features = sorted(fits, key=fits.__getitem__)[:4]
    for name in worst_features:
        if fits[name] < 0.8:
            _, low, _, _ = best_style[name]
            report.append(f"{name} is too {'low' if values[name] < low else 'high'}")
    return 0.0 if missed else likeness, "; ".join(report)


def _fit(name: str, value: float, percentiles: list[float]) -> float:
    """Return 1 from the 5th to the 95th percentile, and 1 / (1 + (distance / room)² / 2) beyond them.

    The room is at least the width of the corpus's tail on that side. The fit never quite reaches 0, so that poor
    tunes are still ranked.
    """
    lowest, low, high, highest = percentiles
    if value < low and name not in _NO_FLOOR:
        distance = low - value
        tail = low - lowest
    elif value > high and name not in _NO_CEILING:
        distance = value - high
        tail = highest - high
    else:
        return 1.0
    room = max(tail, (high - low) / 4, _ROOM.get(name, _MIN_ROOM))
    return 1 / (1 + (distance / room) ** 2 / 2)
