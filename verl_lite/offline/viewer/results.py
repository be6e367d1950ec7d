"""The results of `eval`, `audit` and `synth` in a folder, as tables."""

import functools
import json
from collections import Counter
from collections.abc import Iterable, Iterator

from verl_lite.offline.viewer.logs import Logs
from verl_lite.offline.viewer.records import Json, parse_line, parse_lines
from verl_lite.storage.run_folder import REPORT_SUFFIX, RunFolder

SYNTH_MARKER = "synth.json"
_AUDIT_LISTS = ("admitted.jsonl", "blocked.jsonl")  # An earlier release wrote these without a report.
_MAX_ROWS = 500
_GOOD_VERDICTS = ("admitted", "sound")


def is_result(name: str) -> bool:
    """Return whether a file or a folder with this name holds results."""
    return name in ("eval", SYNTH_MARKER, "yields.json", *_AUDIT_LISTS) or name.endswith(REPORT_SUFFIX)


def read_results(logs: Logs) -> list[Json]:
    """Return tables, each with a `title`, a `note`, `headings` and `rows`."""
    folder = logs.folder
    names = folder.names("")
    tables = [_evaluation(folder, number) for number in reversed(logs.evaluations())]
    for name in names:
        if name.endswith(REPORT_SUFFIX):
            report = parse_line(folder.read_bytes(name) or b"", functools.partial(_audit, name))
            tables.append(report or _table(f"Audit: {name}", "It cannot be read.", []))
        elif name in _AUDIT_LISTS and name.removesuffix(".jsonl") + REPORT_SUFFIX not in names:
            tables.append(_listed(folder, f"Audit: {name}", name))
    if SYNTH_MARKER in names:
        tables += _synthesis(folder)
    return tables


def _evaluation(folder: RunFolder, number: str) -> Json:
    name = f"eval/{number}/summary.jsonl"
    is_finished = folder.stamp(name) is not None
    table = _listed(folder, f"Evaluation {number}", name)
    return table | {"evaluation": int(number)} | ({} if is_finished else {"note": "It has not finished."})


def _audit(name: str, report: Json) -> Json:
    findings = report["rows"]
    verdicts = Counter(finding["verdict"] for finding in findings)
    rows = [
        {"verdict": finding["verdict"], "source": finding["source"], "name": finding["name"]}
        | finding["cells"]
        | {"causes": "\n".join(finding["causes"])}
        for finding in sorted(findings, key=lambda finding: finding["verdict"] in _GOOD_VERDICTS)
    ]
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
    return _table(f"Audit: {name.removesuffix(REPORT_SUFFIX)}", f"Tasks: {counts or 'none'}.", rows)


def _synthesis(folder: RunFolder) -> Iterator[Json]:
    def of_yields(yields: Json) -> Json:
        counts = ", ".join(f"{yields[name]} {name}" for name in ("admitted", "rejected", "failed", "waiting"))
        skipped = ", ".join(yields["skipped_without_model"])
        note = f"Candidates: {counts}." + (f" These gates need a model and were skipped: {skipped}." if skipped else "")
        return _table("Synthesis: the gates", note, yields["gates"])

    gates = parse_line(folder.read_bytes("yields.json") or b"", of_yields)
    yield gates or _table("Synthesis: the gates", "There are no yields yet.", [])
    yield _listed(folder, "Synthesis: rejected", "rejected.jsonl", without="task")
    yield _listed(folder, "Synthesis: admitted", "tasks.jsonl")


def _listed(folder: RunFolder, title: str, name: str, without: str | None = None) -> Json:
    def convert(row: Json) -> Json:
        return {key: value for key, value in row.items() if key != without}

    rows, unreadable = parse_lines(folder.read_bytes(name) or b"", convert)
    return _table(title, f"{unreadable} lines of {name} cannot be read." if unreadable else "", rows)


def _table(title: str, note: str, rows: Iterable[Json]) -> Json:
    rows = list(rows)
    if len(rows) > _MAX_ROWS:
        note += f" These are the first {_MAX_ROWS} of {len(rows):,} rows."
        rows = rows[:_MAX_ROWS]
    headings = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[_as_cell(row.get(heading)) for heading in headings] for row in rows]
    return {"title": title, "note": note.strip(), "headings": headings, "rows": cells}


def _as_cell(value: object) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | bool) else value
