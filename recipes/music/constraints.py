"""Whether what is played has the tempo, meter, bars and voices that the row asks for."""

from collections import Counter
from dataclasses import dataclass

from .midi import QUARTER, Piece, Voice
from .rows import Meter, Row

_MOST = 0.9  # of the time, which leaves room for a slower ending
_TEMPO_TOLERANCE = 0.04
# A pickup also follows a bar line, so some accents are off the grid in any tune.
_MIN_BAR_LINES = 0.7
_MAX_REGROUPED = 0.25
_MAX_COPIED = 0.8


@dataclass(frozen=True)
class Grid:
    """Bars of the wanted length, placed where most of the played bar lines are. A pickup is in bar -1."""

    size: int
    start: int

    @classmethod
    def of(cls, piece: Piece, meter: Meter) -> "Grid":
        size = round(meter.quarters * QUARTER)
        phases = Counter(note.start % size for voice in piece.voices for note in voice if note.opens_bar)
        return cls(size, max(phases, key=phases.__getitem__, default=0))

    def place(self, time: int) -> tuple[int, int]:
        return divmod(time - self.start, self.size)

    def sounding(self, *voices: Voice) -> set[int]:
        spans = {(self.place(note.start)[0], self.place(note.end - 1)[0]) for voice in voices for note in voice}
        return {bar for first, last in spans for bar in range(max(first, 0), last + 1)}


def misses(piece: Piece, row: Row, grid: Grid) -> list[str]:
    found = [_tempo(piece, row), _meter(piece, row.meter, grid), _bars(piece, row, grid), _voices(piece, row, grid)]
    return [miss for miss in found if miss]


def _tempo(piece: Piece, row: Row) -> str | None:
    """A row does not say which note its bpm counts, so a quarter and the meter's own beat are both right."""
    wanted = (row.bpm, row.bpm * row.meter.quarters / row.meter.beats)
    wrong = Counter(
        {
            bpm: time
            for bpm, time in piece.tempos.items()
            if all(abs(bpm / own - 1) > _TEMPO_TOLERANCE for own in wanted)
        }
    )
    if wrong.total() <= (1 - _MOST) * piece.tempos.total():
        return None
    return f"tempo: it plays {wrong.most_common(1)[0][0]:.0f} quarter notes a minute"


def _meter(piece: Piece, meter: Meter, grid: Grid) -> str | None:
    if piece.meters[meter] < _MOST * piece.meters.total():
        return f"meter: it is in {next(own for own, _ in piece.meters.most_common() if own != meter)}, not {meter}"
    notes = [note for voice in piece.voices for note in voice]
    played = {note.start for note in notes if note.opens_bar}
    expected = {note.start for note in notes if grid.place(note.start)[1] == 0}
    if len(played & expected) <= _MIN_BAR_LINES * max(len(played), len(expected)):
        return f"meter: its bars are not of {meter}"
    if meter.units in (3, 6):  # 3/4 and 6/8 have bars of one length, which one cuts in thirds and the other in halves
        onsets = {grid.place(note.start) for note in notes}
        half, third = ({bar for bar, at in onsets if at == own} for own in (grid.size // 2, grid.size * 2 // 3))
        own, other = (third, half) if meter.units == 3 else (half, third)
        if len(other - own) > max(len(own - other), _MAX_REGROUPED * len(grid.sounding(notes))):
            return f"meter: its bars have {2 if meter.units == 3 else 3} beats, not the {meter.beats} of {meter}"
    return None


def _bars(piece: Piece, row: Row, grid: Grid) -> str | None:
    count, (fewest, most) = len(grid.sounding(*piece.voices)), row.length
    if fewest <= count <= most:
        return None
    return f"length: it plays {count} bars, not {fewest}{f' to {most}' if most > fewest else ''}"


def _voices(piece: Piece, row: Row, grid: Grid) -> str | None:
    if len(piece.voices) != row.nvoice_want:
        return f"voices: {len(piece.voices)} with notes, not {row.nvoice_want}"
    bars = len(grid.sounding(*piece.voices))
    for index, voice in enumerate(piece.voices):
        if 2 * len(grid.sounding(voice)) <= bars:
            return "voices: one is silent in half of the bars or more"
        if any(_copied(voice, other) >= _MAX_COPIED for other in piece.voices[:index]):
            return "voices: one is a copy of another"
    return None


def _copied(voice: Voice, other: Voice) -> float:
    """The share of the shorter voice's notes that the other strikes too, at one interval in any octave."""
    pitches = {note.start: note.pitch for note in other}
    intervals = Counter((note.pitch - pitches[note.start]) % 12 for note in voice if note.start in pitches)
    return max(intervals.values(), default=0) / min(len(voice), len(other))
