"""Runs either side of a comparison as a child process, and reads the metrics.jsonl that it writes."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from verl_lite.cluster.placement import ALLOCATOR

Line = dict[str, float]
_POLL_S = 0.5


@dataclass(frozen=True)
class RunResult:
    """The lines of a run's metrics.jsonl, and what was measured of the run from outside."""

    lines: list[Line]
    peak_bytes: int  # the largest sum of PSS over the process and its descendants
    start_up_s: float  # until the first step or validation began

    def seconds(self) -> list[float]:
        """Return the seconds of each step, without validation."""
        return [line["timing_s/step"] - line.get("timing_s/testing", 0) for line in self.lines if line["step"]]


def run(
    module: str,
    settings: Mapping[str, object],
    folder: Path,
    *,
    variables: Mapping[str, str] | None = None,
    until: Callable[[Line], bool] = lambda line: False,
    watch_memory: bool = False,
) -> RunResult:
    """Run `module`, which takes verl_lite's overrides. It is stopped at the first line for which `until` holds."""
    folder.mkdir(parents=True)
    fixed = {"hardware": "cpu", "trainer.save_freq": -1, "trainer.run_dir": folder / "run"}
    command = [sys.executable, "-m", module, *(f"{key}={value}" for key, value in (fixed | dict(settings)).items())]
    environment = {name: value for name, value in os.environ.items() if name not in ALLOCATOR} | dict(variables or {})
    started = time.monotonic()
    first_line_s = 0.0
    memory = _PeakMemory()
    with (folder / "log").open("w") as log:
        child = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
    try:
        while True:
            ended = child.poll() is not None  # This comes before the read, so that a last line cannot be missed.
            lines = _read(folder / "run" / "metrics.jsonl")
            if lines and not first_line_s:
                first_line_s = time.monotonic() - started
            reached = [index for index, line in enumerate(lines) if until(line)]
            if reached:
                lines = lines[: reached[0] + 1]
                break
            if ended:
                if child.returncode:
                    raise SystemExit(f"{module} failed:\n{(folder / 'log').read_text()[-3000:]}")
                break
            if watch_memory:
                memory.sample(child.pid)
            time.sleep(_POLL_S)
    finally:
        child.terminate()
        child.wait()
    start_up_s = first_line_s - lines[0].get("timing_s/step", 0) - lines[0].get("set_up_s", 0)
    return RunResult(lines, memory.pss, start_up_s)


def _read(path: Path) -> list[Line]:
    """Return the file's complete lines. Its last one may be half written."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class _PeakMemory:
    """Tracks the peak proportional set size (PSS) of a process and its descendants.

    Reading PSS stalls a large process, so it is read only when RSS, which is cheap, has reached a new high.
    """

    def __init__(self) -> None:
        self.pss = 0
        self._rss = 0

    def sample(self, pid: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(pid)
            processes = [root, *root.children(recursive=True)]
            rss = sum(process.memory_info().rss for process in processes)
            if rss > 1.005 * self._rss:
                self.pss = max(self.pss, sum(process.memory_full_info().pss for process in processes))
                self._rss = rss
