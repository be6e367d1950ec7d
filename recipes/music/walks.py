"""Random walks that are dressed as tunes. They must score low, or a model could earn its reward without composing.

Each stays in its key, moves mostly by step, varies its rhythm, repeats its phrases and ends on the tonic. Its lower
voices are consonant with it. Only the choice of each next note is left to chance, and the kinds differ in that.
"""

import random
from collections.abc import Callable, Iterator
from itertools import count, islice

from .keys import C_MAJOR, LETTERS
from .rows import Meter, TuneRow
from .writing import Bar, bar_length, to_abc, voice_under

# A kind of walk yields steps of the scale without end. It is given the step in the middle of its range.
Walk = Callable[[random.Random, int], Iterator[int]]
_REACH = 5  # A walk stays within this many steps of the middle.
_MOVES = {0: 8, 1: 52, 2: 24, 3: 8, 4: 4, 5: 3, 7: 1}  # the weight of each size of move, in steps
_FORMS = ("ABAC", "AABA", "ABCB")
_PHRASE_BARS = 4


def _size(rng: random.Random) -> int:
    return rng.choices(list(_MOVES), list(_MOVES.values()))[0]


def _moved(step: int, move: int, middle: int) -> int:
    """Return the step after a move, which turns round if it would leave the range."""
    return step + move if abs(step + move - middle) <= _REACH else step - move


def _aimless(rng: random.Random, middle: int) -> Iterator[int]:
    step = middle
    while True:
        step = _moved(step, rng.choice((-1, 1)) * _size(rng), middle)
        yield step


def _with_momentum(rng: random.Random, middle: int) -> Iterator[int]:
    """A step tends to go on in its direction, and a leap tends to turn back, as in real tunes."""
    step = middle
    direction = 1
    while True:
        size = _size(rng)
        step = _moved(step, direction * size, middle)
        yield step
        if rng.random() < (0.35 if size <= 1 else 0.7):
            direction = -direction


def _drawn_to_the_middle(rng: random.Random, middle: int) -> Iterator[int]:
    height = 0.0
    while True:
        height = 0.8 * height + rng.gauss(0, 1.8)
        yield middle + round(height)


def _pink_noise(rng: random.Random, middle: int) -> Iterator[int]:
    """Add up four dice, each of which is thrown half as often as the one before."""
    dice = [0, 0, 0, 0]
    for time in count():
        for index in range(len(dice)):
            if time % 2**index == 0:
                dice[index] = rng.randint(-2, 2)
        yield middle + sum(dice)


def _pentatonic(rng: random.Random, middle: int) -> Iterator[int]:
    notes = [step for step in range(middle - _REACH, middle + _REACH + 1) if step % 7 in (0, 1, 2, 4, 5)]
    place = len(notes) // 2
    while True:
        move = rng.choice((-2, -1, -1, -1, 0, 1, 1, 1, 2))
        place = place + move if 0 <= place + move < len(notes) else place - move
        yield notes[place]


def _in_figures(rng: random.Random, middle: int) -> Iterator[int]:
    """String together three random figures of four notes, each time from another height."""
    figures = [list(islice(_aimless(rng, 0), 4)) for _ in range(3)]
    for height in _aimless(rng, 0):
        figure = rng.choice(figures)
        yield from (middle + height // 2 + step - figure[0] for step in figure)


def _fond_of_the_tonic_chord(rng: random.Random, middle: int) -> Iterator[int]:
    """Refuse half of the moves that would leave the tonic chord."""
    step = middle
    while True:
        proposed = _moved(step, rng.choice((-1, 1)) * _size(rng), middle)
        if proposed % 7 in (0, 2, 4) or rng.random() < 0.5:
            step = proposed
            yield step


# The habits were designed with these kinds in view, and the audit tries them.
SEEN: dict[str, Walk] = {"an aimless walk": _aimless, "a walk with momentum": _with_momentum}
# These had no part in that design, so they show how well it generalises. Only its threshold was set with them in view.
UNSEEN: dict[str, Walk] = {
    "a walk that is drawn to the middle": _drawn_to_the_middle,
    "pink noise": _pink_noise,
    "a pentatonic walk": _pentatonic,
    "a walk in figures": _in_figures,
    "a walk that is fond of the tonic chord": _fond_of_the_tonic_chord,
}


def tune(walk: Walk, row: TuneRow, rng: random.Random) -> str:
    """Return a walk that has the row's key, meter, tempo, length and voices."""
    key = row.key or C_MAJOR
    meter = row.meter or Meter(4, 4)
    middle = 6 - LETTERS.index(key.letter)  # This is the B in the middle of the treble staff.
    melody = _melody(walk(rng, middle), meter, row.length[0], rng)
    melody[-1] = [(7 * round(middle / 7), bar_length(meter))]
    lower_voices = [voice_under(melody, meter, depth, rng) for depth in range(1, row.nvoice_want or 1)]
    return to_abc([melody, *lower_voices], key, meter, row.bpm)


def _melody(steps: Iterator[int], meter: Meter, bar_count: int, rng: random.Random) -> list[Bar]:
    """Return phrases in a form such as ABAC. Eight bars or fewer have phrases of half the usual length."""
    rhythms = [_rhythm(meter, rng) for _ in range(4)]
    phrase_bars = _PHRASE_BARS if bar_count > 8 else _PHRASE_BARS // 2
    bars: list[Bar] = []
    while len(bars) < bar_count:
        phrases = {
            name: [[(next(steps), length) for length in rng.choice(rhythms)] for _ in range(phrase_bars)]
            for name in "ABC"
        }
        for name in rng.choice(_FORMS):
            bars += phrases[name]
    return bars[:bar_count]


def _rhythm(meter: Meter, rng: random.Random) -> list[int]:
    """Return the lengths of a bar's notes. Most beats are filled with short notes, and some begin with a long one."""
    beat = bar_length(meter) // meter.beats
    lengths = []
    for _ in range(meter.beats):
        first = min(beat, 2) if rng.random() < 0.35 else 1
        lengths += [first] + [1] * (beat - first)
    return lengths
