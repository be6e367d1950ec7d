"""The training and validation tasks of a run."""

import hashlib
import json
import logging
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from verl_lite.config.schema import DataConfig
from verl_lite.data.adapting import Adapt, adapted_task
from verl_lite.data.content import with_column
from verl_lite.data.files import read_rows
from verl_lite.data.task import Row, Task, parse_task, task_key
from verl_lite.data.transcripts import Transcripts
from verl_lite.errors import UsageError
from verl_lite.seeds import derive_seed

log = logging.getLogger(__name__)
Render = Callable[[Task], list[int]]


@dataclass(frozen=True)
class Dataset:
    train: list[Task]
    validation: list[Task]
    longest_prompt: int
    has_images: bool = False  # in a prompt, or as a tool declares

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

    def load(self, render: Render, seed: int) -> Dataset:
        config = self.config
        train, longest = self._measure(render, validation=False) if config.train_files else ([], 0)
        validation: list[Task] = []
        if config.val_files:
            validation, longest_held_out = self._measure(render, validation=True)
            longest = max(longest, longest_held_out)
        elif config.val_fraction:
            train, validation = _hold_out(train, config.val_fraction, seed)
        return Dataset(train, validation, longest)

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
        for spec in specs:
            for place, row in read_rows(spec, self._key(validation)):
                if self.transcripts and row.get("images") and row.get(key := self.config.messages_key):
                    row = row | {key: with_column(row[key], row["images"], f"{place}: the field {key}"), "images": None}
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

    def _measure(self, render: Render, *, validation: bool) -> tuple[list[Task], int]:
        config, tasks, too_long, longest = self.config, [], [], 0
        what, keys, limit = "prompts", "data.max_prompt_length", config.max_prompt_length
        if self.transcripts and not self.transcripts.as_prefixes:
            what, keys, limit = "transcripts", f"{keys} + data.max_response_length", limit + config.max_response_length
        for place, task in self._kept(validation=validation):
            try:
                length = len(render(task))
            except Exception as error:  # a template raises what its author chose
                field = config.messages_key if self.transcripts else config.prompt_key
                raise UsageError(f"{place}: the chat template cannot render {field}: {error}") from error
            if length > limit:
                too_long.append((length, place))
            else:
                tasks.append(task)
                longest = max(longest, length)
        if too_long:
            length, place = max(too_long)
            report = (
                f"{self._key(validation)}: {len(too_long)} of {len(too_long) + len(tasks)} {what} are longer than "
                f"{keys}={limit}; the longest has {length} tokens ({place})"
            )
            if not tasks:
                raise UsageError(report)
            log.warning("%s. They are left out.", report)
        return tasks, longest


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
