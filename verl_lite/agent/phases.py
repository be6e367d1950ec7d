"""Measures what a host's running episodes spend their time on."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Literal, NamedTuple

from verl_lite.core.timeline import Span

# "tools" is all that happens between the model's turns: the environment's set-up and steps, and an agent's own code.
Phase = Literal["sampling", "tools", "grading"]
PHASES: tuple[Phase, ...] = ("sampling", "tools", "grading")


class _Wait(NamedTuple):
    what: str
    phase: Phase | None  # None while the episode only waits for its turn or for its siblings
    since_s: float


class PhaseClock:
    """Divides the passing time among the phases, in proportion to the episodes that are in each.

    So the phases add up to the time in which any episode was at work, however many there were. If one episode is still
    in a tool call and its siblings have ended, all of that time goes to the tools.
    """

    def __init__(self, now: Callable[[], float] = time.time) -> None:
        self._now = now
        self._waits: dict[str, _Wait] = {}  # by the name of the episode
        self._episode_counts = Counter[Phase | None]()
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._read_at = now()
        self._spans: list[Span] | None = None  # None unless a step is being profiled

    def note(self, episode: str, what: str, phase: Phase | None) -> None:
        """Note what an episode waits for from now on."""
        self.end(episode)
        self._waits[episode] = _Wait(what, phase, self._read_at)
        self._episode_counts[phase] += 1

    def end(self, episode: str) -> None:
        self._advance()
        wait = self._waits.pop(episode, None)
        if wait is None:
            return
        self._episode_counts[wait.phase] -= 1
        if self._spans is not None:
            self._spans.append(self._span_of(episode, wait))

    def take_seconds(self) -> dict[Phase, float]:
        """Return the seconds of each phase since the last call."""
        self._advance()
        seconds = self._seconds
        self._seconds = dict.fromkeys(PHASES, 0.0)
        return seconds

    def record_spans(self) -> None:
        """Keep every episode's waits from now on, for `take_spans`."""
        self._spans = []

    def take_spans(self) -> list[Span]:
        """Return the recorded waits, with those that still go on, and record no more."""
        self._advance()
        spans = [*(self._spans or []), *(self._span_of(episode, wait) for episode, wait in self._waits.items())]
        self._spans = None
        return spans

    def _span_of(self, episode: str, wait: _Wait) -> Span:
        return Span("episodes", episode, f"{wait.phase or 'idle'}: {wait.what}", wait.since_s, self._read_at)

    def _advance(self) -> None:
        now = self._now()
        at_work = sum(self._episode_counts[phase] for phase in PHASES)
        if at_work:
            for phase in PHASES:
                self._seconds[phase] += max(0.0, now - self._read_at) * self._episode_counts[phase] / at_work
        self._read_at = now
