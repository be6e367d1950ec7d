"""Tells a melody from a random walk, by how well the habits of human tunes predict each of its moves.

A walk can match every average of real tunes. But its next move depends only on the moves before, while a tune's also
depends on where it stands in the key and in the bar: it leaps between the notes of a chord, and resolves the others.
So two models predict each move. One knows the last move, as a walk does, and the other knows the whole context. The
evidence is the mean log of the ratio of their probabilities. It is above 0 for most tunes, and below 0 for most walks.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from .constraints import Grid
from .midi import QUARTER, Piece, Voice
from .tonality import key_of

HABITS_FILE = Path(__file__).with_name("habits.json")
_STEP_OF = (0, 1, 1, 2, 2, 3, 3, 4, 5, 5, 6, 6)  # the step of the scale, for each number of semitones above the tonic
_LARGEST_MOVE = 7  # A move is in steps of the scale, and a larger one counts as an octave.
_MOVE_COUNT = 2 * _LARGEST_MOVE + 1
_PRIOR_MOVES = 20  # The prediction from a shorter context weighs as much as this many counted moves.
# A tune of another idiom has an evidence near 0, and must lose nothing. The typical walk has −0.6.
_FULL_EVIDENCE = -0.05
_HALVING = 0.05


class Context(NamedTuple):
    """What is known before a move. A rare context falls back on its first fields, so their order matters."""

    last_move: int
    step: int  # of the note that the move starts from, where 0 is the tonic
    move_before_last: int
    lands_on_beat: int
    is_minor: int


class Habits:
    """How often the corpus makes each move in each context."""

    def __init__(self, counts: dict[Context, list[int]]) -> None:
        """`counts` has a number for each move, from an octave down to an octave up."""
        self._counts = counts
        self._by_prefix: dict[tuple[int, ...], list[int]] = {}
        for context, row in counts.items():
            for length in range(len(context) + 1):
                so_far = self._by_prefix.get(context[:length], [0] * _MOVE_COUNT)
                self._by_prefix[context[:length]] = [old + new for old, new in zip(so_far, row, strict=True)]

    @classmethod
    def of(cls, pieces: Iterable[tuple[Piece, Grid]]) -> "Habits":
        """Count the moves of these pieces' melodies."""
        counts: dict[Context, list[int]] = defaultdict(lambda: [0] * _MOVE_COUNT)
        for piece, grid in pieces:
            for context, move in _moves(piece, grid):
                counts[context][move + _LARGEST_MOVE] += 1
        return cls(counts)

    @classmethod
    def load(cls) -> "Habits":
        """Return the habits that percentiles.py has saved."""
        rows = json.loads(HABITS_FILE.read_text())
        return cls({Context(*context): row for context, row in rows})

    def save(self) -> None:
        """Write habits.json, with a context and its counts on each line."""
        lines = [json.dumps(row, separators=(",", ":")) for row in sorted(self._counts.items())]
        HABITS_FILE.write_text("[\n" + ",\n".join(lines) + "\n]\n")

    def evidence(self, piece: Piece, grid: Grid) -> float:
        """Return the mean over the melody's moves of log P(move | context) − log P(move | last move), in nats."""
        ratios = [
            math.log(self._probability(move, context) / self._probability(move, context[:1]))
            for context, move in _moves(piece, grid)
        ]
        return fmean(ratios or [0.0])

    def fit(self, piece: Piece, grid: Grid) -> float:
        """Return 1 from an evidence of −0.05, and half as much for each 0.05 below that."""
        shortfall = max(_FULL_EVIDENCE - self.evidence(piece, grid), 0)
        return math.pow(0.5, shortfall / _HALVING)

    def _probability(self, move: int, context: tuple[int, ...]) -> float:
        """Start from equal chances, and refine them with the counts of ever longer parts of the context."""
        probability = 1 / _MOVE_COUNT
        for length in range(len(context) + 1):
            row = self._by_prefix.get(context[:length])
            if row:
                probability = (row[move + _LARGEST_MOVE] + _PRIOR_MOVES * probability) / (sum(row) + _PRIOR_MOVES)
        return probability


def _moves(piece: Piece, grid: Grid) -> Iterator[tuple[Context, int]]:
    """Yield the melody's moves with their contexts. A bar that comes again is left out, since it is no new evidence."""
    melody = piece.voices[0]
    key = key_of(piece)
    steps = []
    for note in melody:
        octave, semitones = divmod(note.pitch - key.tonic, 12)
        steps.append(7 * octave + _STEP_OF[semitones])
    new_bars = _new_bars(melody, grid)
    beat = QUARTER if grid.meter.unit == 2 else max(grid.size // grid.meter.beats, 1)  # 2/2 is counted as 4/4 is.
    for index in range(2, len(melody)):
        start = melody[index].start
        if grid.bar_of(start) not in new_bars:
            continue
        context = Context(
            last_move=_limited(steps[index - 1] - steps[index - 2], 5),
            step=steps[index - 1] % 7,
            move_before_last=_limited(steps[index - 2] - steps[max(index - 3, 0)], 3),
            lands_on_beat=int(grid.offset_of(start) % beat == 0),
            is_minor=int(key.mode == "minor"),
        )
        yield context, _limited(steps[index] - steps[index - 1], _LARGEST_MOVE)


def _new_bars(melody: Voice, grid: Grid) -> set[int]:
    """Return the numbers of the bars that repeat no earlier one."""
    notes_by_bar = defaultdict(list)
    for note in melody:
        notes_by_bar[grid.bar_of(note.start)].append((grid.offset_of(note.start), note.pitch))
    first_bar_with: dict[object, int] = {}
    for number, notes in notes_by_bar.items():
        first_bar_with.setdefault(tuple(notes), number)
    return set(first_bar_with.values())


def _limited(move: int, limit: int) -> int:
    return max(-limit, min(move, limit))
