"""Finds episodes in the logs. A long run's logs are gigabytes, so each request searches only for a moment."""

import functools
import heapq
import itertools
import json
import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from verl_lite.core.errors import UsageError
from verl_lite.offline.viewer.lines import Entry, searchable_text
from verl_lite.offline.viewer.logs import TRAINING, Log, Logs
from verl_lite.offline.viewer.records import Json, parse_line

SLICE_S = 0.3  # A request ends with the step that passes this.
_CONTEXT_CHARS = 60  # around a match
# By each order, the figure of an episode that puts the highest first.
_ORDERS: dict[str, Callable[[Entry], float | None]] = {
    "latest": lambda entry: 0,
    "highest": lambda entry: entry.reward,
    "lowest": lambda entry: None if entry.reward is None else -entry.reward,
    "longest": lambda entry: entry.length,
}
_LAST = -1e300  # the rank of an episode without that figure; JSON has no infinity


@dataclass(frozen=True)
class Filter:
    """What a search looks for. An episode is found if it meets every field."""

    of_set: str = TRAINING
    first_step: float = -math.inf
    last_step: float = math.inf
    text: str | None = None  # in any case
    source: str | None = None
    marks: frozenset[str] = frozenset()
    min_reward: float = -math.inf
    max_reward: float = math.inf

    def admits(self, entry: Entry) -> bool:
        if entry.reward is None:
            has_reward_within = self.min_reward == -math.inf and self.max_reward == math.inf
        else:
            has_reward_within = self.min_reward <= entry.reward <= self.max_reward
        return has_reward_within and self.marks <= entry.marks and self.source in (None, entry.source)


@dataclass(frozen=True)
class _Hit:
    """A group in which some episodes were found."""

    rank: tuple[float, ...]
    log: Log
    group: int
    lines: list[int]  # those of the found episodes


class Search:
    """Searches the logs of one run, the latest first."""

    def __init__(self, logs: Logs) -> None:
        self._logs = logs
        self._lines_with = functools.lru_cache(16_384)(self._find_text)

    def matches(self, wanted: Filter) -> Iterator[tuple[Log, list[int]]]:
        """Yield each log of the wanted steps, with the indices of its lines that are found."""
        for log in self._logs_of(wanted):
            yield log, self._matching_lines(log, wanted)

    def slice(self, wanted: Filter, order: str, limit: int, *, stops_when_full: bool = False) -> Json:
        """Search some steps, and return their counts and their first `limit` groups.

        The result's `next_step`, if set, is the `last_step` of the next slice. The page merges the groups by `rank`.
        """
        if order not in _ORDERS:
            raise UsageError(f"the order must be one of {', '.join(_ORDERS)}")
        deadline = time.monotonic() + SLICE_S
        hits: list[_Hit] = []
        unreadable = {}
        next_step = None
        for searched, (step, logs) in enumerate(itertools.groupby(self._logs_of(wanted), lambda log: log.step)):
            if searched and (time.monotonic() > deadline or (stops_when_full and len(hits) >= limit)):
                next_step = step
                break
            for log in logs:
                lines = self._matching_lines(log, wanted)
                hits += self._hits(log, lines, _ORDERS[order], place=len(hits))
                if lines or not wanted.text:  # Otherwise the log has not been parsed.
                    unreadable[log.name] = sum(entry is None for entry in self._logs.entries(log))
        first_hits = heapq.nlargest(limit, hits, key=lambda hit: hit.rank)
        return {
            "groups": [self._describe(hit, wanted.text) for hit in sorted(first_hits, key=lambda hit: hit.log.name)],
            "group_count": len(hits),
            "episode_count": sum(len(hit.lines) for hit in hits),
            "unreadable": {name: count for name, count in unreadable.items() if count},
            "next_step": next_step,
        }

    def _logs_of(self, wanted: Filter) -> list[Log]:
        return [log for log in self._logs.of_set(wanted.of_set) if wanted.first_step <= log.step <= wanted.last_step]

    def _matching_lines(self, log: Log, wanted: Filter) -> list[int]:
        with_text = self._lines_with(log, wanted.text) if wanted.text else None
        if with_text == []:
            return []
        entries = self._logs.entries(log)
        candidates = enumerate(entries) if with_text is None else ((index, entries[index]) for index in with_text)
        return [index for index, entry in candidates if entry and wanted.admits(entry)]

    def _find_text(self, log: Log, text: str) -> list[int]:
        """Parsing is slow, so a line is parsed only if its bytes have a part of the text."""
        data = self._logs.data(log)
        clue = _clue_of(text) if data.isascii() else b""  # Another tool may have saved the file without escapes.
        if clue not in data.lower():
            return []
        pattern = _pattern_of(text)
        candidates = [(index, line) for index, line in enumerate(self._logs.lines(log)) if clue in line.lower()]
        return [index for index, line in candidates if pattern.search(self._text_of(line))]

    def _text_of(self, line: bytes) -> str:
        return parse_line(line, lambda record: searchable_text(record, self._logs.redact)) or ""

    def _hits(self, log: Log, lines: list[int], figure_of: Callable[[Entry], float | None], place: int) -> list[_Hit]:
        entries = self._logs.entries(log) if lines else []
        lines_of_groups: dict[int, list[int]] = {}
        best: dict[int, float] = {}
        for index in lines:
            entry = entries[index]
            assert entry
            figure = figure_of(entry)
            lines_of_groups.setdefault(entry.group, []).append(index)
            best[entry.group] = max(best.get(entry.group, _LAST), _LAST if figure is None else figure)
        numbered = enumerate(lines_of_groups.items(), start=place)
        return [_Hit((best[group], log.step, -number), log, group, found) for number, (group, found) in numbered]

    def _describe(self, hit: _Hit, text: str | None) -> Json:
        entries = enumerate(self._logs.entries(hit.log))
        members = {index: entry for index, entry in entries if entry and entry.group == hit.group}
        first = members[hit.lines[0]]
        episodes = [
            {"reward": entry.reward, "marks": sorted(entry.marks), "matches": index in hit.lines}
            for index, entry in members.items()
        ]
        group = {"step": hit.log.step, "id": hit.group, "source": first.source, "title": first.title, "rank": hit.rank}
        if text:
            group["excerpt"] = self._excerpt(hit, text)
        return group | {"episodes": episodes}

    def _excerpt(self, hit: _Hit, text: str) -> str:
        lines = self._logs.lines(hit.log)[hit.lines[0] :]  # The file may have been replaced since it was searched.
        whole = self._text_of(lines[0]) if lines else ""
        match = _pattern_of(text).search(whole)
        return whole[max(0, match.start() - _CONTEXT_CHARS // 3) : match.end() + _CONTEXT_CHARS] if match else ""


def _pattern_of(text: str) -> re.Pattern[str]:
    return re.compile(re.escape(text), re.IGNORECASE)


def _clue_of(text: str) -> bytes:
    """Return the longest part of the text that a log spells in only one way, once its ASCII letters are lower case."""

    def is_plain(character: str) -> bool:
        has_escaped_case = not character.isascii() and character.lower() != character.upper()
        return character.isprintable() and character not in '"\\' and not has_escaped_case

    parts = ["".join(run) for plain, run in itertools.groupby(text, is_plain) if plain]
    return json.dumps(max(parts, key=len, default=""))[1:-1].lower().encode()
