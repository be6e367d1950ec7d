"""A piece's score: its likeness to the corpus, cut for each constraint that it misses."""

import json
import math
from pathlib import Path

from . import features
from .constraints import Grid, misses
from .midi import Piece
from .rows import Row

Percentiles = dict[str, dict[str, list[float]]]  # of each style and feature, at LEVELS
LEVELS = (1, 5, 95, 99)
PERCENTILES_FILE = Path(__file__).with_name("percentiles.json")
_PER_MISS = 0.2
# A share or a count whose percentiles nearly coincide still gets this much room.
_MIN_ROOM = 0.1
# The corpus is for fiddles and singers. A lower tune, chords, and an accompaniment with rests get more room.
_ROOM = {"register/height": 6.0, "texture/notes in a chord": 1.0, "texture/time that lower voices sound": 0.4}
# Where the corpus's limit is a habit of its style, and going past it is no fault.
_NO_CEILING = {
    "rhythm/length of the last note",
    "structure/new bars",
    "texture/consonance",
    "texture/variety of lower voices",
    "tonality/lower voices in one scale",
}
_NO_FLOOR = {"texture/parallel motion", "texture/distance of voices"}


def load_percentiles() -> Percentiles:
    percentiles: Percentiles = json.loads(PERCENTILES_FILE.read_text())["styles"]
    return percentiles


def score(piece: Piece, row: Row, percentiles: Percentiles) -> tuple[float, str]:
    """The score from 0 to 1, and a line that explains it. It is a product, so one gross fault is enough."""
    grid = Grid.of(piece, row.meter)
    values = features.of(piece, grid)

    def fits_to(style: dict[str, list[float]]) -> dict[str, float]:
        return {name: _fit(name, value, style[name]) for name, value in values.items()}

    # Only the chorales have several voices. Above other voices, a melody may be like theirs or like a folk tune.
    styles = [percentiles["chorale"] | percentiles["folk"], *([percentiles["chorale"]] if piece.voices[1:] else [])]
    style = max(styles, key=lambda own: math.prod(fits_to(own).values()))
    fits = fits_to(style)
    likeness, missed = math.prod(fits.values()), misses(piece, row, grid)
    faults = [
        f"{name} is too {'low' if values[name] < style[name][1] else 'high'}"
        for name in sorted(fits, key=fits.__getitem__)[:4]
        if fits[name] < 0.8
    ]
    report = [*(missed or ["the constraints are met"]), f"likeness {likeness:.2f}", *faults]
    return likeness * _PER_MISS ** len(missed), "; ".join(report)


def _fit(name: str, value: float, percentiles: list[float]) -> float:
    """1 from the 5th to the 95th percentile. It never quite reaches 0, so poor tunes are still ranked."""
    lowest, low, high, highest = percentiles
    if value < low and name not in _NO_FLOOR:
        beyond, tail = low - value, low - lowest
    elif value > high and name not in _NO_CEILING:
        beyond, tail = value - high, highest - high
    else:
        return 1.0
    return 1 / (1 + (beyond / max(tail, (high - low) / 4, _ROOM.get(name, _MIN_ROOM))) ** 2 / 2)
