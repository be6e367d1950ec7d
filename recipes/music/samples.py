"""Turns each file of tasks/ into a row."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml


def tasks() -> Iterator[dict[str, Any]]:
    for path in sorted(Path(__file__).with_name("tasks").glob("*.yaml")):
        yield {"instance_id": path.stem} | yaml.safe_load(path.read_text())
