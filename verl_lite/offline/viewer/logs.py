"""Lists and reads the episode logs of a run: those of training, of validation and of `verl-lite eval`."""

import functools
import re
from dataclasses import dataclass

from verl_lite.core.errors import UsageError
from verl_lite.offline.viewer.lines import Entry, entry_of, shared_marks
from verl_lite.offline.viewer.records import Json, Redact, parse_line, whole_lines
from verl_lite.storage.run_folder import ALL_PASSED, EPISODES, REJECTED, TOKENS, VALIDATION, RunFolder

TRAINING = "training"
EVAL = "eval"
_FOLDERS_OF_SETS = {TRAINING: (EPISODES, ALL_PASSED, REJECTED), VALIDATION: (VALIDATION,)}
_STEP_LOG = re.compile(r"step_(\d+)\.jsonl")
_CACHED_LOGS = 8192  # in brief; with 256 episodes in each, they take about 400 MB


@dataclass(frozen=True)
class Log:
    """One file of episodes. A file that has changed is another Log, and so misses every cache."""

    step: int  # For an evaluation, this is its number.
    name: str
    stamp: str

    @property
    def is_filtered(self) -> bool:
        """Whether its groups were rejected, and so were not trained on."""
        return self.name.startswith((ALL_PASSED, REJECTED))


class Logs:
    """The logs of one run. Many are cached in brief, and the last few in full."""

    def __init__(self, folder: RunFolder, redact: Redact) -> None:
        self.folder = folder
        self.redact = redact
        self.data = functools.lru_cache(4)(self._read)
        self.lines = functools.lru_cache(4)(lambda log: whole_lines(self.data(log)))
        self.entries = functools.lru_cache(_CACHED_LOGS)(self._read_entries)

    def of_set(self, name: str) -> list[Log]:
        """Return the logs of training, validation or eval, the latest first."""
        if name == EVAL:
            files = {int(number): f"eval/{number}/episodes.jsonl" for number in self.evaluations()}
            logs = [Log(number, file, self.folder.stamp(file) or "") for number, file in files.items()]
        elif name in _FOLDERS_OF_SETS:
            logs = [log for folder in _FOLDERS_OF_SETS[name] for log in self.in_folder(folder)]
        else:
            raise UsageError(f"there are no episodes of {name}")
        return sorted(logs, key=lambda log: -log.step)

    def in_folder(self, folder: str) -> list[Log]:
        logs = []
        for name, stamp in self.folder.stamps(folder).items():
            match = _STEP_LOG.fullmatch(name)
            if match:
                logs.append(Log(int(match[1]), f"{folder}/{name}", stamp))
        return logs

    def evaluations(self) -> list[str]:
        return sorted(filter(str.isdecimal, self.folder.names("eval")), key=int)

    def summary(self) -> Json:
        """Return the sets that have logs, and a stamp that changes with any of those."""
        logs = {name: self.of_set(name) for name in (TRAINING, VALIDATION, EVAL)}
        everything = frozenset(log for of_set in (*logs.values(), self.in_folder(TOKENS)) for log in of_set)
        return {"stamp": str(hash(everything)), "sets": [name for name, of_set in logs.items() if of_set]}

    def _read(self, log: Log) -> bytes:
        return self.folder.read_bytes(log.name) or b""

    def _read_entries(self, log: Log) -> list[Entry | None]:
        """Return an entry for each of the log's lines, or None for one that is broken."""
        convert = functools.partial(entry_of, redact=self.redact, is_filtered=log.is_filtered)
        entries = [parse_line(line, convert) for line in self.lines(log)]
        rewards: dict[int, list[float]] = {}
        for entry in filter(None, entries):
            if entry.reward is not None:
                rewards.setdefault(entry.group, []).append(entry.reward)
        equal = {group for group, values in rewards.items() if len(values) > 1 and min(values) == max(values)}
        for entry in filter(None, entries):
            if entry.group in equal:
                entry.marks = shared_marks(entry.marks | {"equal"})
        return entries
