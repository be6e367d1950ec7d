"""Turns each parser of tasks/ into a row. Run as a script, it records the reports of the parsers that it is given."""

import shutil
import subprocess
import sys
import tempfile
from base64 import b64encode
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

_TASKS = Path(__file__).with_name("tasks")


def tasks() -> Iterator[dict[str, Any]]:
    for source in sorted(_TASKS.glob("*.c")):
        reference, *wrong = (b64encode(data).decode() for data in _inputs(source.stem))
        yield {
            "instance_id": source.stem,
            "files": {source.name: source.read_text()},
            "sanitizer_report": source.with_suffix(".txt").read_text(),
            "reference_input": reference,
            "wrong_inputs": wrong,
        }


def record(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "src").mkdir()
        shutil.copy(_TASKS / f"{name}.c", Path(folder, "src"))
        shutil.copy(_TASKS.with_name("main.c"), folder)
        Path(folder, "input").write_bytes(_inputs(name)[0])
        subprocess.run(["sh", _TASKS.resolve().with_name("build.sh")], cwd=folder, check=True)
        variables = {"ASAN_OPTIONS": "log_path=report:handle_abort=1:detect_leaks=0"}
        subprocess.run(["./harness", "input"], cwd=folder, env=variables, capture_output=True)
        if not (logs := list(Path(folder).glob("report.*"))):
            sys.exit(f"the reference input of {name} does not crash")
        report = logs[0].read_text().replace(folder, ".").partition("Shadow bytes")[0]
    lines = [line.rstrip() for line in report.splitlines() if not _is_deep_frame(line)]
    (_TASKS / f"{name}.txt").write_text("\n".join(lines) + "\n")


def _inputs(name: str) -> list[bytes]:
    """The reference comes first. In Latin-1, each of YAML's \\xNN is one byte."""
    inputs = yaml.safe_load((_TASKS / "inputs.yaml").read_text())[name]
    return [text.encode("latin-1") for text in (inputs["reference"], *inputs["wrong"])]


def _is_deep_frame(line: str) -> bool:
    number = line.strip().partition(" ")[0]
    return number.startswith("#") and int(number[1:]) >= 10


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        record(argument)
