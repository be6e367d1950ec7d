"""The recipe's two sample datasets, made from tasks/. `data.train_files` may name either of these functions."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

_EXACTLY = "Build this picture exactly. It has no text. Sizes are in pixels, and (x, y) counts from the top left."


def tasks() -> Iterator[dict[str, Any]]:
    """Yield the replication rows. A row's wrong page, for the audit, is its reference with one edit."""
    for name, task in _read("replication"):
        if task["page"].count(task["wrong"]["old"]) != 1:
            raise ValueError(f"{task['wrong']['old']!r} must occur once in the page of {name}")
        yield {
            "instance_id": name,
            "problem_statement": f"{_EXACTLY}\n\n{task['request']}",
            "width": 640,
            "height": 480,
            "reference_html": task["page"],
            "wrong_html": task["page"].replace(task["wrong"]["old"], task["wrong"]["new"]),
        }


def designs() -> Iterator[dict[str, Any]]:
    """Yield the open designs, which need a vision model as `reward.judge`."""
    for name, task in _read("design"):
        yield {
            "instance_id": name,
            "problem_statement": task["request"],
            "solution_html": task["page"],
            "wrong_html": task["poor"],
        }


def _read(folder: str) -> Iterator[tuple[str, Any]]:
    """Yield the name and the contents of each YAML file in a folder of tasks/."""
    for path in sorted((Path(__file__).with_name("tasks") / folder).glob("*.yaml")):
        yield path.stem, yaml.safe_load(path.read_bytes())
