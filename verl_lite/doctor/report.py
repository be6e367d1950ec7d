"""Runs the checks in order, and prints a line for each as it ends."""

import re
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from verl_lite.config.planned import value_of
from verl_lite.config.schema import Config
from verl_lite.doctor.catalog import CHECKS, Check
from verl_lite.doctor.facts import describe_machine
from verl_lite.doctor.outcome import Outcome
from verl_lite.doctor.redaction import redact
from verl_lite.doctor.settings import KEYS
from verl_lite.doctor.supervisor import CheckingProcess

_LABEL_WIDTH = max(len(f"FAIL  {check.name}  ") for check in CHECKS)
_LONGEST_TMPDIR = 20  # Ray's sockets lie 87 characters below it, and the path of a socket may have 107.
_LAST_LOG_LINES = 20
_EARLIER_ERROR_LINES = 10
_ERROR_LINE = re.compile(r"\w(Error|Exception): |NCCL WARN|Fatal")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def examine(config: Config, checks: Sequence[Check], deadline_s: float | None) -> bool:
    """Print the report, and return whether nothing failed. `deadline_s` replaces each check's own."""
    start = time.monotonic()
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TMPDIR else "/tmp"
    with tempfile.TemporaryDirectory(prefix="doctor-", dir=parent) as folder:
        process = CheckingProcess(config, Path(folder))
        try:
            _print_head(config, process, deadline_s or CHECKS[0].deadline_s)
            outcomes = _run_checks(checks, process, deadline_s)
            process.stop()
        finally:
            process.kill()
    counts = Counter(outcome.status for outcome in outcomes)
    print(
        f"\n{counts['pass']} passed, {counts['FAIL']} failed, {counts['n/a']} not applicable, "
        f"{counts['skip']} skipped, in {time.monotonic() - start:.0f} s."
    )
    return not counts["FAIL"]


def _print_head(config: Config, process: CheckingProcess, deadline_s: float) -> None:
    torch_build = process.run("verl_lite.doctor.devices:describe_torch", deadline_s)
    if torch_build.status == "FAIL":
        process.stop()
    for label, text in describe_machine(torch_build.message).items():
        _print(label, text)
    values = {key: value_of(config, key) for key in KEYS}
    _print("settings", " ".join(f"{key}={value}" for key, value in values.items() if value is not None))
    print()


def _run_checks(checks: Sequence[Check], process: CheckingProcess, deadline_s: float | None) -> list[Outcome]:
    outcomes = []
    blocked_by: dict[str, str] = {}  # Each check that failed or was skipped has the name of the one that failed.
    for check in checks:
        blockers = [blocked_by[name] for name in check.needs if name in blocked_by]
        if blockers:
            blocked_by[check.name] = blockers[0]
            outcome = Outcome("skip", f"It needs {blockers[0]}, which failed.")
            _print(f"skip  {check.name}", outcome.message)
        else:
            outcome = _run_check(check, process, deadline_s or check.deadline_s)
            if outcome.status == "FAIL":
                blocked_by[check.name] = check.name
        outcomes.append(outcome)
    return outcomes


def _run_check(check: Check, process: CheckingProcess, deadline_s: float) -> Outcome:
    start = time.monotonic()
    outcome = process.run(check.function, deadline_s)
    seconds = time.monotonic() - start
    duration = f" [{seconds:.0f} s]" if seconds >= 1 else ""
    _print(f"{outcome.status:<6}{check.name}", outcome.message + duration)
    if outcome.status == "FAIL":
        process.stop()  # A CUDA error or a dead worker would fail the next check too.
        _print("      fix:", outcome.fix or check.fix)
        if not outcome.fix:
            _print("      log:", _excerpt(process.latest_log()))
    return outcome


def _excerpt(log: str) -> str:
    """Return the end of the log, after its first errors. An engine prints the cause long before its caller fails."""
    lines = [line for line in redact(log).splitlines() if line.strip()]
    earlier = lines[:-_LAST_LOG_LINES]
    last = lines[-_LAST_LOG_LINES:]
    errors = list(dict.fromkeys(line for line in earlier if _ERROR_LINE.search(line)))
    excerpt = errors[:_EARLIER_ERROR_LINES]
    if earlier:
        excerpt.append("…")
    excerpt += last
    return "\n".join(f"{line:.400}" for line in excerpt) or "Nothing was printed."


def _print(label: str, text: str) -> None:
    indented = redact(_COLOUR.sub("", text)).replace("\n", "\n" + " " * _LABEL_WIDTH)
    print(f"{label:<{_LABEL_WIDTH}}{indented}", flush=True)
