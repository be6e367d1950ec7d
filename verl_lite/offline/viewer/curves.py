"""Reads metrics.jsonl as charts, each with a line for the whole run and one for each source."""

import functools
import math
import re
import threading

from verl_lite.config.schema import UNMIXED
from verl_lite.offline.viewer.records import Json, parse_lines
from verl_lite.storage.run_folder import RunFolder

_FILE = "metrics.jsonl"
_NUMBER = (float, int, type(None))  # The file has null for a number that was not finite.
# A source's name may have slashes, as openai/gsm8k has, so it is found by what follows it.
# The groups of each pattern are what comes before the source, the source, and what comes after it.
_BY_SOURCE = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"source/()(.+)/(share|(?:agent|dynsam|critic|response_length|partial)/.+)",
        r"(val-core/)(.+)/(acc/mean@\d+|logprob/mean)",
        r"(val-aux/)(.+?)/(tokens_per_solved|tasks|(?:acc|player|harness|harness_gap)/.+)",
        r"(val-aux/)(.+)/((?:infra_error|failed_attempt|response_length)/.+)",
        r"(distill/|ledger/|mixer/)(.+)/(\w+)",
    )
]


@functools.cache
def chart_of(metric: str) -> tuple[str, str | None]:
    """Return a metric's chart, which is its name without the source, and that source or None."""
    for pattern in _BY_SOURCE:
        match = pattern.fullmatch(metric)
        if match:
            prefix, source, suffix = match.groups()
            is_whole_run = prefix == "mixer/" and source == UNMIXED
            return prefix + suffix, None if is_whole_run else source
    return metric, None


class Curves:
    """The charts of one run. It follows the file, and parses only new lines unless a resume changed earlier ones."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._access = threading.Lock()  # The server answers requests on several threads.
        self._stamp: str | None = None
        self._clear()

    def summary(self) -> Json:
        """Return each metric's chart and source, and a stamp that changes when the file does."""
        with self._access:
            self._refresh()
            return {
                "stamp": self._stamp,
                "step": next(reversed(self._steps), None),
                "metrics": {metric: chart_of(metric) for metric in sorted(self._metrics)},
                "unreadable": self._unreadable,
            }

    def steps(self) -> list[tuple[int, dict[str, float]]]:
        """Return each step with its metrics. One that was not finite is NaN."""
        with self._access:
            self._refresh()
            steps = list(self._steps.items())
        return [(step, {name: _as_float(value) for name, value in line.items()}) for step, line in steps]

    def lines(self, charts: list[str]) -> dict[str, list[Json]]:
        """Return the steps and the values of each line of these charts."""
        with self._access:
            self._refresh()
            lines: dict[str, list[Json]] = {chart: [] for chart in charts}
            for metric in self._metrics:
                chart, source = chart_of(metric)
                if chart in lines:
                    points = {step: line[metric] for step, line in self._steps.items() if metric in line}
                    lines[chart].append({"source": source, "steps": list(points), "values": list(points.values())})
            return lines

    def _clear(self) -> None:
        self._data = b""  # the whole lines that have been parsed
        self._unreadable = 0
        self._steps: dict[int, dict[str, float | None]] = {}
        self._metrics: dict[str, object] = {}  # Only the keys count, in the order in which they first came.

    def _refresh(self) -> None:
        stamp = self._folder.stamp(_FILE)
        if stamp == self._stamp:
            return
        data = self._folder.read_bytes(_FILE) or b""
        if not data.startswith(self._data):
            self._clear()
        records, unreadable = parse_lines(data[len(self._data) :], lambda line: (int(line.pop("step")), line))
        for step, line in records:
            numbers = {metric: value for metric, value in line.items() if isinstance(value, _NUMBER)}
            self._steps.setdefault(step, {}).update(numbers)
            self._metrics.update(numbers)
        self._stamp = stamp
        self._data = data[: data.rfind(b"\n") + 1]
        self._unreadable += unreadable


def _as_float(value: float | None) -> float:
    return math.nan if value is None else value
