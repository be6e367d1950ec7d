"""The recipe's sample dataset, which has one row for each file of tasks/."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml


def tasks() -> Iterator[dict[str, Any]]:
    """Yield the rows. config.yaml names this function as its `data.train_files`."""
    for path in sorted(Path(__file__).with_name("tasks").glob("*.yaml")):
        yield {"instance_id": path.stem} | yaml.safe_load(path.read_bytes())
