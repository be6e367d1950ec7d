"""The training and validation tasks of a run."""

import contextlib
import hashlib
import itertools
import json
import logging
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from verl_lite.config.schema import DataConfig
from verl_lite.data.adapting import Adapt, adapted_task
from verl_lite.data.columns import Columns
from verl_lite.data.files import read_rows
from verl_lite.data.task import Row, Task, parse_task, task_key
from verl_lite.data.transcripts import Transcripts
from verl_lite.errors import UsageError
from verl_lite.seeds import derive_seed

log = logging.getLogger(__name__)
Render = Callable[[Task], list[int]]
Count = Callable[[list[Task]], list[int]]  # the lengths of what Render gives, found faster

_BATCH = 512


@dataclass(frozen=True)
class Dataset:
    train: list[Task]
    validation: list[Task]
    longest_prompt: int
    has_images: bool = False  # in a prompt, or as a tool declares
    # By the key that the tasks were read from, such as "data.train_files", which includes those of val_fraction.
    prompt_lengths: dict[str, list[int]] = field(default_factory=dict)  # tokens of each task that was kept
    too_long: dict[str, int] = field(default_factory=dict)  # tasks left out

    def fingerprint(self) -> str:
        """Changes when a position in `train` no longer means the same task."""
        digest = hashlib.sha256()
        for task in self.train:
            digest.update(json.dumps([task.prompt, task.answer, task.source], default=str, sort_keys=True).encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class Reader:
    """Of one source of a mix, which `source` names, or of the top-level files."""

    config: DataConfig
    needs_answer: bool
    source: str | None = None
    adapt: Adapt | None = None
    transcripts: Transcripts | None = None

    def load(self, render: Render, seed: int, count: Count | None = None) -> Dataset:
        config, lengths, too_long = self.config, {}, {}
        tasks: dict[bool, list[Task]] = {False: [], True: []}
        for is_validation, files in ((False, config.train_files), (True, config.val_files)):
            if files:
                key = self._key(is_validation)
                tasks[is_validation], lengths[key], too_long[key] = self._measure(render, count, is_validation)
        train, validation = tasks.values()
        if config.val_fraction and not config.val_files:
            train, validation = _hold_out(train, config.val_fraction, seed)
        longest = max(map(max, lengths.values()), default=0)
        return Dataset(train, validation, longest, prompt_lengths=lengths, too_long=too_long)

    def tasks(self) -> Iterator[Task]:
        """Read as they are asked for: those of training, or else of validation."""
        return (task for _, task in self._kept(validation=not self.config.train_files))

    def parse(self, row: Row, place: str, *, needs_prompt: bool = True) -> Task:
        if self.adapt:
            return adapted_task(row, place, self.config, self.adapt)
        return parse_task(row, place, self.config, needs_answer=self.needs_answer, needs_prompt=needs_prompt)

    def _key(self, validation: bool) -> str:
        if self.source:
            return f"data.sources.{self.source}.{'val_files' if validation else 'files'}"
        return "data.val_files" if validation else "data.train_files"

    def _tasks(self, *, validation: bool) -> Iterator[tuple[str, Task]]:
        specs, task = self.config.val_files if validation else self.config.train_files, None
        config, columns = self.config, Columns.of([self.config])
        if self.transcripts:
            columns = Columns.of([config], config.messages_key, others=[config.tools_key])
        for spec in specs:
            for place, row in read_rows(spec, self._key(validation), columns, validation=validation):
                for task in self.transcripts.tasks(row, place) if self.transcripts else [self.parse(row, place)]:
                    is_renamed = self.source and self.source != task.source
                    yield place, replace(task, source=str(self.source), data_source=task.source) if is_renamed else task
        if task is None:
            raise UsageError(f"{self._key(validation)}: there are no rows in {', '.join(specs)}")

    def _kept(self, *, validation: bool) -> Iterator[tuple[str, Task]]:
        config, key, count, kept = self.config, self._key(validation), 0, 0
        if validation or not (config.admitted or config.blocked):
            yield from self._tasks(validation=validation)
            return
        admitted, blocked = _listed(config.admitted, "data.admitted"), _listed(config.blocked, "data.blocked")
        for place, task in self._tasks(validation=False):
            count += 1
            if (own := task_key(task)) not in blocked and (own in admitted or not config.admitted):
                kept += 1
                yield place, task
        if not kept:
            raise UsageError(
                f"{key}: data.admitted and data.blocked leave no task. A changed one must be audited again"
            )
        log.info("%s: data.admitted and data.blocked leave %d of %d tasks.", key, kept, count)

    def _measure(self, render: Render, count: Count | None, validation: bool) -> tuple[list[Task], list[int], int]:
        """The tasks that fit, their lengths, and how many do not."""
        config, tasks, lengths, too_long = self.config, [], [], []
        what, keys, limit = "prompts", "data.max_prompt_length", config.max_prompt_length
        if self.transcripts and not self.transcripts.as_prefixes:
            what, keys, limit = "transcripts", f"{keys} + data.max_response_length", limit + config.max_response_length
        kept = self._kept(validation=validation)
        while batch := list(itertools.islice(kept, _BATCH)):
            for (place, task), length in zip(batch, self._lengths(batch, render, count), strict=True):
                if length > limit:
                    too_long.append((length, place))
                else:
                    tasks.append(task)
                    lengths.append(length)
        if too_long:
            length, place = max(too_long)
            report = (
                f"{self._key(validation)}: {len(too_long)} of {len(too_long) + len(tasks)} {what} are longer than "
                f"{keys}={limit}; the longest has {length} tokens ({place})"
            )
            if not tasks:
                raise UsageError(report)
            log.warning("%s. They are left out.", report)
        return tasks, lengths, len(too_long)

    def _lengths(self, batch: list[tuple[str, Task]], render: Render, count: Count | None) -> list[int]:
        if count:
            with contextlib.suppress(Exception):  # one task at a time then finds the row
                return count([task for _, task in batch])
        lengths = []
        for place, task in batch:
            try:
                lengths.append(len(render(task)))
            except Exception as error:  # a template raises what its author chose
                column = self.config.messages_key if self.transcripts else self.config.prompt_key
                raise UsageError(f"{place}: the chat template cannot render {column}: {error}") from error
        return lengths


def _listed(specs: list[str], key: str) -> set[str]:
    keys = set()
    for place, row in (entry for spec in specs for entry in read_rows(spec, key)):
        if not isinstance(row.get("task"), str):
            raise UsageError(f"{place}: the field task is missing or is not text; `verl-lite audit` writes it")
        keys.add(row["task"])
    return keys


def _hold_out(tasks: list[Task], fraction: float, seed: int) -> tuple[list[Task], list[Task]]:
    count = max(1, round(fraction * len(tasks)))
    if count >= len(tasks):
        raise UsageError(f"data.val_fraction={fraction} leaves none of the {len(tasks)} tasks for training")
    held_out = set(random.Random(derive_seed(seed, "hold out")).sample(range(len(tasks)), count))
    return [task for i, task in enumerate(tasks) if i not in held_out], [tasks[i] for i in sorted(held_out)]
