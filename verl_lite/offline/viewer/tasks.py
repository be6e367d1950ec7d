"""Follows each task across a run, to find those that got better or worse."""

import heapq
import threading
import time
from statistics import fmean
from typing import NamedTuple

from verl_lite.offline.viewer.lines import Entry
from verl_lite.offline.viewer.logs import Log, Logs
from verl_lite.offline.viewer.records import Json
from verl_lite.offline.viewer.search import SLICE_S

_LISTED = 100  # of the better tasks, and of the worse


class _Attempt(NamedTuple):
    """One group of a task."""

    step: int
    group: int
    score: float  # the mean over its episodes that have one
    task: str
    source: str
    title: str


class TaskHistory:
    """The attempts at each task in one set of logs. Each request reads more logs, until `unread` is 0."""

    def __init__(self, logs: Logs, of_set: str) -> None:
        self._logs = logs
        self._of_set = of_set
        self._access = threading.Lock()
        self._attempts_of_logs: dict[Log, list[_Attempt]] = {}

    def changes(self, source: str | None) -> Json:
        """Compare the first and the latest attempt at each task that was logged in more than one step."""
        attempts, unread = self._read_more()
        if unread:
            return {"unread": unread}
        first: dict[str, _Attempt] = {}
        latest: dict[str, _Attempt] = {}
        for attempt in attempts:
            if source in (None, attempt.source):
                first.setdefault(attempt.task, attempt)
                latest[attempt.task] = attempt
        repeated = [task for task, attempt in latest.items() if attempt.step > first[task].step]
        change_of = {task: round(latest[task].score - first[task].score, 9) for task in repeated}
        better = [task for task in repeated if change_of[task] > 0]
        worse = [task for task in repeated if change_of[task] < 0]

        def largest(tasks: list[str]) -> list[Json]:
            listed = heapq.nlargest(_LISTED, tasks, key=lambda task: abs(change_of[task]))
            return [latest[task]._asdict() | {"first_score": first[task].score} for task in listed]

        counts = {"better": len(better), "worse": len(worse), "same": len(repeated) - len(better) - len(worse)}
        return {"unread": 0, "counts": counts, "better": largest(better), "worse": largest(worse)}

    def of_task(self, task: str) -> Json:
        attempts, unread = self._read_more()
        return {"unread": unread, "attempts": [attempt._asdict() for attempt in attempts if attempt.task == task]}

    def _read_more(self) -> tuple[list[_Attempt], int]:
        """Return the number of logs that are still unread, and once there are none, all attempts in step order."""
        deadline = time.monotonic() + SLICE_S
        logs = self._logs.of_set(self._of_set)[::-1]
        with self._access:
            known = {log: self._attempts_of_logs[log] for log in logs if log in self._attempts_of_logs}
            self._attempts_of_logs = known
            for log in [log for log in logs if log not in known]:
                known[log] = self._attempts_in(log)
                if time.monotonic() > deadline:
                    break
            unread = len(logs) - len(known)
            return [] if unread else [attempt for log in logs for attempt in known[log]], unread

    def _attempts_in(self, log: Log) -> list[_Attempt]:
        groups: dict[int, list[Entry]] = {}
        for entry in filter(None, self._logs.entries(log)):
            groups.setdefault(entry.group, []).append(entry)
        attempts = []
        for group, (first, *others) in groups.items():
            scores = [entry.score for entry in (first, *others) if entry.score is not None]
            if scores and first.task:
                attempts.append(_Attempt(log.step, group, fmean(scores), first.task, first.source, first.title))
        return attempts
