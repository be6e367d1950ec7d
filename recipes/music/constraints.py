"""Checks whether a played piece has the tempo, meter, length, voices, key and opening that its row asks for.

The checks read the MIDI and not the tune's headers, which can claim anything.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from .keys import C_MAJOR, Key
from .midi import QUARTER, Note, Piece, Voice
from .rows import Meter, TuneRow
from .tonality import is_in_key, key_of

_MIN_TIME_SHARE = 0.9  # The tempo and meter must hold for this share of the time, which allows a slower ending.
_TEMPO_TOLERANCE = 0.04
# A pickup also follows a bar line, so some accents are off the grid in any tune.
_MIN_BAR_LINES = 0.7
_MAX_REGROUPED = 0.25  # This share of the bars may be grouped as in the other of 3/4 and 6/8.
_MAX_COPIED = 0.8  # A voice that follows another in this share of its notes is a copy.


@dataclass(frozen=True)
class Grid:
    """The bars of the wanted meter, placed where most of the played bar lines are. A pickup is in bar −1."""

    meter: Meter
    size: int  # the length of a bar, in ticks
    start: int  # the time at which bar 0 starts

    @classmethod
    def of(cls, piece: Piece, meter: Meter | None) -> "Grid":
        """Return the grid that fits the piece best. Without a wanted meter, it has the piece's own."""
        meter = meter or piece.meters.most_common(1)[0][0]
        size = round(meter.quarters * QUARTER)
        phases = Counter(note.start % size for voice in piece.voices for note in voice if note.opens_bar)
        return cls(meter, size, start=max(phases, key=phases.__getitem__, default=0))

    def bar_of(self, time: int) -> int:
        """Return the number of the bar that a time falls into."""
        return (time - self.start) // self.size

    def offset_of(self, time: int) -> int:
        """Return the ticks from the start of its bar to a time."""
        return (time - self.start) % self.size

    def sounding_bars(self, *voices: Voice) -> set[int]:
        """Return the numbers of the bars in which any of the voices sounds, without the pickup."""
        spans = {(self.bar_of(note.start), self.bar_of(note.end - 1)) for voice in voices for note in voice}
        bars: set[int] = set()
        for first, last in spans:
            bars.update(range(max(first, 0), last + 1))
        return bars


def misses(piece: Piece, row: TuneRow, grid: Grid, as_written: Piece | None = None) -> list[str]:
    """Return a line for each constraint that the piece misses. The length may also be that of `as_written`."""
    found = [
        _tempo_miss(piece, row.bpm, grid.meter) if row.bpm else None,
        _meter_miss(piece, row.meter, grid) if row.meter else None,
        _length_miss(piece, row, as_written),
        _voices_miss(piece, row.nvoice_want, grid) if row.nvoice_want else None,
        _key_miss(piece, row.key) if row.key else None,
        _opening_miss(piece, row.opening, row.key or C_MAJOR) if row.opening else None,
    ]
    return [miss for miss in found if miss]


def bars_of(piece: Piece, meter: Meter | None) -> int:
    """Return the number of bars in which the piece sounds, without a pickup."""
    return len(Grid.of(piece, meter).sounding_bars(*piece.voices))


def _tempo_miss(piece: Piece, bpm: float, meter: Meter) -> str | None:
    # A row does not say which note its bpm counts, so a quarter, the meter's beat and its unit are all right.
    right_tempos = (bpm, bpm * meter.quarters / meter.beats, bpm * meter.quarters / meter.units)
    time_at_wrong_tempo: Counter[float] = Counter()
    for tempo, time in piece.tempos.items():
        if all(abs(tempo / right - 1) > _TEMPO_TOLERANCE for right in right_tempos):
            time_at_wrong_tempo[tempo] = time
    if time_at_wrong_tempo.total() <= (1 - _MIN_TIME_SHARE) * piece.tempos.total():
        return None
    commonest, _ = time_at_wrong_tempo.most_common(1)[0]
    return f"tempo: it plays {commonest:.0f} quarter notes a minute"


def _meter_miss(piece: Piece, meter: Meter, grid: Grid) -> str | None:
    """Check the declared meter, then the played bar lines, and then the beats within the bars."""
    if piece.meters[meter] < _MIN_TIME_SHARE * piece.meters.total():
        commonest_other = next(declared for declared, _ in piece.meters.most_common() if declared != meter)
        return f"meter: it is in {commonest_other}, not {meter}"
    notes = [note for voice in piece.voices for note in voice]
    if _right_bar_lines(notes, grid) <= _MIN_BAR_LINES:
        return f"meter: its bars are not of {meter}"
    if meter.units in (3, 6):
        return _grouping_miss(notes, meter, grid)
    return None


def _right_bar_lines(notes: list[Note], grid: Grid) -> float:
    """Return the share of the bar lines that are in the right place, of those that are played or are missing.

    One short bar, such as the pickup of a second part, moves all later bar lines off the grid. So a bar line is right
    too if it is whole bars after the one before.
    """
    played = sorted({note.start for note in notes if note.opens_bar})
    if not played:
        return 0.0
    right = {time for time in played if grid.offset_of(time) == 0}
    right |= {time for before, time in pairwise(played) if (time - before) % grid.size == 0}
    missing = 0
    for time in {note.start for note in notes}.difference(played):
        last_bar_line = played[bisect_right(played, time) - 1]
        missing += (time - last_bar_line) % grid.size == 0
    return len(right) / max(len(played), len(right) + missing)


def _grouping_miss(notes: list[Note], meter: Meter, grid: Grid) -> str | None:
    """Tell 3/4 from 6/8. Their bars are equally long, but 3/4 cuts a bar into thirds and 6/8 cuts it into halves."""

    def bars_with_note_at(offset: int) -> set[int]:
        return {grid.bar_of(note.start) for note in notes if grid.offset_of(note.start) == offset}

    in_halves = bars_with_note_at(grid.size // 2)
    in_thirds = bars_with_note_at(grid.size * 2 // 3)
    if meter.units == 3:
        right_bars = in_thirds - in_halves
        wrong_bars = in_halves - in_thirds
        wrong_beats = 2
    else:
        right_bars = in_halves - in_thirds
        wrong_bars = in_thirds - in_halves
        wrong_beats = 3
    if len(wrong_bars) > max(len(right_bars), _MAX_REGROUPED * len(grid.sounding_bars(notes))):
        return f"meter: its bars have {wrong_beats} beats, not the {meter.beats} of {meter}"
    return None


def _length_miss(piece: Piece, row: TuneRow, as_written: Piece | None) -> str | None:
    played = bars_of(piece, row.meter)
    written = bars_of(as_written, row.meter) if as_written else played
    written = min(written, played)  # A part that is never played must not make a tune long enough.
    fewest, most = row.length
    if fewest <= played <= most or fewest <= written <= most:
        return None
    return f"length: it plays {played} bars, not {row.wanted_bars}"


def _key_miss(piece: Piece, key: Key) -> str | None:
    return None if is_in_key(piece, key) else f"key: it is in {key_of(piece)}, not {key}"


def _opening_miss(piece: Piece, opening: str, key: Key) -> str | None:
    wanted = [key.pitch(note) for note in opening.split()]
    played = [note.pitch for note in piece.voices[0][: len(wanted)]]
    return None if played == wanted else f"opening: the melody does not begin with {opening}"


def _voices_miss(piece: Piece, wanted: int, grid: Grid) -> str | None:
    if len(piece.voices) != wanted:
        return f"voices: {len(piece.voices)} with notes, not {wanted}"
    bar_count = len(grid.sounding_bars(*piece.voices))
    for index, voice in enumerate(piece.voices):
        if 2 * len(grid.sounding_bars(voice)) <= bar_count:
            return "voices: one is silent in half of the bars or more"
        if any(_copied_share(voice, other) >= _MAX_COPIED for other in piece.voices[:index]):
            return "voices: one is a copy of another"
    return None


def _copied_share(voice: Voice, other: Voice) -> float:
    """Return the share of the shorter voice's notes that the other strikes too, at one interval in any octave."""
    pitches = {note.start: note.pitch for note in other}
    intervals = Counter((note.pitch - pitches[note.start]) % 12 for note in voice if note.start in pitches)
    return max(intervals.values(), default=0) / min(len(voice), len(other))
