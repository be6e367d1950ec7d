"""What a MIDI file of abc2midi plays. Times are in ticks."""

import io
from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from verl_lite import InfraError

from .notation import Unplayable
from .rows import MAX_VOICES, Meter

try:
    import mido
except ImportError:
    raise InfraError('mido is not installed (pip install ".[music]")') from None

QUARTER = 480
MAX_BYTES = 256 * 1024
_MAX_QUARTERS = 8192
# abc2midi plays a note that follows a bar line this loud, and spreads a chord's notes this far apart.
_AFTER_BAR_LINE = 105
_CHORD_SPREAD = 10


class Note(NamedTuple):
    start: int
    end: int
    pitch: int
    opens_bar: bool
    thickness: int = 1  # the notes of the chord that it is the top of


Voice = list[Note]


@dataclass(frozen=True)
class Piece:
    voices: list[Voice]  # those with notes, the highest first
    tempos: Counter[float]  # the time spent at each, in quarter notes a minute
    meters: Counter[Meter]

    @property
    def end(self) -> int:
        return max(voice[-1].end for voice in self.voices)


def read(data: bytes) -> Piece:
    if len(data) > MAX_BYTES:
        raise Unplayable(f"the MIDI file is above {MAX_BYTES // 1024} KiB")
    try:
        tracks = [_timed(track) for track in mido.MidiFile(file=io.BytesIO(data)).tracks]
    except Exception as error:  # mido raises many kinds, and a tune can cause them, as with a key of nine sharps
        raise Unplayable(f"the MIDI file cannot be read: {error}") from None
    voices = sorted(filter(None, map(_voice, tracks)), key=lambda voice: -fmean(note.pitch for note in voice))
    if not voices:
        raise Unplayable("the tune has no notes")
    end = max(note.end for voice in voices for note in voice)
    if len(voices) > MAX_VOICES or end > _MAX_QUARTERS * QUARTER:
        raise Unplayable(f"the tune has more than {MAX_VOICES} voices or {_MAX_QUARTERS} quarter notes")
    events = sorted((event for track in tracks for event in track if event[1].is_meta), key=lambda event: event[0])
    tempos = [(time, 60e6 / max(own.tempo, 1)) for time, own in events if own.type == "set_tempo"]
    meters = [(time, Meter(own.numerator, own.denominator)) for time, own in events if own.type == "time_signature"]
    return Piece(voices, _time_at([(0, 120.0), *tempos], end), _time_at([(0, Meter(4, 4)), *meters], end))


def _timed(track: Any) -> list[tuple[int, Any]]:
    now = 0
    return [(now := now + message.time, message) for message in track]


def _time_at(changes: list[tuple[int, Any]], end: int) -> Counter[Any]:
    spent: Counter[Any] = Counter()
    for (start, value), (stop, _) in zip(changes, [*changes[1:], (end, None)], strict=True):
        spent[value] += min(stop, end) - min(start, end)
    return spent


def _voice(track: list[tuple[int, Any]]) -> Voice:
    held: dict[int, tuple[int, bool]] = {}
    notes = []
    for time, message in track:
        if message.type == "note_on" and message.velocity:
            held[message.note] = (time - 1, message.velocity == _AFTER_BAR_LINE)  # abc2midi starts a tick late
        elif message.type in ("note_on", "note_off") and message.note in held:
            start, opens_bar = held.pop(message.note)
            notes.append(Note(start, max(time, start + 1), message.note, opens_bar))
    voice: Voice = []
    for note in sorted(notes):
        if voice and note.start <= (top := voice[-1]).start + _CHORD_SPREAD * top.thickness:
            voice[-1] = top._replace(pitch=max(top.pitch, note.pitch), thickness=top.thickness + 1)
        else:
            voice.append(note)
    return voice
