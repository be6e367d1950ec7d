"""Measures of a piece, named FAMILY/FEATURE. The corpus and the model's tunes both go through these."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from itertools import combinations, pairwise
from statistics import fmean, median

from .constraints import Grid
from .midi import Piece, Voice

_MAJOR_SCALE = (0, 2, 4, 5, 7, 9, 11)
_CONSONANT = (0, 3, 4, 5, 7, 8, 9)
_PHRASE_BARS = 8


def of(piece: Piece, grid: Grid) -> dict[str, float]:
    return _of_melody(piece, grid) | _of_ensemble(piece)


def _of_melody(piece: Piece, grid: Grid) -> dict[str, float]:
    """The melody is the highest voice."""
    melody = piece.voices[0]
    pitches = [note.pitch for note in melody]
    intervals = _intervals(melody)
    moves = [interval for interval in intervals if interval]
    bars: dict[int, Voice] = defaultdict(list)
    for note in melody:
        bars[grid.place(note.start)[0]].append(note)
    full = [notes for number, notes in bars.items() if number >= 0] or [melody]
    # Phrases of one length make tunes of any length comparable.
    phrases = [full[first : first + _PHRASE_BARS] for first in range(0, max(len(full) - 4, 1), _PHRASE_BARS)]
    classes = _time_by_class(melody)
    lengths = [note.end - note.start for note in melody]
    last = pitches[-1] % 12
    return {
        "rhythm/notes in a bar": math.log2(len(melody) / len(bars)),
        "rhythm/variety of lengths": _entropy(Counter(b.start - a.start for a, b in pairwise(melody))),
        "rhythm/variety of bars": _mean(_distinct(_rhythm(bar, grid) for bar in phrase) for phrase in phrases),
        "rhythm/struck downbeats": _mean(grid.place(bar[0].start)[1] == 0 for bar in full),
        "rhythm/length of the last note": math.log2(lengths[-1] / median(lengths)),
        "texture/notes in a chord": fmean(note.thickness for voice in piece.voices for note in voice),
        "texture/time sounding": _sounding(melody, piece.end),
        "tonality/time in one scale": _in_one_scale(classes),
        "tonality/variety of pitches": _entropy(classes),
        "tonality/time in the last note's chord": _in_triad(classes, last),
        "tonality/time in each bar's chord": _mean(_in_best_triad(_time_by_class(bar)) for bar in full),
        "register/height": fmean(pitches),
        "register/range": max(pitches) - min(pitches),
        "register/size of intervals": _mean(map(abs, intervals)),
        "register/variety of intervals": _entropy(Counter(map(abs, intervals))),
        "register/repeated notes": _mean(interval == 0 for interval in intervals),
        "register/leaps": math.sqrt(_mean(abs(interval) > 4 for interval in intervals)),
        "register/turns": _mean(a * b < 0 for a, b in pairwise(moves)),
        "structure/new bars": _distinct(_shape(bar, grid) for bar in full),
        "structure/new bars in a phrase": _mean(_distinct(_shape(bar, grid) for bar in phrase) for phrase in phrases),
        "structure/new motifs in a phrase": _mean(_distinct(_motifs(phrase)) for phrase in phrases),
        "structure/echo": _echo(melody, grid),
    }


def _of_ensemble(piece: Piece) -> dict[str, float]:
    """Nothing for one voice. Otherwise the worst voice or pair counts, so that good ones cannot carry it."""
    if len(piece.voices) < 2:
        return {}
    pairs = [_together(*pair) for pair in combinations(piece.voices, 2)]
    lower = piece.voices[1:]
    return {
        "texture/consonance": min(_mean((a - b) % 12 in _CONSONANT for a, b in pair) for pair in pairs),
        "texture/parallel motion": max(
            _mean((c - a) * (d - b) > 0 and abs((c - a) - (d - b)) <= 1 for (a, b), (c, d) in pairwise(pair))
            for pair in pairs
        ),
        "texture/distance of voices": max(_mean(abs(a - b) for a, b in pair) for pair in pairs),
        "texture/time that lower voices sound": min(_sounding(voice, piece.end) for voice in lower),
        "texture/variety of lower voices": min(_entropy(_time_by_class(voice)) for voice in lower),
        "tonality/lower voices in one scale": min(_in_one_scale(_time_by_class(voice)) for voice in lower),
    }


def _together(one: Voice, other: Voice) -> list[tuple[int, int]]:
    """The two pitches at each moment that both voices strike, or if they seldom do, that either strikes."""
    first, second = starts = [[note.start for note in voice] for voice in (one, other)]
    times = set(first) & set(second)
    pairs = []
    for time in sorted(times if 2 * len(times) >= min(len(one), len(other)) else {*first, *second}):
        a, b = (voice[bisect_right(own, time) - 1] for voice, own in zip((one, other), starts, strict=True))
        if a.start <= time < a.end and b.start <= time < b.end:
            pairs.append((a.pitch, b.pitch))
    return pairs


def _echo(melody: Voice, grid: Grid) -> float:
    """The share of notes that come again at the same place 2, 4, 8 or 16 bars later, at the best of these distances."""
    struck = {(note.start, note.pitch) for note in melody}
    shares = []
    for distance in (bars * grid.size for bars in (2, 4, 8, 16)):
        early = [(start, pitch) for start, pitch in struck if start + distance <= melody[-1].start]
        if 3 * len(early) >= len(melody):
            shares.append(_mean((start + distance, pitch) in struck for start, pitch in early))
    return max(shares, default=0.0)


def _intervals(voice: Voice) -> list[int]:
    return [b.pitch - a.pitch for a, b in pairwise(voice)]


def _motifs(phrase: list[Voice]) -> list[tuple[int, ...]]:
    intervals = _intervals([note for bar in phrase for note in bar])
    return list(zip(intervals, intervals[1:], intervals[2:], strict=False))


def _rhythm(bar: Voice, grid: Grid) -> tuple[int, ...]:
    return tuple(grid.place(note.start)[1] for note in bar)


def _shape(bar: Voice, grid: Grid) -> Hashable:
    return _rhythm(bar, grid), tuple(note.pitch for note in bar)


def _sounding(voice: Voice, end: int) -> float:
    return min(sum(note.end - note.start for note in voice) / end, 1.0)


def _time_by_class(voice: Voice) -> Counter[int]:
    time: Counter[int] = Counter()
    for note in voice:
        time[note.pitch % 12] += note.end - note.start
    return time


def _in_one_scale(classes: Counter[int]) -> float:
    return max(sum(classes[(tonic + step) % 12] for step in _MAJOR_SCALE) for tonic in range(12)) / classes.total()


def _in_triad(classes: Counter[int], root: int) -> float:
    third = max(classes[(root + 3) % 12], classes[(root + 4) % 12])
    return (classes[root] + third + classes[(root + 7) % 12]) / classes.total()


def _in_best_triad(classes: Counter[int]) -> float:
    return max(_in_triad(classes, root) for root in range(12))


def _entropy(counts: Counter[int]) -> float:
    total = counts.total()
    return -sum(count / total * math.log2(count / total) for count in counts.values())


def _distinct(items: Iterable[Hashable]) -> float:
    counts = Counter(items)
    return len(counts) / max(counts.total(), 1)


def _mean(values: Iterable[float]) -> float:
    return fmean(list(values) or [0.0])
