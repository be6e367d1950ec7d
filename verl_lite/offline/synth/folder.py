"""The output folder. Only the driver writes its records and lists, each file atomically, so a kill loses none.

synth.json has the format and the settings, candidates.json the candidates, and records/ what became of each. The two
lists and yields.json are made anew from those.
"""

import contextlib
import dataclasses
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_lite.config.schema import Config
from verl_lite.core.errors import UsageError
from verl_lite.offline.synth.identity import differences, policy_settings, worker_settings
from verl_lite.offline.synth.protocol import Candidate
from verl_lite.offline.synth.records import Record
from verl_lite.offline.synth.settings import TASKS_FILE, output_path, plays_policy
from verl_lite.offline.synth.yields import Yields
from verl_lite.storage.lock import FolderLock
from verl_lite.storage.run_folder import RunFolder

FORMAT = 1
MARKER_FILE = "synth.json"
_CANDIDATES_FILE = "candidates.json"
_RECORDS = "records"
_BEFORE_THE_MARKER = {"run.lock", "run.lock.tmp", f"{MARKER_FILE}.tmp"}  # what a run that was killed at once leaves


@dataclass(frozen=True)
class Listing:
    """The candidates of a folder, with what it cost to find them."""

    candidates: list[Candidate]
    usage: dict[str, int]
    seconds: float


class OutputFolder:
    """The state of a synthesis. Use it inside `with folder.claimed()`."""

    def __init__(self, config: Config) -> None:
        self.path: Path = output_path(config)
        self.files = RunFolder(str(self.path), "out")
        self.listing: Listing | None = None  # None until the path has listed its candidates
        self.records: dict[str, Record] = {}  # one for each candidate, in their order
        self._config = config
        self._lock = FolderLock(self.files)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock and read the folder. Raise UsageError if it is in use, is not ours, or was made with other settings."""
        marker = {"format": FORMAT, "settings": worker_settings(self._config), "policy": policy_settings(self._config)}
        self.files.create()
        self._read_marker()  # Not even a lock is written into a folder that is not ours.
        with self._lock.held():
            stored = self._read_marker()
            if stored:
                self._load()
                self._require_same_settings(stored, marker)
            self._write_json(MARKER_FILE, marker)
            try:
                yield
            except BaseException:  # Ctrl-C too, as when a wrong test_command hangs.
                if not (stored or self.listing):
                    self._empty()
                raise

    def store_listing(self, listing: Listing) -> None:
        self._write_json(_CANDIDATES_FILE, dataclasses.asdict(listing))
        self._load()

    def store(self, record: Record) -> None:
        self._write_json(_file_of(record.id), record.as_json())
        self.records[record.id] = record

    def admitted(self) -> list[Record]:
        has_policy = plays_policy(self._config)
        return [record for record in self.records.values() if record.is_admitted(has_policy)]

    def yields(self) -> Yields:
        assert self.listing
        return Yields.of(self._config, list(self.records.values()), Counter(self.listing.usage), self.listing.seconds)

    def write_lists(self) -> None:
        """Write the admitted tasks, the rejected ones and the yields, as they stand."""
        rejected = [
            {"id": record.id, "gate": record.rejected_by, "stage": record.stage, "reason": record.reason}
            | {"task": record.row}
            for record in self.records.values()
            if record.rejected_by
        ]
        self._write_lines(TASKS_FILE, [record.row for record in self.admitted()])
        self._write_lines("rejected.jsonl", rejected)
        self._write_json("yields.json", dataclasses.asdict(self.yields()))

    def _read_marker(self) -> dict[str, Any] | None:
        """Return what synth.json holds, or None if the folder is new."""
        marker = self._read_json(MARKER_FILE)
        if marker is None and not set(self.files.names("")) - _BEFORE_THE_MARKER:
            return None
        if not (isinstance(marker, dict) and marker.keys() >= {"format", "settings", "policy"}):
            raise UsageError(f"out: {self.path} has files that verl-lite synth did not write. Name a new folder")
        if marker["format"] != FORMAT:
            raise UsageError(
                f"out: {self.path} has the format {marker['format']}, and this release goes on only with {FORMAT}"
            )
        return marker

    def _require_same_settings(self, stored: dict[str, Any], current: dict[str, Any]) -> None:
        """The policy's settings are free until it has decided on a task, so that its gates can be added later."""
        changes = differences(stored["settings"], current["settings"])
        if any(record.step == "played" for record in self.records.values()):
            changes += differences(stored["policy"], current["policy"])
        if changes:
            raise UsageError(
                f"out: {self.path} was made with other inputs or settings: {', '.join(changes)}. "
                "Give the same ones to go on, or name a new folder"
            )

    def _load(self) -> None:
        stored = self._read_json(_CANDIDATES_FILE)
        if stored is None:
            return
        candidates = [Candidate(**fields) for fields in stored["candidates"]]
        self.listing = Listing(candidates, stored["usage"], stored["seconds"])
        for candidate in candidates:
            fields = self._read_json(_file_of(candidate.id))
            self.records[candidate.id] = Record(**fields) if fields else Record(candidate.id)

    def _empty(self) -> None:
        """Undo a first run that failed before it had candidates, so that a corrected command is not refused."""
        self._lock.check()
        for name in set(self.files.names("")) - _BEFORE_THE_MARKER - {MARKER_FILE}:
            self.files.remove(name)
        self.files.remove(MARKER_FILE)

    def _read_json(self, name: str) -> Any:
        text = self.files.read(name)
        try:
            return None if text is None else json.loads(text)
        except ValueError as error:
            raise UsageError(f"out: {self.path / name} is damaged: {error}") from None

    def _write_json(self, name: str, value: object) -> None:
        self._lock.check()
        self.files.write(name, json.dumps(value, indent=1) + "\n")

    def _write_lines(self, name: str, values: Iterable[object]) -> None:
        self._lock.check()
        self.files.write(name, "".join(json.dumps(value) + "\n" for value in values))


def _file_of(candidate_id: str) -> str:
    return f"{_RECORDS}/{candidate_id}.json"
