"""What an audit found, as a table and as the list of tasks that training reads."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from rich.console import Console
from rich.table import Table

from verl_lite.core.task import Task, task_key
from verl_lite.core.trajectory import Message
from verl_lite.offline.audit.task_rows import TaskRow
from verl_lite.storage.run_folder import REPORT_SUFFIX, RunFolder, as_redacted_line

_NAME_CHARS = 40
_CAUSE_CHARS = 300


@dataclass
class Finding:
    """What the audit found about one task. Any of the `causes` counts against it. `cells` are further columns."""

    task: str  # the task's key, after any repair
    source: str
    name: str
    cells: dict[str, str] = field(default_factory=dict)
    causes: list[str] = field(default_factory=list)
    is_unchecked: bool = False  # The only cause is a failure of the infrastructure, which rejects nothing.
    passed: list[str] = field(default_factory=list)  # the names of gates
    skipped: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)  # a sentence for each
    repaired: TaskRow | None = None  # the row with all its repairs
    usage: Counter[str] = field(default_factory=Counter)  # of the judge and the policy
    seconds: dict[str, float] = field(default_factory=dict)  # that each gate took

    @classmethod
    def of(cls, task: Task) -> "Finding":
        """Return a finding that has nothing against the task yet."""
        return cls(task_key(task), task.source, name_of(task.prompt, task.extra_info))

    def verdict(self, good: str, bad: str) -> str:
        """Return the word for the outcome. `good` and `bad` are those for a task without and with causes."""
        if self.is_unchecked:
            return "unchecked"
        return bad if self.causes else good


def name_of(prompt: list[Message], fields: dict[str, object]) -> str:
    """Return a short name by which a person can recognise a task: its id, or else the start of its question."""
    name = fields.get("instance_id") or fields.get("task_id") or (prompt[-1]["content"] if prompt else fields)
    return _one_line(str(name), _NAME_CHARS)


def print_table(findings: list[Finding], good: str, bad: str) -> None:
    """Print a row for each task. `good` and `bad` are the words for a task without and with causes."""
    columns = list(dict.fromkeys(name for finding in findings for name in finding.cells))
    table = Table("Source", "Task", *columns, "Verdict", box=None)
    for finding in findings:
        lines = [f"{finding.verdict(good, bad)}: {cause}" for cause in finding.causes]
        lines = lines or [f"{good} after a repair: {repair}" for repair in finding.repairs] or [good]
        verdict = "\n".join(_one_line(line, _CAUSE_CHARS) for line in lines)
        cells = [finding.cells.get(column) for column in columns]
        table.add_row(_one_line(finding.source, _NAME_CHARS), finding.name, *cells, verdict)
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 1000  # In a file, no row should be wrapped.
    console.print(table)


def describe_yields(findings: list[Finding], gates: Iterable[str]) -> list[str]:
    """Return a line for each gate that any task came to, with how the tasks fared and how long they took."""
    lines = []
    for gate in gates:
        passed = sum(gate in finding.passed for finding in findings)
        failed = sum(gate in finding.failed for finding in findings)
        skipped = sum(gate in finding.skipped for finding in findings)
        seconds = sum(finding.seconds.get(gate, 0.0) for finding in findings)
        if passed or failed or skipped:
            lines.append(f"{gate}: {passed} passed, {failed} rejected, {skipped} skipped, in {seconds:.1f} s")
    return lines


def write_list(url: str, findings: Iterable[Finding]) -> None:
    """Write the tasks as the JSONL file that data.admitted or data.blocked reads."""
    lines = []
    for finding in findings:
        row: dict[str, object] = {"task": finding.task, "source": finding.source, "name": finding.name}
        if finding.causes:
            row["causes"] = finding.causes
        lines.append(as_redacted_line(row))
    folder, _, name = url.rpartition("/")
    RunFolder(folder, "audit.out").write(name, "".join(lines))


def write_report(list_url: str, findings: Iterable[Finding], good: str, bad: str) -> None:
    """Write the table of `print_table` beside the list, for the viewer."""
    rows = []
    for finding in findings:
        verdict = finding.verdict(good, bad)
        row = {"task": finding.task, "source": finding.source, "name": finding.name, "verdict": verdict}
        rows.append(row | {"cells": finding.cells, "causes": finding.causes or finding.repairs})
    folder, _, name = list_url.rpartition("/")
    RunFolder(folder, "audit.out").write(name.removesuffix(".jsonl") + REPORT_SUFFIX, as_redacted_line({"rows": rows}))


def _one_line(text: str, max_chars: int) -> str:
    """Return the start of the text on one line, with nothing that a terminal would act on."""
    words = text[: 4 * max_chars].split()
    line = "".join(char if char.isprintable() else "?" for char in " ".join(words))
    return line if len(line) <= max_chars else f"{line[: max_chars - 1]}…"
