"""outcome.json, which says how the last command in a run folder ended. One that was killed leaves its lock instead."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass
from typing import Literal

from verl_lite.storage.run_folder import RunFolder, as_redacted_line

_NAME = "outcome.json"


@dataclass(frozen=True)
class Outcome:
    """How a command that trained has ended."""

    ending: Literal["finished", "stopped", "failed"]
    error: str | None = None
    last_save_s: float | None = None  # It follows the last step, and so is in no step's metrics.


def write_outcome(folder: RunFolder, outcome: Outcome) -> None:
    folder.write(_NAME, as_redacted_line(dataclasses.asdict(outcome)))


def read_outcome(folder: RunFolder) -> Outcome | None:
    """Return None if the folder has no readable record, as that of an earlier release has not."""
    with contextlib.suppress(ValueError, TypeError):
        return Outcome(**json.loads(folder.read(_NAME) or ""))
    return None
